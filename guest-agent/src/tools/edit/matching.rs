//! Finds the one place where each `oldText` stands: exactly if all of them do, otherwise in the loose form.

use std::ops::Range;

use memchr::memmem;
use vmtool_protocol::tool::EditArgs;

use super::{Splice, apply, loose, with_lf_endings};
use crate::tools::Failure;
use crate::tools::truncation::count_newlines;

/// Where the edits of one call apply.
pub struct Matches<'a> {
    content: &'a str,
    /// Present if the ranges refer to this rather than to `content`.
    loose_content: Option<String>,
    found: Vec<Splice>,
}

pub fn locate<'a>(content: &'a str, args: &EditArgs) -> Result<Matches<'a>, Failure> {
    let refuse = |edit, problem| Err(refusal(args, edit, problem));
    if let Some(edit) = args.edits.iter().position(|edit| edit.old_text.is_empty()) {
        return refuse(edit, Problem::Empty);
    }
    let old_texts: Vec<_> = args.edits.iter().map(|edit| with_lf_endings(&edit.old_text)).collect();
    let loose_content = loose::form(content);
    let is_loose = old_texts
        .iter()
        .any(|old| position(content, old).is_none() && position(&loose_content, &loose::form(old)).is_some());
    let searched = if is_loose { &loose_content } else { content };

    let mut found = Vec::new();
    for (edit, (old, replacement)) in old_texts.iter().zip(&args.edits).enumerate() {
        let loose_old = loose::form(old);
        let Some(range) = position(searched, old).or_else(|| position(searched, &loose_old).filter(|_| is_loose))
        else {
            return refuse(edit, Problem::Missing);
        };
        match occurrences(&loose_content, &loose_old) {
            0 | 1 => found.push((edit, Splice { range, text: with_lf_endings(&replacement.new_text).into_owned() })),
            count => return refuse(edit, Problem::Ambiguous(count)),
        }
    }
    found.sort_by_key(|(_, splice)| splice.range.start);
    if let Some([(first, _), (second, _)]) = found.array_windows().find(|[(_, a), (_, b)]| a.range.end > b.range.start)
    {
        return Err(Failure::Message(format!(
            "edits[{first}] and edits[{second}] overlap in {}. Merge them into one edit or target disjoint regions.",
            args.path
        )));
    }
    let found = found.into_iter().map(|(_, splice)| splice).collect();
    Ok(Matches { content, loose_content: is_loose.then_some(loose_content), found })
}

fn position(text: &str, wanted: &str) -> Option<Range<usize>> {
    memmem::find(text.as_bytes(), wanted.as_bytes()).map(|start| start..start + wanted.len())
}

fn occurrences(text: &str, wanted: &str) -> usize {
    if wanted.is_empty() {
        // Blanks alone have an empty loose form, which JavaScript finds between any two code units.
        text.encode_utf16().count().saturating_sub(1)
    } else {
        memmem::find_iter(text.as_bytes(), wanted).count()
    }
}

impl Matches<'_> {
    /// The text that the ranges of `found` refer to.
    pub fn searched(&self) -> &str {
        self.loose_content.as_deref().unwrap_or(self.content)
    }

    pub fn found(&self) -> &[Splice] {
        &self.found
    }

    /// The changes to the content. Only line breaks tie the loose form to it, so a loose match rewrites whole lines.
    pub fn splices(&self) -> Result<Vec<Splice>, Failure> {
        let Some(loose) = &self.loose_content else { return Ok(self.found.clone()) };
        let ends_inside_line = |text: &str| !text.is_empty() && !text.ends_with('\n');
        if ends_inside_line(self.content) != ends_inside_line(loose) {
            let message = "Cannot preserve unchanged lines because the base content has a different line count.";
            return Err(Failure::Message(message.to_owned()));
        }
        if loose.is_empty() {
            return Err(Failure::Message("Replacement range is outside the base content.".to_owned()));
        }

        let (mut loose_position, mut content_position) = (0, 0);
        let mut to_content = |line_boundary: usize| {
            let lines = count_newlines(&loose[loose_position..line_boundary]);
            let skipped: usize = self.content[content_position..].split_inclusive('\n').take(lines).map(str::len).sum();
            (loose_position, content_position) = (line_boundary, content_position + skipped);
            if line_boundary == loose.len() { self.content.len() } else { content_position }
        };
        let lines_of = |splice: &Splice| super::whole_lines(loose, &splice.range);
        let sharing_lines = self.found.chunk_by(|a, b| lines_of(b).start < lines_of(a).end);
        let rewrite = |group: &[Splice]| {
            let lines = lines_of(group.first()?).start..lines_of(group.last()?).end;
            Some(Splice { range: to_content(lines.start)..to_content(lines.end), text: apply(loose, lines, group) })
        };
        Ok(sharing_lines.filter_map(rewrite).collect())
    }
}

enum Problem {
    Empty,
    Missing,
    Ambiguous(usize),
}

fn refusal(args: &EditArgs, edit: usize, problem: Problem) -> Failure {
    const EXACTLY: &str = "must match exactly including all whitespace and newlines.";
    const UNIQUE: &str = "must be unique. Please provide more context to make it unique.";
    let path = &args.path;
    Failure::Message(match (problem, args.edits.len()) {
        (Problem::Empty, 1) => format!("oldText must not be empty in {path}."),
        (Problem::Empty, _) => format!("edits[{edit}].oldText must not be empty in {path}."),
        (Problem::Missing, 1) => format!("Could not find the exact text in {path}. The old text {EXACTLY}"),
        (Problem::Missing, _) => format!("Could not find edits[{edit}] in {path}. The oldText {EXACTLY}"),
        (Problem::Ambiguous(count), 1) => format!("Found {count} occurrences of the text in {path}. The text {UNIQUE}"),
        (Problem::Ambiguous(count), _) => {
            format!("Found {count} occurrences of edits[{edit}] in {path}. Each oldText {UNIQUE}")
        }
    })
}

pub fn no_change(args: &EditArgs) -> Failure {
    let explanation = if args.edits.len() == 1 {
        "The replacement produced identical content. \
         This might indicate an issue with special characters or the text not existing as expected."
    } else {
        "The replacements produced identical content."
    };
    Failure::Message(format!("No changes made to {}. {explanation}", args.path))
}
