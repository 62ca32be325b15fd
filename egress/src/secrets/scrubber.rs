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
    /// The end of the stream so far, which may be the start of a secret.
    tail: Vec<u8>,
    /// How much of that has been released.
    released: usize,
}

/// Replaces each `from` with `to`, of the same length, and says whether there was one.
pub fn replace(bytes: &mut [u8], from: &[u8], to: &[u8]) -> bool {
    let places: Vec<_> = memmem::find_iter(bytes, from).collect();
    places.iter().for_each(|at| bytes[*at..][..to.len()].copy_from_slice(to));
    !places.is_empty()
}

impl Scrubber {
    pub fn new(mut pairs: Vec<Pair>) -> Self {
        pairs.retain(|pair| !pair.real.is_empty() && pair.real.len() == pair.fake.len());
        // One may hold another.
        pairs.sort_by_key(|pair| std::cmp::Reverse(pair.real.len()));
        Self { pairs, ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.pairs.is_empty()
    }

    /// For bytes that are no part of the stream.
    pub fn scrub(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for Pair { real, fake } in &self.pairs {
            replace(&mut bytes, real, fake);
        }
        bytes
    }

    /// Takes the next bytes, and returns those that are safe to pass on.
    pub fn push(&mut self, next: &[u8]) -> Vec<u8> {
        self.tail.extend(next);
        let mut bytes = self.scrub(&self.tail);
        let overlap = |Pair { real, .. }: &Pair| {
            let end = &bytes[bytes.len().saturating_sub(real.len() - 1)..];
            memchr::memchr_iter(real[0], end)
                .map(|at| &end[at..])
                .find(|start| real.starts_with(start))
                .map(<[u8]>::len)
        };
        self.tail = bytes.split_off(bytes.len() - self.pairs.iter().filter_map(overlap).max().unwrap_or(0));
        let passed_before = self.released.min(bytes.len());
        self.released -= passed_before;
        bytes.drain(..passed_before);
        bytes
    }

    /// How many bytes are held back.
    pub fn held(&self) -> usize {
        self.tail.len() - self.released
    }

    /// How much of a secret the guest would have if they were released, and did start one.
    pub fn at_stake(&self) -> usize {
        self.tail.len()
    }

    /// Gives them up. If they do start a secret, the rest of it is still replaced.
    pub fn release(&mut self) -> Vec<u8> {
        let start = std::mem::replace(&mut self.released, self.tail.len());
        self.tail[start..].to_vec()
    }

    /// What comes next is no continuation of what was released.
    pub fn start_afresh(&mut self) {
        (self.tail, self.released) = (Vec::new(), 0);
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
    fn what_follows_a_released_start_is_still_replaced() {
        let mut scrubber = scrubber();
        assert_eq!([scrubber.push(b"x a"), scrubber.release(), scrubber.push(b"babcd!")].concat(), b"x aVWXYZ!");
    }
}
