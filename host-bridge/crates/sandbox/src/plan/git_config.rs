//! Builds the guest's global git config: the user's settings that are on the allowlist, the filters that decide what a
//! commit holds, the logins for the git servers that have a secret, and the settings for signing.

use std::collections::BTreeSet;
use std::path::Path;

use url::Url;
use vmtool_base::user::expand_home;
use vmtool_settings::Settings;
use vmtool_settings::env::{Login, has_random_run};

use super::git_keys::{self, ValueKind};
use super::git_remote::SshRemote;
use super::git_settings::GitSettings;

const FILTER_COMMANDS: [&str; 3] = ["clean", "smudge", "process"];
/// A command that holds one of these is not copied. A filter that encrypts, for example, may have its password there.
const SECRET_MARKERS: [&str; 6] = [" -k ", "pass", "key", "secret", "token", "://"];
/// An alias that holds one of these may give git a credential with `-c`.
const CREDENTIAL_OPTIONS: [&str; 3] = ["extraheader", "credential.", "cookie"];

/// A git server, and the login with a placeholder that the guest uses there.
#[derive(Clone)]
pub struct GitLogin {
    pub server: Url,
    pub login: Login,
}

/// What the user's ssh keys may do for the guest's git.
#[derive(Clone, Default)]
pub struct GitOverSsh {
    /// The settings with which it signs. There are none if it cannot.
    pub signing_settings: Vec<(String, String)>,
    /// The names of the servers that it may log in to.
    pub hosts: Vec<String>,
}

impl GitOverSsh {
    fn reaches(&self, host: &str) -> bool {
        self.hosts.iter().any(|granted| granted.eq_ignore_ascii_case(host))
    }
}

/// The guest's config.
#[derive(Default)]
pub struct GuestConfig {
    pub text: String,
    /// The keys that are on the allowlist, but whose values may hold a secret or name what the guest lacks.
    pub left_out: Vec<String>,
}

impl GuestConfig {
    /// Builds the config. `is_visible` says whether the guest has a host path in the same place.
    pub fn new(
        settings: &Settings,
        git: &GitSettings,
        logins: &[GitLogin],
        ssh: &GitOverSsh,
        is_visible: &dyn Fn(&Path) -> bool,
    ) -> Self {
        let mut config = Self::default();
        for (key, value) in &git.entries {
            let Some(kind) = git_keys::kind_of(key).filter(|_| !settings.env().may_hold_secret(key)) else { continue };
            if value.as_ref().is_none_or(|value| may_copy(settings, kind, value, is_visible)) {
                config.set(key, value.as_deref());
            } else {
                config.left_out.push(key.clone());
            }
        }
        let filters: BTreeSet<_> =
            git.keys().filter_map(|key| Some(key.strip_prefix("filter.")?.rsplit_once('.')?.0)).collect();
        for name in filters {
            config.add_filter(git, name);
        }
        config.add_rewrites(settings, git, logins, ssh);
        for login in logins {
            config.add_login(login);
            if !ssh.reaches(login.server.host_str().unwrap_or_default()) {
                config.redirect_ssh(git, &login.server);
            }
        }
        for (key, value) in &ssh.signing_settings {
            config.set(key, Some(value));
        }
        // The guest cannot tell a worktree that it does not see from one that was deleted.
        config.set("gc.worktreePruneExpire", Some("never"));
        if settings.as_root() {
            config.set("safe.directory", Some("*"));
        }
        config
    }

    /// Adds the filter `name`. It is marked as required, because git would otherwise commit the unfiltered file if the
    /// filter's program is missing in the guest.
    fn add_filter(&mut self, git: &GitSettings, name: &str) {
        let key = |last: &str| format!("filter.{name}.{last}");
        let [clean, smudge, process] =
            FILTER_COMMANDS.map(|last| git.get(&key(last)).filter(|command| !command.is_empty()));
        let commands: Vec<_> = [clean, smudge, process].into_iter().flatten().collect();
        if commands.is_empty() {
            return;
        }
        if commands.into_iter().any(has_secret_marker) {
            self.left_out.push(key("*"));
        } else {
            // A required filter fails in a direction for which it has no command.
            let pass_through = process.is_none().then_some("cat");
            let commands = [clean.or(pass_through), smudge.or(pass_through), process];
            for (last, command) in FILTER_COMMANDS.into_iter().zip(commands).filter(|(_, command)| command.is_some()) {
                self.set(&key(last), command);
            }
        }
        self.set(&key("required"), Some("true"));
    }

    /// Adds the user's rewrites that lead to HTTPS or to a granted ssh server. One that leads to another ssh server is
    /// redirected, if that has a login.
    fn add_rewrites(&mut self, settings: &Settings, git: &GitSettings, logins: &[GitLogin], ssh: &GitOverSsh) {
        for (base, name, prefix) in git.rewrites() {
            let base = match SshRemote::parse(base) {
                Some(remote) if ssh.reaches(remote.host) => Some(base.to_owned()),
                Some(remote) => (logins.iter().find(|login| remote.is_on(&login.server)))
                    .map(|login| format!("{}{}", root_of(&login.server), remote.path)),
                None => Some(base.to_owned()).filter(|base| base.starts_with("https://")),
            };
            let is_harmless = |text: &str| !settings.env().may_hold_secret(text);
            if let Some(base) = base.filter(|base| is_harmless(base) && is_harmless(prefix)) {
                self.set(&format!("url.{base}.{name}"), Some(prefix));
            }
        }
    }

    /// Adds a credential helper that answers with the placeholder.
    fn add_login(&mut self, GitLogin { server, login }: &GitLogin) {
        let root = root_of(server);
        let password = format!("'password={}'", login.password.replace('\'', r"'\''"));
        let helper = format!("!f() {{ test \"$1\" != get || printf '%s\\n' {password}; }}; f");
        self.set(&format!("credential.{root}.username"), Some(&login.user));
        self.set(&format!("credential.{root}.helper"), Some(&helper));
    }

    /// Sends a server's ssh addresses over HTTPS.
    fn redirect_ssh(&mut self, git: &GitSettings, server: &Url) {
        let root = root_of(server);
        let host = server.host_str().unwrap_or_default();
        let usual = [format!("git@{host}:"), format!("ssh://git@{host}/")];
        let in_use = git.remotes.iter().filter_map(|address| SshRemote::parse(address));
        let in_use = in_use.filter(|remote| remote.is_on(server)).map(|remote| remote.prefix.to_owned());
        for prefix in in_use.chain(usual).collect::<BTreeSet<_>>() {
            self.set(&format!("url.{root}.insteadOf"), Some(&prefix));
        }
    }

    /// Appends one setting in git's config syntax, under a section heading of its own.
    fn set(&mut self, key: &str, value: Option<&str>) {
        let quote =
            |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
        let Some((section, name)) = key.rsplit_once('.') else { return };
        let heading =
            section.split_once('.').map_or(section.to_owned(), |(section, sub)| format!("{section} {}", quote(sub)));
        let assignment = value.map(|value| format!(" = {}", quote(value))).unwrap_or_default();
        self.text += &format!("[{heading}]\n\t{name}{assignment}\n");
    }
}

/// Returns the URL of a server without its path, such as `https://example.com/`.
fn root_of(server: &Url) -> String {
    server.origin().ascii_serialization() + "/"
}

fn has_secret_marker(command: &str) -> bool {
    let command = command.to_lowercase();
    SECRET_MARKERS.iter().any(|marker| command.contains(marker))
}

/// Whether a value holds no secret, and needs nothing that the guest lacks.
fn may_copy(settings: &Settings, kind: ValueKind, value: &str, is_visible: &dyn Fn(&Path) -> bool) -> bool {
    // A relative path is in the repository.
    let is_in_guest = |path: &str| {
        let path = expand_home(path, &settings.user().home);
        path.is_relative() || path == Path::new("/dev/null") || is_visible(&path)
    };
    let is_usable = match kind {
        // It is copied even if a variable such as GPG_KEY has the same value.
        ValueKind::Identity => return true,
        ValueKind::Plain => true,
        ValueKind::Path => is_in_guest(value),
        ValueKind::Command => {
            let words = shlex::split(value).unwrap_or_default();
            let is_installed = |program: &String| {
                program.contains('/')
                    || program == "true"
                    || settings.find_program(program).is_some_and(|at| is_visible(&at))
            };
            words.first().is_some_and(is_installed)
                && words.iter().all(|word| is_in_guest(word))
                && !has_secret_marker(value)
                && !has_random_run(value)
        }
        ValueKind::Alias => {
            let passes_credential = CREDENTIAL_OPTIONS.iter().any(|option| value.to_lowercase().contains(option));
            let is_suspect_script = value.starts_with('!') && has_secret_marker(value);
            !passes_credential && !is_suspect_script && !has_random_run(value)
        }
    };
    is_usable && !settings.env().may_hold_secret(value)
}
