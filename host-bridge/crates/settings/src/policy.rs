//! The policy: rules that block a call because of its tool or its text.
//!
//! They steer the model, but are not a security boundary, since a command can always be written another way. The VM and
//! the guard are what confine it.

use regex::Regex;

use crate::config::PolicyConfig;

/// The compiled rules of the `[policy]` table.
#[derive(Clone)]
pub struct Policy {
    allow_tools: Option<Vec<String>>,
    deny_commands: Vec<Regex>,
    deny_paths: Vec<Regex>,
}

/// Why the policy has blocked a call.
#[derive(Debug, PartialEq, Eq)]
pub struct Blocked {
    /// The key in `[policy]` whose rule applied.
    pub rule: &'static str,
    /// The tool's name, or the regular expression that matched.
    pub detail: String,
}

impl Policy {
    /// Compiles the regular expressions in `config`.
    pub fn new(config: PolicyConfig) -> Result<Self, regex::Error> {
        let compile = |texts: &[String]| texts.iter().map(|text| Regex::new(text)).collect::<Result<_, _>>();
        Ok(Self {
            deny_commands: compile(&config.deny_commands)?,
            deny_paths: compile(&config.deny_paths)?,
            allow_tools: config.allow_tools,
        })
    }

    /// Checks a command. Every command counts as a call of the `bash` tool.
    pub fn check_command(&self, command: &str) -> Result<(), Blocked> {
        self.check_tool("bash")?;
        check_deny_list("deny-commands", &self.deny_commands, &[command])
    }

    /// Checks a file tool's call, given every form in which its path can be written.
    pub fn check_path(&self, tool: &str, forms: &[String]) -> Result<(), Blocked> {
        self.check_tool(tool)?;
        check_deny_list("deny-paths", &self.deny_paths, forms)
    }

    /// Returns the regular expressions of `deny-paths`.
    pub fn denied_paths(&self) -> Vec<String> {
        self.deny_paths.iter().map(ToString::to_string).collect()
    }

    /// Checks that `allow-tools` permits `tool`.
    pub fn check_tool(&self, tool: &str) -> Result<(), Blocked> {
        let is_allowed = self.allow_tools.as_ref().is_none_or(|tools| tools.iter().any(|allowed| allowed == tool));
        if is_allowed { Ok(()) } else { Err(Blocked { rule: "allow-tools", detail: tool.to_owned() }) }
    }

    /// Returns one line for each rule, for `vmtool status`.
    pub fn describe(&self) -> Vec<String> {
        let tools = self.allow_tools.iter().map(|tools| format!("allow-tools: {}", tools.join(" ")));
        let commands = self.deny_commands.iter().map(|regex| format!("deny-commands: {regex}"));
        let paths = self.deny_paths.iter().map(|regex| format!("deny-paths: {regex}"));
        tools.chain(commands).chain(paths).collect()
    }
}

/// Fails with the first of `regexes` that matches any of `texts`.
fn check_deny_list(rule: &'static str, regexes: &[Regex], texts: &[impl AsRef<str>]) -> Result<(), Blocked> {
    match regexes.iter().find(|regex| texts.iter().any(|text| regex.is_match(text.as_ref()))) {
        Some(regex) => Err(Blocked { rule, detail: regex.to_string() }),
        None => Ok(()),
    }
}
