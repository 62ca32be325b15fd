//! Compares and combines texts line by line. A text is any bytes without a NUL, in any encoding.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp};

/// How long to search for the shortest diff of two texts. After that the diff is correct, but longer than necessary.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
/// The most lines times differing lines of two texts that are combined. That product bounds the work, for which
/// `diffy` has no timeout.
const MAX_WORK: usize = 4_000_000_000;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub fn is_text(content: &[u8]) -> bool {
    !content.contains(&0)
}

/// Splits a text after each line feed.
pub fn split(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

pub fn diff(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    similar::capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(Instant::now() + DIFF_TIMEOUT))
}

/// How an editor has saved a text. It is merged apart from the lines, since a change of it touches lines that nobody has
/// edited.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Style {
    has_byte_order_mark: bool,
    /// Whether every line feed follows a carriage return, and there is one.
    has_crlf: bool,
    lacks_final_newline: bool,
}

impl Style {
    fn of(text: &[u8]) -> Self {
        let mut ended = text.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n")).peekable();
        Self {
            has_byte_order_mark: text.starts_with(BYTE_ORDER_MARK),
            has_crlf: ended.peek().is_some() && ended.all(|line| line.ends_with(b"\r\n")),
            lacks_final_newline: !text.is_empty() && !text.ends_with(b"\n"),
        }
    }

    fn merge(base: Self, ours: Self, theirs: Self) -> Self {
        let pick = |field: fn(Self) -> bool| if field(ours) == field(base) { field(theirs) } else { field(ours) };
        Self {
            has_byte_order_mark: pick(|style| style.has_byte_order_mark),
            has_crlf: pick(|style| style.has_crlf),
            lacks_final_newline: pick(|style| style.lacks_final_newline),
        }
    }

    /// Gives this style to a text from [`without_style`].
    fn apply(self, plain: &[u8]) -> Vec<u8> {
        let mut text = if self.has_byte_order_mark { BYTE_ORDER_MARK.to_vec() } else { Vec::new() };
        let plain = plain.strip_suffix(b"\n").filter(|_| self.lacks_final_newline).unwrap_or(plain);
        for byte in plain {
            if *byte == b'\n' && self.has_crlf {
                text.push(b'\r');
            }
            text.push(*byte);
        }
        text
    }
}

/// Returns `text` without a byte order mark, and with a bare line feed after each line. Mixed line endings stay.
fn without_style(text: &[u8]) -> Cow<'_, [u8]> {
    let style = Style::of(text);
    let mut plain = Cow::from(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text));
    if style.has_crlf {
        let is_kept = |index: &usize| !plain[*index..].starts_with(b"\r\n");
        plain = (0..plain.len()).filter(is_kept).map(|index| plain[index]).collect();
    }
    if style.lacks_final_newline {
        plain.to_mut().push(b'\n');
    }
    plain
}

/// Returns how many lines must be added and removed to turn one text into the other. Binary contents are either equal or
/// as far apart as can be.
pub fn distance(one: &[u8], other: &[u8]) -> usize {
    if one == other {
        return 0;
    }
    if !is_text(one) || !is_text(other) {
        return usize::MAX;
    }
    let (one, other) = (without_style(one), without_style(other));
    let operations = diff(&split(&one), &split(&other));
    let changes = operations.iter().filter(|operation| !matches!(operation, DiffOp::Equal { .. }));
    // Texts that differ only in style are not equal.
    changes.map(|change| change.old_range().len() + change.new_range().len()).sum::<usize>().max(1)
}

/// Why two texts cannot be combined.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clash {
    Binary,
    SameLines,
    TooDifferent,
}

/// Returns `base` with the changes of both `ours` and `theirs`.
pub fn combine(base: &[u8], ours: &[u8], theirs: &[u8]) -> Result<Vec<u8>, Clash> {
    let texts = [base, ours, theirs];
    if !texts.into_iter().all(is_text) {
        return Err(Clash::Binary);
    }
    let work = |side: &[u8]| {
        let lines = base.iter().chain(side).filter(|byte| **byte == b'\n').count();
        // Short texts need no closer look.
        if lines.saturating_mul(lines) <= MAX_WORK { 0 } else { lines.saturating_mul(distance(base, side)) }
    };
    if work(ours) > MAX_WORK || work(theirs) > MAX_WORK {
        return Err(Clash::TooDifferent);
    }
    let style = Style::merge(Style::of(base), Style::of(ours), Style::of(theirs));
    let [plain_base, plain_ours, plain_theirs] = texts.map(without_style);
    match diffy::merge_bytes(&plain_base, &plain_ours, &plain_theirs) {
        // If a side has mixed line endings, its carriage returns are still there and must not be doubled.
        Ok(plain) if !(style.has_crlf && plain.windows(2).any(|pair| pair == b"\r\n")) => Ok(style.apply(&plain)),
        // This is for a side that has added a line with another ending than the rest.
        _ if texts.into_iter().any(|text| Style::of(text).has_crlf) => {
            diffy::merge_bytes(base, ours, theirs).map_err(|_| Clash::SameLines)
        }
        _ => Err(Clash::SameLines),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_combines(base: &[u8], ours: &[u8], theirs: &[u8], expected: &[u8]) {
        assert_eq!(
            combine(base, ours, theirs).unwrap().escape_ascii().to_string(),
            expected.escape_ascii().to_string()
        );
        assert_eq!(combine(base, theirs, ours).unwrap(), expected);
    }

    #[test]
    fn changes_in_different_places_are_combined() {
        assert_combines(b"a\nb\nc\n", b"A\nb\nc\n", b"a\nb\nC\nd\n", b"A\nb\nC\nd\n");
    }

    #[test]
    fn changes_to_one_line_clash() {
        assert_eq!(combine(b"a\nb\n", b"a\nB\n", b"a\nb2\n"), Err(Clash::SameLines));
    }

    #[test]
    fn binary_contents_clash() {
        assert_eq!(combine(b"a\n\0\nc\n", b"A\n\0\nc\n", b"a\n\0\nC\n"), Err(Clash::Binary));
    }

    #[test]
    fn the_way_a_file_is_saved_survives() {
        assert_combines(b"a\r\nb\r\nc", b"A\r\nb\r\nc", b"a\r\nb\r\nC", b"A\r\nb\r\nC");
        assert_combines(b"a\r\nb\nc\r\n", b"A\r\nb\nc\r\n", b"a\r\nb\nC\r\n", b"A\r\nb\nC\r\n");
        assert_combines(b"\xe9\nb\nc\n", b"\xe9\xe8\nb\nc\n", b"\xe9\nb\n\xff\n", b"\xe9\xe8\nb\n\xff\n");
        let marked = |text: &[u8]| [BYTE_ORDER_MARK, text].concat();
        assert_combines(&marked(b"a\nb\nc\n"), &marked(b"A\nb\nc\n"), &marked(b"a\nb\nC\n"), &marked(b"A\nb\nC\n"));
    }

    #[test]
    fn saving_a_file_another_way_is_no_conflict() {
        assert_combines(b"a\nb\nc\n", b"\xef\xbb\xbfa\r\nb\r\nc", b"A\nb\nC\n", b"\xef\xbb\xbfA\r\nb\r\nC");
    }

    #[test]
    fn a_line_with_another_ending_can_be_added_to_a_crlf_file() {
        assert_combines(b"a\r\nb\r\nc\r\n", b"A\r\nb\r\nc\r\n", b"a\r\nb\r\nc\r\nd\n", b"A\r\nb\r\nc\r\nd\n");
    }
}
