//! The `[network]` and `[secrets]` tables, and the parsers of values that their flags share with them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use url::Url;
use vmtool_egress::rules::{HostPattern, Mapping, Pattern, Rule, Target};

use super::entry::{ParseError, TomlEntry};

const NETWORK_KEYS: &str = "allow-hosts, map-hosts, publish, fake-ip";
const SECRET_KEYS: &str = "hosts, file, command, git, registry, headers";
/// The shortest value of a secret. A shorter one would turn up in replies by chance, and be replaced there.
const MIN_SECRET_LENGTH: usize = 8;
const MAX_SECRET_LENGTH: usize = 8 << 10;
const BAD_SECRET_NAME: &str = "a secret's name must be the name of a variable: letters, digits and _";

/// Where the guest may connect, which of its ports are published, and which secrets it may use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetworkConfig {
    pub allow_hosts: Vec<Rule>,
    pub map_hosts: Vec<Mapping>,
    pub publish: Vec<Publication>,
    /// Whether names may resolve to 198.18.0.0/15, from which some proxies and VPNs answer every query.
    pub fake_ip: Option<bool>,
    /// The secrets, by the name of the guest variable that holds each one's placeholder.
    pub secrets: BTreeMap<String, SecretConfig>,
}

impl NetworkConfig {
    /// Merges `overrides` into this config. Lists are concatenated, and a secret replaces one with the same name.
    pub fn merged_with(self, overrides: Self) -> Self {
        Self {
            allow_hosts: [self.allow_hosts, overrides.allow_hosts].concat(),
            map_hosts: [self.map_hosts, overrides.map_hosts].concat(),
            publish: [self.publish, overrides.publish].concat(),
            fake_ip: overrides.fake_ip.or(self.fake_ip),
            secrets: self.secrets.into_iter().chain(overrides.secrets).collect(),
        }
    }

    /// Allows all requests to each of `patterns`, unless an existing rule or mapping may cover the same host.
    ///
    /// The most specific rule wins, so a new rule could otherwise override a narrow one, which allows only certain
    /// requests. For that reason a wildcard is added only if there is no narrow rule at all.
    pub fn allow_unless_covered(&mut self, mut patterns: Vec<Pattern>) {
        patterns.retain(|pattern| match &pattern.hosts {
            HostPattern::Exact(host) => {
                !self.allow_hosts.iter().any(|rule| rule.pattern.matches_host(host))
                    && self.map_hosts.iter().all(|mapping| mapping.from.host != *host)
            }
            _ => self.allow_hosts.iter().all(|rule| rule.request_filter.is_none()),
        });
        self.allow_hosts.extend(patterns.into_iter().map(|pattern| Rule { pattern, request_filter: None }));
    }
}

/// One `[secrets.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SecretConfig {
    /// The hosts to which the secret may be sent.
    pub hosts: Vec<Pattern>,
    pub source: SecretSource,
    /// More request headers in which the placeholder is replaced, in lower case.
    pub headers: Vec<String>,
    /// The git server for which it is the password.
    pub git: Option<Url>,
    /// Whether a flag names it. A session then does not start without it.
    pub is_required: bool,
}

/// Where a secret's value comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum SecretSource {
    /// The host's environment variable of the same name. If that is not set, a secret for a git server comes from the
    /// user's credential helper.
    #[default]
    Variable,
    /// The content of a file.
    File(PathBuf),
    /// The output of a program, given with its arguments.
    Command(Vec<String>),
    /// The variable if it is set, and otherwise the credential that the user's tool settings hold for this registry.
    Registry(Url),
}

/// A guest port that is published on the host's loopback, written `[HOST_PORT:]GUEST_PORT`. A host port of 0 stands for
/// any free port.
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

/// Parses `NAME=HOST[,HOST]` into the secret's name and hosts. No error quotes `text`, because the user may have put
/// the secret's value there by mistake.
pub fn parse_secret_flag(text: &str) -> Result<(String, Vec<Pattern>), String> {
    let usage = "write --secret NAME=HOST[,HOST], and put the value in the variable NAME";
    let (name, hosts) = text.split_once('=').ok_or(usage)?;
    if !is_shell_identifier(name) {
        return Err(format!("{usage} ({BAD_SECRET_NAME})"));
    }
    let hosts: Result<_, _> = hosts.split(',').map(parse_secret_host).collect();
    Ok((name.to_owned(), hosts.map_err(|problem| format!("{usage} ({problem})"))?))
}

/// Checks that `value` can be a secret's. The error does not quote it.
pub fn check_secret_value(value: &str) -> Result<(), String> {
    let is_one_line = value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
    if is_one_line && (MIN_SECRET_LENGTH..=MAX_SECRET_LENGTH).contains(&value.len()) {
        return Ok(());
    }
    Err(format!(
        "its value must be one line of {MIN_SECRET_LENGTH} to {MAX_SECRET_LENGTH} ASCII characters, to fit in an HTTP header"
    ))
}

fn parse_secret_host(text: &str) -> Result<Pattern, String> {
    let pattern: Pattern = text.trim().parse()?;
    if pattern.hosts == HostPattern::Any {
        Err("a secret cannot be sent to every host; name its hosts".to_owned())
    } else {
        Ok(pattern)
    }
}

fn is_shell_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Parses the `[network]` table into `network`, whose secrets come from another table and are left as they are.
pub(super) fn parse_network(table: &TomlEntry, network: &mut NetworkConfig) -> Result<(), ParseError> {
    for entry in table.table("network")? {
        match entry.key {
            "allow-hosts" => network.allow_hosts = entry.list(|item| item.parse_like_flag(str::parse))?,
            "map-hosts" => network.map_hosts = entry.list(|item| item.parse_like_flag(str::parse))?,
            "publish" => network.publish = entry.list(|item| item.parse_like_flag(str::parse))?,
            "fake-ip" => network.fake_ip = Some(entry.boolean()?),
            _ => return Err(entry.unknown_key("[network]", NETWORK_KEYS)),
        }
    }
    Ok(())
}

pub(super) fn parse_secrets(table: &TomlEntry, home: &Path) -> Result<BTreeMap<String, SecretConfig>, ParseError> {
    table.table("secrets.NAME")?.iter().map(|entry| Ok((entry.key.to_owned(), parse_secret(entry, home)?))).collect()
}

fn parse_secret(table: &TomlEntry, home: &Path) -> Result<SecretConfig, ParseError> {
    if !is_shell_identifier(table.key) {
        return Err(table.error(BAD_SECRET_NAME.to_owned()));
    }
    let mut secret = SecretConfig::default();
    for entry in table.table(&format!("secrets.{}", table.key))? {
        match entry.key {
            "file" | "command" | "registry" if secret.source != SecretSource::Variable => {
                let problem = "a secret can have only one source; keep one of `file`, `command` and `registry`";
                return Err(entry.error(problem.to_owned()));
            }
            "file" => secret.source = SecretSource::File(entry.path(home)?),
            "command" => secret.source = SecretSource::Command(entry.list(parse_argument)?),
            "registry" => secret.source = SecretSource::Registry(parse_server(&entry)?),
            "git" => secret.git = Some(parse_server(&entry)?),
            "hosts" => secret.hosts = entry.list(|item| item.parse_like_flag(parse_secret_host))?,
            "headers" => secret.headers = entry.list(parse_header_name)?,
            _ => return Err(entry.unknown_key("a secret", SECRET_KEYS)),
        }
    }
    let registry = match &secret.source {
        SecretSource::Registry(url) => Some(url),
        _ => None,
    };
    for target in secret.git.iter().chain(registry).filter_map(target_of) {
        if !secret.hosts.iter().any(|pattern| pattern.matches(&target)) {
            secret.hosts.push(Rule::from(target).pattern);
        }
    }
    if secret.hosts.is_empty() {
        return Err(table.error(format!("the secret {} has no hosts; add hosts = [\"example.com\"]", table.key)));
    }
    Ok(secret)
}

/// Returns the host and the port that an HTTP or HTTPS URL leads to.
pub fn target_of(url: &Url) -> Option<Target> {
    let port = url.port_or_known_default().filter(|port| *port != 0 && ["http", "https"].contains(&url.scheme()))?;
    Some(Target { host: url.host_str()?.parse().ok()?, port })
}

/// Parses the URL of a git server or a registry. The error does not quote it, because it may hold a password.
fn parse_server(entry: &TomlEntry) -> Result<Url, ParseError> {
    let url = entry.text().and_then(|text| Url::parse(text).ok());
    let is_usable = |url: &Url| target_of(url).is_some() && url.username().is_empty() && url.password().is_none();
    url.filter(is_usable).ok_or_else(|| entry.must_be("a URL without a login, such as \"https://example.com\""))
}

fn parse_argument(item: &TomlEntry) -> Result<String, ParseError> {
    item.text().map(str::to_owned).ok_or_else(|| item.must_be("a list of strings in quotes"))
}

fn parse_header_name(item: &TomlEntry) -> Result<String, ParseError> {
    let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    match item.text() {
        Some(name) if !name.is_empty() && name.bytes().all(is_name_byte) => Ok(name.to_ascii_lowercase()),
        _ => Err(item.must_be("a list of header names")),
    }
}
