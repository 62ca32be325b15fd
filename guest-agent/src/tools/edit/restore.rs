//! Restores what normalising a file removed: its line endings, and its bytes that are not UTF-8.

use std::iter;

use memchr::memmem;

use super::splice::Splice;
use crate::tools::utf8::REPLACEMENT;

/// Applies to `original` the splices that were made for its LF form.
///
/// Inserted lines get the line ending of the line in which the splice starts.
pub fn line_endings(original: &str, splices: &[Splice]) -> String {
    let mut crlf_offsets = memmem::find_iter(original.as_bytes(), "\r\n").peekable();
    let mut dropped_crs = 0;
    // Maps an offset in the LF form to `original`. It must be called with ascending offsets.
    let mut to_original = |offset: usize| {
        while crlf_offsets.next_if(|&crlf| crlf < offset + dropped_crs).is_some() {
            dropped_crs += 1;
        }
        offset + dropped_crs
    };

    let mut result = String::with_capacity(original.len());
    let mut append = |piece: &str| {
        // A lone CR followed by an LF is two line breaks. The extra LF keeps them from being read as one CRLF.
        if result.ends_with('\r') && piece.starts_with('\n') {
            result.push('\n');
        }
        result.push_str(piece);
    };
    let mut position = 0;
    for splice in splices {
        let start = to_original(splice.range.start);
        append(&original[position..start]);
        append(&splice.text.replace('\n', line_ending_near(original, start)));
        position = to_original(splice.range.end);
    }
    append(&original[position..]);
    result
}

/// Returns the ending of the line at `offset`, or that of the previous line if it has none.
///
/// A lone CR counts as a line ending only in a text that has no LF.
fn line_ending_near(text: &str, offset: usize) -> &'static str {
    let next_newline = text[offset..].find('\n').map(|distance| offset + distance);
    match next_newline.or_else(|| text.rfind('\n')) {
        Some(newline) if text[..newline].ends_with('\r') => "\r\n",
        None if text.contains('\r') => "\r",
        _ => "\n",
    }
}

/// Encodes `edited`, turning each U+FFFD that came from `original` back into the bytes that it stood for.
///
/// `searched` is the text in which the edits were `found`. Normalising never adds, drops or reorders a U+FFFD, so the
/// nth one in `searched` is the nth one in the decoded `original`.
pub fn invalid_bytes(edited: &str, original: &[u8], searched: &str, found: &[Splice]) -> Vec<u8> {
    let count = |text: &str| text.matches(REPLACEMENT).count();
    // For each U+FFFD in order, this yields the bytes that it was decoded from, which may be a real U+FFFD.
    let mut original_sequences = original.utf8_chunks().flat_map(|chunk| {
        let invalid = Some(chunk.invalid()).filter(|bytes| !bytes.is_empty());
        iter::repeat_n(REPLACEMENT.as_bytes(), count(chunk.valid())).chain(invalid)
    });
    let mut pieces = edited.split(REPLACEMENT).map(str::as_bytes);
    let mut result = Vec::with_capacity(edited.len());
    result.extend_from_slice(pieces.next().unwrap_or_default());
    // Writes `sequence` in place of the next U+FFFD of `edited`, followed by the text up to the one after it.
    let mut append = |sequence: &[u8]| {
        result.extend_from_slice(sequence);
        result.extend_from_slice(pieces.next().unwrap_or_default());
    };

    let mut position = 0;
    for splice in found {
        let removed = count(&searched[splice.range.clone()]);
        let added = count(&splice.text);
        // If the new text has as many as the old, the caller has only copied what `read` showed, so
        // their bytes are kept.
        if removed == added {
            continue;
        }
        let unchanged = count(&searched[position..splice.range.start]);
        for sequence in original_sequences.by_ref().take(unchanged) {
            append(sequence);
        }
        for _ in 0..removed {
            original_sequences.next();
        }
        for _ in 0..added {
            append(REPLACEMENT.as_bytes());
        }
        position = splice.range.end;
    }
    for sequence in original_sequences {
        append(sequence);
    }
    result
}
