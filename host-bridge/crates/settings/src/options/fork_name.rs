//! The value of `--fork`.

use std::fmt;
use std::str::FromStr;

const MAX_LENGTH: usize = 64;

/// The name of a fork. It is safe to print, and to use as a file name and as a part of a git branch's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ForkName(String);

impl ForkName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ForkName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if !is_plain || text.len() > MAX_LENGTH || !text.starts_with(|first: char| first.is_ascii_alphanumeric()) {
            return Err(format!(
                "a fork's name has up to {MAX_LENGTH} letters, digits, `-`, `_` and `.`, and starts with a letter or digit"
            ));
        }
        if text.contains("..") || text.ends_with('.') || text.ends_with(".lock") {
            return Err("a fork's name becomes a git branch's, so it cannot hold `..`, or end in `.` or `.lock`".into());
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for ForkName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_names_are_accepted() {
        for name in ["a", "7", "fix-login_2", "v1.2", &"x".repeat(MAX_LENGTH)] {
            assert_eq!(name.parse::<ForkName>().unwrap().as_str(), name);
        }
    }

    #[test]
    fn a_name_that_is_no_file_name_or_no_branch_name_is_refused() {
        let too_long = "x".repeat(MAX_LENGTH + 1);
        for name in ["", ".", "..", ".a", "-a", "a/b", "a b", "a\n", "é", "a@{1}", "a..b", "a.", "a.lock", &too_long] {
            assert!(name.parse::<ForkName>().is_err(), "{name:?}");
        }
    }
}
