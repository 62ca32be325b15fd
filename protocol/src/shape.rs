//! Limits on the depth and the number of values in a frame, checked in one pass before it is parsed.
//!
//! A parsed value can take a hundred times the memory of its text, so the limit on a frame's size is not enough.

/// The prefix of the keys that serde_json reserves. It parses the string under such a key as more JSON, which this
/// check would not have counted.
const RESERVED_PREFIX: &str = "$serde_json::private::";
/// The length of the longest reserved key, even with every letter escaped.
const MAX_RESERVED_KEY: usize = 256;

/// The most that one frame may hold.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Levels of arrays and objects.
    pub depth: usize,
    /// Values of every kind, and keys.
    pub values: usize,
    /// Arrays and objects, which take the most memory.
    pub containers: usize,
}

/// The limits for requests. They fit a command line of 2 MiB, in which each byte is serialised as a number and each
/// argument as an object with an array.
pub const REQUEST: Limits = Limits { depth: 64, values: 3_000_000, containers: 500_000 };
/// The limits for responses. They are tighter, because responses come from the guest.
pub const RESPONSE: Limits = Limits { depth: 64, values: 300_000, containers: 50_000 };

/// The limit that a message has exceeded.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it all")]
pub enum ShapeError {
    #[error("a message is nested deeper than {0} levels")]
    TooDeep(usize),
    #[error("a message holds more than {0} values")]
    TooManyValues(usize),
    #[error("a message holds more than {0} arrays and objects")]
    TooManyContainers(usize),
    #[error("a message has a key that starts with {RESERVED_PREFIX}")]
    ReservedKey,
}

/// Checks `frame` against `limits`, and stops at the first one that is exceeded.
///
/// Invalid JSON may pass. The parser then fails before it has built more than was counted here.
pub fn check(frame: &[u8], limits: Limits) -> Result<(), ShapeError> {
    let mut depth = 0usize;
    let mut values = 0;
    let mut containers = 0;
    let mut last_string: &[u8] = &[];
    let mut rest = frame;
    while let Some(first) = rest.first() {
        let mut length = 1;
        match first {
            b'[' | b'{' => {
                depth += 1;
                values += 1;
                containers += 1;
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => {
                length = string_length(rest);
                values += 1;
                last_string = &rest[..length];
            }
            b':' if is_reserved(std::mem::take(&mut last_string)) => return Err(ShapeError::ReservedKey),
            _ if is_delimiter(first) => {}
            // A number, or `true`, `false` or `null`.
            _ => {
                length = rest.iter().position(is_delimiter).unwrap_or(rest.len());
                values += 1;
            }
        }
        if depth > limits.depth {
            return Err(ShapeError::TooDeep(limits.depth));
        } else if values > limits.values {
            return Err(ShapeError::TooManyValues(limits.values));
        } else if containers > limits.containers {
            return Err(ShapeError::TooManyContainers(limits.containers));
        }
        rest = &rest[length..];
    }
    Ok(())
}

fn is_delimiter(byte: &u8) -> bool {
    matches!(byte, b'[' | b']' | b'{' | b'}' | b'"' | b':' | b',') || byte.is_ascii_whitespace()
}

/// The length, with both quotes, of the string that `text` starts with.
fn string_length(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(plain) = text.get(at..).and_then(|rest| rest.iter().position(|byte| matches!(byte, b'"' | b'\\'))) {
        if text[at + plain] == b'"' {
            return at + plain + 1;
        }
        at += plain + 2;
    }
    text.len()
}

/// Whether a key, still quoted and escaped, starts with [`RESERVED_PREFIX`].
fn is_reserved(quoted_key: &[u8]) -> bool {
    matches!(quoted_key, [b'"', b'$' | b'\\', ..])
        && quoted_key.len() <= MAX_RESERVED_KEY
        && serde_json::from_slice::<String>(quoted_key).is_ok_and(|key| key.starts_with(RESERVED_PREFIX))
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use serde_json::{Value, json};

    use super::*;
    use crate::guest::Program;

    #[test]
    fn each_limit_is_exact_and_ignores_what_strings_hold() {
        let frame = br#"{"a\"[[": [10, -2.5e3, "\\", null], "b": {}}"#;
        let exact = Limits { depth: 2, values: 9, containers: 3 };
        assert_eq!(check(frame, exact), Ok(()));
        assert_eq!(check(frame, Limits { depth: 1, ..exact }), Err(ShapeError::TooDeep(1)));
        assert_eq!(check(frame, Limits { values: 8, ..exact }), Err(ShapeError::TooManyValues(8)));
        assert_eq!(check(frame, Limits { containers: 2, ..exact }), Err(ShapeError::TooManyContainers(2)));
    }

    #[test]
    fn a_reserved_key_cannot_hide_values_in_a_string() {
        for key in ["$serde_json::private::RawValue", r"\u0024serde_json::priv\u0061te::RawValue"] {
            let frame = format!(r#"{{"{key}" : "[0,0]"}}"#);
            assert_eq!(serde_json::from_str::<Value>(&frame).unwrap(), json!([0, 0]));
            assert_eq!(check(frame.as_bytes(), RESPONSE), Err(ShapeError::ReservedKey));
            assert_eq!(check(format!(r#"{{"text": "{key}", "next": 1}}"#).as_bytes(), RESPONSE), Ok(()));
        }
    }

    #[test]
    fn the_longest_command_line_passes() {
        // Linux charges each argument its bytes, a NUL and a pointer.
        for length in [0, 1, 100_000] {
            let arguments = vec![OsString::from("x".repeat(length)); (2 << 20) / (length + 9)];
            assert_eq!(check(&serde_json::to_vec(&Program::Direct(arguments)).unwrap(), REQUEST), Ok(()));
        }
    }

    #[test]
    fn a_long_list_and_a_long_string_pass() {
        let files = json!(vec![json!({"path": "a", "size": 1, "executable": false}); 10_000]);
        for message in [files, json!("[{\"\\".repeat(1 << 20))] {
            assert_eq!(check(message.to_string().as_bytes(), RESPONSE), Ok(()));
        }
    }
}
