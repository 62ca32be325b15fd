//! The servers that a project needs.

use url::Url;
use vmtool_sandbox::plan::git_remote::SshRemote;
use vmtool_settings::tool_settings::Ecosystem;

/// A server that the project's tools will contact.
pub struct Server {
    /// Its HTTP or HTTPS address, without a login.
    pub url: Url,
    pub role: Role,
    /// Where the address was found, such as a file's name.
    pub source: String,
    /// Whether the project names it, and not the user's own settings.
    pub is_from_project: bool,
}

/// What a server is used for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Git,
    /// It answers queries about an ecosystem's packages, and may serve them too.
    Registry(Ecosystem),
    /// It only serves files.
    Downloads(Option<Ecosystem>),
}

impl Server {
    /// Returns the server at `address`, unless that is no address on the network. One that starts with `git+`, or is for ssh,
    /// is a git server whatever `role` says, and is reached over HTTPS.
    pub fn at(address: &str, role: Role, source: &str, is_from_project: bool) -> Option<Self> {
        let is_short_ssh = !address.contains("://");
        let (address, role) = match SshRemote::parse(address).filter(|_| role == Role::Git || !is_short_ssh) {
            Some(SshRemote { host, path, .. }) => (format!("https://{host}/{path}"), Role::Git),
            None => match address.strip_prefix("git+") {
                Some(address) => (address.to_owned(), Role::Git),
                None => (address.trim_start_matches("sparse+").to_owned(), role),
            },
        };
        let mut url = Url::parse(&address).ok().filter(|url| ["http", "https"].contains(&url.scheme()))?;
        url.set_username("").and_then(|()| url.set_password(None)).ok()?;
        url.set_query(None);
        url.set_fragment(None);
        Some(Self { url, role, source: source.to_owned(), is_from_project })
    }

    /// Returns its address without the path, such as `https://example.com`.
    pub fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }
}
