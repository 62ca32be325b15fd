//! A session's cost to the host must not grow with its age, and must be low while it is idle.
//!
//! These tests count system calls and context switches instead of measuring time.

use std::time::Duration;

use serde_json::json;
use vmtool_tests::{Project, Session, shared_vm, status_field, wait_until};

/// Returns how many `read` system calls the session's process has made.
fn read_count(session: &Session) -> u64 {
    let io = std::fs::read_to_string(format!("/proc/{}/io", session.child.id())).unwrap();
    io.lines().find_map(|line| line.strip_prefix("syscr:")).unwrap().trim().parse().unwrap()
}

#[test]
fn receipts_are_cheap_and_short() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    a_receipt_reads_no_more_for_a_long_journal(&mut session);
    a_receipt_only_counts_build_outputs(&mut session);
}

/// This also makes the session interactive, so that it sends receipts.
fn a_receipt_reads_no_more_for_a_long_journal(session: &mut Session) {
    const STEPS: u64 = 200;
    for step in 0..STEPS {
        session.call("write", json!({"path": "old", "content": step.to_string()}));
    }
    session.call("initialize", json!({"protocolVersion": 1, "interactive": true}));
    let before = read_count(session);

    session.sh("rm old");
    assert_eq!(session.next_receipt(), "deleted old");
    let reads = read_count(session) - before;
    assert!(reads < STEPS, "{reads} reads");
}

fn a_receipt_only_counts_build_outputs(session: &mut Session) {
    session.sh("mkdir -p target/a lib/__pycache__; touch new target/a/{1,2} lib/__pycache__/3");
    assert_eq!(session.next_receipt(), "created new, 1 file in __pycache__, 2 files in target");
}

#[test]
fn an_idle_session_rarely_wakes_but_a_background_job_still_sees_changes() {
    let (project, mut session) = shared_vm();
    let pid = serde_json::from_value(session.call("info", json!({}))["pid"].take()).unwrap();
    session.sh("test ! -e go");
    // A busy session wakes twenty times a second.
    wait_until("it wakes seldom", 60, || {
        let before = status_field(pid, "voluntary_ctxt_switches");
        std::thread::sleep(Duration::from_secs(2));
        status_field(pid, "voluntary_ctxt_switches") - before < 12
    });
    project.write("while-idle", "seen");
    session.sh("(until [ -e go ]; do sleep .1; done; cp while-idle done) &>/dev/null &");
    project.write("go", "");
    wait_until("the job has seen it", 60, || {
        std::fs::read(project.workspace.join("done")).is_ok_and(|done| done == b"seen")
    });
}
