//! The guest caches files without a time limit, and still sees each change that the host makes.

use serde_json::json;
use vmtool_tests::{Project, Session, setting, shared_vm};

/// Prints every name with its attributes, and the content of the files that the changes below touch.
const VIEW: &str =
    "find . -printf '%p %y %m %s %n %T@ %l\\n' | sort; cat f new d/x d/y/z link many/d1 many/1 many/?1/f 2>&1 || true";

/// Scripts for the host, each of which builds on those before it.
const EVERY_KIND_OF_CHANGE: &[&str] = &[
    "echo a-longer-line > f",
    "cp -p f ../times; echo SAME-SIZE-NOW > f; touch -r ../times f",
    "echo through-outside-link > ../outside-name",
    "python3 -ISc \"import mmap; f = open('f', 'r+b'); mmap.mmap(f.fileno(), 0)[:3] = b'MAP'\"",
    "echo replaced > ../new; mv ../new f",
    "chmod 600 f",
    "echo was-absent > new",
    "touch -r d ../times; touch d/hidden-by-time; touch -r ../times d",
    "rm new",
    "ln -sfn d/x link",
    "mv d e; mkdir -p d/y; echo 3 > d/x; echo 4 > d/y/z",
    "mv d t; mv e d; mv t e; echo 5 > d/y/z",
    "rm -r d; echo now-a-file > d; rm f; mkdir f",
    "rm d; ln -s e d",
    // The agent has a faster path for many changes at once.
    "mkdir many; for n in $(seq 30); do echo 1 > many/$n; mkdir many/d$n; echo 1 > many/d$n/f; done",
    "for n in $(seq 30); do echo 2 > many/$n; echo 2 > ../f; mv ../f many/d$n/f; done",
    "for n in $(seq 30); do mv many/d$n many/e$n; mv many/$n many/d$n; ln -s e$n many/$n; done",
    "for n in $(seq 30); do rm many/$n; echo $n > many/$n; rm -r many/e$n; echo 3 > ../f; mv ../f many/d$n; done",
];

/// Makes each change on the host while the guest's caches are warm, and checks at once that the guest sees it.
fn assert_changes_are_seen(project: &Project, session: &mut Session, changes: &[&str]) {
    project.host("echo old > f; mkdir -p d/y; echo 1 > d/x; echo 2 > d/y/z; ln -s f link; ln f ../outside-name");
    session.sh(VIEW);
    for change in changes {
        // The last view has moved access times, so it takes a second one to have all attributes cached.
        session.sh(VIEW);
        project.host(change);
        assert_eq!(session.sh(VIEW), project.host(VIEW), "after: {change}");
    }
}

/// Returns what `vmtool status` says after the word "degraded", or nothing if the session does not poll.
fn degraded(project: &Project) -> String {
    project.run_vmtool("status").ok().split("polling for the host's changes").nth(1).unwrap_or_default().to_owned()
}

/// Starts a session in a user namespace whose own limit on inotify watches is 0.
fn serve_without_watches(project: &Project) -> Session {
    let script = "echo 0 > /proc/sys/user/max_inotify_watches; exec $0 serve";
    let arguments = ["--map-current-user", "--keep-caps", "sh", "-ec", script, &setting("VMTOOL_BIN")];
    Session::start(project.command("unshare").args(arguments))
}

#[test]
fn a_call_sees_all_that_the_host_changed_before_it() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    assert_changes_are_seen(&project, &mut session, EVERY_KIND_OF_CHANGE);
    // In the rig, the toolchains lie on a FUSE file system, and for `scripts/test remote` the workspace does too.
    let reasons = degraded(&project);
    let is_remote = reasons == ": network-file-system\n";
    assert!(is_remote || (reasons.is_empty() && !project.host("stat -fc %T .").contains("fuse")), "{reasons}");
}

#[test]
fn with_no_watches_left_a_session_polls_and_says_so() {
    let project = Project::default();
    let mut session = serve_without_watches(&project);
    let changes = [
        "cp -p f ../times; echo NEW > f; touch -r ../times f",
        "echo was-absent > new",
        "mv d e; mkdir -p d/y; echo 3 > d/x; echo 4 > d/y/z",
    ];
    assert_changes_are_seen(&project, &mut session, &changes);
    assert!(degraded(&project).contains("no-watches-left"));
    let waiting = session.begin_until_ready("ls > /dev/null; echo ready; until [ -e go ]; do sleep .1; done");
    project.write("go", "");
    assert_eq!(session.finish(waiting)["result"]["exitCode"], 0);
}

#[test]
fn lost_events_lose_no_change() {
    let project = Project::default();
    project.write("f", "old");
    let mut session = project.serve(&[]);
    session.sh("cat f; ! test -e new");
    // While the session is stopped, nobody empties the host's queue of events.
    let serve = session.child.id();
    let flood = "python3 -ISc \"import os\nfor n in range(int(open('/proc/sys/fs/inotify/max_queued_events').read())): os.mkdir('x'); os.rmdir('x')\"";
    project.host(&format!("kill -STOP {serve}; trap 'kill -CONT {serve}' EXIT; {flood}; printf new > f; touch new"));
    assert_eq!(session.sh("cat f; ls"), "newf\nnew\n");
    assert!(degraded(&project).contains("event-overflow"));
}

#[test]
fn strict_sync_sees_what_raises_no_event() {
    let project = Project::default();
    project.write("f", "old");
    let mut session = project.serve(&["--strict-sync"]);
    session.sh("cat f");
    project.host("ln f ../later-name; printf new > ../later-name");
    assert_eq!(session.sh("cat f"), "new");
}

#[test]
fn a_watcher_in_the_guest_gets_an_event_for_each_kind_of_change() {
    let (project, mut session) = shared_vm();
    project.host("mkdir sub gone; echo old > f; touch doomed");
    for (watched, change, expected) in [
        ("-e modify,attrib f", "echo more >> f", "MODIFY "),
        ("-e close_write .", "echo more >> f", "CLOSE_WRITE,CLOSE f"),
        ("-e attrib .", "chmod 600 f", "ATTRIB f"),
        ("-r -e create .", "touch sub/new", "CREATE new"),
        ("-e delete .", "rm doomed", "DELETE doomed"),
        ("-e delete .", "rmdir gone", "DELETE,ISDIR gone"),
        ("-e create,moved_to .", "echo saved > ../f; mv ../f f", "CREATE f"),
    ] {
        let watcher = session.begin_until_ready(&format!(
            "inotifywait -t 300 --format '%e %f' {watched} 2> >(sed -un 's/.*established.*/ready/p')"
        ));
        // Raising the event in the guest must not touch the host's files.
        let times = project.host(&format!("{change}; stat -c '%n %y %z' . *"));
        session.finish(watcher);
        assert_eq!(session.output(watcher), format!("ready\n{expected}\n"), "{change}");
        assert_eq!(project.host("stat -c '%n %y %z' . *"), times);
    }
}

#[test]
fn a_running_command_follows_its_files_when_the_host_moves_their_folder() {
    let (project, mut session) = shared_vm();
    project.host("mkdir sub; touch sub/new");
    let follower = session.begin_until_ready("cd sub; echo 1 > log; exec 3< log 4>> log; cat <&3; echo ready; until [ -e /workspace/go ]; do sleep .1; done; echo 3 >&4; cat <&3; ls");
    project.host("mv sub moved; echo 2 >> moved/log; touch go");
    session.finish(follower);
    assert_eq!(session.output(follower), "1\nready\n2\n3\nlog\nnew\n");
}

#[test]
fn a_watcher_gets_an_event_for_each_of_many_changes() {
    let (project, mut session) = shared_vm();
    let watch = "inotifywait -m -t 300 -e create . 2> >(sed -un 's/.*established.*/ready/p' >&2)";
    let watcher = session.begin_until_ready(&format!("exec 3< <(exec {watch}); grep -m40 -c burst <&3; kill $!"));
    project.host("touch burst{1..40}");
    session.finish(watcher);
    assert_eq!(session.output(watcher), "ready\n40\n");
}

#[test]
fn a_cold_git_status_does_not_look_up_each_file() {
    let project = Project::default();
    project
        .host("git init -q; for d in $(seq 60); do mkdir $d; (cd $d; touch -d yesterday $(seq 100)); done; git add .");
    let mut session = project.serve(&[]);
    assert_eq!(session.sh("git diff --name-only"), "");
    let lookups = session.call("unstable/requestCounts", json!({}))["LOOKUP"].as_u64().unwrap();
    assert!(lookups < 5000, "{lookups} lookups for 6,000 files");
}

#[test]
fn a_file_that_the_host_keeps_replacing_is_always_read_whole() {
    let (project, mut session) = shared_vm();
    project.write("f", "0\n0\n");
    let reader = session.begin_until_ready("echo ready; for i in $(seq 300); do { read a; read b; } < f && [ \"$a\" = \"$b\" ] || exit 1; done; touch done");
    let response = std::thread::scope(|scope| {
        let should_stop = || project.workspace.join("done").exists() || project.outside("stop").exists();
        let project = &project;
        scope.spawn(move || {
            for round in (0..).take_while(|_| !should_stop()) {
                project.write("next", format!("{}\n", "x".repeat(1 + round % 50)).repeat(2));
                std::fs::rename(project.workspace.join("next"), project.workspace.join("f")).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        let response = session.finish(reader);
        project.write(project.outside("stop"), "");
        response
    });
    assert_eq!(response["result"]["exitCode"], 0, "{}", session.output(reader));
}

#[test]
fn a_warm_walk_and_search_send_almost_no_requests() {
    let project = Project::default();
    project.host("for d in $(seq 10); do mkdir $d; for f in $(seq 20); do echo text > $d/$f; done; done");
    let mut session = project.serve(&[]);
    let search = "ls -lR > /dev/null; ! grep -r needle . && ! test -e absent";
    session.sh(search);
    // Reading has moved the access times, which the kernel asks for once more.
    session.sh(search);
    let mut expected = session.call("unstable/requestCounts", json!({}));
    session.sh(search);
    // grep asks once for the file system's type, which is never cached.
    expected["STATFS"] = json!(expected["STATFS"].as_u64().unwrap() + 1);
    assert_eq!(session.call("unstable/requestCounts", json!({})), expected);
}

mod slow {
    use super::*;

    #[test]
    fn with_no_watches_left_every_kind_of_change_is_seen() {
        let project = Project::default();
        assert_changes_are_seen(&project, &mut serve_without_watches(&project), EVERY_KIND_OF_CHANGE);
    }
}
