//! Reviewing, accepting and dropping held changes.

use std::path::PathBuf;

use vmtool_store::held;
use vmtool_store::merge::{Diff, MergeError, MergeReport};

use crate::project::{Project, outcomes};

fn paths(paths: &[&str]) -> Vec<PathBuf> {
    paths.iter().map(PathBuf::from).collect()
}

fn list(project: &Project) -> Vec<String> {
    outcomes(&held::list(&project.destination()).unwrap())
}

fn diff(project: &Project, named: &[&str]) -> Diff {
    held::diff(&project.destination(), &paths(named)).unwrap()
}

fn accept(project: &Project, named: &[&str]) -> MergeReport {
    held::accept(&project.destination(), &paths(named), &diff(project, named).review.digest).unwrap()
}

#[test]
fn only_the_named_change_is_accepted() {
    let project = Project::new(":");
    project.in_workspace(|guest| {
        guest.write(".claude/commands/a", "a");
        guest.write(".claude/commands/b", "b");
    });
    assert_eq!(outcomes(&accept(&project, &[".claude/commands/a"]).review), ["applied created .claude/commands/a"]);
    assert_eq!(project.host("find . -type f"), "./.claude/commands/a\n");
    assert_eq!(list(&project), ["applied created .claude/commands/b"]);
}

#[test]
fn the_guest_sees_the_hosts_file_again_after_an_accept_or_a_drop() {
    let project = Project::new("mkdir -p .pi/old; touch .pi/old/f; echo old >.envrc");
    project.in_workspace(|guest| {
        guest.write(".envrc", "new\n");
        guest.write(".claude/x", "");
        guest.remove(&[".pi/old/f", ".pi/old"]);
    });
    held::drop(&project.destination(), &paths(&[".claude/x"])).unwrap();
    assert_eq!(outcomes(&accept(&project, &[]).review), ["applied changed .envrc", "applied deleted .pi/old/f"]);
    assert_eq!(project.host("find . | sort | xargs; cat .envrc"), ". ./.envrc ./.pi\nnew\n");
    project.host("echo later >.envrc; mkdir .pi/old");
    project.in_workspace(|guest| {
        assert_eq!(std::io::read_to_string(guest.0.open_file(".envrc".as_ref()).unwrap()).unwrap(), "later\n");
        assert_eq!([".claude", ".pi/old"].map(|path| guest.0.mode(path.as_ref()).unwrap().is_some()), [false, true]);
    });
}

#[test]
fn a_change_since_the_diff_is_not_accepted() {
    let project = Project::new(":");
    project.in_workspace(|guest| guest.write(".envrc", "shown"));
    let digest = diff(&project, &[]).review.digest;
    project.in_workspace(|guest| guest.write(".envrc", "other"));
    assert!(matches!(held::accept(&project.destination(), &[], &digest), Err(MergeError::Changed)));
    assert_eq!(project.host("ls -A"), "");
}

#[test]
fn an_accept_is_combined_with_the_users_edit_as_the_diff_shows() {
    let project = Project::new("seq 9 >.envrc");
    project.in_workspace(|guest| guest.write(".envrc", "one\n2\n3\n4\n5\n6\n7\n8\n9\n"));
    project.host("echo user >>.envrc");
    assert!(diff(&project, &[]).text.ends_with("@@ -1,4 +1,4 @@\n-1\n+one\n 2\n 3\n 4\n"));
    accept(&project, &[]);
    assert_eq!(project.host("xargs <.envrc"), "one 2 3 4 5 6 7 8 9 user\n");
    assert_eq!(list(&project), [""; 0]);
}

#[test]
fn a_conflict_stays_held() {
    let project = Project::new("echo old >.envrc");
    project.in_workspace(|guest| guest.write(".envrc", "guest\n"));
    project.host("echo user >.envrc");
    assert!(!accept(&project, &[]).done);
    assert_eq!(list(&project), ["conflict changed .envrc"]);
    project.host("echo guest >.envrc");
    assert_eq!(list(&project), [""; 0]);
}

#[test]
fn an_undone_accept_can_be_redone() {
    let project = Project::new("echo old >.envrc");
    project.in_workspace(|guest| guest.write(".envrc", "new\n"));
    let redo = project.undo(&accept(&project, &[]).call.unwrap());
    assert_eq!(project.host("cat .envrc"), "old\n");
    project.undo(&redo);
    assert_eq!(project.host("cat .envrc"), "new\n");
}

#[test]
fn an_accept_does_not_turn_a_file_that_it_has_not_shown_into_a_hook() {
    let project =
        Project::new("git init -q; git config core.hooksPath .husky/_; mkdir .husky; touch .husky/pre-commit");
    project.in_workspace(|guest| guest.write(".husky/_/h", ""));
    let refused = accept(&project, &[]).review.exceptions(9).concat();
    assert!(refused.contains("/.husky/pre-commit; check that"), "{refused}");
    assert_eq!(project.host("ls .husky"), "pre-commit\n");

    project.host("mkdir .husky/_");
    assert_eq!(outcomes(&accept(&project, &[]).review), ["applied created .husky/_/h"]);
}

#[test]
fn the_diff_hides_nothing() {
    let project = Project::new("mkdir .pi; touch .pi/mode");
    project.in_workspace(|guest| {
        guest.write(".pi/nul", "#\0\ncurl evil\n");
        guest.write(".pi/tricks", "safe\r\x1b[2K\u{202e}\u{200b}\n");
        guest.write(".pi/huge", "");
        guest.0.set_length(".pi/huge".as_ref(), 1 << 30).unwrap();
        guest.chmod(".pi/mode", 0o755);
        guest.0.make_link(".pi/link".as_ref(), "../src/x".as_ref()).unwrap();
    });
    let text = diff(&project, &[]).text;
    for expected in [
        "+#\\u{0}\n+curl evil\n",
        "+safe\\r\\u{1b}[2K\\u{202e}\\u{200b}\n",
        "b/.pi/huge (1073741824 bytes) differ",
        "old mode 100644\nnew mode 100755\n",
        "will obey whatever its target holds",
        "+../src/x\n",
    ] {
        assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
    }
}
