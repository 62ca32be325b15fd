//! Summarises a call's changes: in one line for people, and as a list for programs.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use vmtool_base::names::wildcard_matches;
use vmtool_base::text;
use vmtool_share_fs::journal::{FileChange, FileChangeKind};

use super::{CallChanges, JournalStore, wipe};

/// The most files that a summary names in one list.
const MAX_NAMES: usize = 3;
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
}

impl ChangeEntry {
    pub fn of(store: &JournalStore, change: &FileChange) -> Self {
        let relative = |path: &Path| path.strip_prefix(&store.workspace).unwrap_or(path).to_string_lossy().into_owned();
        let from = if let FileChangeKind::Renamed(from) = &change.kind { Some(relative(from)) } else { None };
        Self { path: relative(&change.path), change: verb_for(&change.kind), from, folder: change.is_folder() }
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

/// Names the first few files, as in `a, b, c and 2 more`.
fn list_names(store: &JournalStore, changes: &[&FileChange]) -> String {
    let names: Vec<_> =
        changes.iter().take(MAX_NAMES).map(|change| text::excerpt(&store.display_path(&change.path))).collect();
    match changes.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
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
pub fn line(store: &JournalStore, changes: &[FileChange]) -> String {
    let (git_changes, others): (Vec<_>, Vec<_>) =
        without_implied_folders(changes).into_iter().partition(|change| is_in_git_folder(&change.path));
    let mut parts = Vec::new();
    for verb in ["created", "changed", "renamed", "deleted"] {
        let group: Vec<_> = others.iter().copied().filter(|change| verb_for(&change.kind) == verb).collect();
        if !group.is_empty() {
            parts.push(format!("{verb} {}", list_files(store, &group)));
        }
    }
    if !git_changes.is_empty() {
        parts.push(format!("{} in .git", text::count(git_changes.len(), "change")));
    }
    if parts.is_empty() { "no change".to_owned() } else { parts.join("; ") }
}

/// Returns the receipt for a call, or `None` if it changed nothing that is worth reporting.
pub fn receipt(store: &JournalStore, call: &CallChanges) -> Option<Receipt> {
    let CallChanges { changes, is_incomplete } = call;
    // Even `git status` rewrites the index.
    let is_index_refresh =
        |change: &FileChange| change.path.ends_with(".git/index") && change.kind == FileChangeKind::Changed;
    if !is_incomplete && changes.iter().all(is_index_refresh) {
        return None;
    }
    let is_flagged =
        |change: &&FileChange| change.after.is_some() && host_may_run(Path::new(&store.display_path(&change.path)));
    let flagged: Vec<_> = without_implied_folders(changes).into_iter().filter(is_flagged).collect();
    let wipe_warning = wipe::warning(store, changes);

    let mut message = line(store, changes);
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
