//! Truncates text of any length to the limits on a tool's result, in bounded memory.

use serde::Serialize;

use super::javascript;

/// The most lines that `read` and `bash` show.
pub const MAX_LINES: usize = 2000;
/// The most bytes that a tool shows, not counting its notices.
pub const MAX_BYTES: usize = 50 * KIB;
pub const MIB: usize = KIB * KIB;
const KIB: usize = 1024;

/// Formats a size as Pi's notices do, with one decimal and halves rounded up.
pub fn format_size(bytes: usize) -> String {
    let (unit, name) = match bytes {
        ..KIB => return format!("{bytes}B"),
        KIB..MIB => (KIB, "KB"),
        _ => (MIB, "MB"),
    };
    let tenths = bytes.saturating_mul(10).saturating_add(unit / 2) / unit;
    format!("{}.{}{name}", tenths / 10, tenths % 10)
}

pub fn count_newlines(text: impl AsRef<[u8]>) -> usize {
    memchr::memchr_iter(b'\n', text.as_ref()).count()
}

/// The limit at which a text was truncated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    Lines,
    Bytes,
}

/// The part of a text that is shown, and how much was left out. It is serialised as Pi's `details.truncation`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Truncation {
    pub content: String,
    pub truncated: bool,
    pub truncated_by: Option<Limit>,
    pub total_lines: usize,
    pub total_bytes: usize,
    pub output_lines: usize,
    pub output_bytes: usize,
    /// Whether `content` starts in the middle of a line. Only [`TailBuffer`] sets this.
    pub last_line_partial: bool,
    /// Whether the first line alone is too long, so that `content` is empty. Only [`HeadBuffer`] sets this.
    pub first_line_exceeds_limit: bool,
    max_lines: usize,
    max_bytes: usize,
}

impl Truncation {
    fn new(content: &str, output_lines: usize, limit: Option<Limit>, totals: &TextSize, max_lines: usize) -> Self {
        Self {
            content: content.to_owned(),
            truncated: limit.is_some(),
            truncated_by: limit,
            total_lines: totals.lines(),
            total_bytes: totals.bytes,
            output_lines,
            output_bytes: content.len(),
            last_line_partial: false,
            first_line_exceeds_limit: false,
            max_lines,
            max_bytes: MAX_BYTES,
        }
    }
}

/// Counts the bytes and lines of a text that arrives in pieces.
#[derive(Debug, Default)]
struct TextSize {
    bytes: usize,
    newlines: usize,
    bytes_after_last_newline: usize,
}

impl TextSize {
    fn add(&mut self, text: &str) {
        self.bytes += text.len();
        self.newlines += count_newlines(text);
        self.bytes_after_last_newline = match text.rsplit_once('\n') {
            Some((_, rest)) => rest.len(),
            None => self.bytes_after_last_newline + text.len(),
        };
    }

    fn lines(&self) -> usize {
        self.newlines + usize::from(self.bytes_after_last_newline > 0)
    }

    fn fits(&self, max_lines: usize) -> bool {
        self.bytes <= MAX_BYTES && self.lines() <= max_lines
    }
}

/// Keeps the start of a text that arrives in pieces, and measures all of it.
#[derive(Debug, Default)]
pub struct HeadBuffer {
    kept: String,
    totals: TextSize,
    first_line_bytes: usize,
}

impl HeadBuffer {
    /// The two extra bytes show whether a line crosses the limit, or ends exactly at it and is followed by another.
    const KEPT_BYTES: usize = MAX_BYTES + 2;

    pub fn push(&mut self, text: &str) {
        if self.totals.newlines == 0 {
            self.first_line_bytes += text.find('\n').unwrap_or(text.len());
        }
        let room = Self::KEPT_BYTES.saturating_sub(self.kept.len());
        self.kept.push_str(&text[..text.ceil_char_boundary(room)]);
        self.totals.add(text);
    }

    pub fn first_line_bytes(&self) -> usize {
        self.first_line_bytes
    }

    /// Returns as many whole lines from the start as fit within the limits.
    pub fn truncate(&self, max_lines: usize) -> Truncation {
        if self.totals.fits(max_lines) {
            return Truncation::new(&self.kept, self.totals.lines(), None, &self.totals, max_lines);
        }
        let mut lines = 0;
        let mut end = 0;
        let mut limit = Limit::Lines;
        for line in self.kept.split_terminator('\n').take(max_lines) {
            let line_end = end + usize::from(lines > 0) + line.len();
            if line_end > MAX_BYTES {
                limit = Limit::Bytes;
                break;
            }
            lines += 1;
            end = line_end;
        }
        Truncation {
            first_line_exceeds_limit: lines == 0,
            ..Truncation::new(&self.kept[..end], lines, Some(limit), &self.totals, max_lines)
        }
    }
}

/// Keeps the end of a text that arrives in pieces, and measures all of it.
#[derive(Debug, Default)]
pub struct TailBuffer {
    kept: String,
    /// Whether the start of the first line in `kept` has been dropped.
    starts_inside_line: bool,
    totals: TextSize,
}

impl TailBuffer {
    /// How much is kept when the buffer is trimmed, which happens once it has grown to twice this size.
    const KEPT_BYTES: usize = 2 * MAX_BYTES;

    pub fn push(&mut self, text: &str) {
        self.totals.add(text);
        self.kept.push_str(text);
        if self.kept.len() > 2 * Self::KEPT_BYTES {
            let start = self.kept.ceil_char_boundary(self.kept.len() - Self::KEPT_BYTES);
            self.starts_inside_line = !self.kept[..start].ends_with('\n');
            self.kept.drain(..start);
        }
    }

    pub fn exceeds_limits(&self) -> bool {
        !self.totals.fits(MAX_LINES)
    }

    pub fn bytes_after_last_newline(&self) -> usize {
        self.totals.bytes_after_last_newline
    }

    /// Returns as many whole lines from the end as fit within the limits.
    ///
    /// Part of a line is included only if the result would otherwise be empty or all whitespace.
    pub fn truncate(&self) -> Truncation {
        let text = match self.kept.split_once('\n') {
            Some((_, whole_lines)) if self.starts_inside_line && !is_blank(whole_lines) => whole_lines,
            _ => &self.kept,
        };
        let mut kept_totals = TextSize::default();
        kept_totals.add(text);
        if kept_totals.fits(MAX_LINES) {
            let limit = self.exceeds_limits().then_some(Limit::Bytes);
            return Truncation::new(text, kept_totals.lines(), limit, &self.totals, MAX_LINES);
        }

        let text = text.strip_suffix('\n').unwrap_or(text);
        let earliest_start = text.len().saturating_sub(MAX_BYTES);
        let mut lines = 0;
        let mut start = text.len();
        let mut limit = Limit::Lines;
        let mut partial = false;
        for line in text.rsplit('\n').take(MAX_LINES) {
            let line_end = start - usize::from(lines > 0);
            if line_end - line.len() < earliest_start {
                partial = lines == 0 || (line_end > earliest_start && !is_blank(line) && is_blank(&text[start..]));
                if partial {
                    lines += 1;
                    start = text.ceil_char_boundary(earliest_start);
                }
                limit = if lines < MAX_LINES { Limit::Bytes } else { Limit::Lines };
                break;
            }
            lines += 1;
            start = line_end - line.len();
        }
        Truncation {
            last_line_partial: partial,
            ..Truncation::new(&text[start..], lines, Some(limit), &self.totals, MAX_LINES)
        }
    }
}

fn is_blank(text: &str) -> bool {
    text.chars().all(javascript::is_whitespace)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    #[test]
    fn sizes_round_halves_up() {
        let sizes = [1023, 1280, MAX_BYTES + 256, MIB - 1, MIB].map(format_size);
        assert_eq!(sizes, ["1023B", "1.3KB", "50.3KB", "1024.0KB", "1.0MB"]);
    }

    #[test]
    fn a_line_that_ends_at_the_limit_is_shown() {
        let mut head = HeadBuffer::default();
        head.push(&format!("{}\nnext", "x".repeat(MAX_BYTES)));
        let truncation = head.truncate(MAX_LINES);
        assert_eq!(
            (truncation.output_bytes, truncation.truncated_by, truncation.total_lines),
            (MAX_BYTES, Some(Limit::Bytes), 2)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]
        #[test]
        fn both_ends_stay_within_the_limits(
            runs in vec((select(&["\n", "é", "🌍 ", "line\n"][..]), 0..30_000usize), 0..6),
        ) {
            let mut head = HeadBuffer::default();
            let mut tail = TailBuffer::default();
            let mut text = String::new();
            for piece in runs.iter().map(|(unit, count)| unit.repeat(*count)) {
                head.push(&piece);
                tail.push(&piece);
                text.push_str(&piece);
            }
            let first = head.truncate(MAX_LINES);
            let last = tail.truncate();
            prop_assert!(text.starts_with(&first.content));
            prop_assert!(text.trim_end_matches('\n').ends_with(last.content.trim_end_matches('\n')));
            for kept in [first, last] {
                prop_assert!(kept.output_bytes <= MAX_BYTES && kept.output_lines <= MAX_LINES);
                prop_assert_eq!((kept.total_bytes, kept.total_lines), (text.len(), text.lines().count()));
                prop_assert_eq!(kept.truncated, kept.content != text);
            }
        }
    }
}
