//! A throw-away user with an empty workspace, home and runtime folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{Session, setting};

/// The folders and environment of one test.
pub struct Project {
    root: TempDir,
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
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Checks that vmtool itself failed, and said `cause`.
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
        env.extend(
            std::env::vars().filter(|(name, _)| ["RUSTUP_HOME", "CARGO_HOME", "PYENV_ROOT"].contains(&name.as_str())),
        );
        let project = Self { workspace: folder("project").into(), root, env };
        project.configure("");
        project
    }
}

impl Project {
    /// A path beside the workspace, such as `home`, `run` or `tmp`.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(name)
    }

    /// Replaces the config file: the machine under test, then `lines`.
    pub fn configure(&self, lines: &str) {
        let machine = std::env::var("VMTOOL_TEST_CONFIG").unwrap_or_default();
        let config = format!("backend = \"{}\"\n{machine}{lines}", setting("VMTOOL_TEST_BACKEND"));
        self.write(self.outside("home/.config/vmtool/config.toml"), config);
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

    /// A host program, in the workspace and with this project's environment.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.env).current_dir(&self.workspace).stdin(Stdio::null());
        command
    }

    /// The binary under test.
    pub fn vmtool(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&setting("VMTOOL_BIN"));
        command.args(arguments);
        command
    }

    /// Runs a script on the host; it must succeed.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        run(self.command("bash").args(["-ec", script])).ok()
    }

    /// Runs a script in a throw-away VM.
    pub fn exec(&self, options: &[&str], script: &str) -> Outcome {
        run(self.vmtool(&["exec"]).args(options).args(["--", "bash", "-c", script]))
    }

    /// Starts `vmtool serve`, to run many calls in one VM.
    pub fn serve(&self, options: &[&str]) -> Session {
        Session::start(self.vmtool(&["serve"]).args(options))
    }

    /// Every file and socket in the runtime and temporary folders.
    pub fn leftovers(&self) -> String {
        self.host("find \"$XDG_RUNTIME_DIR\" \"$TMPDIR\" ! -type d")
    }
}
