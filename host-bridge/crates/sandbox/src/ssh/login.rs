//! One server that the guest may log in to, as the user's ssh config describes it.

use vmtool_egress::rules::{Host, Mapping, Target};
use vmtool_settings::Settings;
use vmtool_settings::config::SshHost;
use vmtool_ssh_filter::{LoginGrant, PublicKey};

use super::client_config::ClientConfig;
use super::keyring::{self, Keyring};

/// A granted server, with the way to it and the keys for it.
pub struct Login {
    /// The grant, as the user wrote it.
    pub given: SshHost,
    pub grant: LoginGrant,
    pub keyring: Keyring,
    /// The name at which the guest reaches the server, and its real one.
    pub mapping: Mapping,
    /// The account that ssh uses unless it is given one.
    default_user: String,
    /// The public keys of the user's identity files, which ssh tries first.
    preferred_keys: Vec<PublicKey>,
    /// Its position among the session's logins.
    number: usize,
}

impl Login {
    /// Looks `given` up in the user's ssh config and `known_hosts`. It blocks.
    pub fn resolve(settings: &Settings, given: &SshHost, number: usize) -> Result<Self, String> {
        let config = ClientConfig::of(settings, given)?;
        let name = config.get("hostname").unwrap_or(&given.host);
        let port = config.get("port").and_then(|port| port.parse().ok()).ok_or("ssh -G names no port")?;
        let server = Target { host: name.parse()?, port };
        let own_mapping = settings.network().map_hosts.iter().find(|mapping| mapping.from == server);
        if own_mapping.is_none() && config.get("proxyjump").or(config.get("proxycommand")).is_some() {
            return Err(format!(
                "your ssh config reaches it through ProxyJump or ProxyCommand, which the VM cannot use; forward a local \
                 port to it, and add --map-host {server}=127.0.0.1:PORT"
            ));
        }
        let known = config.known_host(name, port)?;
        if known.is_unknown() {
            return Err("your known_hosts has no valid key for it; connect to it once with ssh, and check its \
                fingerprint"
                .to_owned());
        }
        if !is_plain_word(known.name()) {
            return Err("its HostKeyAlias is not a plain name; change that in your ssh config".to_owned());
        }
        // In the guest, a loopback address is the guest's own.
        let in_guest = if server.host.is_loopback() {
            Host::Name(format!("ssh-{number}.vmtool.internal"))
        } else {
            server.host.clone()
        };
        let mapping = own_mapping.cloned().unwrap_or(Mapping { from: Target { host: in_guest, port }, to: server });

        let files = config.identity_files();
        let preferred_keys: Vec<_> = files.iter().filter_map(|file| keyring::public_key_of(settings, file)).collect();
        let only = (config.get("identitiesonly") == Some("yes")).then(|| preferred_keys.clone());
        Ok(Self {
            given: given.clone(),
            grant: LoginGrant { user: given.user.clone(), server: known },
            keyring: Keyring { agent: config.agent_socket(), files, only },
            mapping,
            default_user: config.get("user").unwrap_or_default().to_owned(),
            preferred_keys,
            number,
        })
    }

    /// Returns the names by which a git remote may refer to the server.
    pub fn names(&self) -> [String; 2] {
        [self.given.host.clone(), self.grant.server.name().to_owned()]
    }

    /// Returns the server's section of the guest's ssh config.
    pub fn guest_config(&self) -> String {
        let Target { host, port } = &self.mapping.from;
        let mut lines = vec![
            format!("Host {}", self.given.host),
            format!("HostName {}", host.to_unbracketed_string()),
            format!("Port {port}"),
            format!("HostKeyAlias {}", self.grant.server.name()),
            "CheckHostIP no".to_owned(),
            "StrictHostKeyChecking yes".to_owned(),
        ];
        lines.extend(is_plain_word(&self.default_user).then(|| format!("User {}", self.default_user)));
        lines.extend(self.guest_key_files().map(|(path, _)| format!("IdentityFile {path}")));
        lines.extend(self.keyring.only.as_ref().map(|_| "IdentitiesOnly yes".to_owned()));
        lines.join("\n    ") + "\n"
    }

    /// Returns the guest path and the content of the public half of each identity file.
    pub fn guest_key_files(&self) -> impl Iterator<Item = (String, Vec<u8>)> {
        let lines = self.preferred_keys.iter().filter_map(PublicKey::to_line).enumerate();
        lines.map(|(index, line)| (format!("/run/vmtool/ssh/login-{}-{index}.pub", self.number), (line + "\n").into()))
    }
}

/// Whether `text` can stand as it is in ssh's config file and in `known_hosts`.
fn is_plain_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|one| one.is_ascii_alphanumeric() || "._-:@+[]".contains(one))
}
