//! The `[guard]` and `[policy]` tables.

use regex::Regex;
use serde::{Deserialize, Serialize};
use vmtool_protocol::tool::ToolCall;

use super::document::{Entry, Mistake};

const GUARD_KEYS: &str = "deny-write, allow-write, deny-read, allow-read, allow-git-config";
const POLICY_KEYS: &str = "allow-tools, deny-commands, deny-paths";

/// Changes to the rules that the file server enforces. Patterns are written as in `.gitignore`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct GuardConfig {
    pub deny_write: Vec<String>,
    pub allow_write: Vec<String>,
    pub deny_read: Vec<String>,
    pub allow_read: Vec<String>,
    pub allow_git_config: Vec<String>,
}

/// Rules on the text of calls.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PolicyConfig {
    /// Without a list, all seven.
    pub allow_tools: Option<Vec<String>>,
    pub deny_commands: Vec<String>,
    pub deny_paths: Vec<String>,
}

pub(super) fn parse_guard(table: &Entry) -> Result<GuardConfig, Mistake> {
    let patterns = |entry: &Entry| texts(entry, "a pattern as in .gitignore", vmtool_share_fs::check_pattern);
    let check_git_key = |key: &str| key.contains('.').then_some(()).ok_or_else(|| "it has no dot".to_owned());
    let mut guard = GuardConfig::default();
    for entry in table.table("guard")? {
        match entry.key {
            "deny-write" => guard.deny_write = patterns(&entry)?,
            "allow-write" => guard.allow_write = patterns(&entry)?,
            "deny-read" => guard.deny_read = patterns(&entry)?,
            "allow-read" => guard.allow_read = patterns(&entry)?,
            "allow-git-config" => {
                guard.allow_git_config = texts(&entry, "a key such as filter.*.clean", check_git_key)?
            }
            key => {
                return Err(entry.mistake(format!("unknown key `{key}` in [guard]; the valid keys are {GUARD_KEYS}")));
            }
        }
    }
    Ok(guard)
}

pub(super) fn parse_policy(table: &Entry) -> Result<PolicyConfig, Mistake> {
    let check_regex = |text: &str| {
        // The last line says what is wrong; those before it draw the place.
        Regex::new(text).map(drop).map_err(|error| error.to_string().lines().last().unwrap_or_default().to_owned())
    };
    let regexes = |entry: &Entry| texts(entry, "a regular expression", check_regex);
    let mut policy = PolicyConfig::default();
    for entry in table.table("policy")? {
        match entry.key {
            "allow-tools" => policy.allow_tools = Some(texts(&entry, "a tool", |name| parse_tool(name).map(drop))?),
            "deny-commands" => policy.deny_commands = regexes(&entry)?,
            "deny-paths" => policy.deny_paths = regexes(&entry)?,
            key => {
                return Err(entry.mistake(format!("unknown key `{key}` in [policy]; the valid keys are {POLICY_KEYS}")));
            }
        }
    }
    Ok(policy)
}

/// Checks a tool's name.
pub fn parse_tool(name: &str) -> Result<String, String> {
    let known = ToolCall::NAMES.contains(&name).then(|| name.to_owned());
    known.ok_or_else(|| format!("the tools are {}", ToolCall::NAMES.join(", ")))
}

fn texts(entry: &Entry, what: &str, check: impl Fn(&str) -> Result<(), String>) -> Result<Vec<String>, Mistake> {
    entry.list(|item| {
        let text = item.text().ok_or_else(|| item.must_be("a list of texts in quotes"))?;
        check(text).map_err(|why| item.mistake(format!("{text:?} in `{}` is not {what}: {why}", item.key)))?;
        Ok(text.to_owned())
    })
}
