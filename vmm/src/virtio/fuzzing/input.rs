//! Bytes read as a series of choices. Past their end, every choice is the first.

use zerocopy::{FromBytes, IntoBytes};

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        self.0.split_off(..most.min(self.0.len())).unwrap()
    }

    pub fn any<T: FromBytes + IntoBytes>(&mut self) -> T {
        let (mut value, bytes) = (T::new_zeroed(), self.bytes(size_of::<T>()));
        value.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        value
    }

    pub fn below(&mut self, bound: u8) -> u8 {
        self.any::<u8>() % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.any::<u8>()) % choices.len()]
    }

    /// One of `usual`, and now and then any value.
    pub fn mostly<T: Copy + FromBytes + IntoBytes>(&mut self, usual: &[T]) -> T {
        match self.any::<u8>() {
            248.. => self.any(),
            choice => usual[usize::from(choice) % usual.len()],
        }
    }
}
