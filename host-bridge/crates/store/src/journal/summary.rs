//! A call's changes in one line for people, and as a list for programs.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use vmtool_base::names::wildcard_matches;
use vmtool_base::text;
use vmtool_share_fs::journal::{Fate, FileChange};

use super::{Store, wipe};

const MAX_NAMES: usize = 3;
/// What build tools, package managers, editors and CI run or obey, and the guard leaves to the guest.
const RUN_LATER: &str = "package.json .npmrc .yarnrc.yml .pnpmfile.cjs *.config.js *.config.mjs *.config.cjs *.config.ts \
    makefile gnumakefile *.mk justfile taskfile.yml cmakelists.txt *.cmake meson.build configure build.rs cargo.toml \
    setup.py setup.cfg pyproject.toml conftest.py tox.ini noxfile.py *.pth gemfile rakefile composer.json pom.xml *.gradle \
    *.gradle.kts gradlew mvnw *.nix dockerfile* *compose.yml *compose.yaml *.sh .pre-commit-config.yaml lefthook.yml \
    mise.toml .mise.toml .gitlab-ci.yml .travis.yml jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml";
const FOLDERS_RUN_LATER: [&str; 9] =
    [".github", ".circleci", ".buildkite", ".ci", ".devcontainer", ".vscode", ".idea", ".cargo", ".husky"];
/// Packages are full of such files, and all of their code runs anyway.
const INSTALLED: [&str; 3] = ["node_modules", "site-packages", ".git"];

/// What tools fill by themselves. A line only counts their files, which would crowd out those that matter.
const GENERATED: [&str; 6] = ["node_modules", "target", "__pycache__", ".venv", ".pytest_cache", ".next"];

/// Programs read this: fields may only be added.
#[derive(Serialize)]
pub struct Entry {
    pub path: String,
    pub change: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    pub folder: bool,
}

impl Entry {
    pub fn of(store: &Store, change: &FileChange) -> Self {
        let exact = |path: &Path| path.strip_prefix(&store.workspace).unwrap_or(path).to_string_lossy().into_owned();
        let from = if let Fate::Renamed(from) = &change.fate { Some(exact(from)) } else { None };
        Self { path: exact(&change.path), change: word_for(&change.fate), from, folder: change.is_folder() }
    }
}

pub fn word_for(fate: &Fate) -> &'static str {
    match fate {
        Fate::Created => "created",
        Fate::Changed => "changed",
        Fate::Deleted => "deleted",
        Fate::Renamed(_) => "renamed",
    }
}

pub fn is_gits(path: &Path) -> bool {
    path.iter().any(|part| part == ".git")
}

/// Leaves out the folders that only came or went with their files.
pub fn without_mere_folders(changes: &[FileChange]) -> Vec<&FileChange> {
    let holds_next = |at: usize| changes.get(at + 1).is_some_and(|next| next.path.parent() == Some(&changes[at].path));
    let is_mere = |at: usize| {
        changes[at].is_folder() && matches!(changes[at].fate, Fate::Created | Fate::Deleted) && holds_next(at)
    };
    (0..changes.len()).filter(|at| !is_mere(*at)).map(|at| &changes[at]).collect()
}

fn may_be_run_later(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let has_part = |names: &[&str]| path.iter().any(|part| names.iter().any(|name| part == *name));
    !has_part(&INSTALLED)
        && (has_part(&FOLDERS_RUN_LATER) || RUN_LATER.split(' ').any(|pattern| wildcard_matches(pattern, &name)))
}

fn some_names(store: &Store, changes: &[&FileChange]) -> String {
    let names: Vec<_> = changes.iter().take(MAX_NAMES).map(|change| text::excerpt(&store.show(&change.path))).collect();
    let more = changes.len() - names.len();
    names.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

/// Such as `created a, b, 9 files in target; deleted c`.
pub fn line(store: &Store, changes: &[FileChange]) -> String {
    let (of_git, others): (Vec<_>, Vec<_>) =
        without_mere_folders(changes).into_iter().partition(|change| is_gits(&change.path));
    let generated_folder = |change: &FileChange| {
        let shown = store.show(&change.path);
        shown.rsplit_once('/')?.0.split('/').find_map(|folder| GENERATED.into_iter().find(|name| *name == folder))
    };
    let part = |word: &str| {
        let mut by_folder = BTreeMap::<_, Vec<_>>::new();
        for change in others.iter().filter(|change| word_for(&change.fate) == word) {
            by_folder.entry(generated_folder(change)).or_default().push(*change);
        }
        let describe = |(folder, alike): (Option<&str>, Vec<&FileChange>)| match folder {
            Some(folder) => format!("{} in {folder}", text::count(alike.len(), "file")),
            None => some_names(store, &alike),
        };
        let groups: Vec<_> = by_folder.into_iter().map(describe).collect();
        (!groups.is_empty()).then(|| format!("{word} {}", groups.join(", ")))
    };
    let git = (!of_git.is_empty()).then(|| format!("{} in .git", text::count(of_git.len(), "change")));
    let parts: Vec<_> = ["created", "changed", "renamed", "deleted"].into_iter().filter_map(part).chain(git).collect();
    if parts.is_empty() { "no change".to_owned() } else { parts.join("; ") }
}

/// What the user is shown after a call, and whether it flags a file. `None` if there is nothing worth a line.
pub fn receipt(store: &Store, changes: &[FileChange], is_incomplete: bool) -> Option<(String, bool)> {
    // `git status` does that.
    if !is_incomplete
        && changes.iter().all(|change| change.path.ends_with(".git/index") && change.fate == Fate::Changed)
    {
        return None;
    }
    let is_flagged =
        |change: &&FileChange| change.after.is_some() && may_be_run_later(Path::new(&store.show(&change.path)));
    let flagged: Vec<_> = without_mere_folders(changes).into_iter().filter(is_flagged).collect();
    let alarm = wipe::warning(store, changes);
    let mut receipt = alarm.as_ref().map(|alarm| format!("{alarm} It ")).unwrap_or_default() + &line(store, changes);
    if !flagged.is_empty() {
        receipt += &format!(". Your machine may run: {}", some_names(store, &flagged));
    }
    if is_incomplete {
        receipt += ". This call cannot be undone in full";
    }
    Some((receipt, !flagged.is_empty() || is_incomplete || alarm.is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_host_runs_later_is_flagged_but_not_in_packages() {
        for path in ["package.json", "a/Makefile", ".github/workflows/ci.yml", "vite.config.ts", "tools/x.sh"] {
            assert!(may_be_run_later(path.as_ref()), "{path}");
        }
        for path in ["src/main.rs", "node_modules/a/package.json", "Makefile.md"] {
            assert!(!may_be_run_later(path.as_ref()), "{path}");
        }
    }
}
