//! What the user's ssh keys may do for a session's guests: sign for git, and log in to granted servers.
//!
//! The guest gets public keys and settings, and never a private key.

mod client_config;
pub mod keyring;
mod login;
mod signing;

use std::path::Path;

use vmtool_egress::rules::Mapping;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::setup::{Setup, SystemFile, WORKSPACE};
use vmtool_settings::Settings;
use vmtool_settings::config::SshHost;
use vmtool_ssh_filter::Grants;

pub use login::Login;
pub use signing::Signing;

use crate::plan::GitOverSsh;

/// Why a server cannot be granted.
#[derive(Debug, thiserror::Error)]
#[error("cannot allow ssh to {host}: {problem}")]
pub struct SshError {
    host: SshHost,
    problem: String,
}

/// A session's grants, with all that is needed to carry them out.
pub struct SshAccess {
    pub grants: Grants,
    /// The same logins as in `grants`, in the same order.
    pub logins: Vec<Login>,
    /// How git signs, or why it cannot although the user has allowed it. It is `None` if they have not.
    pub signing: Option<Result<Signing, String>>,
}

impl SshAccess {
    /// Reads the user's ssh and git settings, if anything is granted. It blocks.
    pub fn load(settings: &Settings) -> Result<Self, SshError> {
        let resolve = |(number, host): (usize, &SshHost)| {
            Login::resolve(settings, host, number).map_err(|problem| SshError { host: host.clone(), problem })
        };
        let logins: Vec<_> = settings.ssh().hosts.iter().enumerate().map(resolve).collect::<Result<_, _>>()?;
        let signing = settings.ssh().may_sign().then(|| Signing::load(settings));
        let grants = Grants {
            signing_key: signing.iter().flatten().next().map(|signing| signing.key.clone()),
            logins: logins.iter().map(|login| login.grant.clone()).collect(),
        };
        Ok(Self { grants, logins, signing })
    }

    /// Whether the guest has an agent socket.
    pub fn has_agent(&self) -> bool {
        self.usable_signing().is_some() || !self.logins.is_empty()
    }

    /// Returns what the user should be told if git cannot sign, although they have allowed it.
    pub fn notice(&self) -> Option<String> {
        self.signing.as_ref()?.as_ref().err().map(|why| format!("git cannot sign in the VM: {why}"))
    }

    pub fn usable_signing(&self) -> Option<&Signing> {
        self.signing.as_ref()?.as_ref().ok()
    }

    /// Returns the mappings that let the guest connect to the granted servers, at whatever addresses they have.
    pub fn mappings(&self) -> impl Iterator<Item = Mapping> {
        self.logins.iter().map(|login| login.mapping.clone())
    }

    /// Returns what the guest's git config needs to know.
    pub fn for_git(&self) -> GitOverSsh {
        GitOverSsh {
            signing_settings: self.usable_signing().map(|signing| signing.git_settings.clone()).unwrap_or_default(),
            hosts: self.logins.iter().flat_map(Login::names).collect(),
        }
    }

    /// Adds the agent's socket, the ssh client's settings and the public keys to the agent's instructions.
    pub fn install(&self, settings: &Settings, setup: &mut Setup) {
        setup.has_ssh_agent = self.has_agent();
        if !self.logins.is_empty() {
            let config = self.logins.iter().map(Login::guest_config).collect();
            let known_hosts = self.logins.iter().map(|login| login.grant.server.to_lines()).collect();
            for (path, content) in [("/etc/ssh/ssh_config", config), ("/etc/ssh/ssh_known_hosts", known_hosts)] {
                setup.system_files.push(SystemFile { path: path.to_owned(), content, mode: 0o644 });
            }
        }
        let signing_files = self.usable_signing().into_iter().flat_map(|signing| signing.files.clone());
        for (path, content) in self.logins.iter().flat_map(Login::guest_key_files).chain(signing_files) {
            let is_shared = |share: &Path| Path::new(&path).starts_with(share);
            if !is_shared(WORKSPACE.as_ref()) && !settings.shared_paths().any(is_shared) {
                setup.files.push((path, Bytes(content)));
            }
        }
    }
}
