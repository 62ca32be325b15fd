//! Builds the masked copy of a dotenv file, which has its keys but none of its values or comments.

mod dotenv;
mod values;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::{GuardDisk, MAX_FILE_SIZE};
use super::stand_in::{MAX_TOTAL_SIZE, StandIn, StandInKind};
use crate::host::{Identity, Stamp, Stat};
use dotenv::Assignment;

/// The first line of every masked copy.
pub(super) const HEADER: &str = "# vmtool has masked this file: the keys are real, but the values are not.\n";
const MAX_FILES: usize = 10_000;

/// The masked copy of one version of a file, if it is a dotenv file.
struct MaskedCopy {
    version: (Identity, Stamp),
    stand_in: Option<Arc<StandIn>>,
}

/// The masked copies that have been built.
pub(super) struct MaskedFiles {
    /// The values of the keys that are network secrets.
    placeholders: BTreeMap<String, String>,
    copies: HashMap<PathBuf, MaskedCopy>,
}

impl MaskedFiles {
    pub fn new(placeholders: BTreeMap<String, String>) -> Self {
        Self { placeholders, copies: HashMap::new() }
    }

    /// Returns the masked copy of the file at `path`, or `None` if it cannot be read as a dotenv file.
    pub fn stand_in(&mut self, disk: &GuardDisk, path: &Path, stat: &Stat) -> Option<Arc<StandIn>> {
        let version = (stat.identity, stat.stamp);
        if let Some(copy) = self.copies.get(path).filter(|copy| copy.version == version) {
            return copy.stand_in.clone();
        }
        self.copies.remove(path);
        if self.copies.len() >= MAX_FILES {
            return None;
        }
        let others = self.copies.values().filter_map(|copy| copy.stand_in.as_ref());
        let used: usize = others.map(|other| other.content.len()).sum();
        let stand_in = mask(&disk.read_version(path, stat, MAX_FILE_SIZE).ok()?, &self.placeholders)
            .filter(|text| used + text.len() <= MAX_TOTAL_SIZE)
            .map(|text| Arc::new(StandIn::new(StandInKind::Masked, text.into_bytes(), stat)));
        self.copies.insert(path.to_owned(), MaskedCopy { version, stand_in: stand_in.clone() });
        stand_in
    }
}

/// Returns the masked text for a file's content, or `None` if that is not in the dotenv format.
fn mask(content: &[u8], placeholders: &BTreeMap<String, String>) -> Option<String> {
    let text = dotenv::decode(content)?;
    let assignments = dotenv::assignments(&text);
    if assignments.is_empty() && !text.lines().all(dotenv::is_blank) {
        return None;
    }
    let line = |Assignment { is_exported, key, value }: Assignment<'_>| {
        let value = match placeholders.get(key) {
            Some(placeholder) if placeholder.contains(' ') => format!("'{placeholder}'"),
            Some(placeholder) => placeholder.clone(),
            None => value.map(|value| values::harmless(key, value)).unwrap_or_default(),
        };
        format!("{}{key}={value}\n", if is_exported { "export " } else { "" })
    };
    Some(HEADER.to_owned() + &assignments.into_iter().map(line).collect::<String>())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn masked(content: impl AsRef<[u8]>) -> Option<String> {
        let placeholders = [("API_TOKEN".to_owned(), "placeholder".to_owned())].into();
        mask(content.as_ref(), &placeholders).map(|text| text.strip_prefix(HEADER).unwrap().to_owned())
    }

    #[test]
    fn each_value_is_replaced_by_a_fixed_one_of_its_kind() {
        for (line, expected) in [
            ("NAME=hunter2 # the old one was hunter1", "NAME=masked"),
            ("export\tNAME = 'it is #1'", "export NAME=masked"),
            ("EMPTY= # not yet", "EMPTY="),
            ("empty_too=\"\"", "empty_too="),
            ("PIN=4711", "PIN=1"),
            ("DB_PORT=\"5433\"", "DB_PORT=8080"),
            ("DEBUG=True", "DEBUG=false"),
            ("DB=postgres://me:pw@db.internal/prod", "DB=postgres://masked:masked@localhost/masked"),
            ("HOOK=https://chat.internal/T0/abc?a=b", "HOOK=https://localhost"),
            ("OTHER=hunter2://x", "OTHER=masked"),
            ("NODE_ENV=production", "NODE_ENV=development"),
            ("API_TOKEN=real", "API_TOKEN=placeholder"),
        ] {
            assert_eq!(masked(line), Some(format!("{expected}\n")));
        }
    }

    #[test]
    fn no_line_inside_a_value_or_a_comment_becomes_a_key() {
        for value in [
            "\"one\nleak=two\"",
            "'\nleak=two\n'",
            "`one\nleak=two`",
            "\"one \\\" \nleak=two\"",
            "'it'\\''s\nleak=two'",
            "'it\\'s\nleak=two'",
            "one\\\nleak=two",
            "it's\n# leak=two",
            "-----BEGIN PRIVATE KEY-----\nLEAK=\nleak=two\n-----END PRIVATE KEY-----",
            "\"-----BEGIN PRIVATE KEY-----\nLEAK=\n-----END PRIVATE KEY-----\"",
            "-----BEGIN PRIVATE KEY-----\\nabc\\n-----END PRIVATE KEY-----",
            "c2VjcmV0\nbGVhaw==",
            "c2VjcmV0\nbGVhayE=",
            "c2VjcmV0\nc2VjcmV0\nLEA=",
        ] {
            assert_eq!(masked(format!("A={value}\nB=x\n")).unwrap(), "A=masked\nB=masked\n", "{value}");
        }
    }

    #[test]
    fn a_value_on_which_readers_disagree_uncovers_no_later_one() {
        assert!(!masked("A=\"C:\\dir\\\"\nB=\"one\nleak=two\"\n").unwrap().contains("leak"));
    }

    #[test]
    fn the_way_in_which_a_file_is_saved_makes_no_difference() {
        let text = "A=x\n\n# é\n  B=\"1\"\nC=";
        let utf16: Vec<_> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1: Vec<_> = text.chars().map(|character| u8::try_from(character).unwrap()).collect();
        let others = [format!("\u{feff}{text}"), text.replace('\n', "\r\n"), text.replace('\n', "\r")];
        for content in others.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
            assert_eq!(masked(content).unwrap(), "A=masked\nB=1\nC=\n");
        }
    }

    #[test]
    fn another_format_is_not_masked() {
        for content in ["-----BEGIN PRIVATE KEY-----\nABC=\n", "machine a login b password c=d\n", "\0\nA=b"] {
            assert_eq!(masked(content), None);
        }
        assert_eq!(masked("# nothing yet\n").unwrap(), "");
    }

    proptest! {
        #[test]
        fn nothing_of_a_quoted_value_is_copied(value in "[zé='`# \n]{1,40}") {
            let text = masked(format!("A=\"{value}\"\nB=1")).unwrap();
            prop_assert_eq!(text, "A=masked\nB=1\n");
        }

        #[test]
        fn no_text_causes_a_panic(text in "([Aé='\"`#\\\\ \n\r]|export |-----BEGIN |-----END ){0,30}") {
            prop_assert!(masked(text).is_none_or(|masked| masked.is_ascii()));
        }
    }
}
