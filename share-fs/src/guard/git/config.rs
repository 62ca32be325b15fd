//! Parses a git config file exactly as git does.
//!
//! A library's parser would differ in some corner case, and the guest could hide a setting there.
//! A test compares this one with git itself.

use std::iter::Peekable;

/// One key and its value.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Setting {
    /// `section.name` or `section.subsection.name`. It is in lower case, except for a quoted subsection.
    pub key: Vec<u8>,
    /// `None` for a name without `=`, which means true.
    pub value: Option<Vec<u8>>,
}

/// The longest section name. Each key repeats its section, so long ones would multiply the memory that a file takes.
const MAX_SECTION: usize = 1024;
const MAX_SETTINGS: usize = 20_000;

/// Returns the settings up to the first syntax error, and whether the whole file is valid.
pub(super) fn parse(content: &[u8]) -> (Vec<Setting>, bool) {
    let content = content.strip_prefix(b"\xef\xbb\xbf").unwrap_or(content);
    let without_returns = content.iter().enumerate().filter(|(at, _)| !content[*at..].starts_with(b"\r\n"));
    let mut parser = Parser { bytes: without_returns.map(|(_, byte)| *byte).peekable(), settings: Vec::new() };
    // Git would end a name at a NUL, and so read it differently.
    let is_valid = parser.parse_file().is_some() && !content.contains(&0);
    (parser.settings, is_valid)
}

struct Parser<I: Iterator<Item = u8>> {
    bytes: Peekable<I>,
    settings: Vec<Setting>,
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r')
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

impl<I: Iterator<Item = u8>> Parser<I> {
    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> Vec<u8> {
        std::iter::from_fn(|| self.bytes.next_if(|byte| wanted(*byte))).collect()
    }

    /// Returns the next byte. The end of the file counts as the end of a line.
    fn next(&mut self) -> u8 {
        self.bytes.next().unwrap_or(b'\n')
    }

    fn skip_comment(&mut self) {
        self.take_while(|byte| byte != b'\n');
    }

    /// Collects all settings. Like the other parsing methods, it returns `None` at a syntax error.
    fn parse_file(&mut self) -> Option<()> {
        let mut prefix = Vec::new();
        while let Some(&byte) = self.bytes.peek() {
            match byte {
                b'#' | b';' => self.skip_comment(),
                b'[' => prefix = self.parse_section().filter(|name| name.len() < MAX_SECTION)?,
                _ if is_blank(byte) || byte == b'\n' => {
                    self.next();
                }
                _ if byte.is_ascii_alphabetic() && self.settings.len() < MAX_SETTINGS => {
                    let key = [&prefix[..], &self.take_while(is_in_name).to_ascii_lowercase()].concat();
                    self.take_while(|byte| matches!(byte, b' ' | b'\t'));
                    let value = match self.next() {
                        b'\n' => None,
                        b'=' => Some(self.parse_value()?),
                        _ => return None,
                    };
                    self.settings.push(Setting { key, value });
                }
                _ => return None,
            }
        }
        Some(())
    }

    /// Parses a section header, and returns the prefix of its keys, which ends in a dot.
    fn parse_section(&mut self) -> Option<Vec<u8>> {
        self.next();
        let mut name = self.take_while(|byte| is_in_name(byte) || byte == b'.').to_ascii_lowercase();
        if !self.take_while(is_blank).is_empty() {
            self.bytes.next_if_eq(&b'"')?;
            name.push(b'.');
            while self.bytes.next_if_eq(&b'"').is_none() {
                self.bytes.next_if_eq(&b'\\');
                name.push(self.bytes.next_if(|byte| *byte != b'\n')?);
            }
        }
        (self.next() == b']' && !name.is_empty()).then(|| [&name[..], b"."].concat())
    }

    /// Parses a value up to the end of its line. Unquoted blanks at its start and end are dropped.
    fn parse_value(&mut self) -> Option<Vec<u8>> {
        let mut value = Vec::new();
        let mut blanks = Vec::new();
        let mut is_quoted = false;
        loop {
            match self.next() {
                b'\n' => return (!is_quoted).then_some(value),
                b'#' | b';' if !is_quoted => self.skip_comment(),
                byte if is_blank(byte) && !is_quoted => {
                    if !value.is_empty() {
                        blanks.push(byte);
                    }
                }
                byte => {
                    value.append(&mut blanks);
                    match byte {
                        b'"' => is_quoted = !is_quoted,
                        b'\\' => match self.next() {
                            b'\n' => {}
                            b't' => value.push(b'\t'),
                            b'b' => value.push(8),
                            b'n' => value.push(b'\n'),
                            escaped @ (b'\\' | b'"') => value.push(escaped),
                            _ => return None,
                        },
                        _ => value.push(byte),
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::process::{Command, Output};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[rustfmt::skip]
    const PIECES: [&str; 30] = [
        "[core]", "[Remote \"O\"]", "[a.B]", "[a \"x\\\"\\y\"]", "[ \"s\"]", "[", "]", "\"", "\"\"", "\\", "\\\n", "\\n", "\\\r\n",
        "\n", "\n", "\n", "\r\n", "\r", " ", "\t", "#", ";", "=", "\nurl = ", "\nPager=", "x", "k-1", ".", "\u{b}", "é",
    ];

    fn git_config_list(file: &Path) -> Output {
        Command::new("git").args(["config", "--null", "--list", "--file"]).arg(file).output().unwrap()
    }

    /// Formats a setting like `git config --null --list`.
    fn as_git_lists_it(Setting { key, value }: Setting) -> Vec<u8> {
        match value {
            Some(value) => [&key[..], b"\n", &value, b"\0"].concat(),
            None => [&key[..], b"\0"].concat(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn reads_what_git_reads(pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..12)) {
            let text = format!("[s]\nk = {}", pieces.concat());
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &text).unwrap();
            let git = git_config_list(file.path());
            let (settings, is_valid) = parse(text.as_bytes());
            prop_assert_eq!(is_valid, git.status.success(), "{:?}", text);
            let listed: Vec<u8> = settings.into_iter().flat_map(as_git_lists_it).collect();
            // Before version 2.45, git turns each blank within a value into a space.
            let normalize = |bytes: &[u8]| String::from_utf8_lossy(bytes).replace(['\t', '\r'], " ");
            prop_assert_eq!(normalize(&listed), normalize(&git.stdout), "{:?}", text);
        }
    }
}
