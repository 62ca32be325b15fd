//! Removes secrets from text that is to be stored, such as a command in the audit log.

use std::ops::Range;

use super::values;

const REPLACEMENT: &str = "[redacted]";

/// Replaces known secret values, and anything that looks like a secret, in a text. The type has no `Debug`, so that the
/// values cannot reach a log.
pub struct Redactor {
    pub(super) values: Vec<String>,
}

impl Redactor {
    /// Adds more values to redact.
    pub fn with_values(mut self, values: impl Iterator<Item = String>) -> Self {
        self.values.extend(values);
        self
    }

    /// Returns `text` with each secret replaced by `[redacted]`. Secrets that overlap are replaced as one.
    pub fn redact(&self, text: &str) -> String {
        let known =
            self.values.iter().flat_map(|value| text.match_indices(value)).map(|(at, found)| at..at + found.len());
        let mut ranges: Vec<Range<usize>> = known.chain(values::secret_ranges(text)).collect();
        ranges.sort_by_key(|range| range.start);
        let mut redacted = String::new();
        let mut position = 0;
        for Range { start, end } in ranges {
            if start >= position {
                redacted.extend([&text[position..text.floor_char_boundary(start)], REPLACEMENT]);
            }
            position = position.max(text.ceil_char_boundary(end));
        }
        redacted + &text[position..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_values_and_recognisable_secrets_are_redacted_in_full() {
        let redactor = Redactor { values: vec!["made-up-value".into(), "up-value-two".into()] };
        let token = format!("ghp_{}", "a1".repeat(18));
        for (text, expected) in [
            ("echo made-up-value-two é", "echo [redacted] é".to_owned()),
            (&format!("gh auth {token}; ls"), "gh auth [redacted]; ls".to_owned()),
            ("curl -H 'Authorization: Bearer abc.déf' x", "curl -H '[redacted]' x".to_owned()),
            ("git clone https://me:hunter2@git.test/a", "git clone https://me:[redacted]@git.test/a".to_owned()),
            ("DB_PASSWORD=hunter2hunter2 run", "DB_[redacted] run".to_owned()),
            ("a\n-----BEGIN EC PRIVATE KEY-----\nMHc\n-----END EC PRIVATE KEY-----\nb", "a\n[redacted]\nb".to_owned()),
            ("-----BEGIN PRIVATE KEY-----\ncut short", "[redacted]".to_owned()),
            ("cargo test --release", "cargo test --release".to_owned()),
        ] {
            assert_eq!(redactor.redact(text), expected);
        }
    }
}
