//! The `[env]` table.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vmtool_base::names::is_valid_variable_name;

use super::entry::{ParseError, TomlEntry};

const KEYS: &str = "mode, allow, deny, set";
const MODES: [(&str, EnvMode); 2] = [("denylist", EnvMode::Denylist), ("allowlist", EnvMode::Allowlist)];

/// The user's rules for which variables reach the guest. Patterns ignore case, and `*` stands for any text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EnvConfig {
    /// What happens to a variable that no rule names.
    pub mode: EnvMode,
    /// Patterns of names that pass whatever the built-in rules say.
    pub allow: Vec<String>,
    /// Patterns of names that are dropped, even if `allow` matches.
    pub deny: Vec<String>,
    /// Variables to set, as `--env NAME=VALUE` does. The flag takes precedence.
    pub set: BTreeMap<String, String>,
}

/// What happens to a variable that no rule names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EnvMode {
    /// It passes.
    #[default]
    Denylist,
    /// It is dropped, unless it is one of a few base variables such as `PATH`.
    Allowlist,
}

pub(super) fn parse_env(table: &TomlEntry) -> Result<EnvConfig, ParseError> {
    let mut env = EnvConfig::default();
    for entry in table.table("env")? {
        match entry.key {
            "mode" => env.mode = entry.one_of(&MODES)?,
            "allow" => env.allow = entry.list(parse_name_pattern)?,
            "deny" => env.deny = entry.list(parse_name_pattern)?,
            "set" => env.set = entry.table("env.set")?.iter().map(parse_variable).collect::<Result<_, _>>()?,
            _ => {
                let valid_keys = format!("{KEYS}; variables go under [env.set], other keys above [env]");
                return Err(entry.unknown_key("[env]", &valid_keys));
            }
        }
    }
    Ok(env)
}

fn parse_name_pattern(item: &TomlEntry) -> Result<String, ParseError> {
    let pattern = item.text().filter(|pattern| is_valid_variable_name(pattern));
    pattern.map(str::to_owned).ok_or_else(|| item.must_be("a list of names without values, such as [\"ACME_*\"]"))
}

/// Returns the name and the value of an entry of `[env.set]`.
fn parse_variable(entry: &TomlEntry) -> Result<(String, String), ParseError> {
    if !is_valid_variable_name(entry.key) {
        return Err(entry.error("a variable's name cannot be empty or hold = or NUL; write NAME = \"value\"".into()));
    }
    match entry.text() {
        Some(value) if !value.contains('\0') => Ok((entry.key.to_owned(), value.to_owned())),
        _ => Err(entry.must_be("text in quotes, without NUL")),
    }
}
