//! Formats text for people. Text from the guest or from a repository is untrusted: it must not be able to control the
//! terminal, or to pass for vmtool's own output.

use std::error::Error;

/// The most bytes of a text that [`excerpt`] keeps.
const EXCERPT_LENGTH: usize = 120;

/// Returns the messages of an error and of all its causes, joined by colons.
pub fn describe(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Whether `character` is a control character, a line separator, or a bidirectional mark that reorders what follows.
fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Removes the characters that are unsafe to print, but keeps line breaks and tabs.
pub fn printable(text: &str) -> String {
    text.chars().filter(|character| !is_unsafe(*character) || matches!(character, '\n' | '\t')).collect()
}

fn escape_unsafe(text: &str, escape: fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            escaped += &escape(character);
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Replaces the characters that are unsafe to print, including line breaks, with escapes such as `\n`.
pub fn one_line(text: &str) -> String {
    escape_unsafe(text, |character| character.escape_default().to_string())
}

/// Like [`one_line`], but shortens a long text to its start and its end.
pub fn excerpt(text: &str) -> String {
    let line = one_line(text);
    if line.len() <= EXCERPT_LENGTH {
        return line;
    }
    let half = EXCERPT_LENGTH / 2;
    format!("{}...{}", &line[..line.floor_char_boundary(half)], &line[line.ceil_char_boundary(line.len() - half)..])
}

/// Encodes `bytes` in lower-case hexadecimal.
pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns the name that serde gives an enum variant without fields.
pub fn variant_name(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

/// Formats a number with a noun that has a regular plural, as in `1 file` or `2 files`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Formats a size as in `1.5 MiB`, rounded up.
pub fn mebibytes(bytes: u64) -> String {
    let tenths = bytes.saturating_mul(10).div_ceil(1 << 20);
    format!("{}.{} MiB", tenths / 10, tenths % 10)
}

/// Formats rows as lines with aligned columns. Each cell is made safe to print.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(|cell| one_line(cell))).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0) + 2;
    let line = |row: &[String; N]| {
        row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect::<String>()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect::<Vec<_>>().join("\n")
}

/// Escapes the characters that serde leaves in JSON strings although they are unsafe to print. `json` must be on one
/// line, and keeps its meaning.
pub fn escape_in_json(json: &str) -> String {
    escape_unsafe(json, |character| format!("\\u{:04x}", u32::from(character)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\r\u{9b}\u{202e}b\n";

    #[test]
    fn escapes_cannot_reach_a_terminal() {
        assert_eq!(printable(HOSTILE), "a[2Jb\n");
        assert_eq!(one_line(HOSTILE), r"a\u{1b}[2J\r\u{9b}\u{202e}b\n");
    }

    #[test]
    fn json_keeps_its_meaning() {
        let json = escape_in_json(&serde_json::to_string(HOSTILE).unwrap());
        assert!(json.is_ascii() && serde_json::from_str::<String>(&json).unwrap() == HOSTILE);
    }
}
