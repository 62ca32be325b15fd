//! What the user allows, as plain functions. The bridge applies them to connections, and the proxy to requests.

/// Stores and sends a type as the text that the user writes, so that whatever is read back is checked again.
macro_rules! travels_as_text {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    )*};
}

mod address;
mod host;
mod requests;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use address::is_public;
pub use host::{Host, Hosts, Pattern, Target};
pub use requests::Requests;

const MAX_RULE: usize = 1024;

/// `[METHOD,... ]HOST[:PORT][/PATH]`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    /// Where it lets the guest connect.
    pub pattern: Pattern,
    /// If given, nothing else may be sent there.
    pub requests: Option<Requests>,
}

impl From<Target> for Rule {
    fn from(Target { host, port }: Target) -> Self {
        Self { pattern: Pattern { hosts: Hosts::One(host), port: Some(port) }, requests: None }
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err("it is a URL; leave out the scheme, as in example.com or example.com/path".to_owned());
        }
        let (methods, place) = text.trim().rsplit_once(' ').unwrap_or(("", text.trim()));
        let methods: Vec<_> = methods.split([',', ' ']).filter(|word| !word.is_empty()).map(str::to_owned).collect();
        if !methods.iter().all(|method| method.bytes().all(|byte| byte.is_ascii_uppercase())) {
            return Err(
                "give one host to a rule, after any methods in capitals, as in 'GET,POST example.com'".to_owned()
            );
        }
        let (pattern, prefix) = place.split_at(place.find('/').unwrap_or(place.len()));
        let (pattern, prefix): (Pattern, _) = (pattern.parse()?, if prefix == "/" { "" } else { prefix });
        let is_plain = prefix.bytes().all(|byte| byte.is_ascii_graphic() && !b"*?#".contains(&byte));
        if !is_plain || requests::may_climb(prefix) || text.len() > MAX_RULE {
            return Err("a path is a short prefix such as /v1/, percent-encoded and without *, ?, # or ..".to_owned());
        }
        let is_address = matches!(pattern, Pattern { hosts: Hosts::One(Host::Address(_)), port: None });
        if is_address && prefix.trim_start_matches('/').parse::<u8>().is_ok() {
            return Err("a rule cannot name a range of addresses; name each one".to_owned());
        }
        let is_narrow = !methods.is_empty() || !prefix.is_empty();
        Ok(Self { pattern, requests: is_narrow.then(|| Requests { methods, prefix: prefix.to_owned() }) })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Requests { methods, prefix }) = &self.requests else { return self.pattern.fmt(formatter) };
        let space = if methods.is_empty() { "" } else { " " };
        write!(formatter, "{}{space}{}{prefix}", methods.join(","), self.pattern)
    }
}

/// `NAME:PORT=ADDR:PORT`: allows a name, and leads it to a service of the user's choice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
pub struct Mapping {
    /// What the guest connects to.
    pub from: Target,
    /// What the host connects to.
    pub to: Target,
}

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (from, to) = text.split_once('=').ok_or("write NAME:PORT=ADDR:PORT, as in db.test:5432=127.0.0.1:5432")?;
        let mapping = Self { from: from.parse()?, to: to.parse()? };
        if mapping.from.host.is_loopback() {
            return Err(format!("in the VM, {} is the VM itself; choose a name such as db.test", mapping.from.host));
        }
        Ok(mapping)
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}={}", self.from, self.to)
    }
}

travels_as_text!(Rule, Mapping);

/// All that is allowed. The default allows nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Policy {
    /// In any order.
    pub rules: Vec<Rule>,
    /// Of two for one name and port, the later counts.
    pub mappings: Vec<Mapping>,
}

/// How a connection is allowed.
#[derive(Debug, PartialEq, Eq)]
pub struct Leave {
    /// Where it goes instead.
    pub mapped_to: Option<Target>,
    /// Unless this is empty, it carries only these.
    pub requests: Vec<Requests>,
}

impl Policy {
    /// The rules that name the host most closely decide. If some of them narrow it, only those count.
    pub fn leave_for(&self, target: &Target) -> Option<Leave> {
        let mapped_to = self.mappings.iter().rfind(|mapping| mapping.from == *target).map(|mapping| mapping.to.clone());
        // `*` is about the internet, which a mapped name is no part of.
        let applies =
            |rule: &&Rule| rule.pattern.matches(target) && (mapped_to.is_none() || rule.pattern.hosts != Hosts::Any);
        let closest = self.rules.iter().filter(applies).map(|rule| rule.pattern.closeness()).max();
        let deciding = self.rules.iter().filter(applies).filter(|rule| Some(rule.pattern.closeness()) == closest);
        let requests = deciding.filter_map(|rule| rule.requests.clone()).collect();
        (closest.is_some() || mapped_to.is_some()).then_some(Leave { mapped_to, requests })
    }

    /// Whether a rule matches the host on some port. Only then may its name be looked up.
    pub fn has_rule_for(&self, host: &Host) -> bool {
        self.rules.iter().any(|rule| rule.pattern.matches_host(host))
    }

    /// Whether the host is mapped on some port.
    pub fn maps(&self, host: &Host) -> bool {
        self.mappings.iter().any(|mapping| mapping.from.host == *host)
    }

    /// Whether an allowed host may turn out to be at `address`. `is_own` tells the host's own addresses.
    pub fn admits(&self, address: SocketAddr, is_own: impl Fn(IpAddr) -> bool) -> bool {
        let target = Target { host: Host::Address(address.ip().to_canonical()), port: address.port() };
        self.rules.iter().any(|rule| rule.pattern.hosts != Hosts::Any && rule.pattern.matches(&target))
            || (is_public(address.ip()) && !is_own(address.ip()))
    }
}
