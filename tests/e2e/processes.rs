//! Commands in a session: their process trees, their background jobs and their use of resources.

use serde_json::json;
use vmtool_tests::{Project, Session, shared_root_vm, shared_vm, wait_until};

#[test]
fn background_jobs_neither_hold_a_call_open_nor_die_with_it() {
    let (project, mut session) = shared_vm();
    // Neither job ends before it is told to, which happens only after the call has returned.
    assert!(
        session
            .sh("(until [ -e go ]; do echo tick; sleep .2; done; echo more; touch ticked) & echo started")
            .contains("started")
    );
    session.text("bash", json!({"command": "(until [ -e go ]; do echo never-silent; done; touch flooded) &"}));
    project.write("go", "");
    wait_until("both jobs finish", 300, || {
        ["ticked", "flooded"].iter().all(|file| project.workspace.join(file).exists())
    });
    wait_until("they are reaped", 60, || {
        session.sh("cat /proc/[0-9]*/stat 2>/dev/null | grep -c ') Z ' || true") == "0\n"
    });
}

/// `start_and_kill` runs the script that it is given, and has it killed. All its processes must end, even those that
/// have left its session, and the background job of an earlier call must not.
fn assert_only_the_tree_is_killed(start_and_kill: impl FnOnce(&mut Session, &str)) {
    let (_project, mut session) = shared_vm();
    session.sh("cp /bin/sleep doomed; sleep 9000 > /dev/null 2>&1 & echo $! > earlier-job");
    start_and_kill(&mut session, "setsid ./doomed 600 & (setsid ./doomed 600 &); echo ready; ./doomed 600; true");
    wait_until("only the earlier job is left", 60, || {
        session.sh("cat /proc/[0-9]*/comm 2>/dev/null | grep -e doomed -e sleep") == "sleep\n"
    });
    session.sh("kill $(< earlier-job)");
}

#[test]
fn a_timeout_kills_the_whole_tree_and_no_other() {
    assert_only_the_tree_is_killed(|session, script| {
        assert_eq!(
            session.call("exec", json!({"command": script, "timeout": 2})),
            json!({"exitCode": null, "timedOut": true, "aborted": false, "notes": []})
        );
    });
}

#[test]
fn an_abort_kills_the_whole_tree_and_no_other() {
    assert_only_the_tree_is_killed(|session, script| {
        let running = session.begin_until_ready(script);
        session.call("cancel", json!({"id": running}));
        assert_eq!(session.finish(running)["result"]["aborted"], true);
    });
}

#[test]
fn calls_run_concurrently() {
    let (_project, mut session) = shared_vm();
    let waiting: Vec<_> =
        (0..8).map(|_| session.begin_until_ready("echo ready; until [ -e go ]; do sleep .5; done")).collect();
    session.call("write", json!({"path": "go", "content": ""}));
    for call in waiting {
        assert_eq!(session.finish(call)["result"]["exitCode"], 0);
    }
}

#[test]
fn running_out_of_memory_kills_the_command_and_says_so() {
    let project = Project::default();
    let mut session = project.serve(&["--memory", "256M"]);
    session.sh("touch /tmp/same-vm");
    let text = session.text("bash", json!({"command": "python3 -c 'b = b\"x\" * (1 << 30)' 2> /dev/null; echo $?"}));
    assert!(text.contains("137\n\n\n[vmtool: out of memory") && text.contains("256M"), "{text}");
    assert_eq!(session.text("bash", json!({"command": "ls /tmp/same-vm"})), "/tmp/same-vm\n");
}

#[test]
fn scratch_space_is_a_disk_of_the_size_asked_for() {
    let project = Project::default();
    let mut session = project.serve(&["--disk", "64M"]);
    assert!(session.sh("head -c 1G /dev/zero 2>&1 > /tmp/b || true").contains("No space left on device"));
    // While it is full, the tools still work, and so does output too long for a result.
    assert!(session.text("bash", json!({"command": "seq 50000; echo kept > f"})).contains("50000"));
    assert_eq!(session.text("read", json!({"path": "f"})), "kept\n");
    assert_eq!(session.sh("rm /tmp/b; echo again > ~/c; cat ~/c"), "again\n");
}

#[test]
fn the_clock_follows_the_hosts() {
    let (_project, mut session) = shared_root_vm();
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    for jump in ["-2 hours", "+2 hours"] {
        session.sh(&format!("date -s '{jump}' > /dev/null"));
        let before = now();
        let guest: u64 = session.sh("date +%s").trim().parse().unwrap();
        let after = now();
        assert!((before - 1..=after + 1).contains(&guest), "{guest} is not in {before}..{after}");
    }
}

#[test]
fn a_guest_that_ignores_a_timeout_is_ended_by_the_host() {
    let project = Project::default();
    // The command leaves its cgroup, as only the guest's root can, so the agent cannot kill it.
    project
        .exec(
            &["--root", "--timeout", "5"],
            "cd /sys/fs/cgroup; mkdir other; echo $$ > other/cgroup.procs; exec sleep 600",
        )
        .refused("did not end this call");
}

mod slow {
    #[test]
    fn scratch_space_holds_more_than_the_memory() {
        let project = vmtool_tests::Project::default();
        assert_eq!(
            project.exec(&["--memory", "512M"], "head -c 1G /dev/zero > /tmp/b; echo $?; rm /tmp/b").ok(),
            "0\n"
        );
    }
}
