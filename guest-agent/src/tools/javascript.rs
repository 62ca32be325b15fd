//! Imitates JavaScript's handling of numbers and strings, where it affects a tool's result.

/// JavaScript's `Number.MAX_SAFE_INTEGER`.
pub const MAX_SAFE_INTEGER: usize = (1 << 53) - 1;

/// Formats a number as `String(value)` does.
pub fn format_number(value: f64) -> String {
    if value == 0.0 {
        "0".to_owned()
    } else if value.abs() >= 1e21 {
        format!("{value:e}").replace('e', "e+")
    } else if value.abs() < 1e-6 {
        format!("{value:e}")
    } else {
        value.to_string()
    }
}

/// Drops the fraction of `value`, and clamps it to the range of `usize`.
#[expect(clippy::cast_possible_truncation, reason = "dropping the fraction and saturating are the point")]
pub fn to_index(value: f64) -> usize {
    value as usize
}

/// Whether JavaScript's `trim` removes this character.
pub fn is_whitespace(character: char) -> bool {
    character == '\u{feff}' || (character.is_whitespace() && character != '\u{85}')
}

/// Returns the longest prefix of `text` that fits in `units` UTF-16 code units.
pub fn truncate_utf16(text: &str, units: usize) -> &str {
    if text.len() <= units {
        return text;
    }
    let mut used = 0;
    for (offset, character) in text.char_indices() {
        used += character.len_utf16();
        if used > units {
            return &text[..offset];
        }
    }
    text
}

/// Writes `text` as a string literal, as Node's `util.inspect` does. It prefers a quotation mark that needs no escape.
pub fn quote(text: &str) -> String {
    let usable = |mark: &char| !(text.contains(*mark) || (*mark == '`' && text.contains("${")));
    let mark = ['\'', '"', '`'].into_iter().find(usable).unwrap_or('\'');
    let mut literal = String::from(mark);
    for character in text.chars() {
        match character {
            '\u{8}' => literal.push_str("\\b"),
            '\u{c}' => literal.push_str("\\f"),
            '\t' | '\n' | '\r' | '\\' => literal.extend(character.escape_default()),
            _ if character == mark => literal.extend(['\\', mark]),
            _ if character.is_control() => literal.push_str(&format!("\\x{:02X}", u32::from(character))),
            _ => literal.push(character),
        }
    }
    literal.push(mark);
    literal
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_switch_to_exponents_where_javascript_does() {
        let texts = [-0.0, 2.5, 1e20, 1.5e21, 1e-6, -1e-7].map(format_number);
        assert_eq!(texts, ["0", "2.5", "100000000000000000000", "1.5e+21", "0.000001", "-1e-7"]);
    }

    #[test]
    fn truncation_never_splits_a_surrogate_pair() {
        assert_eq!([2, 3, 4].map(|units| truncate_utf16("é🌍x", units)), ["é", "é🌍", "é🌍x"]);
    }

    #[test]
    fn quoting_picks_a_mark_that_needs_no_escape() {
        assert_eq!(["a\0\n", "it's", "'\"`"].map(quote), [r"'a\x00\n'", "\"it's\"", r#"'\'"`'"#]);
    }
}
