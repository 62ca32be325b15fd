//! The undo journal, through real guests and the real commands.

mod commands;
mod damage;
mod failures;
mod fixture;
mod git;
mod git_model;
mod random;

use vmtool_tests::{Outcome, Project, run};

/// All that an undo restores: names, types, modes, times, targets, content, and which names are one file.
const TREE: &str = r"export LC_ALL=C; find . -type d -printf '%p %m %T@\n' -o -printf '%p %y %m %s %T@ %l %n\n' | sort
    find . -type f -exec md5sum {} + | sort
    find . ! -type d -links +1 -printf '%i %p\n' | sort -k2 | awk '{ if (!($1 in first)) first[$1] = $2; print $2, first[$1] }'";

/// In a namespace, to see into what is closed to its owner.
fn tree(project: &Project) -> String {
    run(project.command("unshare").args(["--map-root-user", "bash", "-ec", TREE])).ok()
}

fn vmtool(project: &Project, words: &str) -> Outcome {
    run(&mut project.vmtool(&words.split(' ').collect::<Vec<_>>()))
}

/// Returns the undo's own name.
#[track_caller]
fn undo(project: &Project, options: &str) -> String {
    let said = vmtool(project, format!("undo --yes {options}").trim_end()).ok();
    said.split_whitespace().last().unwrap().to_owned()
}

#[track_caller]
fn assert_conflict(project: &Project, options: &str, conflict: &str) {
    let (before, outcome) = (tree(project), vmtool(project, format!("undo --yes {options}").trim_end()));
    assert!(outcome.code == Some(1) && outcome.stderr.contains(conflict), "expected {conflict:?}: {outcome:?}");
    assert_eq!(tree(project), before);
}
