//! Hosts, and the patterns that match them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_NAME_LENGTH: usize = 253;
const MAX_LABEL_LENGTH: usize = 63;

/// A host name or an IP address, in canonical form. It has been validated, so it is safe to print even if the
/// guest chose it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Host {
    /// A name, in lower case and without a final dot.
    Name(String),
    /// An address. An IPv4-mapped IPv6 address is stored as IPv4.
    Address(IpAddr),
}

impl Host {
    /// Parses `HOST[:PORT]`.
    pub fn parse_with_port(text: &str) -> Result<(Self, Option<u16>), String> {
        let (host, port) = split_port(text)?;
        Ok((host.parse()?, port))
    }

    /// Whether it refers to the local machine: `localhost`, a name under it, or a loopback or unspecified address.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name.rsplit('.').next() == Some("localhost"),
            Self::Address(address) => address.is_loopback() || address.is_unspecified(),
        }
    }

    /// Formats the host like `Display`, but without brackets around an IPv6 address.
    pub fn to_unbracketed_string(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Address(address) => address.to_string(),
        }
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.strip_suffix('.').unwrap_or(text);
        let unbracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(name);
        if let Ok(address) = unbracketed.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let is_label = |label: &str| {
            (1..=MAX_LABEL_LENGTH).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let name = name.to_ascii_lowercase();
        if name.len() > MAX_NAME_LENGTH || !name.split('.').all(is_label) || ends_in_number(&name) {
            return Err("it is not a host name or an address; write one like example.com, in ASCII".to_owned());
        }
        Ok(Self::Name(name))
    }
}

/// Whether the last label is a number. Resolvers and proxies treat such names, like `127.1` and
/// `0x7f000001`, as addresses.
fn ends_in_number(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
            _ => formatter.write_str(&self.to_unbracketed_string()),
        }
    }
}

/// The destination of a connection.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    /// The name or address.
    pub host: Host,
    /// The port. It is zero in a report about a packet that has no port.
    pub port: u16,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = Host::parse_with_port(text)?;
        Ok(Self { host, port: port.ok_or("it has no port; write HOST:PORT")? })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

/// The host part of a [`Pattern`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HostPattern {
    /// `*` matches any name or address.
    Any,
    /// `*.NAME` matches the names at any depth below this one, but not this name itself.
    Subdomains(String),
    /// Matches only this host.
    Exact(Host),
}

/// A pattern that matches targets. It is written `HOST[:PORT]`, where the host may have a wildcard.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    /// The hosts that it matches.
    pub hosts: HostPattern,
    /// The port that it matches, or `None` for every port.
    pub port: Option<u16>,
}

impl Pattern {
    /// Whether it matches `host`, ignoring the port.
    pub fn matches_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (HostPattern::Any, _) => true,
            (HostPattern::Subdomains(parent), Host::Name(name)) => {
                name.strip_suffix(parent).is_some_and(|start| start.ends_with('.'))
            }
            (HostPattern::Subdomains(_), Host::Address(_)) => false,
            (HostPattern::Exact(one), _) => one == host,
        }
    }

    /// Whether it matches the host and the port.
    pub fn matches(&self, target: &Target) -> bool {
        self.matches_host(&target.host) && self.port.is_none_or(|port| port == target.port)
    }

    /// Ranks the patterns that match the same host. An exact host ranks highest, then the longest wildcard,
    /// and then `*`.
    pub(super) fn specificity(&self) -> usize {
        match &self.hosts {
            HostPattern::Any => 0,
            HostPattern::Subdomains(parent) => parent.len(),
            HostPattern::Exact(_) => usize::MAX,
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (hosts, port) = split_port(text)?;
        let hosts = if hosts == "*" {
            HostPattern::Any
        } else if let Some(Ok(Host::Name(parent))) = hosts.strip_prefix("*.").map(str::parse) {
            HostPattern::Subdomains(parent)
        } else if hosts.contains('*') {
            return Err("a wildcard stands alone or first, as in *.example.com".to_owned());
        } else {
            HostPattern::Exact(hosts.parse()?)
        };
        Ok(Self { hosts, port })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            HostPattern::Any => formatter.write_str("*"),
            HostPattern::Subdomains(parent) => write!(formatter, "*.{parent}"),
            HostPattern::Exact(host) => host.fmt(formatter),
        }?;
        if let Some(port) = self.port {
            write!(formatter, ":{port}")?;
        }
        Ok(())
    }
}

/// Splits `HOST[:PORT]` into the unparsed host and the port.
fn split_port(text: &str) -> Result<(&str, Option<u16>), String> {
    match text.rsplit_once(':') {
        // An IPv6 address has a port only after its brackets.
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
            let number = port.parse().ok().filter(|number| *number != 0 && !port.starts_with('+'));
            Ok((host, Some(number.ok_or("a port is a number from 1 to 65535")?)))
        }
        _ => Ok((text, None)),
    }
}

convert_via_string!(Host, Pattern);
