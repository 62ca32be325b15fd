//! Summarises a call's changes: in one line for people, and as a list for programs.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use vmtool_base::names::wildcard_matches;
use vmtool_base::text;
use vmtool_share_fs::git_refs;
use vmtool_share_fs::journal::{FileChange, FileChangeKind, RefChange};

use super::{CallChanges, JournalStore, wipe};

/// The most files that a summary names in one list.
const MAX_NAMES: usize = 3;
/// How many digits of a commit's id are shown.
const SHORT_ID_SIZE: usize = 7;
/// The files that build tools, package managers, editors and CI run or obey, but that the guard lets the guest change.
/// A receipt flags a change to one of them. The patterns are in lower case.
const HOST_RUN_FILES: &str = "package.json .npmrc .yarnrc.yml .pnpmfile.cjs *.config.js *.config.mjs *.config.cjs *.config.ts \
    makefile gnumakefile *.mk justfile taskfile.yml cmakelists.txt *.cmake meson.build configure build.rs cargo.toml \
    setup.py setup.cfg pyproject.toml conftest.py tox.ini noxfile.py *.pth gemfile rakefile composer.json pom.xml *.gradle \
    *.gradle.kts gradlew mvnw *.nix dockerfile* *compose.yml *compose.yaml *.sh .pre-commit-config.yaml lefthook.yml \
    mise.toml .mise.toml .gitlab-ci.yml .travis.yml jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml";
/// The folders in which every file is flagged for the same reason.
const HOST_RUN_FOLDERS: [&str; 9] =
    [".github", ".circleci", ".buildkite", ".ci", ".devcontainer", ".vscode", ".idea", ".cargo", ".husky"];
/// The folders in which nothing is flagged. Installed packages are full of such files, and all of their code runs
/// anyway.
const UNFLAGGED_FOLDERS: [&str; 3] = ["node_modules", "site-packages", ".git"];

/// The folders that tools fill with generated files. A summary only counts these files, because their names would crowd
/// out those that matter.
const GENERATED_FOLDERS: [&str; 6] = ["node_modules", "target", "__pycache__", ".venv", ".pytest_cache", ".next"];

/// One changed file or folder. Programs read its JSON, so fields may only be added.
#[derive(Serialize)]
pub struct ChangeEntry {
    /// The path, relative to the workspace if it is inside. It has not been made safe to print.
    pub path: String,
    /// `created`, `changed`, `deleted` or `renamed`.
    pub change: &'static str,
    /// The old path of a renamed file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    pub folder: bool,
    /// Whether the change is held for the user's review, so that the file on the host has not changed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
}

impl ChangeEntry {
    pub fn of(store: &JournalStore, change: &FileChange) -> Self {
        let relative = |path: &Path| store.relative_path(path).to_string_lossy().into_owned();
        let from = if let FileChangeKind::Renamed(from) = &change.kind { Some(relative(from)) } else { None };
        let held = store.held_path(&change.path).is_some();
        Self { path: relative(&change.path), change: verb_for(&change.kind), from, folder: change.is_folder(), held }
    }
}

/// What the user is shown after a call.
pub struct Receipt {
    pub message: String,
    /// Whether the call changed a file that the host may run, wiped the workspace, or cannot be undone in full.
    pub is_warning: bool,
}

fn verb_for(fate: &FileChangeKind) -> &'static str {
    match fate {
        FileChangeKind::Created => "created",
        FileChangeKind::Changed => "changed",
        FileChangeKind::Deleted => "deleted",
        FileChangeKind::Renamed(_) => "renamed",
    }
}

/// Whether `path` is a `.git` folder or is inside one.
pub fn is_in_git_folder(path: &Path) -> bool {
    path.iter().any(|part| part == ".git")
}

/// Whether `folder` is a git folder or one of the [`GENERATED_FOLDERS`], whose files are not worth naming.
pub(super) fn is_filled_by_tools(store: &JournalStore, folder: &Path) -> bool {
    !store.workspace.starts_with(folder) && GENERATED_FOLDERS.iter().chain(&[".git"]).any(|name| folder.ends_with(name))
}

/// Leaves out each created or deleted folder whose content is listed too. `changes` must be sorted by path.
pub fn without_implied_folders(changes: &[FileChange]) -> Vec<&FileChange> {
    let is_implied = |index: usize, change: &FileChange| {
        change.is_folder()
            && matches!(change.kind, FileChangeKind::Created | FileChangeKind::Deleted)
            && changes.get(index + 1).is_some_and(|next| next.path.parent() == Some(&change.path))
    };
    changes.iter().enumerate().filter(|(index, change)| !is_implied(*index, change)).map(|(_, change)| change).collect()
}

/// Whether a program on the host may later run or obey the file at `path`.
fn host_may_run(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let has_part = |names: &[&str]| path.iter().any(|part| names.iter().any(|name| part == *name));
    !has_part(&UNFLAGGED_FOLDERS)
        && (has_part(&HOST_RUN_FOLDERS) || HOST_RUN_FILES.split(' ').any(|pattern| wildcard_matches(pattern, &name)))
}

/// Lists the first few items, as in `a, b, c and 2 more`.
fn list_first(items: impl ExactSizeIterator<Item = String>) -> String {
    let count = items.len();
    let first = items.take(MAX_NAMES).collect::<Vec<_>>().join(", ");
    if count > MAX_NAMES { format!("{first} and {} more", count - MAX_NAMES) } else { first }
}

/// Names the first few files.
fn list_names(store: &JournalStore, changes: &[&FileChange]) -> String {
    list_first(changes.iter().map(|change| text::excerpt(&store.display_path(&change.path))))
}

/// Describes a branch, a tag or the stash, as in `branch main (was 1a2b3c4)`. Returns `None` for any other ref.
fn describe_ref(store: &JournalStore, change: &RefChange) -> Option<String> {
    let below = |prefix: &str| Some(text::excerpt(&change.name.strip_prefix(prefix).ok()?.to_string_lossy()));
    let mut described = (below("refs/heads").map(|name| format!("branch {name}")))
        .or_else(|| below("refs/tags").map(|name| format!("tag {name}")))
        .or_else(|| below("refs/stash").map(|_| "the stash".to_owned()))?;
    // A git folder outside the workspace is that of a linked worktree, and so the workspace's own too.
    if change.git_dir.strip_prefix(&store.workspace).is_ok_and(|inside| inside != ".git") {
        described += &format!(" in {}", text::excerpt(&store.display_path(&change.git_dir)));
    }
    if let Some(commit) = change.before.as_deref().filter(|value| git_refs::is_object_id(value)) {
        described += &format!(" (was {})", &commit[..SHORT_ID_SIZE]);
    }
    Some(described)
}

/// Returns a part of a summary for the refs that were created, one for those moved, and one for those deleted.
fn describe_refs(store: &JournalStore, refs: &[RefChange]) -> Vec<String> {
    let kinds = [("created", (false, true)), ("moved", (true, true)), ("deleted", (true, false))];
    let part = |(verb, existed): (&str, (bool, bool))| {
        let group = refs.iter().filter(|change| (change.before.is_some(), change.after.is_some()) == existed);
        let names: Vec<_> = group.filter_map(|change| describe_ref(store, change)).collect();
        (!names.is_empty()).then(|| format!("{verb} {}", list_first(names.into_iter())))
    };
    kinds.into_iter().filter_map(part).collect()
}

/// Returns the outermost of the [`GENERATED_FOLDERS`] that holds the changed file, if any does.
fn generated_folder_of(store: &JournalStore, change: &FileChange) -> Option<&'static str> {
    let path = store.display_path(&change.path);
    let (parent, _) = path.rsplit_once('/')?;
    parent.split('/').find_map(|folder| GENERATED_FOLDERS.into_iter().find(|name| *name == folder))
}

/// Names the ordinary files and counts the generated ones, as in `a, b, 9 files in target`.
fn list_files(store: &JournalStore, changes: &[&FileChange]) -> String {
    let mut by_generated_folder = BTreeMap::<_, Vec<_>>::new();
    for change in changes {
        by_generated_folder.entry(generated_folder_of(store, change)).or_default().push(*change);
    }
    let describe = |(folder, group): (Option<&str>, Vec<&FileChange>)| match folder {
        Some(folder) => format!("{} in {folder}", text::count(group.len(), "file")),
        None => list_names(store, &group),
    };
    by_generated_folder.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// Summarises `changes` in one line, such as `created a, b, 9 files in target; deleted c`.
///
/// The changes in `.git` are only counted, unless `refs` has a branch, a tag or the stash to name instead.
pub fn line(store: &JournalStore, changes: &[FileChange], refs: &[RefChange]) -> String {
    line_of(store, without_implied_folders(changes), refs)
}

fn line_of(store: &JournalStore, changes: Vec<&FileChange>, refs: &[RefChange]) -> String {
    let (git_changes, others): (Vec<_>, Vec<_>) =
        changes.into_iter().partition(|change| is_in_git_folder(&change.path));
    let mut parts = Vec::new();
    for verb in ["created", "changed", "renamed", "deleted"] {
        let group: Vec<_> = others.iter().copied().filter(|change| verb_for(&change.kind) == verb).collect();
        if !group.is_empty() {
            parts.push(format!("{verb} {}", list_files(store, &group)));
        }
    }
    let named_refs = describe_refs(store, refs);
    if named_refs.is_empty() && !git_changes.is_empty() {
        parts.push(format!("{} in .git", text::count(git_changes.len(), "change")));
    }
    parts.extend(named_refs);
    if parts.is_empty() { "no change".to_owned() } else { parts.join("; ") }
}

/// Returns the receipt for a call, or `None` if it changed nothing that is worth reporting.
///
/// It leaves out held changes, since they have not reached the user's files.
pub fn receipt(store: &JournalStore, call: &CallChanges) -> Option<Receipt> {
    let CallChanges { changes, refs, is_incomplete } = call;
    let mut listed = without_implied_folders(changes);
    listed.retain(|change| store.held_path(&change.path).is_none());
    // Even `git status` rewrites the index.
    let is_index_refresh =
        |change: &FileChange| change.path.ends_with(".git/index") && change.kind == FileChangeKind::Changed;
    if !is_incomplete && listed.iter().copied().all(is_index_refresh) {
        return None;
    }
    let is_flagged =
        |change: &&FileChange| change.after.is_some() && host_may_run(Path::new(&store.display_path(&change.path)));
    let flagged: Vec<_> = listed.iter().copied().filter(is_flagged).collect();
    let wipe_warning = wipe::warning(store, changes);

    let mut message = line_of(store, listed, refs);
    if let Some(warning) = &wipe_warning {
        message = format!("{warning} It {message}");
    }
    if !flagged.is_empty() {
        message += &format!(". Your machine may run: {}", list_names(store, &flagged));
    }
    if *is_incomplete {
        message += ". This call cannot be undone in full";
    }
    Some(Receipt { message, is_warning: !flagged.is_empty() || *is_incomplete || wipe_warning.is_some() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_that_the_host_may_run_are_flagged() {
        for path in ["package.json", "a/Makefile", ".github/workflows/ci.yml", "vite.config.ts", "tools/x.sh"] {
            assert!(host_may_run(path.as_ref()), "{path}");
        }
    }

    #[test]
    fn ordinary_files_and_installed_packages_are_not_flagged() {
        for path in ["src/main.rs", "node_modules/a/package.json", "Makefile.md"] {
            assert!(!host_may_run(path.as_ref()), "{path}");
        }
    }
}
