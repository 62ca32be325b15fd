//! What a session costs the host must not grow with its age, nor go on while it idles. These count, and time nothing.

use std::time::Duration;

use serde_json::json;
use vmtool_tests::{Project, Session, wait_until};

fn counter(session: &Session, file: &str, name: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{}/{file}", session.child.id())).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
}

#[test]
fn a_call_reads_no_more_for_a_long_journal() {
    const STEPS: u64 = 200;
    let project = Project::default();
    let mut session = project.serve(&[]);
    for step in 0..STEPS {
        session.call("write", json!({"path": "old", "content": step.to_string()}));
    }
    session.call("initialize", json!({"protocolVersion": 1, "interactive": true}));
    let before = counter(&session, "io", "syscr:");

    session.sh("rm old");
    assert_eq!(session.next_receipt(), "deleted old");
    let reads = counter(&session, "io", "syscr:") - before;
    assert!(reads < STEPS, "{reads} reads");

    session.sh("mkdir -p target/a lib/__pycache__; touch new target/a/{1,2} lib/__pycache__/3");
    assert_eq!(session.next_receipt(), "created new, 1 file in __pycache__, 2 files in target");
}

#[test]
fn an_idle_session_rests_and_a_background_job_wakes_it() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    session.sh("test ! -e go");
    // A busy one wakes twenty times a second.
    wait_until("it wakes seldom", 60, || {
        let before = counter(&session, "status", "voluntary_ctxt_switches:");
        std::thread::sleep(Duration::from_secs(2));
        counter(&session, "status", "voluntary_ctxt_switches:") - before < 12
    });
    project.write("while-resting", "seen");
    session.sh("(until [ -e go ]; do sleep .1; done; cp while-resting done) &>/dev/null &");
    project.write("go", "");
    wait_until("the job has seen it", 60, || {
        std::fs::read(project.workspace.join("done")).is_ok_and(|done| done == b"seen")
    });
}
