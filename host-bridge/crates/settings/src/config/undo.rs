//! The `[undo]` table.

use std::time::Duration;

use vmtool_share_fs::journal::Limits;

use super::document::{Entry, Mistake};
use super::{Size, parse_size_at_least};

const KEYS: &str = "enabled, max-size, max-age";
const DEFAULT_SIZE: Size = Size::from_mib(5 << 10);
const DEFAULT_AGE: Duration = Duration::from_secs(14 * 24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UndoConfig {
    pub enabled: Option<bool>,
    pub max_size: Option<Size>,
    pub max_age: Option<Duration>,
}

impl UndoConfig {
    pub fn with(self, over: Self) -> Self {
        Self {
            enabled: over.enabled.or(self.enabled),
            max_size: over.max_size.or(self.max_size),
            max_age: over.max_age.or(self.max_age),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled != Some(false)
    }

    pub fn limits(&self) -> Limits {
        Limits {
            max_bytes: self.max_size.unwrap_or(DEFAULT_SIZE).bytes(),
            max_age: self.max_age.unwrap_or(DEFAULT_AGE),
        }
    }
}

pub(super) fn parse_undo(table: &Entry) -> Result<UndoConfig, Mistake> {
    let mut undo = UndoConfig::default();
    for entry in table.table("undo")? {
        match entry.key {
            "enabled" => undo.enabled = Some(entry.boolean()?),
            "max-size" => {
                undo.max_size = Some(entry.like_flag(|text| parse_size_at_least(text, Size::from_mib(1), "room"))?)
            }
            "max-age" => {
                let age =
                    entry.text().and_then(|text| humantime::parse_duration(text).ok()).filter(|age| !age.is_zero());
                undo.max_age = Some(age.ok_or_else(|| entry.must_be("a time in quotes, such as \"14d\" or \"12h\""))?);
            }
            key => return Err(entry.mistake(format!("unknown key `{key}` in [undo]; the valid keys are {KEYS}"))),
        }
    }
    Ok(undo)
}
