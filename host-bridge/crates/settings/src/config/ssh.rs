//! The `[ssh]` table, which says what the user's ssh keys may do for the guest.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use super::entry::{ParseError, TomlEntry};

/// What the user's ssh keys may do for the guest. By default they do nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SshConfig {
    /// Whether git may sign with the user's signing key.
    pub sign: Option<bool>,
    /// The servers that the guest may log in to.
    pub hosts: Vec<SshHost>,
}

impl SshConfig {
    /// Merges `overrides` into this config. The hosts add up.
    pub fn merged_with(self, overrides: Self) -> Self {
        Self { sign: overrides.sign.or(self.sign), hosts: [self.hosts, overrides.hosts].concat() }
    }

    /// Whether git may sign with the user's signing key.
    pub fn may_sign(&self) -> bool {
        self.sign == Some(true)
    }
}

/// A server that the guest may log in to, written `[USER@]HOST[:PORT]`.
///
/// Its names hold only characters that mean nothing to ssh's command line and config file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
pub struct SshHost {
    /// The only account that may be used. Without one, any may.
    pub user: Option<String>,
    /// The name as `ssh` takes it, which may be an alias from the user's ssh config.
    pub host: String,
    pub port: Option<u16>,
}

impl FromStr for SshHost {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (user, address) = text.trim().rsplit_once('@').map_or((None, text.trim()), |(user, at)| (Some(user), at));
        let (host, port) = address.split_once(':').map_or((address, None), |(host, port)| (host, Some(port)));
        let is_name = |name: &str, more: &str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && name.chars().all(|one| one.is_ascii_alphanumeric() || "._-".contains(one) || more.contains(one))
        };
        match port.map(str::parse).transpose() {
            Ok(port @ (None | Some(1..))) if is_name(host, "") && user.is_none_or(|user| is_name(user, "@+")) => {
                Ok(Self { user: user.map(str::to_owned), host: host.to_owned(), port })
            }
            _ => {
                Err("write [USER@]HOST[:PORT], such as git@example.com, without a scheme, a path or a wildcard"
                    .to_owned())
            }
        }
    }
}

impl fmt::Display for SshHost {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        write!(formatter, "{user}{}{port}", self.host)
    }
}

impl From<SshHost> for String {
    fn from(host: SshHost) -> Self {
        host.to_string()
    }
}

pub(super) fn parse_ssh(table: &TomlEntry) -> Result<SshConfig, ParseError> {
    let mut ssh = SshConfig::default();
    for entry in table.table("ssh")? {
        match entry.key {
            "sign" => ssh.sign = Some(entry.boolean()?),
            "hosts" => ssh.hosts = entry.list(|item| item.parse_like_flag(str::parse))?,
            _ => return Err(entry.unknown_key("[ssh]", "sign, hosts")),
        }
    }
    Ok(ssh)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_written_back_as_it_was_given() {
        for text in ["a.test", "git@a.test", "git@alias:2222", "ada@b.test@192.0.2.1"] {
            assert_eq!(text.parse::<SshHost>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn nothing_that_ssh_would_interpret_is_a_host() {
        for text in
            ["", "@a", "-oX=y", "-l@a", "*.test", "a b", "a\nHost b", "a%h", "git@a.test:r.git", "ssh://a", "a:0"]
        {
            assert!(text.parse::<SshHost>().is_err(), "{text}");
        }
    }
}
