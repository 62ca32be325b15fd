//! The `details` of an edit: a numbered diff for display, a unified patch, and the first changed line.

use std::ops::Range;

use serde_json::{Value, json};

use super::alignment::{Change, align};
use super::{Splice, apply, whole_lines};
use crate::tools::truncation::count_newlines;
use crate::tools::{Context, Failure};

const CONTEXT_LINES: usize = 4;
/// Lines compared on either side of a splice. The number decides how runs of equal lines align, so it is Pi's.
const MARGIN_LINES: usize = 32;

/// A line of either text, and the numbers that it has or would have in both.
struct Row<'a> {
    change: Change,
    line: &'a str,
    old_number: usize,
    new_number: usize,
}

impl Row<'_> {
    fn sign(&self) -> &'static str {
        match self.change {
            Change::Kept => " ",
            Change::Removed => "-",
            Change::Added => "+",
        }
    }
}

pub fn details(context: &Context, path: &str, old: &str, new: &str, splices: &[Splice]) -> Result<Value, Failure> {
    let mut report = Report {
        number_width: (count_newlines(old).max(count_newlines(new)) + 1).to_string().len(),
        display: String::new(),
        ends_with_gap: false,
        patch: format!("--- {path}\n+++ {path}\n"),
        first_changed_line: None,
    };
    let (mut position, mut old_number, mut new_number) = (0, 1, 1);
    for (region, members) in regions(old, splices) {
        let skipped = count_newlines(&old[position..region.start]);
        (position, old_number, new_number) = (region.end, old_number + skipped, new_number + skipped);
        let edited = apply(old, region.clone(), &splices[members]);
        let [before, after] = [&old[region], &edited].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
        let number = |(change, line)| {
            let row = Row { change, line, old_number, new_number };
            old_number += usize::from(change != Change::Added);
            new_number += usize::from(change != Change::Removed);
            row
        };
        report.add_region(&align(context, &before, &after)?.into_iter().map(number).collect::<Vec<_>>());
    }
    report.display.pop();
    Ok(json!({ "diff": report.display, "patch": report.patch, "firstChangedLine": report.first_changed_line }))
}

/// The parts of `old` that are worth comparing, each with the indices of the splices in it.
fn regions(old: &str, splices: &[Splice]) -> Vec<(Range<usize>, Range<usize>)> {
    merge_touching(splices.iter().map(|splice| {
        let lines = whole_lines(old, &splice.range);
        let before: usize = old[..lines.start].split_inclusive('\n').rev().take(MARGIN_LINES).map(str::len).sum();
        let after: usize = old[lines.end..].split_inclusive('\n').take(MARGIN_LINES).map(str::len).sum();
        lines.start - before..lines.end + after
    }))
}

/// Joins ascending ranges that overlap or meet, and tells which of them went into each result.
fn merge_touching(ranges: impl Iterator<Item = Range<usize>>) -> Vec<(Range<usize>, Range<usize>)> {
    let mut merged: Vec<(Range<usize>, Range<usize>)> = Vec::new();
    for (index, range) in ranges.enumerate() {
        match merged.last_mut() {
            Some((last, members)) if range.start <= last.end => (last.end, members.end) = (range.end, index + 1),
            _ => merged.push((range, index..index + 1)),
        }
    }
    merged
}

struct Report {
    number_width: usize,
    display: String,
    ends_with_gap: bool,
    patch: String,
    first_changed_line: Option<usize>,
}

impl Report {
    fn add_region(&mut self, rows: &[Row]) {
        let changed = rows.iter().enumerate().filter(|(_, row)| row.change != Change::Kept);
        let hunks = merge_touching(
            changed.map(|(index, _)| index.saturating_sub(CONTEXT_LINES)..rows.len().min(index + 1 + CONTEXT_LINES)),
        );
        for (hunk, _) in hunks {
            if hunk.start > 0 {
                self.display_gap();
            }
            self.display_hunk(&rows[hunk.clone()]);
            self.patch_hunk(&rows[hunk.clone()]);
            if hunk.end < rows.len() {
                self.display_gap();
            }
        }
    }

    fn display_gap(&mut self) {
        if !self.ends_with_gap {
            self.display.extend([&" ".repeat(self.number_width + 1), " ...\n"]);
        }
        self.ends_with_gap = true;
    }

    fn display_hunk(&mut self, rows: &[Row]) {
        for row in rows {
            if row.change != Change::Kept {
                self.first_changed_line.get_or_insert(row.new_number);
            }
            let number = if row.change == Change::Added { row.new_number } else { row.old_number };
            let number = format!("{number:>width$}", width = self.number_width);
            self.display.extend([row.sign(), &number, " ", row.line.trim_end_matches('\n'), "\n"]);
        }
        self.ends_with_gap = false;
    }

    fn patch_hunk(&mut self, rows: &[Row]) {
        let Some(first) = rows.first() else { return };
        let span = |start: usize, absent: Change| match rows.iter().filter(|row| row.change != absent).count() {
            // The format names the line before an empty span.
            0 => format!("{},0", start - 1),
            length => format!("{start},{length}"),
        };
        let (old, new) = (span(first.old_number, Change::Added), span(first.new_number, Change::Removed));
        self.patch.push_str(&format!("@@ -{old} +{new} @@\n"));
        for row in rows {
            let remark = if row.line.ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
            self.patch.extend([row.sign(), row.line, remark]);
        }
    }
}
