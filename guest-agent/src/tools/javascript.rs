//! JavaScript's rules for numbers and strings, where they show in a tool's result.

/// `String(value)`.
pub fn number(value: f64) -> String {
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

/// The whole part of `value`, or the nearest `usize` to it.
#[expect(clippy::cast_possible_truncation, reason = "dropping the fraction and saturating are the point")]
pub fn index(value: f64) -> usize {
    value as usize
}

/// Whether `trim` removes this character.
pub fn is_space(character: char) -> bool {
    character == '\u{feff}' || (character.is_whitespace() && character != '\u{85}')
}

/// The longest start of `text` that fits in `units` UTF-16 code units.
pub fn first_units(text: &str, units: usize) -> &str {
    if text.len() <= units {
        return text;
    }
    let mut used = 0;
    let overflow = text.char_indices().find(|(_, character)| {
        used += character.len_utf16();
        used > units
    });
    overflow.map_or(text, |(end, _)| &text[..end])
}

/// `text` as a string literal, the way Node's `inspect` writes one.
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
        let texts = [-0.0, 2.5, 1e20, 1.5e21, 1e-6, -1e-7].map(number);
        assert_eq!(texts, ["0", "2.5", "100000000000000000000", "1.5e+21", "0.000001", "-1e-7"]);
    }

    #[test]
    fn a_cut_never_splits_a_surrogate_pair() {
        assert_eq!([2, 3, 4].map(|units| first_units("é🌍x", units)), ["é", "é🌍", "é🌍x"]);
    }

    #[test]
    fn quoting_picks_a_mark_that_needs_no_escape() {
        assert_eq!(["a\0\n", "it's", "'\"`"].map(quote), [r"'a\x00\n'", "\"it's\"", r#"'\'"`'"#]);
    }
}
