//! Hosts, and the patterns that match them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// A name or an address in its one spelling. It is safe to print, whoever chose it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Host {
    /// In lower case, without a final dot.
    Name(String),
    /// Never an IPv4 address in its IPv6 form.
    Address(IpAddr),
}

impl Host {
    /// Reads `HOST[:PORT]`.
    pub fn with_port(text: &str) -> Result<(Self, Option<u16>), String> {
        let (host, port) = split_port(text)?;
        Ok((host.parse()?, port))
    }

    /// Whether it means the machine that uses it.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name.rsplit('.').next() == Some("localhost"),
            Self::Address(address) => address.is_loopback() || address.is_unspecified(),
        }
    }

    /// Without the brackets of an IPv6 address.
    pub fn bare(&self) -> String {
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
            (1..=MAX_LABEL).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let name = name.to_ascii_lowercase();
        if name.len() > MAX_NAME || !name.split('.').all(is_label) || ends_in_number(&name) {
            return Err("it is not a host name or an address; write one like example.com, in ASCII".to_owned());
        }
        Ok(Self::Name(name))
    }
}

/// Resolvers and proxies take `127.1` and `0x7f000001` for addresses.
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
            _ => formatter.write_str(&self.bare()),
        }
    }
}

/// Where a connection goes.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = Host::with_port(text)?;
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
pub enum Hosts {
    /// `*`: any name or address.
    Any,
    /// `*.NAME`: the names at any depth below this one, but not itself.
    Below(String),
    /// Just this one.
    One(Host),
}

/// `HOST[:PORT]`, with wildcards. Without a port it matches any.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[allow(missing_docs, reason = "described above")]
pub struct Pattern {
    pub hosts: Hosts,
    pub port: Option<u16>,
}

impl Pattern {
    /// Whether it matches on some port.
    pub fn matches_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Any, _) => true,
            (Hosts::Below(parent), Host::Name(name)) => {
                name.strip_suffix(parent).is_some_and(|start| start.ends_with('.'))
            }
            (Hosts::Below(_), Host::Address(_)) => false,
            (Hosts::One(one), _) => one == host,
        }
    }

    /// Whether it matches the host and the port.
    pub fn matches(&self, target: &Target) -> bool {
        self.matches_host(&target.host) && self.port.is_none_or(|port| port == target.port)
    }

    /// Of two patterns that match a host, the one that names it more closely has the greater.
    pub(super) fn closeness(&self) -> usize {
        match &self.hosts {
            Hosts::Any => 0,
            Hosts::Below(parent) => parent.len(),
            Hosts::One(_) => usize::MAX,
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (hosts, port) = split_port(text)?;
        let hosts = match hosts.strip_prefix("*.").map(str::parse) {
            _ if hosts == "*" => Hosts::Any,
            Some(Ok(Host::Name(parent))) => Hosts::Below(parent),
            _ if hosts.contains('*') => return Err("a wildcard stands alone or first, as in *.example.com".to_owned()),
            _ => Hosts::One(hosts.parse()?),
        };
        Ok(Self { hosts, port })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => formatter.write_str("*"),
            Hosts::Below(parent) => write!(formatter, "*.{parent}"),
            Hosts::One(host) => host.fmt(formatter),
        }?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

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

travels_as_text!(Host, Pattern);
