//! Asks the host's OpenSSH what the user's ssh config and `known_hosts` say about a server.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use vmtool_base::user::expand_home;
use vmtool_base::{helper, text};
use vmtool_settings::Settings;
use vmtool_settings::config::SshHost;
use vmtool_ssh_filter::KnownHost;

const DEFAULT_PORT: u16 = 22;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// Prepares to run one of OpenSSH's programs on the host. The error names the cure.
pub fn openssh_command(settings: &Settings, name: &str) -> Result<Command, String> {
    let program = settings.find_program(name).ok_or(format!("this host has no {name}; install OpenSSH's client"))?;
    Ok(settings.host_command(&program))
}

/// The options that `ssh` would use for one server, as `ssh -G` prints them.
pub struct ClientConfig<'s> {
    settings: &'s Settings,
    printed: String,
}

impl<'s> ClientConfig<'s> {
    pub fn of(settings: &'s Settings, SshHost { user, host, port }: &SshHost) -> Result<Self, String> {
        let mut command = openssh_command(settings, "ssh")?;
        let own_file = settings.user().home.join(".ssh/config");
        if settings.user().has_moved_home() && own_file.exists() {
            command.arg("-F").arg(own_file);
        }
        command.args(user.iter().flat_map(|user| ["-l", user]));
        command.args(port.iter().flat_map(|port| ["-p".to_owned(), port.to_string()]));
        let printed = helper::checked_output(command.args(["-T", "-G", "--", host]));
        let printed = printed.map_err(|error| text::one_line(&error.to_string()))?;
        Ok(Self { settings, printed: String::from_utf8_lossy(&printed).into_owned() })
    }

    fn values(&self, option: &str) -> impl Iterator<Item = &str> {
        let values = self.printed.lines().filter_map(move |line| line.strip_prefix(option)?.strip_prefix(' '));
        values.filter(|value| *value != "none")
    }

    /// Returns the value of an option, which is named in lower case.
    pub fn get(&self, option: &str) -> Option<&str> {
        self.values(option).next()
    }

    /// Returns the files that `words` name, without those that a guest could have written.
    fn files<'w>(&self, words: impl Iterator<Item = &'w str>) -> Vec<PathBuf> {
        let home = &self.settings.user().home;
        let expand = |word: &str| {
            let [host, user] = ["hostname", "user"].map(|option| self.get(option).unwrap_or_default());
            expand_home(word.replace("%d", "~").replace("%h", host).replace("%r", user), home)
        };
        words.map(expand).filter(|file| self.settings.is_out_of_guests_reach(file)).collect()
    }

    /// Returns the files of the keys that ssh would try. They need not exist.
    pub fn identity_files(&self) -> Vec<PathBuf> {
        self.files(self.values("identityfile"))
    }

    /// Returns the socket of the agent that ssh would use.
    pub fn agent_socket(&self) -> Option<PathBuf> {
        let user = self.settings.user();
        let chosen = self.printed.lines().find_map(|line| line.strip_prefix("identityagent "));
        match chosen.unwrap_or("SSH_AUTH_SOCK") {
            "none" => None,
            "SSH_AUTH_SOCK" => user.env.get("SSH_AUTH_SOCK").map(PathBuf::from),
            other => match other.strip_prefix('$') {
                Some(variable) => user.env.get(variable).map(PathBuf::from),
                None => Some(expand_home(other, &user.home)),
            },
        }
    }

    /// Returns the keys by which the user knows the server at `host` and `port`.
    pub fn known_host(&self, host: &str, port: u16) -> Result<KnownHost, String> {
        let (name, with_port) = match self.get("hostkeyalias") {
            Some(alias) => (alias, None),
            None => (host, (port != DEFAULT_PORT).then(|| format!("[{host}]:{port}"))),
        };
        let lists = self.values("userknownhostsfile").chain(self.values("globalknownhostsfile"));
        let files = self.files(lists.flat_map(str::split_whitespace));
        // As in ssh, the plain name counts only if there is no line for the name with its port.
        for wanted in with_port.as_deref().into_iter().chain([name]) {
            let mut lines = String::new();
            for file in files.iter().filter(|file| file.is_file()) {
                let mut command = openssh_command(self.settings, "ssh-keygen")?;
                let found = helper::output_with_timeout(command.args(["-F", wanted, "-f"]).arg(file), LOOKUP_TIMEOUT);
                lines += &String::from_utf8_lossy(&found.map_err(|error| format!("ssh-keygen failed: {error}"))?);
            }
            if !lines.is_empty() {
                return Ok(KnownHost::from_matching_lines(name, &lines));
            }
        }
        Ok(KnownHost::default())
    }
}
