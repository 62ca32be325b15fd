//! Gives an edited text back what the plain view of its file hid: line endings, and bytes that are not UTF-8.

use std::iter;

use memchr::memmem;

use super::Splice;
use crate::tools::utf8::REPLACEMENT;

/// Applies to `original` the splices that were made for its LF form. New lines end like the line where they start.
pub fn line_endings(original: &str, splices: &[Splice]) -> String {
    let mut crlf_offsets = memmem::find_iter(original.as_bytes(), "\r\n").peekable();
    let mut dropped = 0;
    let mut to_original = |offset: usize| {
        while crlf_offsets.next_if(|&crlf| crlf < offset + dropped).is_some() {
            dropped += 1;
        }
        offset + dropped
    };

    let mut result = String::with_capacity(original.len());
    let mut append = |piece: &str| {
        // A lone CR and an LF are two line breaks, and must not fuse into one.
        if result.ends_with('\r') && piece.starts_with('\n') {
            result.push('\n');
        }
        result.push_str(piece);
    };
    let mut position = 0;
    for splice in splices {
        let start = to_original(splice.range.start);
        append(&original[position..start]);
        append(&splice.text.replace('\n', ending_near(original, start)));
        position = to_original(splice.range.end);
    }
    append(&original[position..]);
    result
}

/// A lone CR counts as a line ending only in a text that has no LF.
fn ending_near(text: &str, offset: usize) -> &'static str {
    match text[offset..].find('\n').map(|distance| offset + distance).or_else(|| text.rfind('\n')) {
        Some(newline) if text[..newline].ends_with('\r') => "\r\n",
        None if text.contains('\r') => "\r",
        _ => "\n",
    }
}

/// Encodes `edited`, turning each U+FFFD that came from `original` back into the bytes that it stood for.
///
/// No form of the text adds, drops or reorders that character, so counting it in `searched`, where the edits were
/// `found`, tells which is which.
pub fn invalid_bytes(edited: &str, original: &[u8], searched: &str, found: &[Splice]) -> Vec<u8> {
    let count = |text: &str| text.matches(REPLACEMENT).count();
    let mut spellings = original.utf8_chunks().flat_map(|chunk| {
        let invalid = Some(chunk.invalid()).filter(|bytes| !bytes.is_empty());
        iter::repeat_n(REPLACEMENT.as_bytes(), count(chunk.valid())).chain(invalid)
    });
    let mut pieces = edited.split(REPLACEMENT).map(str::as_bytes);
    let mut result = Vec::with_capacity(edited.len());
    result.extend_from_slice(pieces.next().unwrap_or_default());
    let mut append = |spelling: &[u8]| {
        result.extend_from_slice(spelling);
        result.extend_from_slice(pieces.next().unwrap_or_default());
    };

    let mut position = 0;
    for splice in found {
        let (removed, added) = (count(&searched[splice.range.clone()]), count(&splice.text));
        // With as many in the new text as in the old, the caller has only copied what `read` showed.
        if removed != added {
            spellings.by_ref().take(count(&searched[position..splice.range.start])).for_each(&mut append);
            spellings.by_ref().take(removed).for_each(drop);
            iter::repeat_n(REPLACEMENT.as_bytes(), added).for_each(&mut append);
            position = splice.range.end;
        }
    }
    spellings.for_each(append);
    result
}
