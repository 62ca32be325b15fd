//! The `[guard]` and `[policy]` tables.

use regex::Regex;
use serde::{Deserialize, Serialize};
use vmtool_protocol::tool::ToolCall;

use super::entry::{ParseError, TomlEntry};

const GUARD_KEYS: &str = "deny-write, allow-write, deny-read, allow-read, mask, allow-git-config, hold";
const POLICY_KEYS: &str = "allow-tools, deny-commands, deny-paths";

/// The user's changes to the guard's rules, which the file server enforces. Path patterns are written as in
/// `.gitignore`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct GuardConfig {
    pub deny_write: Vec<String>,
    pub allow_write: Vec<String>,
    pub deny_read: Vec<String>,
    pub allow_read: Vec<String>,
    /// Patterns of the dotenv files that the guest reads with their keys, but with harmless values.
    // An older remote end refuses a field that it does not know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mask: Vec<String>,
    /// Patterns of the git config keys that the guest may set, although the guard would refuse them.
    pub allow_git_config: Vec<String>,
    /// Whether a command's change to an agent file or a hooks folder is held for the user, instead of being refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<bool>,
}

impl GuardConfig {
    /// Whether changes are held, which is the default.
    pub fn holds_changes(&self) -> bool {
        self.hold != Some(false)
    }
}

/// The rules that block a call because of its tool or its text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PolicyConfig {
    /// The tools that may be called. `None` allows all seven.
    pub allow_tools: Option<Vec<String>>,
    /// Regular expressions that block a command.
    pub deny_commands: Vec<String>,
    /// Regular expressions that block a file tool's path.
    pub deny_paths: Vec<String>,
}

pub(super) fn parse_guard(table: &TomlEntry) -> Result<GuardConfig, ParseError> {
    let patterns =
        |entry: &TomlEntry| checked_strings(entry, "a pattern as in .gitignore", vmtool_share_fs::check_pattern);
    let check_git_key = |key: &str| if key.contains('.') { Ok(()) } else { Err("it has no dot".to_owned()) };
    let mut guard = GuardConfig::default();
    for entry in table.table("guard")? {
        match entry.key {
            "deny-write" => guard.deny_write = patterns(&entry)?,
            "allow-write" => guard.allow_write = patterns(&entry)?,
            "deny-read" => guard.deny_read = patterns(&entry)?,
            "allow-read" => guard.allow_read = patterns(&entry)?,
            "mask" => guard.mask = patterns(&entry)?,
            "allow-git-config" => {
                guard.allow_git_config = checked_strings(&entry, "a key such as filter.*.clean", check_git_key)?
            }
            "hold" => guard.hold = Some(entry.boolean()?),
            _ => return Err(entry.unknown_key("[guard]", GUARD_KEYS)),
        }
    }
    Ok(guard)
}

pub(super) fn parse_policy(table: &TomlEntry) -> Result<PolicyConfig, ParseError> {
    let check_regex = |text: &str| {
        // The error's last line says what is wrong. The lines before it only point at the position.
        Regex::new(text).map(drop).map_err(|error| error.to_string().lines().last().unwrap_or_default().to_owned())
    };
    let regexes = |entry: &TomlEntry| checked_strings(entry, "a regular expression", check_regex);
    let mut policy = PolicyConfig::default();
    for entry in table.table("policy")? {
        match entry.key {
            "allow-tools" => {
                policy.allow_tools = Some(checked_strings(&entry, "a tool", |name| parse_tool(name).map(drop))?)
            }
            "deny-commands" => policy.deny_commands = regexes(&entry)?,
            "deny-paths" => policy.deny_paths = regexes(&entry)?,
            _ => return Err(entry.unknown_key("[policy]", POLICY_KEYS)),
        }
    }
    Ok(policy)
}

/// Returns `name` if it is the name of a tool.
pub fn parse_tool(name: &str) -> Result<String, String> {
    if !ToolCall::NAMES.contains(&name) {
        return Err(format!("the tools are {}", ToolCall::NAMES.join(", ")));
    }
    Ok(name.to_owned())
}

/// Parses a list of strings, each of which must pass `check`. `what` describes a valid item, for the error.
fn checked_strings(
    entry: &TomlEntry,
    what: &str,
    check: impl Fn(&str) -> Result<(), String>,
) -> Result<Vec<String>, ParseError> {
    entry.list(|item| {
        let text = item.text().ok_or_else(|| item.must_be("a list of strings in quotes"))?;
        check(text).map_err(|why| item.error(format!("{text:?} in `{}` is not {what}: {why}", item.key)))?;
        Ok(text.to_owned())
    })
}
