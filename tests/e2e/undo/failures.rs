//! Undo after a kill, on a full disk, and at the journal's limits.

use std::process::Stdio;

use serde_json::json;
use vmtool_tests::{Project, Session, descendants, have_ended, kill, kill_and_wait, wait_until};

use super::{assert_conflict, tree, undo};

/// Keeps appending to, replacing, deleting and renaming files.
const CHURN: &str = "while :; do for d in *; do echo $RANDOM >> $d/1; cp $d/2 $d/t; mv $d/t $d/3; rm -f $d/4*; mv $d x$d; echo ready; done; done";

fn kill_during_a_call_and_during_its_undo(rounds: u32) {
    let project = Project::default();
    project.host("for d in $(seq 30); do mkdir $d; (cd $d; for f in $(seq 100); do echo $d $f > $f; done); done");
    let before = tree(&project);
    for round in 0..rounds {
        let mut session = project.serve(&[]);
        session.sh("rm -r 1? 2?");
        session.begin_until_ready(CHURN);
        std::thread::sleep(std::time::Duration::from_millis((300 + round * 137).into()));
        let helpers = descendants(session.child.id());
        // Two rounds in three kill the VMM first. Otherwise it sees the bridge die, and ends its step cleanly.
        if round % 3 != 2 {
            kill(session.helper_pid("__vmm"));
        }
        kill(session.child.id());
        wait_until("all has ended", 60, || have_ended(&helpers));

        let changed = tree(&project);
        let mut undoing = project.vmtool(&["undo", "--yes", "--to", "1"]).stdout(Stdio::null()).spawn().unwrap();
        let midway = project.workspace.join(format!("{}/1", 29 - round % 10));
        while !midway.exists() {
            assert!(undoing.try_wait().unwrap().is_none(), "the undo ended early");
        }
        kill_and_wait(&mut undoing);
        assert_ne!(tree(&project), before, "it was killed too late");
        let redo = undo(&project, "");
        assert_eq!(tree(&project), before, "round {round}");
        let again = undo(&project, &format!("--to {redo}"));
        assert_eq!(tree(&project), changed, "round {round}, taken back");
        undo(&project, &format!("--to {again}"));
    }
}

#[test]
fn a_killed_call_can_be_undone_and_a_killed_undo_finished() {
    kill_during_a_call_and_during_its_undo(1);
}

mod slow {
    #[test]
    fn kills_at_many_moments_lose_nothing() {
        super::kill_during_a_call_and_during_its_undo(9);
    }
}

/// Returns a project whose journal may hold 4 MiB, with three files of 1.5 MiB, one of 5 MiB and a small one.
fn project_with_small_journal() -> Project {
    let project = Project::default();
    project.configure("[undo]\nmax-size = '4M'");
    project.host("mkdir -p ~/.local/state; for f in a b c; do head -c 1500K /dev/urandom > $f; done; head -c 5M /dev/urandom > huge; echo small > small");
    project
}

#[test]
fn a_change_is_refused_if_the_journals_disk_is_full() {
    let project = project_with_small_journal();
    let script = "mount -t tmpfs -o size=7M state ~/.local/state; exec $0 serve";
    let mut session = Session::start(&mut project.in_namespace(script));
    session.sh("true");
    let before = tree(&project);
    let in_its_namespace = |session: &Session, script: &str| {
        let enter = format!(
            "nsenter -t {} --user --mount --preserve-credentials --wd=$PWD sh -c '{script}'",
            session.child.id()
        );
        project.host(&enter)
    };
    in_its_namespace(&session, "cat /dev/zero > ~/.local/state/filler || true");
    for change in ["echo x > a", "rm b", "mv c d", "touch new"] {
        let text = session.text("bash", json!({"command": change}));
        assert!(text.contains("No space left") && text.contains("[vmtool: a change was refused"), "{text}");
    }
    in_its_namespace(&session, "truncate -s -100K ~/.local/state/filler");
    assert!(session.text("bash", json!({"command": "echo x > a"})).contains("[vmtool: a change was refused"));
    assert_eq!(tree(&project), before);
}

#[test]
fn the_journal_keeps_to_its_limits_and_a_call_too_large_is_marked() {
    let project = project_with_small_journal();
    let mut session = project.serve(&[]);
    new_files_and_appends_to_a_large_one_take_no_space(&project, &mut session);
    the_oldest_call_is_dropped_when_the_journal_is_too_large(&project, &mut session);
    a_call_that_is_too_large_is_marked_and_can_be_undone_in_part(&project, &mut session);
    drop(session);
    gc_drops_calls_that_are_too_old(&project);
}

fn new_files_and_appends_to_a_large_one_take_no_space(project: &Project, session: &mut Session) {
    let before = tree(project);
    session.allowed("head -c 6M /dev/zero > made; echo again > made; rm made; echo more >> huge");
    undo(project, "");
    assert_eq!(tree(project), before);
}

fn the_oldest_call_is_dropped_when_the_journal_is_too_large(project: &Project, session: &mut Session) {
    // Call 2 takes the note about the last undo. The deletions are calls 3 to 5.
    session.sh("true");
    for file in ["a", "b", "c"] {
        session.allowed(&format!("rm {file}"));
    }
    wait_until("the oldest is dropped", 60, || project.run_vmtool("undo --dry-run --to 3").code == Some(125));
    undo(project, "--to 4");
    assert_eq!(project.host("ls -m"), "b, c, huge, small\n");
}

fn a_call_that_is_too_large_is_marked_and_can_be_undone_in_part(project: &Project, session: &mut Session) {
    assert!(
        session
            .text("bash", json!({"command": "rm huge small"}))
            .contains("[vmtool: this call cannot be undone in full")
    );
    assert!(project.run_vmtool("log").ok().contains("deleted huge, small (cannot be undone in full)"));
    assert_conflict(project, "", "huge cannot be put back");
    undo(project, "--force");
    assert_eq!(project.host("ls -m"), "b, c, small\n");
}

fn gc_drops_calls_that_are_too_old(project: &Project) {
    project.configure("[undo]\nmax-age = '1h'");
    project.host("find ~/.local/state/vmtool/journal -name records -exec touch -d '-2 hours' {} +");
    assert!(project.run_vmtool("gc").ok().contains("keep 0.0 MiB for this workspace"));
}
