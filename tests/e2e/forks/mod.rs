//! Forks of the workspace, through real guests and the real commands.

mod commands;
mod conformance;
mod fixture;
mod git;
mod sessions;
mod storage;
mod undo;

use std::path::PathBuf;

use serde_json::Value;
use vmtool_tests::Project;

/// The options of a session in the fork that most tests use.
const IN_FORK: &[&str] = &["--fork", "a"];

/// Prints every name below the current folder with its attributes and content. It leaves out what a fork's hard links
/// to git's objects change: their link counts and change times.
const EXACT_TREE: &str = r"export LC_ALL=C; find . -printf '%p %y %m %s %i %T@ %l\n' | sort
    find . -type f -exec md5sum {} + | sort";

/// Returns a project with a commit, an uncommitted edit, an ignored file and a secret.
fn repository() -> Project {
    let project = Project::default();
    project.set_git_user();
    project.host(
        "git init -q -b main; mkdir -p src/deep node_modules/dep; echo one > src/a; echo two > src/deep/b; echo top > top
         printf 'node_modules\n.env\n' > .gitignore; git add .; git commit -qm first
         echo edited >> top; echo dep > node_modules/dep/index.js; echo KEY=made-up-secret > .env",
    );
    project
}

fn list(project: &Project) -> Vec<Value> {
    serde_json::from_str(&project.run_vmtool("fork list --json").ok()).unwrap()
}

/// Returns the folder in which the fork `name` is stored.
fn folder_of(project: &Project, name: &str) -> PathBuf {
    let forks = list(project);
    forks.iter().find(|fork| fork["name"] == name).unwrap()["folder"].as_str().unwrap().into()
}
