//! Takes secrets out of a WebSocket's messages from the host. It follows the frames, so that no message is held back.

use crate::secrets::scrubber::Scrubber;

pub struct Messages {
    scrubber: Scrubber,
    /// As much of the next frame's header as has arrived.
    header: Vec<u8>,
    payload_left: u64,
    /// Whether the frame in hand ends a message.
    is_final: bool,
}

impl Messages {
    pub fn new(scrubber: Scrubber) -> Self {
        Self { scrubber, header: Vec::new(), payload_left: 0, is_final: true }
    }

    /// Takes the next bytes, and returns those that are safe to pass on.
    pub fn push(&mut self, mut bytes: &[u8]) -> Vec<u8> {
        let mut passed = Vec::with_capacity(bytes.len());
        while let Some((first, rest)) = bytes.split_first() {
            if self.payload_left == 0 {
                passed.push(*first);
                self.header.push(*first);
                if let Some(length) = payload_length(&self.header) {
                    (self.payload_left, self.is_final) = (length, self.header[0] & 0x80 != 0);
                    self.header.clear();
                }
                bytes = rest;
                continue;
            }
            let payload;
            (payload, bytes) = bytes.split_at(bytes.len().min(self.payload_left.try_into().unwrap_or(usize::MAX)));
            self.payload_left -= payload.len() as u64;
            passed.extend(self.scrubber.push(payload));
            if self.payload_left == 0 {
                passed.extend(self.scrubber.release());
                if self.is_final {
                    self.scrubber.start_afresh();
                }
            }
        }
        passed
    }
}

/// `None` until the header is whole. A server masks nothing.
fn payload_length(header: &[u8]) -> Option<u64> {
    match (header.get(1)? & 0x7f, &header[2..]) {
        (126, extended) => Some(u16::from_be_bytes(extended.try_into().ok()?).into()),
        (127, extended) => Some(u64::from_be_bytes(extended.try_into().ok()?)),
        (length, _) => Some(length.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secrets::scrubber::Pair;

    #[test]
    fn a_message_is_scrubbed_and_never_waits_for_the_next() {
        let frames = |word: &[u8]| [b"\x81\x7e\x00\x82", &[b'.'; 124][..], word, b"\x81\x05secre\x81\x01t"].concat();
        for size in [1, 3, 500] {
            let mut messages =
                Messages::new(Scrubber::new(vec![Pair { real: b"secret".into(), fake: b"public".into() }]));
            let passed: Vec<_> = frames(b"secret").chunks(size).flat_map(|chunk| messages.push(chunk)).collect();
            assert_eq!(passed, frames(b"public"));
        }
    }
}
