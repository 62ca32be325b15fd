//! Undo, diff and log in a fork, and that they are kept apart from the workspace's.

use serde_json::json;
use vmtool_tests::{Project, Session};

use super::{EXACT_TREE, IN_FORK, folder_of, repository};

/// Prints the working tree, and what git says of it.
const STATE: &str = r"find . -name .git -prune -o -printf '%p %y %m %l\n' | LC_ALL=C sort
    grep -r '' --exclude-dir=.git --exclude=.env . | LC_ALL=C sort
    git --no-optional-locks status -s; git log --format=%s; git fsck --strict --no-dangling";

#[test]
fn calls_are_undone_and_redone_inside_the_fork() {
    let project = repository();
    let before = project.host(EXACT_TREE);
    let mut session = project.serve(IN_FORK);
    for change in [
        "echo more >> src/a; chmod 600 top; echo new > new",
        "rm -rf node_modules",
        "mv src renamed; echo more >> renamed/deep/b",
        "git add -A; git commit -qm second",
    ] {
        undo_and_redo(&project, &mut session, change);
    }
    its_calls_are_not_the_workspaces(&project, &mut session);
    a_wipe_of_the_fork_is_reported(&project, &mut session);
    gc_trims_its_journal_and_keeps_its_changes(&project, &mut session);
    assert_eq!(project.host(EXACT_TREE), before);
}

fn undo_and_redo(project: &Project, session: &mut Session, change: &str) {
    let before = session.sh(STATE);
    session.sh(change);
    let after = session.sh(STATE);
    assert_ne!(before, after, "{change}");
    let printed = project.run_vmtool("undo --fork a --yes").ok();
    assert_eq!(session.sh(STATE), before, "undoing {change}");
    let (_, redo) = printed.split_once("To take this back: vmtool ").unwrap();
    project.run_vmtool(&format!("{redo} --yes")).ok();
    assert_eq!(session.sh(STATE), after, "redoing {change}");
}

fn its_calls_are_not_the_workspaces(project: &Project, session: &mut Session) {
    session.sh("echo last >> .gitignore");
    let diff = project.run_vmtool("diff --fork a").ok();
    assert!(diff.contains("+++ b/.gitignore\n") && diff.ends_with(" .env\n+last\n"), "{diff}");
    let id = session.id();
    for command in ["log --fork a".to_owned(), format!("log --session {id}")] {
        let log = project.run_vmtool(&command).ok();
        assert!(
            log.contains(&format!("session {id} in the fork a of ")) && log.contains("changed .gitignore"),
            "{log}"
        );
    }
    assert!(project.run_vmtool("log --fork a --list --json").ok().contains(r#""fork":"a""#));
    assert_eq!(project.run_vmtool("log --list").ok(), "");
    for command in ["undo --yes", "diff", "log"] {
        project.run_vmtool(command).refused("no call has been");
    }
}

fn a_wipe_of_the_fork_is_reported(project: &Project, session: &mut Session) {
    session.sh("rm -rf ./*");
    vmtool_tests::wait_until("the user is warned", 60, || {
        session.call("info", json!({}));
        session.notices.iter().any(|notice| notice.contains("EMPTIED THE WORKSPACE in the fork a"))
    });
    project.run_vmtool("undo --fork a --yes").ok();
    let text = session.text("bash", json!({"command": "cat new"}));
    assert!(text.starts_with("new\n") && text.contains("The user put the files back"), "{text}");
}

fn gc_trims_its_journal_and_keeps_its_changes(project: &Project, session: &mut Session) {
    let state = session.sh(STATE);
    let journal = folder_of(project, "a").join("journal");
    let steps = || journal.join("steps").read_dir().unwrap().count();
    let steps_before = steps();
    project.host(&format!(r#"sed -i 's/"maxBytes": [0-9]*/"maxBytes": 1/' {}/journal.json"#, journal.display()));
    project.run_vmtool("gc").ok();
    assert!(steps() < steps_before);
    assert_eq!(session.sh(STATE), state);
}
