//! A temporary share for the guard's unit tests.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::disk::{GuardDisk, ShareRoot};
use crate::host::{BirthTime, ProcFds, Stat};

pub(super) struct Fixture {
    folder: TempDir,
    pub disk: GuardDisk,
}

impl Fixture {
    /// Creates a share, and fills it by running `script` there.
    pub fn new(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().canonicalize().unwrap();
        let root = ShareRoot {
            folder: File::open(&path).unwrap().into(),
            path,
            is_writable: true,
            birth_time: BirthTime::Use,
        };
        let fixture = Self { folder, disk: GuardDisk { roots: vec![root], proc_fds: ProcFds::open().unwrap() } };
        fixture.sh(script);
        fixture
    }

    /// Runs a script in the share, with a git that has a user name and no other settings. Returns its output.
    pub fn sh(&self, script: &str) -> String {
        let identity = ["GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME", "EMAIL"].map(|name| (name, "a@example.test"));
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(&self.folder).envs(identity).env("GIT_CONFIG_GLOBAL", "/dev/null");
        let output = command.output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.disk.roots[0].path.join(name)
    }

    pub fn stat(&self, name: &str) -> Stat {
        self.disk.stat(&self.path(name)).unwrap().unwrap()
    }
}
