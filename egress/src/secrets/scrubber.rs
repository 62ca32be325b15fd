//! Puts placeholders back in place of secrets in a stream. Both have one length, so no framing has to change.

use memchr::memmem;

/// A secret in one of its spellings, and the placeholder in the same.
#[derive(Clone)]
pub struct Pair {
    pub real: Vec<u8>,
    pub fake: Vec<u8>,
}

#[derive(Clone, Default)]
pub struct Scrubber {
    pairs: Vec<Pair>,
    /// The end of the stream as it came, which may be the start of a secret.
    tail: Vec<u8>,
    /// As much of its end as has not been released, with any secret that is whole in it replaced.
    held: Vec<u8>,
}

impl Scrubber {
    pub fn new(mut pairs: Vec<Pair>) -> Self {
        pairs.retain(|pair| !pair.real.is_empty() && pair.real.len() == pair.fake.len());
        // One may hold another, and then has the last word.
        pairs.sort_by_key(|pair| pair.real.len());
        Self { pairs, ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.pairs.is_empty()
    }

    /// For bytes that are no part of the stream.
    pub fn scrub(&self, bytes: &[u8]) -> Vec<u8> {
        let mut shown = bytes.to_vec();
        self.cover(bytes, &mut shown);
        shown
    }

    /// `shown` stands for the end of `original`.
    fn cover(&self, original: &[u8], shown: &mut [u8]) {
        let gone = original.len() - shown.len();
        for Pair { real, fake } in &self.pairs {
            for at in memmem::find_iter(original, real) {
                let rest = fake.get(gone.saturating_sub(at)..).unwrap_or_default();
                shown[at.saturating_sub(gone)..][..rest.len()].copy_from_slice(rest);
            }
        }
    }

    /// Takes the next bytes, and returns those that are safe to pass on.
    pub fn push(&mut self, next: &[u8]) -> Vec<u8> {
        let (original, mut shown) = ([&self.tail, next].concat(), [&self.held, next].concat());
        self.cover(&original, &mut shown);
        let possible_start = |Pair { real, .. }: &Pair| {
            let end = &original[original.len().saturating_sub(real.len() - 1)..];
            memchr::memchr_iter(real[0], end).map(|at| &end[at..]).find(|start| real.starts_with(start))
        };
        self.tail =
            self.pairs.iter().filter_map(possible_start).max_by_key(|start| start.len()).unwrap_or_default().to_vec();
        self.held = shown.split_off(shown.len().saturating_sub(self.tail.len()));
        shown
    }

    /// How many bytes are held back.
    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// How much of a secret the guest would have if they were released, and did start one.
    pub fn at_stake(&self) -> usize {
        self.tail.len()
    }

    /// Gives them up. If they do start a secret, the rest of it is still replaced.
    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    /// What comes next is no continuation of what came before, all of which must have been released.
    pub fn start_afresh(&mut self) {
        (self.tail, self.held) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubber() -> Scrubber {
        Scrubber::new(vec![Pair { real: b"ababcd".into(), fake: b"UVWXYZ".into() }])
    }

    #[test]
    fn a_secret_is_replaced_wherever_the_stream_is_cut() {
        for size in 1..20 {
            let mut scrubber = scrubber();
            let mut passed: Vec<_> =
                b"abababcd ababcdababcd aba".chunks(size).flat_map(|chunk| scrubber.push(chunk)).collect();
            passed.extend(scrubber.release());
            assert_eq!(passed, b"abUVWXYZ UVWXYZUVWXYZ aba");
        }
    }

    #[test]
    fn a_secret_that_starts_with_another_is_replaced_whole() {
        let pairs = [("secret", "public"), ("secret-two", "other-text")];
        let mut scrubber =
            Scrubber::new(pairs.map(|(real, fake)| Pair { real: real.into(), fake: fake.into() }).into());
        let passed: Vec<_> = b"secret-two secret-t!".chunks(1).flat_map(|byte| scrubber.push(byte)).collect();
        assert_eq!(passed, b"other-text public-t!");
    }

    #[test]
    fn what_follows_a_released_start_is_still_replaced() {
        let mut scrubber = scrubber();
        assert_eq!([scrubber.push(b"x a"), scrubber.release(), scrubber.push(b"babcd!")].concat(), b"x aVWXYZ!");
    }
}
