//! Lossy UTF-8 decoding of a stream whose chunks may end inside a character.

/// What stands for each sequence that is not UTF-8.
pub const REPLACEMENT: &str = "\u{fffd}";
pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Gives the same text as `String::from_utf8_lossy` would for all the chunks joined.
#[derive(Debug, Default)]
pub struct Decoder {
    unfinished: Vec<u8>,
}

impl Decoder {
    /// Hands `emit` the text of `bytes`, in any number of pieces.
    pub fn push(&mut self, bytes: &[u8], mut emit: impl FnMut(&str)) {
        let joined;
        let mut rest = if self.unfinished.is_empty() {
            bytes
        } else {
            joined = [&self.unfinished, bytes].concat();
            self.unfinished.clear();
            &joined
        };
        loop {
            let error = match str::from_utf8(rest) {
                Ok(text) => return emit(text),
                Err(error) => error,
            };
            let (valid, invalid) = rest.split_at(error.valid_up_to());
            emit(str::from_utf8(valid).unwrap_or_default());
            let Some(length) = error.error_len() else { return self.unfinished.extend(invalid) };
            emit(REPLACEMENT);
            rest = &invalid[length..];
        }
    }

    /// The text that the end of the stream adds.
    pub fn finish(&self) -> &'static str {
        if self.unfinished.is_empty() { "" } else { REPLACEMENT }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #[test]
        fn chunking_does_not_change_the_text(
            chunks in vec(vec(select(&b"a\xc3\xa9\xe2\x82\xed\xf0\x9f\xff"[..]), 0..5), 0..8),
        ) {
            let (mut decoder, mut text) = (Decoder::default(), String::new());
            for chunk in &chunks {
                decoder.push(chunk, |piece| text.push_str(piece));
            }
            prop_assert_eq!(text + decoder.finish(), String::from_utf8_lossy(&chunks.concat()).into_owned());
        }
    }
}
