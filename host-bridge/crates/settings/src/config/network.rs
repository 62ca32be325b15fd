//! The `[network]` and `[secrets]` tables, and the values that their flags share with them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use vmtool_egress::rules::{Hosts, Mapping, Pattern, Rule};

use super::document::{Entry, Mistake};

const NETWORK_KEYS: &str = "allow-hosts, map-hosts, publish";
const SECRET_KEYS: &str = "hosts, file, command, headers";
const BAD_NAME: &str = "a secret's name is that of a variable: letters, digits and _";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetworkConfig {
    pub allow_hosts: Vec<Rule>,
    pub map_hosts: Vec<Mapping>,
    pub publish: Vec<Publication>,
    /// By the name of the guest's variable.
    pub secrets: BTreeMap<String, SecretConfig>,
}

impl NetworkConfig {
    /// Lists add up, and a secret in `over` replaces one of its name.
    pub fn with(self, over: Self) -> Self {
        Self {
            allow_hosts: [self.allow_hosts, over.allow_hosts].concat(),
            map_hosts: [self.map_hosts, over.map_hosts].concat(),
            publish: [self.publish, over.publish].concat(),
            secrets: self.secrets.into_iter().chain(over.secrets).collect(),
        }
    }

    /// A closer rule would override a narrow one, so a host that any rule or mapping bears on is left as it is.
    pub fn allow_unless_ruled(&mut self, mut patterns: Vec<Pattern>) {
        patterns.retain(|pattern| match &pattern.hosts {
            Hosts::One(host) => {
                !self.allow_hosts.iter().any(|rule| rule.pattern.matches_host(host))
                    && self.map_hosts.iter().all(|mapping| mapping.from.host != *host)
            }
            _ => self.allow_hosts.iter().all(|rule| rule.requests.is_none()),
        });
        self.allow_hosts.extend(patterns.into_iter().map(|pattern| Rule { pattern, requests: None }));
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SecretConfig {
    pub hosts: Vec<Pattern>,
    pub source: Source,
    /// In lower case.
    pub headers: Vec<String>,
}

/// Where a secret's value comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Source {
    /// The host's variable of the same name.
    #[default]
    Variable,
    File(PathBuf),
    /// A program and its arguments.
    Command(Vec<String>),
}

/// `[HOST_PORT:]GUEST_PORT`. The host's port 0 stands for any free one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publication {
    pub host_port: u16,
    pub guest_port: u16,
}

impl FromStr for Publication {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, guest) = text.split_once(':').unwrap_or((text, text));
        match (host.parse(), guest.parse()) {
            (Ok(host_port), Ok(guest_port @ 1..)) => Ok(Self { host_port, guest_port }),
            _ => Err("write GUEST_PORT or HOST_PORT:GUEST_PORT; only the host's loopback can be bound".to_owned()),
        }
    }
}

impl fmt::Display for Publication {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host_port, self.guest_port)
    }
}

/// Reads `NAME=HOST[,HOST]`. No error quotes it, as the user may have put the value there.
pub fn parse_secret_flag(text: &str) -> Result<(String, Vec<Pattern>), String> {
    let form = "write --secret NAME=HOST[,HOST], and put the value in the variable NAME";
    let (name, hosts) = text.split_once('=').ok_or(form)?;
    let hosts: Result<_, _> = hosts.split(',').map(parse_secret_host).collect();
    let hosts = if is_variable(name) { hosts } else { Err(BAD_NAME.to_owned()) };
    Ok((name.to_owned(), hosts.map_err(|why| format!("{form} ({why})"))?))
}

fn parse_secret_host(text: &str) -> Result<Pattern, String> {
    let pattern: Pattern = text.trim().parse()?;
    if pattern.hosts == Hosts::Any {
        Err("a secret for every host would be no secret; name its hosts".to_owned())
    } else {
        Ok(pattern)
    }
}

fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

pub(super) fn parse_network(table: &Entry, network: &mut NetworkConfig) -> Result<(), Mistake> {
    for entry in table.table("network")? {
        match entry.key {
            "allow-hosts" => network.allow_hosts = entry.list(|item| item.like_flag(str::parse))?,
            "map-hosts" => network.map_hosts = entry.list(|item| item.like_flag(str::parse))?,
            "publish" => network.publish = entry.list(|item| item.like_flag(str::parse))?,
            key => {
                return Err(
                    entry.mistake(format!("unknown key `{key}` in [network]; the valid keys are {NETWORK_KEYS}"))
                );
            }
        }
    }
    Ok(())
}

pub(super) fn parse_secrets(table: &Entry, home: &Path) -> Result<BTreeMap<String, SecretConfig>, Mistake> {
    table.table("secrets.NAME")?.iter().map(|entry| Ok((entry.key.to_owned(), parse_secret(entry, home)?))).collect()
}

fn parse_secret(table: &Entry, home: &Path) -> Result<SecretConfig, Mistake> {
    if !is_variable(table.key) {
        return Err(table.mistake(BAD_NAME.to_owned()));
    }
    let word = |item: &Entry| item.text().map(str::to_owned).ok_or_else(|| item.must_be("a list of texts in quotes"));
    let header = |item: &Entry| {
        let is_name = |name: &&str| {
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        item.text().filter(is_name).map(str::to_ascii_lowercase).ok_or_else(|| item.must_be("a list of header names"))
    };
    let mut secret = SecretConfig::default();
    for entry in table.table(&format!("secrets.{}", table.key))? {
        match entry.key {
            "file" | "command" if secret.source != Source::Variable => {
                return Err(entry.mistake("a secret has one source; remove `file` or `command`".to_owned()));
            }
            "file" => secret.source = Source::File(entry.path(home)?),
            "command" => secret.source = Source::Command(entry.list(word)?),
            "hosts" => secret.hosts = entry.list(|item| item.like_flag(parse_secret_host))?,
            "headers" => secret.headers = entry.list(header)?,
            key => {
                return Err(entry.mistake(format!("unknown key `{key}` in a secret; the valid keys are {SECRET_KEYS}")));
            }
        }
    }
    if secret.hosts.is_empty() {
        return Err(table.mistake(format!("the secret {} has no hosts; add hosts = [\"example.com\"]", table.key)));
    }
    Ok(secret)
}
