//! Replaces secrets with their placeholders in a stream. The two have the same length, so no framing has to change.

use memchr::memmem;

/// A secret in one encoding, and its placeholder in the same encoding.
#[derive(Clone)]
pub struct Replacement {
    pub secret: Vec<u8>,
    pub placeholder: Vec<u8>,
}

/// Scrubs a stream that arrives in chunks. It holds back the end of a chunk if that could be the start of a secret.
#[derive(Clone, Default)]
pub struct Scrubber {
    replacements: Vec<Replacement>,
    /// The longest end of the input so far that is also the start of a secret, as it arrived.
    partial_match: Vec<u8>,
    /// The output for the end of `partial_match` that has not been released. Any whole secret in it
    /// is already replaced.
    held: Vec<u8>,
}

impl Scrubber {
    /// Creates a scrubber. A replacement is ignored if its secret is empty, or if its two lengths differ.
    pub fn new(mut replacements: Vec<Replacement>) -> Self {
        replacements
            .retain(|Replacement { secret, placeholder }| !secret.is_empty() && secret.len() == placeholder.len());
        // One secret may contain another. The longer one is applied last, so that its placeholder wins.
        replacements.sort_by_key(|replacement| replacement.secret.len());
        Self { replacements, ..Self::default() }
    }

    /// Whether it has no secret to look for, and so changes nothing.
    pub fn is_empty(&self) -> bool {
        self.replacements.is_empty()
    }

    /// Scrubs a complete value, such as a header, that is not part of the stream.
    pub fn scrub(&self, bytes: &[u8]) -> Vec<u8> {
        let mut output = bytes.to_vec();
        self.overwrite_secrets(bytes, &mut output);
        output
    }

    /// Finds each secret in `input`, and writes its placeholder at the same position in `output`.
    ///
    /// The two are aligned at their ends. `output` is shorter if the start of `input` has been released already.
    fn overwrite_secrets(&self, input: &[u8], output: &mut [u8]) {
        let released = input.len() - output.len();
        for Replacement { secret, placeholder } in &self.replacements {
            for offset in memmem::find_iter(input, secret) {
                let unreleased = placeholder.get(released.saturating_sub(offset)..).unwrap_or_default();
                output[offset.saturating_sub(released)..][..unreleased.len()].copy_from_slice(unreleased);
            }
        }
    }

    /// Takes the next chunk of the stream, and returns the bytes that are safe to pass on.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        let input = [&self.partial_match, chunk].concat();
        let mut output = [&self.held, chunk].concat();
        self.overwrite_secrets(&input, &mut output);
        let matches = self.replacements.iter().filter_map(|replacement| partial_match(&input, &replacement.secret));
        self.partial_match = matches.max_by_key(|suffix| suffix.len()).unwrap_or_default().to_vec();
        self.held = output.split_off(output.len().saturating_sub(self.partial_match.len()));
        output
    }

    /// Returns how many bytes are held back.
    pub fn held_len(&self) -> usize {
        self.held.len()
    }

    /// Returns how many bytes of a secret the guest would know after [`Self::release`], if the held bytes do start one.
    pub fn partial_match_len(&self) -> usize {
        self.partial_match.len()
    }

    /// Returns the bytes that were held back. If they do start a secret, the rest of it is still replaced
    /// when it arrives.
    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    /// Starts a new stream that does not continue the previous one. Call [`Self::release`] first.
    pub fn reset(&mut self) {
        self.partial_match.clear();
        self.held.clear();
    }
}

/// Returns the longest suffix of `input` that is a prefix of `secret`, but not all of it.
fn partial_match<'i>(input: &'i [u8], secret: &[u8]) -> Option<&'i [u8]> {
    let end = &input[input.len().saturating_sub(secret.len() - 1)..];
    memchr::memchr_iter(secret[0], end).map(|offset| &end[offset..]).find(|suffix| secret.starts_with(suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubber() -> Scrubber {
        Scrubber::new(vec![Replacement { secret: b"ababcd".into(), placeholder: b"UVWXYZ".into() }])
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
        let replacements = [("secret", "public"), ("secret-two", "other-text")];
        let mut scrubber = Scrubber::new(
            replacements
                .map(|(secret, placeholder)| Replacement { secret: secret.into(), placeholder: placeholder.into() })
                .into(),
        );
        let passed: Vec<_> = b"secret-two secret-t!".chunks(1).flat_map(|byte| scrubber.push(byte)).collect();
        assert_eq!(passed, b"other-text public-t!");
    }

    #[test]
    fn the_rest_of_a_secret_is_replaced_after_its_start_was_released() {
        let mut scrubber = scrubber();
        assert_eq!([scrubber.push(b"x a"), scrubber.release(), scrubber.push(b"babcd!")].concat(), b"x aVWXYZ!");
    }
}
