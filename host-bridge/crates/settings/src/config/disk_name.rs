//! The value of `--keep` and of the `keep` key.

use std::fmt;
use std::str::FromStr;

const MAX_LENGTH: usize = 64;

/// The name of a kept disk. It is safe to use as a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskName(String);

impl FromStr for DiskName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if is_plain && text.len() <= MAX_LENGTH && text.starts_with(|first: char| first.is_ascii_alphanumeric()) {
            return Ok(Self(text.to_owned()));
        }
        Err(format!(
            "a disk's name has up to {MAX_LENGTH} letters, digits, `-`, `_` and `.`, and starts with a letter or digit"
        ))
    }
}

impl fmt::Display for DiskName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
