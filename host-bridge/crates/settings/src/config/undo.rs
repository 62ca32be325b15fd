//! The `[undo]` table.

use std::time::Duration;

use vmtool_share_fs::journal::Limits;

use super::entry::{ParseError, TomlEntry};
use super::{Size, parse_size_at_least};

const KEYS: &str = "enabled, max-size, max-age";
const DEFAULT_MAX_SIZE: Size = Size::from_mib(5 << 10);
const DEFAULT_MAX_AGE: Duration = Duration::from_secs(14 * 24 * 3600);

/// Whether calls are journalled, and the limits of the journal. A key that is left out is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UndoConfig {
    pub enabled: Option<bool>,
    pub max_size: Option<Size>,
    pub max_age: Option<Duration>,
}

impl UndoConfig {
    /// Replaces each key that `overrides` sets.
    pub fn merged_with(self, overrides: Self) -> Self {
        Self {
            enabled: overrides.enabled.or(self.enabled),
            max_size: overrides.max_size.or(self.max_size),
            max_age: overrides.max_age.or(self.max_age),
        }
    }

    /// Whether calls are journalled, which is the default.
    pub fn is_enabled(&self) -> bool {
        self.enabled != Some(false)
    }

    /// Returns the journal's limits, with the defaults filled in.
    pub fn limits(&self) -> Limits {
        Limits {
            max_bytes: self.max_size.unwrap_or(DEFAULT_MAX_SIZE).bytes(),
            max_age: self.max_age.unwrap_or(DEFAULT_MAX_AGE),
        }
    }
}

pub(super) fn parse_undo(table: &TomlEntry) -> Result<UndoConfig, ParseError> {
    let mut undo = UndoConfig::default();
    for entry in table.table("undo")? {
        match entry.key {
            "enabled" => undo.enabled = Some(entry.boolean()?),
            "max-size" => undo.max_size = Some(entry.parse_like_flag(parse_max_size)?),
            "max-age" => undo.max_age = Some(parse_max_age(&entry)?),
            _ => return Err(entry.unknown_key("[undo]", KEYS)),
        }
    }
    Ok(undo)
}

fn parse_max_size(text: &str) -> Result<Size, String> {
    parse_size_at_least(text, Size::from_mib(1), "space")
}

fn parse_max_age(entry: &TomlEntry) -> Result<Duration, ParseError> {
    match entry.text().map(humantime::parse_duration) {
        Some(Ok(age)) if !age.is_zero() => Ok(age),
        _ => Err(entry.must_be("a time in quotes, such as \"14d\" or \"12h\"")),
    }
}
