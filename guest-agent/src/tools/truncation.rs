//! The caps on a result, and cutting text of any length down to them in bounded memory.

use serde::Serialize;

use super::javascript;

pub const MAX_LINES: usize = 2000;
pub const MAX_BYTES: usize = 50 * KIB;
pub const MIB: usize = KIB * KIB;
const KIB: usize = 1024;

/// A size as notices give it: one decimal, with halves rounded up.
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cap {
    Lines,
    Bytes,
}

/// What is shown of a text and what is not. It is `details.truncation`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Truncation {
    pub content: String,
    pub truncated: bool,
    pub truncated_by: Option<Cap>,
    pub total_lines: usize,
    pub total_bytes: usize,
    pub output_lines: usize,
    pub output_bytes: usize,
    pub last_line_partial: bool,
    pub first_line_exceeds_limit: bool,
    max_lines: usize,
    max_bytes: usize,
}

impl Truncation {
    fn new(content: &str, output_lines: usize, cap: Option<Cap>, totals: &Totals, max_lines: usize) -> Self {
        Self {
            content: content.to_owned(),
            truncated: cap.is_some(),
            truncated_by: cap,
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

/// The measures of a text that arrives in pieces.
#[derive(Debug, Default)]
struct Totals {
    bytes: usize,
    newlines: usize,
    bytes_after_last_newline: usize,
}

impl Totals {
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

    fn fit(&self, max_lines: usize) -> bool {
        self.bytes <= MAX_BYTES && self.lines() <= max_lines
    }
}

/// Keeps the start of a text.
#[derive(Debug, Default)]
pub struct Head {
    kept: String,
    totals: Totals,
    first_line_bytes: usize,
}

impl Head {
    /// Enough to see that a line crosses the cap, or that another follows one that ends at it.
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

    /// The whole lines that fit under the caps.
    pub fn truncate(&self, max_lines: usize) -> Truncation {
        if self.totals.fit(max_lines) {
            return Truncation::new(&self.kept, self.totals.lines(), None, &self.totals, max_lines);
        }
        let (mut lines, mut end, mut cap) = (0, 0, Cap::Lines);
        for line in self.kept.split_terminator('\n').take(max_lines) {
            let line_end = end + usize::from(lines > 0) + line.len();
            if line_end > MAX_BYTES {
                cap = Cap::Bytes;
                break;
            }
            (lines, end) = (lines + 1, line_end);
        }
        Truncation {
            first_line_exceeds_limit: lines == 0,
            ..Truncation::new(&self.kept[..end], lines, Some(cap), &self.totals, max_lines)
        }
    }
}

/// Keeps the end of a text.
#[derive(Debug, Default)]
pub struct Tail {
    kept: String,
    starts_inside_line: bool,
    totals: Totals,
}

impl Tail {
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

    pub fn exceeds_caps(&self) -> bool {
        !self.totals.fit(MAX_LINES)
    }

    pub fn bytes_after_last_newline(&self) -> usize {
        self.totals.bytes_after_last_newline
    }

    /// The last lines that fit under the caps. Part of a line is shown only where blanks would be all there is.
    pub fn truncate(&self) -> Truncation {
        let text = match self.kept.split_once('\n') {
            Some((_, whole_lines)) if self.starts_inside_line && !is_blank(whole_lines) => whole_lines,
            _ => &self.kept,
        };
        let mut kept_totals = Totals::default();
        kept_totals.add(text);
        if kept_totals.fit(MAX_LINES) {
            let cap = self.exceeds_caps().then_some(Cap::Bytes);
            return Truncation::new(text, kept_totals.lines(), cap, &self.totals, MAX_LINES);
        }

        let text = text.strip_suffix('\n').unwrap_or(text);
        let earliest = text.len().saturating_sub(MAX_BYTES);
        let (mut lines, mut start, mut cap, mut partial) = (0, text.len(), Cap::Lines, false);
        for line in text.rsplit('\n').take(MAX_LINES) {
            let line_end = start - usize::from(lines > 0);
            if line_end - line.len() < earliest {
                partial = lines == 0 || (line_end > earliest && !is_blank(line) && is_blank(&text[start..]));
                if partial {
                    (lines, start) = (lines + 1, text.ceil_char_boundary(earliest));
                }
                cap = if lines < MAX_LINES { Cap::Bytes } else { Cap::Lines };
                break;
            }
            (lines, start) = (lines + 1, line_end - line.len());
        }
        Truncation {
            last_line_partial: partial,
            ..Truncation::new(&text[start..], lines, Some(cap), &self.totals, MAX_LINES)
        }
    }
}

fn is_blank(text: &str) -> bool {
    text.chars().all(javascript::is_space)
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
    fn a_line_that_ends_at_the_cap_is_shown() {
        let mut head = Head::default();
        head.push(&format!("{}\nnext", "x".repeat(MAX_BYTES)));
        let cut = head.truncate(MAX_LINES);
        assert_eq!((cut.output_bytes, cut.truncated_by, cut.total_lines), (MAX_BYTES, Some(Cap::Bytes), 2));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]
        #[test]
        fn both_ends_stay_under_the_caps(
            runs in vec((select(&["\n", "é", "🌍 ", "line\n"][..]), 0..30_000usize), 0..6),
        ) {
            let (mut head, mut tail, mut text) = (Head::default(), Tail::default(), String::new());
            for piece in runs.iter().map(|(unit, count)| unit.repeat(*count)) {
                head.push(&piece);
                tail.push(&piece);
                text.push_str(&piece);
            }
            let (first, last) = (head.truncate(MAX_LINES), tail.truncate());
            prop_assert!(text.starts_with(&first.content));
            prop_assert!(text.trim_end_matches('\n').ends_with(last.content.trim_end_matches('\n')));
            for cut in [first, last] {
                prop_assert!(cut.output_bytes <= MAX_BYTES && cut.output_lines <= MAX_LINES);
                prop_assert_eq!((cut.total_bytes, cut.total_lines), (text.len(), text.lines().count()));
                prop_assert_eq!(cut.truncated, cut.content != text);
            }
        }
    }
}
