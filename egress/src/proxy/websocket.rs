//! Scrubs secrets from the messages that a WebSocket server sends.
//!
//! It parses the frames, so that it knows where a message ends and never holds one back while waiting for the next.

use crate::secrets::scrubber::Scrubber;

/// The FIN bit in the first byte of a frame header.
const FIN: u8 = 0x80;

/// Scrubs the payloads in a server's stream of frames, and leaves their headers as they are.
pub struct WebSocketScrubber {
    scrubber: Scrubber,
    /// The part of the next frame's header that has arrived.
    header: Vec<u8>,
    /// How many bytes of the current frame's payload have yet to arrive.
    payload_left: u64,
    /// Whether the current frame ends a message.
    is_final: bool,
}

impl WebSocketScrubber {
    pub fn new(scrubber: Scrubber) -> Self {
        Self { scrubber, header: Vec::new(), payload_left: 0, is_final: true }
    }

    /// Takes the next bytes, and returns those that are safe to pass on.
    pub fn push(&mut self, mut bytes: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(bytes.len());
        while let Some((first, rest)) = bytes.split_first() {
            if self.payload_left == 0 {
                output.push(*first);
                self.header.push(*first);
                if let Some(length) = payload_length(&self.header) {
                    self.payload_left = length;
                    self.is_final = self.header[0] & FIN != 0;
                    self.header.clear();
                }
                bytes = rest;
                continue;
            }
            let payload_left = usize::try_from(self.payload_left).unwrap_or(usize::MAX);
            let (payload, rest) = bytes.split_at(bytes.len().min(payload_left));
            bytes = rest;
            self.payload_left -= payload.len() as u64;
            output.extend(self.scrubber.push(payload));
            if self.payload_left == 0 {
                output.extend(self.scrubber.release());
                if self.is_final {
                    self.scrubber.reset();
                }
            }
        }
        output
    }
}

/// Returns the payload length in a frame header, or `None` if the header is incomplete. A server sends no masking key.
fn payload_length(header: &[u8]) -> Option<u64> {
    // The 7-bit lengths 126 and 127 mean that a 16-bit or a 64-bit length follows.
    match (header.get(1)? & 0x7f, &header[2..]) {
        (126, extended) => Some(u16::from_be_bytes(extended.try_into().ok()?).into()),
        (127, extended) => Some(u64::from_be_bytes(extended.try_into().ok()?)),
        (length, _) => Some(length.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secrets::scrubber::Replacement;

    #[test]
    fn a_message_is_scrubbed_and_never_waits_for_the_next() {
        let frames = |word: &[u8]| [b"\x81\x7e\x00\x82", &[b'.'; 124][..], word, b"\x81\x05secre\x81\x01t"].concat();
        for size in [1, 3, 500] {
            let mut scrubber = WebSocketScrubber::new(Scrubber::new(vec![Replacement {
                secret: b"secret".into(),
                placeholder: b"public".into(),
            }]));
            let output: Vec<_> = frames(b"secret").chunks(size).flat_map(|chunk| scrubber.push(chunk)).collect();
            assert_eq!(output, frames(b"public"));
        }
    }
}
