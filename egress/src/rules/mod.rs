//! The user's network rules: their syntax, and what they allow. Nothing here does I/O.
//!
//! The bridge applies the rules to connections, and the proxy applies them to HTTP requests.

/// Implements the conversions with which serde stores a type as the text that the user writes. Whatever is read back is
/// therefore validated again.
macro_rules! convert_via_string {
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
mod request_filter;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use address::{is_fake_ip, is_public};
pub use host::{Host, HostPattern, Pattern, Target};
pub use request_filter::RequestFilter;

const MAX_RULE_LENGTH: usize = 1024;

/// A rule that allows connections. It is written `[METHOD,... ]HOST[:PORT][/PATH]`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    /// The targets that it lets the guest connect to.
    pub pattern: Pattern,
    /// The only requests that it allows there, if it names methods or a path. Such a rule is called narrow.
    pub request_filter: Option<RequestFilter>,
}

impl From<Target> for Rule {
    fn from(Target { host, port }: Target) -> Self {
        Self { pattern: Pattern { hosts: HostPattern::Exact(host), port: Some(port) }, request_filter: None }
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err("it is a URL; leave out the scheme, as in example.com or example.com/path".to_owned());
        }
        let (methods, location) = text.trim().rsplit_once(' ').unwrap_or(("", text.trim()));
        let methods: Vec<_> = methods.split([',', ' ']).filter(|word| !word.is_empty()).map(str::to_owned).collect();
        if !methods.iter().all(|method| method.bytes().all(|byte| byte.is_ascii_uppercase())) {
            return Err(
                "give one host to a rule, after any methods in capitals, as in 'GET,POST example.com'".to_owned()
            );
        }
        let (pattern, prefix) = location.split_at(location.find('/').unwrap_or(location.len()));
        let pattern: Pattern = pattern.parse()?;
        let prefix = if prefix == "/" { "" } else { prefix };
        let is_plain = prefix.bytes().all(|byte| byte.is_ascii_graphic() && !b"*?#".contains(&byte));
        if !is_plain || request_filter::may_contain_dot_dot(prefix) || text.len() > MAX_RULE_LENGTH {
            return Err("a path is a short prefix such as /v1/, percent-encoded and without *, ?, # or ..".to_owned());
        }
        // Without this check, CIDR notation such as `10.0.0.0/8` would parse as one address and the path `/8`.
        let is_address = matches!(pattern, Pattern { hosts: HostPattern::Exact(Host::Address(_)), port: None });
        if is_address && prefix.trim_start_matches('/').parse::<u8>().is_ok() {
            return Err("a rule cannot name a range of addresses; name each one".to_owned());
        }
        let is_narrow = !methods.is_empty() || !prefix.is_empty();
        let request_filter = is_narrow.then(|| RequestFilter { methods, prefix: prefix.to_owned() });
        Ok(Self { pattern, request_filter })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(RequestFilter { methods, prefix }) = &self.request_filter else { return self.pattern.fmt(formatter) };
        let space = if methods.is_empty() { "" } else { " " };
        write!(formatter, "{}{space}{}{prefix}", methods.join(","), self.pattern)
    }
}

/// Allows one name and port, and redirects its connections to a service of the user's choice. It is written
/// `NAME:PORT=ADDR:PORT`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
pub struct Mapping {
    /// The target that the guest connects to.
    pub from: Target,
    /// The target that the host connects to instead.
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

convert_via_string!(Rule, Mapping);

/// Everything that the guest may connect to. The default allows nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Policy {
    /// The rules. Their order does not matter.
    pub rules: Vec<Rule>,
    /// The mappings. If two are for the same name and port, the later one applies.
    pub mappings: Vec<Mapping>,
    /// Whether a name may resolve to a fake IP address, as if that were public. See [`is_fake_ip`].
    pub allows_fake_ip: bool,
}

/// The permission to connect to one target, with its conditions.
#[derive(Debug, PartialEq, Eq)]
pub struct Grant {
    /// The target to connect to instead, if a mapping applies.
    pub mapped_to: Option<Target>,
    /// If there are any filters, the connection may carry only HTTP requests that match one.
    pub request_filters: Vec<RequestFilter>,
    /// Whether TLS that is not inspected may lack a server name.
    ///
    /// An address may serve many sites, and without a name its server cannot hold the guest to the allowed one. So this
    /// needs a mapping or a rule with a port, which single out one service, or `*`, which allows the address anyway.
    pub allows_missing_server_name: bool,
}

impl Policy {
    /// Decides whether the guest may connect to `target`, and on what conditions.
    ///
    /// Of the rules that match, only the most specific ones count. If any of those is narrow, only the narrow ones do.
    pub fn grant_for(&self, target: &Target) -> Option<Grant> {
        let mapped_to = self.mappings.iter().rfind(|mapping| mapping.from == *target).map(|mapping| mapping.to.clone());
        // `*` stands for the internet, so it does not apply to a mapped name.
        let applies = |rule: &&Rule| {
            rule.pattern.matches(target) && (mapped_to.is_none() || rule.pattern.hosts != HostPattern::Any)
        };
        let matching = self.rules.iter().filter(applies);
        let highest = matching.clone().map(|rule| rule.pattern.specificity()).max();
        if highest.is_none() && mapped_to.is_none() {
            return None;
        }
        let names_service_or_any_host =
            |rule: &Rule| rule.pattern.port.is_some() || rule.pattern.hosts == HostPattern::Any;
        let allows_missing_server_name = mapped_to.is_some()
            || matching.clone().filter(|rule| rule.request_filter.is_none()).any(names_service_or_any_host);
        let most_specific = matching.filter(|rule| Some(rule.pattern.specificity()) == highest);
        let request_filters = most_specific.filter_map(|rule| rule.request_filter.clone()).collect();
        Some(Grant { mapped_to, request_filters, allows_missing_server_name })
    }

    /// Whether a rule matches `host` on some port. Only then may the bridge look its name up.
    pub fn has_rule_for(&self, host: &Host) -> bool {
        self.rules.iter().any(|rule| rule.pattern.matches_host(host))
    }

    /// Whether a mapping applies to `host` on some port.
    pub fn has_mapping_for(&self, host: &Host) -> bool {
        self.mappings.iter().any(|mapping| mapping.from.host == *host)
    }

    /// Whether the bridge may connect to `address`, which the allowed `host` has resolved to.
    ///
    /// It may if a rule names that address, or if the address leads to the internet and `is_own` says that it is
    /// not this machine's.
    pub fn allows_address(&self, host: &Host, address: SocketAddr, is_own: impl Fn(IpAddr) -> bool) -> bool {
        let target = Target { host: Host::Address(address.ip().to_canonical()), port: address.port() };
        let names_address = |rule: &Rule| rule.pattern.hosts != HostPattern::Any && rule.pattern.matches(&target);
        // A fake address that the guest has chosen could stand for any name that the host has looked up.
        let stands_for_name = self.allows_fake_ip && matches!(host, Host::Name(_)) && is_fake_ip(address.ip());
        let leads_to_internet = is_public(address.ip()) || stands_for_name;
        self.rules.iter().any(names_address) || (leads_to_internet && !is_own(address.ip()))
    }
}
