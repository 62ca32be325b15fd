//! Describes an edit as replacements of byte ranges, and applies them.

use std::ops::Range;

/// New text for a byte range of some other text. A list of splices is always in order, and they do not overlap.
#[derive(Debug, Clone)]
pub struct Splice {
    pub range: Range<usize>,
    pub text: String,
}

/// Returns the part `within` of `text` with the `splices` applied. All of them must be inside that part.
pub fn apply_splices(text: &str, within: Range<usize>, splices: &[Splice]) -> String {
    let inserted_bytes: usize = splices.iter().map(|splice| splice.text.len()).sum();
    let mut result = String::with_capacity(within.len() + inserted_bytes);
    let mut position = within.start;
    for splice in splices {
        result.extend([&text[position..splice.range.start], &splice.text]);
        position = splice.range.end;
    }
    result + &text[position..within.end]
}

/// Widens `range` to the whole lines that it touches, with their line breaks. An empty range touches the line it is in.
pub fn whole_lines(text: &str, range: &Range<usize>) -> Range<usize> {
    let bytes = text.as_bytes();
    let last_byte = range.end.saturating_sub(1).max(range.start);
    let start = memchr::memrchr(b'\n', &bytes[..range.start]).map_or(0, |newline| newline + 1);
    let end = memchr::memchr(b'\n', &bytes[last_byte..]).map_or(text.len(), |newline| last_byte + newline + 1);
    start..end
}
