//! Parses the address of a git remote. The guest can write a repository's remotes, so they are not trusted.

use url::Url;

/// The address of a repository that is reached over ssh.
#[derive(Debug, PartialEq, Eq)]
pub struct SshRemote<'t> {
    /// All that precedes the path, such as `git@example.com:` or `ssh://git@example.com:2222/`.
    pub prefix: &'t str,
    pub host: &'t str,
    pub path: &'t str,
}

impl<'t> SshRemote<'t> {
    /// Parses an `ssh://` URL or the short form `[USER@]HOST:PATH`.
    pub fn parse(address: &'t str) -> Option<Self> {
        let (authority, path) = match address.split_once("://") {
            Some(("ssh" | "git+ssh" | "ssh+git", rest)) => rest.split_once('/').unwrap_or((rest, "")),
            Some(_) => return None,
            // With a slash before the colon it is a local path, and with two colons it names a remote helper.
            None => address.split_once(':').filter(|(start, path)| !start.contains('/') && !path.starts_with(':'))?,
        };
        let host = authority.rsplit('@').next()?.split(':').next()?;
        let path = path.trim_start_matches('/');
        Some(Self { prefix: address.strip_suffix(path)?, host, path })
    }

    /// Whether it is on the same host as `server`.
    pub fn is_on(&self, server: &Url) -> bool {
        server.host_str().is_some_and(|host| host.eq_ignore_ascii_case(self.host))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_an_ssh_address_is_split_before_its_path() {
        for prefix in ["git@a.test:", "a.test:", "git@a.test:/", "ssh://me@a.test:2222/", "git+ssh://a.test/"] {
            let address = format!("{prefix}own/r.git");
            assert_eq!(SshRemote::parse(&address), Some(SshRemote { prefix, host: "a.test", path: "own/r.git" }));
        }
    }

    #[test]
    fn other_addresses_are_not_taken_for_ssh() {
        for address in ["https://a.test/r", "../r", "./a:b", "ext::sh", "file:///r"] {
            assert_eq!(SshRemote::parse(address), None);
        }
    }
}
