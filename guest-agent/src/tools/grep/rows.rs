//! Turns the searcher's matches and context into rows, and stops it once there are more matches than the limit.

use std::io;

use grep_searcher::{Searcher, Sink, SinkContext, SinkMatch};

use crate::tools::javascript;
use crate::tools::listing::{Listing, ListingText};

/// The length at which a line is truncated, in UTF-16 code units.
const MAX_LINE_LENGTH: usize = 500;
const LISTING_TEXT: ListingText = ListingText {
    when_empty: "No matches found",
    items: "matches",
    advice: ", or refine pattern",
    limit_details_key: "matchLimitReached",
};

/// The rows of all files in one search.
pub struct MatchRows {
    listing: Listing,
    context_lines: u64,
    truncated_a_line: bool,
}

impl MatchRows {
    pub fn new(limit: usize, context_lines: usize) -> Self {
        Self {
            listing: Listing::new(&LISTING_TEXT, limit),
            context_lines: context_lines as u64,
            truncated_a_line: false,
        }
    }

    /// Whether there are more matches than the limit.
    pub fn exceeded_limit(&self) -> bool {
        self.listing.exceeded_limit()
    }

    /// Returns a sink for the lines of one file. Most files have no match, so `make_label` is called only when needed.
    pub fn sink<'a>(&'a mut self, make_label: &'a dyn Fn() -> String) -> impl Sink<Error = io::Error> + 'a {
        FileSink { rows: self, make_label, label: None, context_end: 0 }
    }

    /// Returns the rows, with a notice if any line was truncated.
    pub fn into_listing(mut self) -> Listing {
        if self.truncated_a_line {
            let notice = format!("Some lines truncated to {MAX_LINE_LENGTH} chars. Use read tool to see full lines");
            self.listing.add_notice(notice, Some("linesTruncated"));
        }
        self.listing
    }
}

/// Adds the matches and context lines of one file to the rows.
struct FileSink<'a> {
    rows: &'a mut MatchRows,
    make_label: &'a dyn Fn() -> String,
    label: Option<String>,
    /// The number of the last context line after this file's latest match that was within the limit.
    context_end: u64,
}

/// Why the searcher reported a line.
#[derive(Clone, Copy, PartialEq)]
enum LineKind {
    Match,
    Context,
}

impl FileSink<'_> {
    /// Adds a line if it should be shown, and returns whether the search should continue.
    ///
    /// A match beyond the limit is shown as context if it is within the context of the last match that was counted.
    fn add_line(&mut self, number: u64, line: &[u8], kind: LineKind) -> bool {
        let had_room = !self.rows.listing.is_full();
        if kind == LineKind::Match && self.rows.listing.count_item() {
            self.context_end = number.saturating_add(self.rows.context_lines);
            self.push_row(number, line, ":");
        } else if had_room || number <= self.context_end {
            self.push_row(number, line, "-");
        }
        !self.rows.exceeded_limit() || number < self.context_end
    }

    /// Adds a row such as `a.rs:7: text`. The separator is `:` for a match and `-` for context.
    fn push_row(&mut self, number: u64, line: &[u8], separator: &str) {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        // A UTF-16 code unit takes at most three bytes of UTF-8, so this prefix is always longer than
        // the part that is shown.
        let text = String::from_utf8_lossy(&line[..line.len().min(4 * MAX_LINE_LENGTH)]);
        let shown = javascript::truncate_utf16(&text, MAX_LINE_LENGTH);
        let is_truncated = shown.len() < text.len();
        self.rows.truncated_a_line |= is_truncated;
        let label = self.label.get_or_insert_with(self.make_label);
        let mark = if is_truncated { "... [truncated]" } else { "" };
        self.rows.listing.push_row(&[label, separator, &number.to_string(), separator, " ", shown, mark]);
    }
}

impl Sink for FileSink<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, line: &SinkMatch) -> io::Result<bool> {
        Ok(self.add_line(line.line_number().unwrap_or_default(), line.bytes(), LineKind::Match))
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext) -> io::Result<bool> {
        Ok(self.add_line(line.line_number().unwrap_or_default(), line.bytes(), LineKind::Context))
    }
}
