//! Finds the single occurrence of each `oldText`.
//!
//! If any of them matches only after fuzzy normalisation, all of them are matched against the fuzzy form of the file.

use std::borrow::Cow;
use std::ops::Range;

use memchr::memmem;
use vmtool_protocol::tool::EditArgs;

use super::fuzzy;
use super::splice::{Splice, apply_splices, whole_lines};
use crate::tools::error::ToolError;
use crate::tools::truncation::count_newlines;

/// Where the edits of one call apply.
pub struct Matches<'a> {
    content: &'a str,
    /// The fuzzy form of `content`, if the matching used it. The ranges in `found` then refer to this text.
    fuzzy_content: Option<String>,
    found: Vec<Splice>,
}

/// Converts each CRLF and each lone CR to LF. The result is borrowed exactly when `text` has no CR.
pub fn with_lf_endings(text: &str) -> Cow<'_, str> {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n").into() } else { text.into() }
}

/// Locates every edit in `content`. Fails if an `oldText` is empty, missing or ambiguous, or if two of them overlap.
pub fn locate<'a>(content: &'a str, args: &EditArgs) -> Result<Matches<'a>, ToolError> {
    if let Some(edit) = args.edits.iter().position(|edit| edit.old_text.is_empty()) {
        return Err(match_error(args, edit, MatchProblem::Empty));
    }
    let old_texts: Vec<_> = args.edits.iter().map(|edit| with_lf_endings(&edit.old_text)).collect();
    let fuzzy_content = fuzzy::normalise(content);
    let is_fuzzy = old_texts
        .iter()
        .any(|old| find_range(content, old).is_none() && find_range(&fuzzy_content, &fuzzy::normalise(old)).is_some());
    let searched = if is_fuzzy { &fuzzy_content } else { content };

    let mut found = Vec::new();
    for (edit, (old, replacement)) in old_texts.iter().zip(&args.edits).enumerate() {
        let fuzzy_old = fuzzy::normalise(old);
        let mut range = find_range(searched, old);
        if range.is_none() && is_fuzzy {
            range = find_range(searched, &fuzzy_old);
        }
        let Some(range) = range else { return Err(match_error(args, edit, MatchProblem::Missing)) };
        // As in Pi, even an exact match must be unique in the fuzzy form.
        let count = count_occurrences(&fuzzy_content, &fuzzy_old);
        if count > 1 {
            return Err(match_error(args, edit, MatchProblem::Ambiguous(count)));
        }
        found.push((edit, Splice { range, text: with_lf_endings(&replacement.new_text).into_owned() }));
    }
    found.sort_by_key(|(_, splice)| splice.range.start);
    for [(first_edit, first), (second_edit, second)] in found.array_windows() {
        if first.range.end > second.range.start {
            return Err(ToolError::Message(format!(
                "edits[{first_edit}] and edits[{second_edit}] overlap in {}. \
                 Merge them into one edit or target disjoint regions.",
                args.path
            )));
        }
    }
    let found = found.into_iter().map(|(_, splice)| splice).collect();
    Ok(Matches { content, fuzzy_content: is_fuzzy.then_some(fuzzy_content), found })
}

/// Returns the range of the first occurrence of `wanted`.
fn find_range(text: &str, wanted: &str) -> Option<Range<usize>> {
    memmem::find(text.as_bytes(), wanted.as_bytes()).map(|start| start..start + wanted.len())
}

/// Counts the occurrences of `wanted` that do not overlap, as Pi does.
fn count_occurrences(text: &str, wanted: &str) -> usize {
    if wanted.is_empty() {
        // The fuzzy form of whitespace can be empty, and JavaScript finds the empty string between any two code units.
        text.encode_utf16().count().saturating_sub(1)
    } else {
        memmem::find_iter(text.as_bytes(), wanted).count()
    }
}

impl Matches<'_> {
    /// Returns the text that was searched, which the ranges of [`Self::found`] refer to.
    pub fn searched(&self) -> &str {
        self.fuzzy_content.as_deref().unwrap_or(self.content)
    }

    /// Returns the matches with their replacements, in the order of the text.
    pub fn found(&self) -> &[Splice] {
        &self.found
    }

    /// Returns the changes to make to the content.
    ///
    /// Positions in the fuzzy form map to the content only at line breaks, so a fuzzy match rewrites whole lines.
    pub fn splices(&self) -> Result<Vec<Splice>, ToolError> {
        let Some(fuzzy) = &self.fuzzy_content else { return Ok(self.found.clone()) };
        let ends_inside_line = |text: &str| !text.is_empty() && !text.ends_with('\n');
        if ends_inside_line(self.content) != ends_inside_line(fuzzy) {
            let message = "Cannot preserve unchanged lines because the base content has a different line count.";
            return Err(ToolError::Message(message.to_owned()));
        }
        if fuzzy.is_empty() {
            return Err(ToolError::Message("Replacement range is outside the base content.".to_owned()));
        }

        let mut fuzzy_position = 0;
        let mut content_position = 0;
        // Maps a line boundary in the fuzzy form to the content. It must be called with ascending offsets.
        let mut to_content = |line_boundary: usize| {
            let lines = count_newlines(&fuzzy[fuzzy_position..line_boundary]);
            let skipped: usize = self.content[content_position..].split_inclusive('\n').take(lines).map(str::len).sum();
            fuzzy_position = line_boundary;
            content_position += skipped;
            if line_boundary == fuzzy.len() { self.content.len() } else { content_position }
        };
        let lines_of = |splice: &Splice| whole_lines(fuzzy, &splice.range);
        let mut splices = Vec::new();
        // Matches that share a line become one splice.
        for group in self.found.chunk_by(|a, b| lines_of(b).start < lines_of(a).end) {
            let lines = lines_of(&group[0]).start..lines_of(&group[group.len() - 1]).end;
            let range = to_content(lines.start)..to_content(lines.end);
            splices.push(Splice { range, text: apply_splices(fuzzy, lines, group) });
        }
        Ok(splices)
    }
}

/// Why an `oldText` cannot be replaced.
enum MatchProblem {
    Empty,
    Missing,
    /// It occurs this many times.
    Ambiguous(usize),
}

/// Returns Pi's message for a problem with `edits[edit]`. The wording differs if the call has only one edit.
fn match_error(args: &EditArgs, edit: usize, problem: MatchProblem) -> ToolError {
    const EXACTLY: &str = "must match exactly including all whitespace and newlines.";
    const UNIQUE: &str = "must be unique. Please provide more context to make it unique.";
    let path = &args.path;
    ToolError::Message(match (problem, args.edits.len()) {
        (MatchProblem::Empty, 1) => format!("oldText must not be empty in {path}."),
        (MatchProblem::Empty, _) => format!("edits[{edit}].oldText must not be empty in {path}."),
        (MatchProblem::Missing, 1) => format!("Could not find the exact text in {path}. The old text {EXACTLY}"),
        (MatchProblem::Missing, _) => format!("Could not find edits[{edit}] in {path}. The oldText {EXACTLY}"),
        (MatchProblem::Ambiguous(count), 1) => {
            format!("Found {count} occurrences of the text in {path}. The text {UNIQUE}")
        }
        (MatchProblem::Ambiguous(count), _) => {
            format!("Found {count} occurrences of edits[{edit}] in {path}. Each oldText {UNIQUE}")
        }
    })
}

/// Returns Pi's message for edits that leave the content unchanged.
pub fn no_change_error(args: &EditArgs) -> ToolError {
    let explanation = if args.edits.len() == 1 {
        "The replacement produced identical content. \
         This might indicate an issue with special characters or the text not existing as expected."
    } else {
        "The replacements produced identical content."
    };
    ToolError::Message(format!("No changes made to {}. {explanation}", args.path))
}
