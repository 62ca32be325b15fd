//! The loose form of a text, in which the differences that a model tends to overlook are gone.

use unicode_normalization::UnicodeNormalization;

use crate::tools::javascript;

/// NFKC, no blanks at the end of a line, and ASCII quotes and dashes. Line breaks stay as they are.
pub fn form(text: &str) -> String {
    let mut loose = String::with_capacity(text.len());
    for line in text.split('\n') {
        let start = loose.len();
        if line.is_ascii() {
            loose.push_str(line);
        } else {
            loose.extend(line.nfkc().map(plain_punctuation));
        }
        loose.truncate(start + loose[start..].trim_end_matches(javascript::is_space).len());
        loose.push('\n');
    }
    loose.pop();
    loose
}

fn plain_punctuation(character: char) -> char {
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
    fn typography_and_trailing_blanks_are_levelled() {
        assert_eq!(form("“ﬁne”\u{a0}— it’s \t\n\n  e\u{301}\u{3000}"), "\"fine\" - it's\n\n  é");
    }
}
