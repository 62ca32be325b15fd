//! Kills, full disks and limits.

use std::process::Stdio;

use serde_json::json;
use vmtool_tests::{Project, Session, descendants, is_alive, kill, setting, wait_until};

use super::{assert_conflict, tree, undo, vmtool};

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
        // The VMM first, or it would end its step in good order.
        let helpers = descendants(session.child.id());
        let vmm = helpers.iter().filter(|(_, command)| command.contains("__vmm") && round % 3 != 2);
        vmm.map(|(pid, _)| *pid).chain([session.child.id()]).for_each(kill);
        wait_until("all has ended", 60, || !helpers.iter().any(|(pid, _)| is_alive(*pid)));

        let changed = tree(&project);
        let mut undoing = project.vmtool(&["undo", "--yes", "--to", "1"]).stdout(Stdio::null()).spawn().unwrap();
        let midway = project.workspace.join(format!("{}/1", 29 - round % 10));
        while !midway.exists() {
            assert!(undoing.try_wait().unwrap().is_none(), "the undo ended early");
        }
        undoing.kill().and_then(|()| undoing.wait()).unwrap();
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

#[test]
fn a_full_journal_refuses_the_change_and_a_call_too_large_is_marked() {
    let project = Project::default();
    project.configure("[undo]\nmax-size = '4M'");
    project.host("mkdir -p ~/.local/state; for f in a b c; do head -c 1500K /dev/urandom > $f; done; head -c 5M /dev/urandom > huge; echo small > small");
    let script = "mount -t tmpfs -o size=7M state ~/.local/state; exec $0 serve";
    let namespace = ["--map-current-user", "--keep-caps", "--mount", "sh", "-ec", script, &setting("VMTOOL_BIN")];
    let mut session = Session::start(project.command("unshare").args(namespace));
    session.sh("true");
    let before = tree(&project);
    let inside = |session: &Session, script: &str| {
        let enter = format!(
            "nsenter -t {} --user --mount --preserve-credentials --wd=$PWD sh -c '{script}'",
            session.child.id()
        );
        project.host(&enter)
    };
    inside(&session, "cat /dev/zero > ~/.local/state/filler || true");
    for change in ["echo x > a", "rm b", "mv c d", "touch new"] {
        let text = session.text("bash", json!({"command": change}));
        assert!(text.contains("No space left") && text.contains("[vmtool: a change was refused"), "{text}");
    }
    inside(&session, "truncate -s -100K ~/.local/state/filler");
    assert!(session.text("bash", json!({"command": "echo x > a"})).contains("[vmtool: a change was refused"));
    assert_eq!(tree(&project), before);
    drop(session);

    let mut session = project.serve(&[]);
    // What a call has made itself costs only a record, and so does adding to a large file.
    session.allowed("head -c 6M /dev/zero > made; echo again > made; rm made; echo more >> huge");
    undo(&project, "");
    assert_eq!(tree(&project), before);
    session.sh("true");
    ["a", "b", "c"].iter().for_each(|file| drop(session.allowed(&format!("rm {file}"))));
    wait_until("the oldest is dropped", 60, || vmtool(&project, "undo --dry-run --to 3").code == Some(125));
    undo(&project, "--to 4");
    assert_eq!(project.host("ls -m"), "b, c, huge, small\n");

    assert!(
        session
            .text("bash", json!({"command": "rm huge small"}))
            .contains("[vmtool: this call cannot be undone in full")
    );
    assert!(vmtool(&project, "log").ok().contains("deleted huge, small (cannot be undone in full)"));
    assert_conflict(&project, "", "huge cannot be put back");
    undo(&project, "--force");
    assert_eq!(project.host("ls -m"), "b, c, small\n");
    drop(session);

    project.configure("[undo]\nmax-age = '1h'");
    project.host("find ~/.local/state/vmtool/journal -name records -exec touch -d '-2 hours' {} +");
    assert!(vmtool(&project, "gc").ok().contains("keep 0.0 MiB for this workspace"));
}
