//! Turns the searcher's matches and context into rows, and stops it once a match beyond the limit is known.

use std::io;

use grep_searcher::{Searcher, Sink, SinkContext, SinkMatch};

use crate::tools::javascript;
use crate::tools::listing::{Listing, Wording};

/// In UTF-16 code units.
const MAX_LINE_LENGTH: usize = 500;
const WORDING: Wording = Wording {
    nothing: "No matches found",
    items: "matches",
    advice: ", or refine pattern",
    limit_field: "matchLimitReached",
};

pub struct Rows {
    listing: Listing,
    context_lines: u64,
    shortened_a_line: bool,
}

impl Rows {
    pub fn new(limit: usize, context_lines: usize) -> Self {
        Self { listing: Listing::new(&WORDING, limit), context_lines: context_lines as u64, shortened_a_line: false }
    }

    pub fn overflowed(&self) -> bool {
        self.listing.overflowed()
    }

    /// Takes the lines of one file. Most files have none, so their label is made on demand.
    pub fn sink<'a>(&'a mut self, make_label: &'a dyn Fn() -> String) -> impl Sink<Error = io::Error> + 'a {
        FileRows { rows: self, make_label, label: None, context_end: 0 }
    }

    pub fn into_listing(mut self) -> Listing {
        if self.shortened_a_line {
            let notice = format!("Some lines truncated to {MAX_LINE_LENGTH} chars. Use read tool to see full lines");
            self.listing.add_notice(notice, Some("linesTruncated"));
        }
        self.listing
    }
}

struct FileRows<'a> {
    rows: &'a mut Rows,
    make_label: &'a dyn Fn() -> String,
    label: Option<String>,
    /// The last line of the context that follows this file's latest admitted match.
    context_end: u64,
}

impl FileRows<'_> {
    /// Says whether the search should go on.
    fn take(&mut self, number: u64, line: &[u8], is_match: bool) -> bool {
        let had_room = !self.rows.listing.is_full();
        if is_match && self.rows.listing.admit() {
            self.context_end = number.saturating_add(self.rows.context_lines);
            self.push(number, line, ":");
        } else if had_room || number <= self.context_end {
            self.push(number, line, "-");
        }
        !self.rows.overflowed() || number < self.context_end
    }

    fn push(&mut self, number: u64, line: &[u8], separator: &str) {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        // No code unit takes more than three bytes, so this holds all that is shown and a little more.
        let text = String::from_utf8_lossy(&line[..line.len().min(4 * MAX_LINE_LENGTH)]);
        let shown = javascript::first_units(&text, MAX_LINE_LENGTH);
        let shortened = shown.len() < text.len();
        self.rows.shortened_a_line |= shortened;
        let label = self.label.get_or_insert_with(self.make_label);
        let mark = if shortened { "... [truncated]" } else { "" };
        self.rows.listing.push_row(&[label, separator, &number.to_string(), separator, " ", shown, mark]);
    }
}

impl Sink for FileRows<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, line: &SinkMatch) -> io::Result<bool> {
        Ok(self.take(line.line_number().unwrap_or_default(), line.bytes(), true))
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext) -> io::Result<bool> {
        Ok(self.take(line.line_number().unwrap_or_default(), line.bytes(), false))
    }
}
