//! A workspace with a fork, in a temporary home.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;
use vmtool_base::user::User;
use vmtool_settings::{Options, Purpose, Settings};
use vmtool_share_fs::overlay::OverlaySpec;
use vmtool_share_fs::{LocalShare, Rules, Share};
use vmtool_store::fork::{Fork, ForkStore};
use vmtool_store::journal::undo::{Consent, undo};
use vmtool_store::journal::{JournalStore, Moment};
use vmtool_store::merge::{self, Destination, MergeReport, MergeRequest, Review};

pub struct Project {
    pub root: TempDir,
    pub workspace: PathBuf,
    pub settings: Settings,
    pub rules: Rules,
    pub fork: Fork,
}

fn new_session_id() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("{:08x}", NEXT.fetch_add(1, Ordering::Relaxed))
}

fn share(path: &Path, overlay: Option<OverlaySpec>) -> Share {
    Share { path: path.to_owned(), layers: Vec::new(), is_guarded: true, overlay }
}

/// Runs a shell script in `folder`, and returns its output.
#[track_caller]
pub fn sh(folder: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

impl Project {
    /// Makes a workspace with the shell script `setup`, and then forks it.
    pub fn new(setup: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let [workspace, home] = ["project", "home"].map(|name| root.path().canonicalize().unwrap().join(name));
        sh(root.path(), &format!("mkdir project home; cd project; umask 022; {setup}"));
        let mut user = User::current().unwrap();
        user.env.retain(|name, _| name == "PATH");
        user.home = home;
        let options = Options::without_vm(Some(workspace.clone()), None);
        let settings = Settings::resolve(&options, user.clone(), Purpose::Transfer).unwrap();
        let fork = ForkStore::of(&user, &workspace).open_or_create(&"try".parse().unwrap()).unwrap();
        Self { root, workspace, settings, rules: Rules { hold: true, ..Rules::default() }, fork }
    }

    pub fn destination(&self) -> Destination<'_> {
        let share_of = Box::new(|path: &Path| share(path, None));
        Destination { settings: &self.settings, rules: self.rules.clone(), share_of, new_session_id }
    }

    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        sh(&self.workspace, script)
    }

    /// Makes changes as a guest in the fork would, but without a guard.
    pub fn in_fork<T>(&self, change: impl FnOnce(&mut Guest) -> T) -> T {
        Guest::run(share(&self.workspace, Some(self.fork.overlay())), None, change)
    }

    /// Makes changes as a guest in the workspace would.
    pub fn in_workspace(&self, change: impl FnOnce(&mut Guest)) {
        let overlay = vmtool_store::create_held_overlay(self.settings.user(), &self.workspace).unwrap();
        Guest::run(share(&self.workspace, Some(overlay)), Some(self.rules.clone()), change);
    }

    #[track_caller]
    pub fn merge(&self, paths: &[&str]) -> MergeReport {
        let request = MergeRequest { paths: paths.iter().map(PathBuf::from).collect(), ..MergeRequest::default() };
        merge::merge(&self.fork, &self.destination(), &request).unwrap()
    }

    pub fn review(&self) -> Review {
        merge::review(&self.fork, &self.destination()).unwrap()
    }

    pub fn journal(&self) -> JournalStore {
        JournalStore::of(self.settings.user(), &self.workspace)
    }

    /// Undoes `call` and all later ones, and returns the call that takes that back.
    #[track_caller]
    pub fn undo(&self, call: &str) -> String {
        let moment = Moment::Call(call.to_owned());
        let planned = undo(&self.journal(), &moment, None).unwrap();
        assert_eq!(planned.obstacles, [""; 0]);
        let consent = Consent { calls: &planned.calls, is_forced: false };
        undo(&self.journal(), &moment, Some(consent)).unwrap().redo_call.unwrap()
    }
}

impl Drop for Project {
    /// Lets the temporary folder be removed although there are read-only folders in it.
    fn drop(&mut self) {
        Command::new("chmod").args(["-R", "u+rwX"]).arg(self.root.path()).output().unwrap();
    }
}

/// A guest's view of the workspace.
pub struct Guest(pub LocalShare);

impl Guest {
    fn run<T>(share: Share, rules: Option<Rules>, change: impl FnOnce(&mut Self) -> T) -> T {
        let mut guest = Self(LocalShare::open(share, rules).unwrap());
        let result = change(&mut guest);
        guest.0.close();
        result
    }

    /// Creates a file with its folders, or overwrites it in place.
    #[track_caller]
    pub fn write(&mut self, path: &str, content: impl AsRef<[u8]>) {
        let path = Path::new(path);
        if self.0.mode(path).unwrap().is_some() {
            self.0.set_length(path, 0).unwrap();
            self.0.append(path, content.as_ref()).unwrap();
        } else {
            self.0.make_folders(path.parent().unwrap()).unwrap();
            self.0.make_file(path, 0o644, content.as_ref()).unwrap();
        }
    }

    #[track_caller]
    pub fn remove(&mut self, paths: &[&str]) {
        for path in paths {
            self.0.remove(path.as_ref()).unwrap();
        }
    }

    #[track_caller]
    pub fn rename(&mut self, from: &str, to: &str) {
        self.0.rename(from.as_ref(), to.as_ref()).unwrap();
    }

    #[track_caller]
    pub fn chmod(&mut self, path: &str, permissions: u32) {
        self.0.set_permissions(path.as_ref(), permissions).unwrap();
    }
}

/// Returns each entry of a review as `OUTCOME CHANGE PATH`.
pub fn outcomes(review: &Review) -> Vec<String> {
    let outcome = vmtool_base::text::variant_name;
    review.files.iter().map(|file| format!("{} {} {}", outcome(file.outcome), file.change, file.name())).collect()
}

/// Returns the mode and the content or target of everything below `root`.
pub fn tree(root: &Path) -> BTreeMap<PathBuf, String> {
    let mut files = BTreeMap::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let stat = path.symlink_metadata().unwrap();
            let content = if stat.is_file() {
                fs::read(&path).unwrap().escape_ascii().to_string()
            } else {
                fs::read_link(&path).unwrap_or_default().display().to_string()
            };
            files.insert(path.strip_prefix(root).unwrap().to_owned(), format!("{:o} {content}", stat.mode()));
            if stat.is_dir() {
                folders.push(path);
            }
        }
    }
    files
}
