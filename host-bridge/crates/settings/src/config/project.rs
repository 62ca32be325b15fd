//! A project's `.vmtool.toml`. Whoever wrote the repository wrote it, so until the user approves its exact content
//! only the keys that tighten a rule count.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::{Backend, Config, ConfigError, EnvConfig, EnvMode, GuardConfig, PolicyConfig};

const NAME: &str = ".vmtool.toml";
const MAX_SIZE: u64 = 64 << 10;

pub struct ProjectFile {
    pub path: PathBuf,
    pub text: String,
    config: Config,
}

impl ProjectFile {
    pub fn load(workspace: &Path, home: &Path) -> Result<Option<Self>, ConfigError> {
        let path = workspace.join(NAME);
        let text = match read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.map_err(|source| ConfigError::Unreadable { file: path.clone(), source })?,
        };
        let config = Config::parse(&path, &text, home)?;
        let chooses_workspace = config.workspace.is_some() || config.force_workspace.is_some();
        if chooses_workspace || config.remote.is_some() || !config.projects.is_empty() {
            return Err(ConfigError::ChoosesWorkspace { file: path });
        }
        Ok(Some(Self { path, text, config }))
    }

    /// The keys that count only once the file is approved.
    pub fn loosening_keys(&self) -> Vec<&'static str> {
        let (all, tight) = (&self.config, self.tightening());
        let differences = [
            ("backend", all.backend != tight.backend),
            ("cpus", all.cpus.is_some()),
            ("memory", all.memory.is_some()),
            ("disk", all.disk.is_some()),
            ("timeout", all.timeout.is_some()),
            ("root", all.root != tight.root),
            ("read-only", all.read_only != tight.read_only),
            ("strict-sync", all.strict_sync != tight.strict_sync),
            ("mounts", !all.mounts.is_empty()),
            ("toolchains", !all.toolchains.is_empty()),
            ("image", all.image.is_some()),
            ("guest-dirs", !all.guest_dirs.is_empty()),
            ("env.allow", !all.env.allow.is_empty()),
            ("env.set", !all.env.set.is_empty()),
            ("guard.allow-write", !all.guard.allow_write.is_empty()),
            ("guard.allow-read", !all.guard.allow_read.is_empty()),
            ("guard.allow-git-config", !all.guard.allow_git_config.is_empty()),
            ("network.allow-hosts", !all.network.allow_hosts.is_empty()),
            ("network.map-hosts", !all.network.map_hosts.is_empty()),
            ("network.publish", !all.network.publish.is_empty()),
            ("secrets", !all.network.secrets.is_empty()),
            ("undo", all.undo != tight.undo),
        ];
        differences.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key).collect()
    }

    /// Names each key that it keeps, so that a new one is left out until someone has thought about it.
    fn tightening(&self) -> Config {
        let Config { backend, root, read_only, strict_sync, env, guard, policy, .. } = self.config.clone();
        Config {
            backend: backend.filter(|backend| *backend == Backend::Kvm),
            root: root.filter(|is_root| !is_root),
            read_only: read_only.filter(|is_on| *is_on),
            strict_sync: strict_sync.filter(|is_on| *is_on),
            env: EnvConfig { mode: env.mode, deny: env.deny, ..EnvConfig::default() },
            guard: GuardConfig { deny_write: guard.deny_write, deny_read: guard.deny_read, ..GuardConfig::default() },
            policy,
            ..Config::default()
        }
    }

    pub fn lay_over(&self, user: Config, is_approved: bool) -> Config {
        if is_approved { self.config.clone() } else { self.tightening() }.laid_over(user)
    }
}

impl Config {
    /// Lists add up, and of the tools only those in both lists remain.
    pub fn laid_over(self, user: Config) -> Config {
        let own = self;
        let allow_tools = match (user.policy.allow_tools, own.policy.allow_tools) {
            (Some(users), Some(own)) => Some(users.into_iter().filter(|tool| own.contains(tool)).collect()),
            (users, own) => users.or(own),
        };
        Config {
            workspace: user.workspace,
            force_workspace: user.force_workspace,
            backend: own.backend.or(user.backend),
            cpus: own.cpus.or(user.cpus),
            memory: own.memory.or(user.memory),
            disk: own.disk.or(user.disk),
            timeout: own.timeout.or(user.timeout),
            root: own.root.or(user.root),
            read_only: own.read_only.or(user.read_only),
            strict_sync: own.strict_sync.or(user.strict_sync),
            mounts: [user.mounts, own.mounts].concat(),
            toolchains: [user.toolchains, own.toolchains].concat(),
            image: own.image.or(user.image),
            keep: user.keep,
            guest_dirs: [user.guest_dirs, own.guest_dirs].concat(),
            remote: user.remote,
            remote_workspace: user.remote_workspace,
            projects: user.projects,
            env: EnvConfig {
                mode: if own.env.mode == EnvMode::Allowlist { own.env.mode } else { user.env.mode },
                allow: [user.env.allow, own.env.allow].concat(),
                deny: [user.env.deny, own.env.deny].concat(),
                set: user.env.set.into_iter().chain(own.env.set).collect(),
            },
            guard: GuardConfig {
                deny_write: [user.guard.deny_write, own.guard.deny_write].concat(),
                allow_write: [user.guard.allow_write, own.guard.allow_write].concat(),
                deny_read: [user.guard.deny_read, own.guard.deny_read].concat(),
                allow_read: [user.guard.allow_read, own.guard.allow_read].concat(),
                allow_git_config: [user.guard.allow_git_config, own.guard.allow_git_config].concat(),
            },
            policy: PolicyConfig {
                allow_tools,
                deny_commands: [user.policy.deny_commands, own.policy.deny_commands].concat(),
                deny_paths: [user.policy.deny_paths, own.policy.deny_paths].concat(),
            },
            network: user.network.with(own.network),
            undo: user.undo.with(own.undo),
        }
    }
}

/// Never through a symlink, which could make an error quote one of the user's files, and never blocking on a FIFO.
fn read(path: &Path) -> io::Result<String> {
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
        fs::write(folder.path().join(NAME), text).unwrap();
        ProjectFile::load(folder.path(), HOME.as_ref()).map(Option::unwrap)
    }

    fn user(text: &str) -> Config {
        Config::parse("config.toml".as_ref(), text, HOME.as_ref()).unwrap()
    }

    #[test]
    fn no_key_loosens_until_the_file_is_approved() {
        let strict = user(
            "backend = 'kvm'\nread-only = true\nstrict-sync = true\n[env]\nmode = 'allowlist'\n[policy]\nallow-tools = ['read']",
        );
        let file = project(
            "backend = 'qemu'\ncpus = 64\nmemory = '99G'\ndisk = '999G'\ntimeout = 99\nroot = true\nread-only = false\n\
             strict-sync = false\nmounts = ['~/.ssh']\ntoolchains = ['~/.aws']\nimage = 'a'\nguest-dirs = ['b']\n\
             [env]\nmode = 'denylist'\nallow = ['*']\nset = { A = 'b' }\n\
             [guard]\nallow-write = ['*']\nallow-read = ['*']\nallow-git-config = ['core.*']\n\
             [network]\nallow-hosts = ['GET *']\nmap-hosts = ['a.test:1=127.0.0.1:1']\npublish = [1]\n\
             [undo]\nenabled = false\n[secrets.A]\nhosts = ['a.test']\ncommand = ['id']\n\
             [policy]\nallow-tools = ['read', 'bash']",
        )
        .unwrap();
        assert_eq!(file.lay_over(strict.clone(), false), strict);
        assert_eq!(file.loosening_keys().len(), 22);
        let approved = file.lay_over(strict, true);
        assert_eq!(
            (approved.read_only, approved.mounts.len(), approved.guard.allow_read),
            (Some(false), 1, vec!["*".to_owned()])
        );
    }

    #[test]
    fn what_tightens_needs_no_approval() {
        let text = "read-only = true\n[env]\ndeny = ['A']\n[guard]\ndeny-read = ['b']\n[policy]\nallow-tools = []\ndeny-paths = ['c']";
        let file = project(text).unwrap();
        assert_eq!((file.lay_over(Config::default(), false), file.loosening_keys()), (user(text), vec![]));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("workspace = '/'", "cannot choose the workspace"),
            ("[projects.'/a']\nkeep = 'b'", "or a kept disk"),
            ("remote = 'sh evil'", "the machine"),
            ("keep = 'b'", "in your own config"),
            ("[projects.a]", "start with / or ~/"),
            ("[projects.'/a']\nkeep = '../b'", "a disk's name"),
            ("image = './a'", "start with / or ~/"),
            ("guest-dirs = ['a/../..']", "inside the workspace"),
            ("[guard]\ndeny-read = ['!.env']", "line 2: \"!.env\" in `deny-read` is not a pattern"),
            ("[guard]\ndeny-write = ['a{']", "is not a pattern"),
            ("[guard]\nallow-git-config = ['alias']", "it has no dot"),
            ("[policy]\ndeny-commands = ['(']", "is not a regular expression: error: unclosed group"),
            ("[network]\nallow-hosts = ['https://a.test']", "leave out the scheme"),
            ("[network]\npublish = ['0.0.0.0:80:80']", "only the host's loopback"),
            ("[secrets.A]\nhosts = ['*']", "name its hosts"),
            ("[secrets.A]\nfile = '/a'", "has no hosts"),
            ("[secrets.A]\nfile = '/a'\ncommand = ['b']", "one source"),
            ("[undo]\nmax-age = 3", "such as \"14d\""),
            ("[secrets]\nA = 'made-up'", "write [secrets.A]"),
            ("[policy]\nallow-tools = ['cat']", "the tools are read, write"),
            ("\"a\\nvmtool: \\u001b[2J\" = 1", "unknown key `a\\nvmtool: \\u{1b}[2J`"),
        ] {
            let said = project(text).err().unwrap().to_string();
            assert!(said.contains(cause), "{said}");
        }
    }
}
