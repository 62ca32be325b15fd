//! A project's `.vmtool.toml`.
//!
//! The file comes with the repository, so it is not trusted. Until the user approves its exact content, only the keys
//! that tighten a rule take effect.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::{Backend, Config, ConfigError, EnvConfig, GuardConfig, SshConfig};

const FILE_NAME: &str = ".vmtool.toml";
const MAX_SIZE: u64 = 64 << 10;

/// A project's `.vmtool.toml`, read and parsed.
pub struct ProjectFile {
    pub path: PathBuf,
    /// The file's exact content, to which an approval is tied.
    pub text: String,
    config: Config,
}

impl ProjectFile {
    /// Reads the file in `workspace`, or returns `None` if there is none. `home` is what `~` stands for.
    pub fn load(workspace: &Path, home: &Path) -> Result<Option<Self>, ConfigError> {
        let path = workspace.join(FILE_NAME);
        let text = match read_untrusted(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.map_err(|source| ConfigError::Unreadable { file: path.clone(), source })?,
        };
        Self::parse(workspace, text, home).map(Some)
    }

    /// Parses `text` as the content of the file in `workspace`.
    pub fn parse(workspace: &Path, text: String, home: &Path) -> Result<Self, ConfigError> {
        let path = workspace.join(FILE_NAME);
        let config = Config::parse(&path, &text, home)?;
        let chooses_workspace = config.workspace.is_some() || config.force_workspace.is_some();
        let chooses_machine = config.remote.is_some() || config.kubernetes != Default::default();
        if chooses_workspace || chooses_machine || !config.projects.is_empty() {
            return Err(ConfigError::UserOnlyKey { file: path });
        }
        Ok(Self { path, text, config })
    }

    /// Returns the keys in the file that take effect only once it is approved.
    pub fn loosening_keys(&self) -> Vec<&'static str> {
        let full = &self.config;
        let tightening = self.tightening_config();
        let differences = [
            ("backend", full.backend != tightening.backend),
            ("cpus", full.cpus.is_some()),
            ("memory", full.memory.is_some()),
            ("disk", full.disk.is_some()),
            ("timeout", full.timeout.is_some()),
            ("root", full.root != tightening.root),
            ("read-only", full.read_only != tightening.read_only),
            ("strict-sync", full.strict_sync != tightening.strict_sync),
            ("caches", full.caches != tightening.caches),
            ("snapshot", full.snapshot != tightening.snapshot),
            ("sudo", full.sudo != tightening.sudo),
            ("mounts", !full.mounts.is_empty()),
            ("toolchains", !full.toolchains.is_empty()),
            ("image", full.image.is_some()),
            ("guest-dirs", !full.guest_dirs.is_empty()),
            ("docker", full.docker != tightening.docker),
            ("docker-images", !full.docker_images.is_empty()),
            ("env.allow", !full.env.allow.is_empty()),
            ("env.set", !full.env.set.is_empty()),
            ("guard.allow-write", !full.guard.allow_write.is_empty()),
            ("guard.allow-read", !full.guard.allow_read.is_empty()),
            ("guard.mask", !full.guard.mask.is_empty()),
            ("guard.allow-git-config", !full.guard.allow_git_config.is_empty()),
            ("guard.hold", full.guard.hold != tightening.guard.hold),
            ("network.allow-hosts", !full.network.allow_hosts.is_empty()),
            ("network.map-hosts", !full.network.map_hosts.is_empty()),
            ("network.publish", !full.network.publish.is_empty()),
            ("network.fake-ip", full.network.fake_ip.is_some()),
            ("secrets", !full.network.secrets.is_empty()),
            ("ssh.sign", full.ssh.sign != tightening.ssh.sign),
            ("ssh.hosts", !full.ssh.hosts.is_empty()),
            ("undo", full.undo != tightening.undo),
        ];
        differences.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key).collect()
    }

    /// Returns the settings that apply without approval, because they can only tighten a rule.
    ///
    /// Each key that is kept is named here, so a new key needs approval by default.
    pub fn tightening_config(&self) -> Config {
        let Config {
            backend,
            root,
            read_only,
            strict_sync,
            workdir,
            caches,
            snapshot,
            sudo,
            docker,
            env,
            guard,
            policy,
            ssh,
            ..
        } = self.config.clone();
        Config {
            backend: backend.filter(|backend| *backend == Backend::Kvm),
            root: root.filter(|is_root| !is_root),
            read_only: read_only.filter(|is_on| *is_on),
            strict_sync: strict_sync.filter(|is_on| *is_on),
            // Both paths of the workspace are always there, so this key opens nothing.
            workdir,
            caches: caches.filter(|is_on| !is_on),
            snapshot: snapshot.filter(|is_on| !is_on),
            sudo: sudo.filter(|is_on| !is_on),
            docker: docker.filter(|is_on| !is_on),
            env: EnvConfig { mode: env.mode, deny: env.deny, ..EnvConfig::default() },
            guard: GuardConfig {
                deny_write: guard.deny_write,
                deny_read: guard.deny_read,
                hold: guard.hold.filter(|is_on| !is_on),
                ..GuardConfig::default()
            },
            policy,
            ssh: SshConfig { sign: ssh.sign.filter(|is_on| !is_on), hosts: Vec::new() },
            ..Config::default()
        }
    }

    /// Returns all of the file's settings, which apply once it is approved.
    pub fn full_config(&self) -> Config {
        self.config.clone()
    }
}

/// Reads a small regular file. It refuses a symlink, which could make an error quote one of the user's files, and it
/// does not block on a FIFO.
fn read_untrusted(path: &Path) -> io::Result<String> {
    if !path.symlink_metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    let text = io::read_to_string(file.take(MAX_SIZE + 1))?;
    if text.len() as u64 > MAX_SIZE {
        Err(io::Error::other(format!("it is larger than {} KiB", MAX_SIZE >> 10)))
    } else {
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOME: &str = "/home/ada";

    fn project(text: &str) -> Result<ProjectFile, ConfigError> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(FILE_NAME), text).unwrap();
        ProjectFile::load(folder.path(), HOME.as_ref()).map(Option::unwrap)
    }

    fn user(text: &str) -> Config {
        Config::parse("config.toml".as_ref(), text, HOME.as_ref()).unwrap()
    }

    fn strict_user_config() -> Config {
        user(
            "backend = 'kvm'\nread-only = true\nstrict-sync = true\n[env]\nmode = 'allowlist'\n[guard]\nhold = false\n\
             [policy]\nallow-tools = ['read']",
        )
    }

    /// A file that sets every key that can loosen a rule.
    fn loosening_file() -> ProjectFile {
        project(
            "backend = 'qemu'\ncpus = 64\nmemory = '99G'\ndisk = '999G'\ntimeout = 99\nroot = true\nread-only = false\n\
             strict-sync = false\ncaches = true\nsudo = true\nmounts = ['~/.ssh']\ntoolchains = ['~/.aws']\nimage = 'a'\nguest-dirs = ['b']\n\
             docker = true\ndocker-images = ['a']\n[ssh]\nsign = true\nhosts = ['a.test']\n\
             [env]\nmode = 'denylist'\nallow = ['*']\nset = { A = 'b' }\n\
             [guard]\nallow-write = ['*']\nallow-read = ['*']\nmask = ['*']\nallow-git-config = ['core.*']\nhold = true\n\
             [network]\nallow-hosts = ['GET *']\nmap-hosts = ['a.test:1=127.0.0.1:1']\npublish = [1]\nfake-ip = true\n\
             [undo]\nenabled = false\n[secrets.A]\nhosts = ['a.test']\ncommand = ['id']\n\
             [policy]\nallow-tools = ['read', 'bash']",
        )
        .unwrap()
    }

    #[test]
    fn no_key_loosens_until_the_file_is_approved() {
        let file = loosening_file();
        assert_eq!(file.tightening_config().laid_over(strict_user_config()), strict_user_config());
        assert_eq!(file.loosening_keys().len(), 31);
    }

    #[test]
    fn an_approved_file_can_loosen_rules() {
        let merged = loosening_file().full_config().laid_over(strict_user_config());
        assert_eq!(merged.read_only, Some(false));
        assert_eq!(merged.mounts.len(), 1);
        assert_eq!(merged.guard.allow_read, ["*"]);
        assert!(merged.guard.holds_changes() && !strict_user_config().guard.holds_changes());
    }

    #[test]
    fn tightening_keys_need_no_approval() {
        let text = "read-only = true\n[env]\ndeny = ['A']\n[guard]\ndeny-read = ['b']\nhold = false\n[policy]\nallow-tools = []\ndeny-paths = ['c']";
        let file = project(text).unwrap();
        assert_eq!(file.tightening_config().laid_over(Config::default()), user(text));
        assert!(file.loosening_keys().is_empty());
    }

    #[test]
    fn each_error_names_its_cause() {
        for (text, cause) in [
            ("workspace = '/'", "cannot choose the workspace"),
            ("[projects.'/a']\nkeep = 'b'", "or a kept disk"),
            ("remote = 'sh evil'", "the machine"),
            ("kubernetes.image = 'evil'", "the machine"),
            ("keep = 'b'", "in your own config"),
            ("[projects.a]", "start with / or ~/"),
            ("[projects.'/a']\nkeep = '../b'", "a disk's name"),
            ("image = './a'", "start with / or ~/"),
            ("guest-dirs = ['a/../..']", "inside the workspace"),
            ("[guard]\ndeny-read = ['!.env']", "line 2: \"!.env\" in `deny-read` is not a pattern"),
            ("[guard]\ndeny-write = ['a{']", "is not a pattern"),
            ("[guard]\nhold = 'no'", "true or false"),
            ("[guard]\nallow-git-config = ['alias']", "it has no dot"),
            ("[policy]\ndeny-commands = ['(']", "is not a regular expression: error: unclosed group"),
            ("[network]\nallow-hosts = ['https://a.test']", "leave out the scheme"),
            ("[network]\npublish = ['0.0.0.0:80:80']", "only the host's loopback"),
            ("[secrets.A]\nhosts = ['*']", "name its hosts"),
            ("[secrets.A]\nfile = '/a'", "has no hosts"),
            ("[secrets.A]\nfile = '/a'\ncommand = ['b']", "one source"),
            ("[secrets.A]\nfile = '/a'\nregistry = 'https://a.test'", "one source"),
            ("[secrets.A]\ngit = 'git@a.test:'", "`git` must be a URL without a login"),
            ("[secrets.A]\nregistry = 'https://me:made-up@a.test'", "`registry` must be a URL without a login"),
            ("docker-images = ['a b']", "as for docker run"),
            ("[ssh]\nhosts = ['git@a.test:r.git']", "write [USER@]HOST[:PORT]"),
            ("[undo]\nmax-age = 3", "such as \"14d\""),
            ("[secrets]\nA = 'made-up'", "write [secrets.A]"),
            ("[policy]\nallow-tools = ['cat']", "the tools are read, write"),
            ("\"a\\nvmtool: \\u001b[2J\" = 1", "unknown key `a\\nvmtool: \\u{1b}[2J`"),
        ] {
            let message = project(text).err().unwrap().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
