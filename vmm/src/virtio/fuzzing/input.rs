//! Reads a fuzzer's bytes as a series of choices. The file server's fuzz tests include this file too.

use zerocopy::{FromBytes, IntoBytes};

/// The bytes that are left. Once they run out, every number is zero and every choice is the first.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// Whether every byte has been used.
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes up to `most` bytes.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        self.0.split_off(..most.min(self.0.len())).unwrap()
    }

    /// Takes any value of `T`.
    pub fn any<T: FromBytes + IntoBytes>(&mut self) -> T {
        let bytes = self.bytes(size_of::<T>());
        let mut value = T::new_zeroed();
        value.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        value
    }

    /// Takes a number that is less than `bound`.
    pub fn below(&mut self, bound: u8) -> u8 {
        self.any::<u8>() % bound
    }

    /// Takes one of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.any::<u8>()) % choices.len()]
    }

    /// Takes one of `usual`, or in one case out of 32 any value.
    pub fn mostly<T: Copy + FromBytes + IntoBytes>(&mut self, usual: &[T]) -> T {
        match self.any::<u8>() {
            248.. => self.any(),
            choice => usual[usize::from(choice) % usual.len()],
        }
    }
}
