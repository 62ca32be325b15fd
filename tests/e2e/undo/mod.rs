//! The undo journal, through real guests and the real commands.

mod commands;
mod damage;
mod failures;
mod fixture;
mod git;
mod git_model;
mod random;
mod summaries;

use vmtool_tests::{Project, run};

/// Prints all that an undo restores: names, types, modes, times, targets, content, and which names are one file.
const TREE: &str = r"export LC_ALL=C; find . -type d -printf '%p %m %T@\n' -o -printf '%p %y %m %s %T@ %l %n\n' | sort
    find . -type f -exec md5sum {} + | sort
    find . ! -type d -links +1 -printf '%i %p\n' | sort -k2 | awk '{ if (!($1 in first)) first[$1] = $2; print $2, first[$1] }'";

/// Describes the workspace. It runs as root of a user namespace, to read even the files that deny their owner access.
fn tree(project: &Project) -> String {
    run(project.command("unshare").args(["--map-root-user", "bash", "-ec", TREE])).ok()
}

/// Runs an undo that must succeed, and returns its name, which `--to` takes to reverse it.
#[track_caller]
fn undo(project: &Project, options: &str) -> String {
    let printed = project.run_vmtool(&format!("undo --yes {options}")).ok();
    printed.split_whitespace().last().unwrap().to_owned()
}

/// Checks that an undo reports `conflict`, and changes nothing.
#[track_caller]
fn assert_conflict(project: &Project, options: &str, conflict: &str) {
    let before = tree(project);
    let outcome = project.run_vmtool(&format!("undo --yes {options}"));
    assert!(outcome.code == Some(1) && outcome.stderr.contains(conflict), "expected {conflict:?}: {outcome:?}");
    assert_eq!(tree(project), before);
}
