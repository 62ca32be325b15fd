//! Decodes UTF-8 lossily from a stream whose chunks may end inside a character.

/// The character that replaces each invalid sequence.
pub const REPLACEMENT: &str = "\u{fffd}";
pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// A streaming decoder. It gives the same text as `String::from_utf8_lossy` would for all the chunks joined.
#[derive(Debug, Default)]
pub struct Utf8Decoder {
    /// The first bytes of a character that the last chunk did not complete.
    unfinished: Vec<u8>,
}

impl Utf8Decoder {
    /// Decodes `bytes` and passes the text to `emit`, in any number of pieces.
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
                Ok(text) => {
                    emit(text);
                    return;
                }
                Err(error) => error,
            };
            let (valid, invalid) = rest.split_at(error.valid_up_to());
            emit(str::from_utf8(valid).unwrap_or_default());
            let Some(length) = error.error_len() else {
                self.unfinished.extend(invalid);
                return;
            };
            emit(REPLACEMENT);
            rest = &invalid[length..];
        }
    }

    /// Returns the text to add at the end of the stream, which is a replacement character if it ends
    /// inside a character.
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
            let mut decoder = Utf8Decoder::default();
            let mut text = String::new();
            for chunk in &chunks {
                decoder.push(chunk, |piece| text.push_str(piece));
            }
            prop_assert_eq!(text + decoder.finish(), String::from_utf8_lossy(&chunks.concat()).into_owned());
        }
    }
}
