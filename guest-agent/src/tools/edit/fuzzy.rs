//! Normalises text for fuzzy matching, by removing the differences that a model tends to overlook.

use unicode_normalization::UnicodeNormalization;

use crate::tools::javascript;

/// Returns the fuzzy form of `text`, which is in NFKC, has ASCII quotes and dashes, and has no trailing whitespace on
/// any line. Line breaks are unchanged.
pub fn normalise(text: &str) -> String {
    let mut normalised = String::with_capacity(text.len());
    for line in text.split('\n') {
        let start = normalised.len();
        if line.is_ascii() {
            normalised.push_str(line);
        } else {
            normalised.extend(line.nfkc().map(to_ascii_punctuation));
        }
        let trimmed_length = normalised[start..].trim_end_matches(javascript::is_whitespace).len();
        normalised.truncate(start + trimmed_length);
        normalised.push('\n');
    }
    normalised.pop();
    normalised
}

fn to_ascii_punctuation(character: char) -> char {
    match character {
        '\u{2018}'..='\u{201b}' => '\'',
        '\u{201c}'..='\u{201f}' => '"',
        '\u{2010}'..='\u{2015}' | '\u{2212}' => '-',
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typography_and_trailing_whitespace_are_normalised() {
        assert_eq!(normalise("“ﬁne”\u{a0}— it’s \t\n\n  e\u{301}\u{3000}"), "\"fine\" - it's\n\n  é");
    }
}
