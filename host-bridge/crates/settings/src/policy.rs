//! Rules on the text of a call. They steer the model, which can always spell a command another way; the VM and the
//! guard are what hold it in.

use regex::Regex;
use vmtool_protocol::setup::WORKSPACE;

use crate::config::PolicyConfig;

#[derive(Clone)]
pub struct Policy {
    allow_tools: Option<Vec<String>>,
    deny_commands: Vec<Regex>,
    deny_paths: Vec<Regex>,
}

/// Why a call is not made.
#[derive(Debug, PartialEq, Eq)]
pub struct Blocked {
    /// The key in `[policy]`.
    pub rule: &'static str,
    /// The tool, or the expression that matched.
    pub detail: String,
}

impl Policy {
    pub fn new(config: PolicyConfig) -> Result<Self, regex::Error> {
        let compile = |texts: &[String]| texts.iter().map(|text| Regex::new(text)).collect::<Result<_, _>>();
        Ok(Self {
            deny_commands: compile(&config.deny_commands)?,
            deny_paths: compile(&config.deny_paths)?,
            allow_tools: config.allow_tools,
        })
    }

    /// Every command counts as a call of bash.
    pub fn check_command(&self, command: &str) -> Result<(), Blocked> {
        self.check_tool("bash")?;
        first_match("deny-commands", &self.deny_commands, &[command])
    }

    /// `path` is the guest's. Within the workspace it is also tried as relative to that.
    pub fn check_path(&self, tool: &str, path: &str) -> Result<(), Blocked> {
        self.check_tool(tool)?;
        let relative = path.strip_prefix(WORKSPACE).and_then(|rest| rest.strip_prefix('/'));
        first_match("deny-paths", &self.deny_paths, &[path, relative.unwrap_or(path)])
    }

    pub fn check_tool(&self, tool: &str) -> Result<(), Blocked> {
        let is_allowed = self.allow_tools.as_ref().is_none_or(|tools| tools.iter().any(|allowed| allowed == tool));
        is_allowed.then_some(()).ok_or_else(|| Blocked { rule: "allow-tools", detail: tool.to_owned() })
    }

    /// Its rules, for `status`.
    pub fn describe(&self) -> Vec<String> {
        let tools = self.allow_tools.iter().map(|tools| format!("allow-tools: {}", tools.join(" ")));
        let commands = self.deny_commands.iter().map(|regex| format!("deny-commands: {regex}"));
        tools.chain(commands).chain(self.deny_paths.iter().map(|regex| format!("deny-paths: {regex}"))).collect()
    }
}

fn first_match(rule: &'static str, regexes: &[Regex], texts: &[&str]) -> Result<(), Blocked> {
    let matching = regexes.iter().find(|regex| texts.iter().any(|text| regex.is_match(text)));
    matching.map_or(Ok(()), |regex| Err(Blocked { rule, detail: regex.to_string() }))
}
