//! Makes the remote machine's output safe for the user's terminal. It arrives in pieces, which may end within a character.

use std::io::{self, Write};

use vmtool_base::{terminal, text};

/// Removes the control characters from a stream of text.
#[derive(Default)]
pub struct TextFilter {
    /// The start of a character whose other bytes have yet to come.
    incomplete: Vec<u8>,
}

impl TextFilter {
    /// Returns what can be printed of the stream's next piece.
    pub fn printable(&mut self, piece: &[u8]) -> String {
        let mut bytes = [&self.incomplete, piece].concat();
        let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_incomplete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.incomplete = bytes.split_off(bytes.len() - if is_incomplete { tail.len() } else { 0 });
        text::printable(&String::from_utf8_lossy(&bytes))
    }
}

/// Writes a stream of messages to standard error, without their control characters.
#[derive(Default)]
pub struct ErrorPrinter(TextFilter);

impl ErrorPrinter {
    pub fn print(&mut self, piece: &[u8]) {
        let text = self.0.printable(piece);
        let text = if terminal::is_raw(io::stderr()) { text.replace('\n', "\r\n") } else { text };
        // If standard error cannot be written, there is nowhere to report that.
        io::stderr().write_all(text.as_bytes()).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_does_not_depend_on_where_the_pieces_end() {
        let stream = ["é\u{9b}€".as_bytes(), b"\xff\x1b[2J\n"].concat();
        for size in 1..=stream.len() {
            let mut filter = TextFilter::default();
            assert_eq!(stream.chunks(size).map(|piece| filter.printable(piece)).collect::<String>(), "é€\u{fffd}[2J\n");
        }
    }
}
