//! Reads a git config file exactly as git does. A library's reader would differ in some corner, and the guest would
//! hide a setting there; a test compares this one with git itself.

use std::iter::Peekable;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Setting {
    /// `section.name` or `section.subsection.name`; only a quoted subsection keeps its capitals.
    pub key: Vec<u8>,
    /// None for a bare name, which means true.
    pub value: Option<Vec<u8>>,
}

/// Each key repeats its section, so long ones would multiply the file's size.
const MAX_SECTION: usize = 1024;
const MAX_SETTINGS: usize = 20_000;

/// The settings up to the first mistake, and whether there was none.
pub(super) fn parse(content: &[u8]) -> (Vec<Setting>, bool) {
    let content = content.strip_prefix(b"\xef\xbb\xbf").unwrap_or(content);
    let without_returns = content.iter().enumerate().filter(|(at, _)| !content[*at..].starts_with(b"\r\n"));
    let mut parser = Parser { bytes: without_returns.map(|(_, byte)| *byte).peekable(), settings: Vec::new() };
    // A NUL ends a name early in git's eyes.
    let is_whole = parser.file().is_some() && !content.contains(&0);
    (parser.settings, is_whole)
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

    /// The end of the file counts as that of a line.
    fn next(&mut self) -> u8 {
        self.bytes.next().unwrap_or(b'\n')
    }

    fn file(&mut self) -> Option<()> {
        let mut prefix = Vec::new();
        while let Some(&byte) = self.bytes.peek() {
            match byte {
                b'#' | b';' => drop(self.take_while(|byte| byte != b'\n')),
                b'[' => prefix = self.section().filter(|name| name.len() < MAX_SECTION)?,
                _ if is_blank(byte) || byte == b'\n' => drop(self.next()),
                _ if byte.is_ascii_alphabetic() && self.settings.len() < MAX_SETTINGS => {
                    let key = [&prefix[..], &self.take_while(is_in_name).to_ascii_lowercase()].concat();
                    self.take_while(|byte| matches!(byte, b' ' | b'\t'));
                    let value = match self.next() {
                        b'\n' => None,
                        b'=' => Some(self.value()?),
                        _ => return None,
                    };
                    self.settings.push(Setting { key, value });
                }
                _ => return None,
            }
        }
        Some(())
    }

    /// With a dot at its end.
    fn section(&mut self) -> Option<Vec<u8>> {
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

    fn value(&mut self) -> Option<Vec<u8>> {
        let (mut value, mut blanks, mut is_quoted) = (Vec::new(), Vec::new(), false);
        loop {
            match self.next() {
                b'\n' => return (!is_quoted).then_some(value),
                b'#' | b';' if !is_quoted => drop(self.take_while(|byte| byte != b'\n')),
                byte if is_blank(byte) && !is_quoted => blanks.extend((!value.is_empty()).then_some(byte)),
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
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[rustfmt::skip]
    const PIECES: [&str; 30] = [
        "[core]", "[Remote \"O\"]", "[a.B]", "[a \"x\\\"\\y\"]", "[ \"s\"]", "[", "]", "\"", "\"\"", "\\", "\\\n", "\\n", "\\\r\n",
        "\n", "\n", "\n", "\r\n", "\r", " ", "\t", "#", ";", "=", "\nurl = ", "\nPager=", "x", "k-1", ".", "\u{b}", "é",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn reads_what_git_reads(pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..12)) {
            let text = format!("[s]\nk = {}", pieces.concat());
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &text).unwrap();
            let git = Command::new("git").args(["config", "--null", "--list", "--file"]).arg(file.path()).output().unwrap();
            let (settings, is_whole) = parse(text.as_bytes());
            prop_assert_eq!(is_whole, git.status.success(), "{:?}", text);
            let list = |Setting { key, value }| [key, value.map_or(vec![], |value: Vec<u8>| [b"\n".to_vec(), value].concat()), vec![0]].concat();
            // Before version 2.45, git makes a space of each blank within a value.
            let level = |bytes: &[u8]| String::from_utf8_lossy(bytes).replace(['\t', '\r'], " ");
            prop_assert_eq!(level(&settings.into_iter().flat_map(list).collect::<Vec<_>>()), level(&git.stdout), "{:?}", text);
        }
    }
}
