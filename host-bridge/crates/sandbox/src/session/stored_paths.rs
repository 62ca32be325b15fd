//! Deals with commands that store `/workspace` in the project, although the host has no such path.
//!
//! Git's worktrees are pointed at the host path, which both sides have. For other files the model gets a note.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use regex::bytes::Regex;
use tokio_util::sync::CancellationToken;
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_base::untrusted;
use vmtool_protocol::guest::AgentClient;
use vmtool_protocol::setup::WORKSPACE;
use vmtool_settings::Settings;
use vmtool_trace::OrTrace;
use vmtool_vmm::control::TakeWrittenFiles;

use crate::note::Note;
use crate::vm::{ShareView, Vm, new_call};

/// How much of a file is searched.
const MAX_SEARCHED_BYTES: u64 = 256 << 10;
const MAX_WORKTREE_FOLDERS: usize = 64;
const REPOINT_TIMEOUT_SECONDS: f64 = 10.0;

/// Matches `/workspace` as the start of an absolute path.
static WORKSPACE_PATH: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?-u)(?:^|[\s"'=:!;,(\[]|file://)/workspace(?:$|[\s"'/:;,)\]])"#).expect("the pattern is a constant")
});

/// One session's knowledge of where the workspace's repositories record their worktrees.
pub struct StoredPaths {
    settings: Arc<Settings>,
    /// The host paths of the `worktrees` folders.
    worktree_folders: Mutex<BTreeSet<PathBuf>>,
}

/// What a command has written.
#[derive(Default)]
struct Findings {
    /// The `worktrees` folders that have a new or changed record.
    worktree_folders: BTreeSet<PathBuf>,
    /// The guest paths of the worktrees that those records name.
    worktrees: Vec<PathBuf>,
    /// The host paths of the other files that hold `/workspace`.
    files: Vec<PathBuf>,
}

impl StoredPaths {
    pub fn new(settings: Arc<Settings>) -> Self {
        let worktree_folders = Mutex::new([settings.workspace().join(".git/worktrees")].into());
        Self { settings, worktree_folders }
    }

    /// Whether the guest has the workspace at two different paths.
    fn has_two_paths(&self) -> bool {
        let workspace = self.settings.workspace();
        workspace.parent().is_some() && !workspace.starts_with(WORKSPACE)
    }

    /// Prepares for a command that starts at `workdir`.
    ///
    /// Git moves or removes a worktree only if its links use the path that git was started in, so for such a command they
    /// are pointed at `/workspace`. [`Self::after_command`] points them back.
    pub async fn before_command(&self, vm: &Vm, workdir: &str, command: &str) {
        let words: Vec<_> = command.split_ascii_whitespace().collect();
        let changes_worktree = words.windows(2).any(|pair| matches!(pair, ["worktree", "remove" | "move"]));
        if changes_worktree && workdir == WORKSPACE && self.has_two_paths() && !vm.is_workspace_a_symlink {
            let folders = lock(&self.worktree_folders).clone();
            repoint(vm, &folders, &self.settings.workspace().to_string_lossy(), WORKSPACE).await;
        }
    }

    /// Checks what a command has written, and returns the notes about it.
    pub async fn after_command(&self, vm: &Vm) -> Vec<Note> {
        let written = vm.ask_vmm(TakeWrittenFiles).await.ok_or_trace("ask for the written files").unwrap_or_default();
        if written.is_empty() {
            return Vec::new();
        }
        let fork = vm.fork.clone();
        let Findings { worktree_folders, worktrees, files } =
            blocking(move || inspect(written, &ShareView::of(fork.as_ref()))).await;
        let workspace = self.settings.workspace();
        // Nobody expects a worktree in /tmp to last, unless the project is there too.
        let is_temporary =
            |path: &Path| path.starts_with("/tmp") && !workspace.parent().is_some_and(|above| path.starts_with(above));
        let unshared = worktrees.into_iter().find(|worktree| !vm.has_share_at(worktree) && !is_temporary(worktree));
        let mut notes: Vec<_> = unshared.map(Note::WorktreeOnlyInGuest).into_iter().collect();
        if !self.has_two_paths() {
            return notes;
        }
        if !worktree_folders.is_empty() {
            repoint(vm, &worktree_folders, WORKSPACE, &workspace.to_string_lossy()).await;
            // The agent's own writes must not count for the next command.
            vm.ask_vmm(TakeWrittenFiles).await.ok_or_trace("discard the written files");
            let mut known = lock(&self.worktree_folders);
            let room = MAX_WORKTREE_FOLDERS.saturating_sub(known.len());
            known.extend(worktree_folders.into_iter().take(room));
        }
        let files: Vec<_> = files.iter().map(|file| file.strip_prefix(workspace).unwrap_or(file).to_owned()).collect();
        if !files.is_empty() {
            notes.push(Note::StoredGuestPath { files, host_path: workspace.to_owned() });
        }
        notes
    }
}

/// Has the agent rewrite the worktrees' links, so that the guard and the journal see the change as the call's own.
async fn repoint(vm: &Vm, folders: &BTreeSet<PathBuf>, from: &str, to: &str) {
    let folders = folders.iter().map(|folder| folder.to_string_lossy().into_owned()).collect();
    let request = vm.agent.repoint_worktrees(folders, from.to_owned(), to.to_owned());
    let never_cancelled = CancellationToken::new();
    vm.supervise(new_call(), Some(REPOINT_TIMEOUT_SECONDS), &never_cancelled, request)
        .await
        .ok_or_trace("repoint the worktrees");
}

fn inspect(written: Vec<PathBuf>, view: &ShareView) -> Findings {
    let mut findings = Findings::default();
    for file in written {
        let Some(real) = view.real_path(&file) else { continue };
        if real.read_link().is_ok_and(|target| target.starts_with(WORKSPACE)) {
            findings.files.push(file);
            continue;
        }
        let (Some(content), Some(folder)) = (untrusted::read_start(&real, MAX_SEARCHED_BYTES), file.parent()) else {
            continue;
        };
        if file.ends_with("gitdir") {
            if let Some(records) = folder.parent().filter(|records| records.ends_with("worktrees")) {
                findings.worktree_folders.insert(records.to_owned());
                let git_file = PathBuf::from(String::from_utf8_lossy(content.trim_ascii_end()).into_owned());
                findings.worktrees.extend(git_file.parent().filter(|path| path.is_absolute()).map(Path::to_owned));
            }
        } else if is_generated(folder, view) && WORKSPACE_PATH.is_match(&content) {
            findings.files.push(file);
        }
    }
    findings
}

/// Whether a tool has made the files in `folder`. In a `bin` folder, that holds only for a virtual environment's.
fn is_generated(folder: &Path, view: &ShareView) -> bool {
    !folder.ends_with("bin") || view.real_path(&folder.with_file_name("pyvenv.cfg")).is_some_and(|file| file.exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_starts_with_workspace_counts() {
        for text in
            ["#!/workspace/.venv/bin/python\n", "/workspace\n", "DIR:STATIC=/workspace/b", "\"file:///workspace\""]
        {
            assert!(WORKSPACE_PATH.is_match(text.as_bytes()), "{text}");
        }
        for text in ["/home/ada/workspace/a", "/workspaces/a", "packages/workspace/", "/workspace-2"] {
            assert!(!WORKSPACE_PATH.is_match(text.as_bytes()), "{text}");
        }
    }
}
