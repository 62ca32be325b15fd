//! Tests with real git. Plain copies of the host's checkout stand for the snapshot and for the fork's view.

mod history;
mod hostile;
mod kinds;
mod naming;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use tempfile::TempDir;
use vmtool_share_fs::Share;

use super::folder::Folder;
use super::*;

/// `c FILE` commits a file whose content is its name.
const PRELUDE: &str = "c() { echo \"$1\" > \"$1\"; git add \"$1\"; git commit -qm \"Add $1\"; }";
const ONE_COMMIT: &str = "git init -q -b main; c base";
const PRUNE: &str = "git reflog expire --expire=now --all; git gc -q --prune=now";

struct Bed {
    folder: TempDir,
    start_commit: String,
    has_git: bool,
}

impl Bed {
    /// Runs `setup` in the host's checkout, and then forks it.
    fn new(setup: &str) -> Self {
        let mut bed = Self { folder: TempDir::new().unwrap(), start_commit: String::new(), has_git: true };
        fs::create_dir(bed.path("host")).unwrap();
        let config = "[user]\nname=a\nemail=a@example.test\n[protocol \"file\"]\nallow=always\n\
            [uploadpack]\nallowFilter=true\n[maintenance]\nauto=false\n";
        fs::write(bed.path(".gitconfig"), config).unwrap();
        bed.host(&format!("{setup}; cp -a ../host ../snapshot; cp -a ../host ../fork"));
        bed.start_commit = bed.host("git rev-parse -q --verify HEAD || true");
        bed
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    fn env(&self) -> BTreeMap<String, String> {
        let env = [("HOME", self.path("").display().to_string()), ("PATH", std::env::var("PATH").unwrap())];
        env.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn run(&self, place: &str, script: &str) -> String {
        let mut shell = Command::new("bash");
        shell.args(["-ec", &format!("{PRELUDE}; {script}")]).env_clear().envs(self.env()).current_dir(self.path(place));
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    fn host(&self, script: &str) -> String {
        self.run("host", script)
    }

    fn fork(&self, script: &str) -> String {
        self.run("fork", script)
    }

    fn git(&self) -> Option<Git> {
        let program = vmtool_settings::host_tools::find_program("git", &self.env(), &[]).unwrap();
        self.has_git.then(|| Git { program, scratch_folder: self.path("") })
    }

    fn repositories(&self) -> Vec<ForkedRepository<'static>> {
        let git_folder = |place| Folder::on_disk(&self.path(place)).unwrap().join(".git");
        let top = ForkedRepository {
            share: self.path("host"),
            host_path: self.path("host/.git"),
            host: Some(git_folder("host")),
            snapshot: git_folder("snapshot"),
            fork: git_folder("fork"),
            worktree: PathBuf::new(),
        };
        top.with_submodules().unwrap()
    }

    fn plan(&self) -> BranchPlan {
        let placements = Placements::load(&self.path("merges")).unwrap();
        BranchPlan::new("x", &self.path("host"), self.git().as_ref(), placements, &self.repositories())
    }

    fn apply(&self, mut plan: BranchPlan) -> BranchReport {
        let share = Share { path: self.path("host"), layers: Vec::new(), is_guarded: false, overlay: None };
        plan.apply(&self.path("host"), &mut LocalShare::open(share, None).unwrap());
        self.host("git fsck --no-dangling");
        plan.report
    }

    fn merge(&self) -> BranchReport {
        self.apply(self.plan())
    }

    /// Merges, and checks that the host's branches are then `expected`, as `NAME=SUBJECT` with commas between.
    #[track_caller]
    fn assert_merge_gives(&self, expected: &str) -> BranchReport {
        let report = self.merge();
        assert!(!report.has_failure, "{report:?}");
        assert_eq!(self.branches(), expected, "{report:?}");
        report
    }

    /// Merges, and checks that nothing arrives, for a reason that contains `reason`.
    #[track_caller]
    fn assert_merge_fails_with(&self, reason: &str) {
        let files = "find .git -type f | sort";
        let before = self.host(files);
        let report = self.merge();
        assert!(report.has_failure && report.branches.is_empty(), "{report:?}");
        assert!(
            report.left_behind[0].contains("stay in the fork") && report.left_behind[0].contains(reason),
            "{report:?}"
        );
        assert_eq!(self.host(files), before);
    }

    fn branches(&self) -> String {
        self.host(
            "git for-each-ref --format='%(refname:lstrip=2)=%(subject)' refs/heads | sed 's/=Add /=/' | paste -sd,",
        )
    }

    fn history(&self) -> History<'static> {
        let start = Some(self.start_commit.clone());
        History::new(self.git(), vec![self.path("host")], start, self.env(), self.repositories())
    }
}
