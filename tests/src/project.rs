//! A throw-away user with an empty workspace, home and runtime folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use tempfile::TempDir;

use crate::{Session, setting};

/// The folders and environment of one test. The folders are removed when the last clone is dropped.
#[derive(Clone)]
pub struct Project {
    root: Arc<TempDir>,
    /// The folder in which commands start.
    pub workspace: PathBuf,
    /// The whole environment of every command.
    pub env: BTreeMap<String, String>,
}

/// How a command ended.
#[derive(Debug)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Checks that the command succeeded, and returns its output.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Checks that vmtool itself failed, and that its message contains `cause`.
    #[track_caller]
    pub fn refused(self, cause: &str) {
        assert!(self.code == Some(125) && self.stderr.contains(cause), "expected {cause:?}: {self:?}");
    }
}

/// Runs a command to its end.
pub fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Outcome { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

impl Default for Project {
    fn default() -> Self {
        assert!(!rustix::process::geteuid().is_root(), "users are not root: run these tests through scripts/test");
        let root = tempfile::Builder::new().prefix("vmtool-").tempdir().unwrap();
        let folder = |name: &str| {
            fs::create_dir_all(root.path().join(name)).unwrap();
            root.path().join(name).canonicalize().unwrap().to_str().unwrap().to_owned()
        };
        let mut env: BTreeMap<_, _> = [
            ("HOME", folder("home")),
            ("XDG_CONFIG_HOME", folder("home/.config")),
            ("XDG_RUNTIME_DIR", folder("run")),
            ("TMPDIR", folder("tmp")),
            ("XDG_CACHE_HOME", setting("VMTOOL_TEST_CACHE")),
            ("PATH", setting("PATH")),
            ("LANG", "C.UTF-8".to_owned()),
        ]
        .map(|(name, value)| (name.to_owned(), value))
        .into();
        for name in ["RUSTUP_HOME", "CARGO_HOME", "PYENV_ROOT"] {
            if let Ok(value) = std::env::var(name) {
                env.insert(name.to_owned(), value);
            }
        }
        let project = Self { workspace: folder("project").into(), root: Arc::new(root), env };
        project.configure("");
        project
    }
}

impl Project {
    /// Returns a path beside the workspace, such as `home`, `run` or `tmp`.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(name)
    }

    /// Replaces the config file with one that selects the machine under test, and then has `lines`.
    pub fn configure(&self, lines: &str) {
        let machine = std::env::var("VMTOOL_TEST_CONFIG").unwrap_or_default();
        let config = format!("backend = \"{}\"\n{machine}{lines}", setting("VMTOOL_TEST_BACKEND"));
        self.write(self.outside("home/.config/vmtool/config.toml"), config);
    }

    /// Makes `~/.cache` the cache folder, as it is for most users, and gives it a copy of the guest's kernel.
    pub fn use_own_cache_folder(&mut self) {
        self.host("mkdir -p ~/.cache/vmtool; cp -r \"$XDG_CACHE_HOME/vmtool/kernel\" ~/.cache/vmtool");
        self.env.remove("XDG_CACHE_HOME");
    }

    /// Gives git a user name and an e-mail address. A VM copies them when it boots.
    pub fn set_git_user(&self) {
        self.host("git config --global user.name A; git config --global user.email a@example.test");
    }

    /// Writes a host file, relative to the workspace, making its folders.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.workspace.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Reads a host file, relative to the workspace.
    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.workspace.join(path)).unwrap()
    }

    /// Returns a command for a host program, which runs in the workspace with this project's environment.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.env).current_dir(&self.workspace).stdin(Stdio::null());
        command
    }

    /// Returns a command for the binary under test.
    pub fn vmtool(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&setting("VMTOOL_BIN"));
        command.args(arguments);
        command
    }

    /// Runs the binary under test to its end. `arguments` is split at whitespace.
    pub fn run_vmtool(&self, arguments: &str) -> Outcome {
        run(self.vmtool(&[]).args(arguments.split_whitespace()))
    }

    /// Returns a command that runs a shell script in new user and mount namespaces, where it can mount file systems.
    /// The script's `$0` is the binary under test.
    pub fn in_namespace(&self, script: &str) -> Command {
        let mut command = self.command("unshare");
        command.args(["--map-current-user", "--keep-caps", "--mount", "sh", "-ec", script, &setting("VMTOOL_BIN")]);
        command
    }

    /// Runs a script on the host, checks that it succeeds, and returns its output.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        run(self.command("bash").args(["-ec", script])).ok()
    }

    /// Runs a script through `vmtool exec`, which boots a VM for it.
    pub fn exec(&self, options: &[&str], script: &str) -> Outcome {
        run(self.vmtool(&["exec"]).args(options).args(["--", "bash", "-c", script]))
    }

    /// Starts `vmtool serve`, to run many calls in one VM.
    pub fn serve(&self, options: &[&str]) -> Session {
        Session::start(self.vmtool(&["serve"]).args(options))
    }

    /// Lists every file and socket in the runtime and temporary folders.
    pub fn leftovers(&self) -> String {
        self.host("find \"$XDG_RUNTIME_DIR\" \"$TMPDIR\" ! -type d")
    }
}
