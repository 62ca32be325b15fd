//! Builds the `details` of an edit: a numbered diff for display, a unified patch, and the first changed line.

use std::ops::Range;

use serde_json::{Value, json};

use super::myers::{Change, align};
use super::splice::{Splice, apply_splices, whole_lines};
use crate::tools::context::ToolContext;
use crate::tools::error::ToolError;
use crate::tools::truncation::count_newlines;

/// How many unchanged lines are shown before and after a change.
const CONTEXT_LINES: usize = 4;
/// How many lines on either side of a splice are compared. This affects how runs of equal lines align,
/// so it must be the same as in Pi.
const MARGIN_LINES: usize = 32;

/// A line of the diff, with the number that it has, or would have, in the old and in the new text.
struct DiffLine<'a> {
    change: Change,
    text: &'a str,
    old_number: usize,
    new_number: usize,
}

impl DiffLine<'_> {
    fn sign(&self) -> &'static str {
        match self.change {
            Change::Kept => " ",
            Change::Removed => "-",
            Change::Added => "+",
        }
    }
}

/// Returns the `details` for the `splices` that turn `old` into `new`. Only the regions around them are compared.
pub fn details(
    context: &ToolContext,
    path: &str,
    old: &str,
    new: &str,
    splices: &[Splice],
) -> Result<Value, ToolError> {
    let mut writer = DiffWriter {
        number_width: (count_newlines(old).max(count_newlines(new)) + 1).to_string().len(),
        display: String::new(),
        ends_with_gap: false,
        patch: format!("--- {path}\n+++ {path}\n"),
        first_changed_line: None,
    };
    let mut position = 0;
    let mut old_number = 1;
    let mut new_number = 1;
    for (region, members) in regions(old, splices) {
        let skipped = count_newlines(&old[position..region.start]);
        position = region.end;
        old_number += skipped;
        new_number += skipped;
        let edited = apply_splices(old, region.clone(), &splices[members]);
        let [before, after] = [&old[region], &edited].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
        let aligned = align(context, &before, &after)?;
        let mut lines = Vec::with_capacity(aligned.len());
        for (change, text) in aligned {
            lines.push(DiffLine { change, text, old_number, new_number });
            old_number += usize::from(change != Change::Added);
            new_number += usize::from(change != Change::Removed);
        }
        writer.add_region(&lines);
    }
    // The display diff has no final newline.
    writer.display.pop();
    Ok(json!({ "diff": writer.display, "patch": writer.patch, "firstChangedLine": writer.first_changed_line }))
}

/// Returns the byte ranges of `old` to compare, each with the indices of the splices in it.
fn regions(old: &str, splices: &[Splice]) -> Vec<(Range<usize>, Range<usize>)> {
    merge_touching(splices.iter().map(|splice| {
        let lines = whole_lines(old, &splice.range);
        let before: usize = old[..lines.start].split_inclusive('\n').rev().take(MARGIN_LINES).map(str::len).sum();
        let after: usize = old[lines.end..].split_inclusive('\n').take(MARGIN_LINES).map(str::len).sum();
        lines.start - before..lines.end + after
    }))
}

/// Joins ascending ranges that overlap or meet. Each result comes with the indices of the ranges that went into it.
fn merge_touching(ranges: impl Iterator<Item = Range<usize>>) -> Vec<(Range<usize>, Range<usize>)> {
    let mut merged: Vec<(Range<usize>, Range<usize>)> = Vec::new();
    for (index, range) in ranges.enumerate() {
        match merged.last_mut() {
            Some((last, members)) if range.start <= last.end => {
                last.end = range.end;
                members.end = index + 1;
            }
            _ => merged.push((range, index..index + 1)),
        }
    }
    merged
}

/// Writes the display diff and the patch together.
struct DiffWriter {
    /// The width of the column of line numbers in `display`.
    number_width: usize,
    display: String,
    /// Whether `display` ends with a `...` line, which must not be repeated.
    ends_with_gap: bool,
    patch: String,
    first_changed_line: Option<usize>,
}

impl DiffWriter {
    /// Splits the lines of one region into hunks, and writes each in both formats.
    fn add_region(&mut self, lines: &[DiffLine]) {
        let changed = lines.iter().enumerate().filter(|(_, line)| line.change != Change::Kept);
        let hunks = merge_touching(
            changed.map(|(index, _)| index.saturating_sub(CONTEXT_LINES)..lines.len().min(index + 1 + CONTEXT_LINES)),
        );
        for (hunk, _) in hunks {
            if hunk.start > 0 {
                self.write_display_gap();
            }
            self.write_display_hunk(&lines[hunk.clone()]);
            self.write_patch_hunk(&lines[hunk.clone()]);
            if hunk.end < lines.len() {
                self.write_display_gap();
            }
        }
    }

    fn write_display_gap(&mut self) {
        if !self.ends_with_gap {
            self.display.extend([&" ".repeat(self.number_width + 1), " ...\n"]);
        }
        self.ends_with_gap = true;
    }

    fn write_display_hunk(&mut self, lines: &[DiffLine]) {
        for line in lines {
            if line.change != Change::Kept {
                self.first_changed_line.get_or_insert(line.new_number);
            }
            let number = if line.change == Change::Added { line.new_number } else { line.old_number };
            let number = format!("{number:>width$}", width = self.number_width);
            self.display.extend([line.sign(), &number, " ", line.text.trim_end_matches('\n'), "\n"]);
        }
        self.ends_with_gap = false;
    }

    fn write_patch_hunk(&mut self, lines: &[DiffLine]) {
        let Some(first) = lines.first() else { return };
        let span = |start: usize, absent: Change| match lines.iter().filter(|line| line.change != absent).count() {
            // For an empty range, the unified format gives the number of the line before it.
            0 => format!("{},0", start - 1),
            length => format!("{start},{length}"),
        };
        let old = span(first.old_number, Change::Added);
        let new = span(first.new_number, Change::Removed);
        self.patch.push_str(&format!("@@ -{old} +{new} @@\n"));
        for line in lines {
            let remark = if line.text.ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
            self.patch.extend([line.sign(), line.text, remark]);
        }
    }
}
