//! `log`, `diff`, `undo` and `gc` as a user meets them.

use serde_json::{Value, json};
use vmtool_tests::{Project, run, setting, wait_until};

use super::{assert_conflict, tree, undo, vmtool};

#[test]
fn a_wiped_project_comes_back_with_git_and_ignored_files() {
    let project = Project::default();
    vmtool(&project, "undo --yes").refused("no call has been journalled");
    project.host(
        "git init -q; echo target > .gitignore; mkdir -p src target/empty; seq 1000 > src/a; ln -s src/a link; git add .
         git -c user.name=A -c user.email=a@example.test commit -qm one
         echo uncommitted >> src/a; head -c 3M /dev/urandom > target/big; ln target/big target/twin; truncate -s 64M target/sparse
         mkfifo target/pipe; chmod 555 target/empty; echo made-up > .env",
    );
    let before = tree(&project);
    project.exec(&[], "rm -rf /workspace/{*,.[!.]*}");
    assert_eq!(project.host("ls -A"), ".env\n");
    assert!(vmtool(&project, "log").ok().contains("\n    deleted .gitignore, link, src/a, 5 files in target; "));
    let wiped = tree(&project);

    assert!(vmtool(&project, "undo --dry-run").ok().contains("\n  restore target/big\n"));
    vmtool(&project, "undo").refused("pass --yes");
    assert_eq!(tree(&project), wiped);
    let first = undo(&project, "");
    assert_eq!(tree(&project), before);
    assert_eq!(project.host("git fsck; git status -s; du -k target/sparse | cut -f1"), " M src/a\n?? .env\n0\n");
    assert_eq!(vmtool(&project, "undo --yes").ok(), "There is nothing to undo.\n");

    // A call that only refreshed git's index leaves the user's staging alone. A file that they have put back is no conflict.
    project.exec(&[], "touch .gitignore; git status -s; rm link").ok();
    project.host("git checkout -q link; touch -d @1000 .gitignore; git status -s; git add src/a");
    undo(&project, "");
    assert_eq!(project.host("git diff --cached --name-only; git reset -q"), "src/a\n");

    undo(&project, &format!("--force --to {first}"));
    assert_eq!(project.host("ls -A"), ".env\n");
    assert!(vmtool(&project, "gc").ok().starts_with("Freed 0.0 MiB."));
    assert!(vmtool(&project, "gc --all").ok().contains("keep 0.0 MiB for this workspace"));
    vmtool(&project, "undo --yes --to 1").refused("no longer reaches back");
}

#[test]
fn each_call_is_shown_and_what_the_user_changed_since_is_kept() {
    let project = Project::default();
    project
        .host("printf 'one\\ntwo\\n' > f; echo old > gone; mkdir d ../outside; echo x > d/x; echo kept > ../outside/x");
    let mut session = project.serve(&[]);
    session.call("edit", json!({"path": "f", "edits": [{"oldText": "two", "newText": "2"}]}));
    session.sh("rm gone; mv d e; printf '\\e[2J' > new; printf '\\0' > binary; touch temporary; rm temporary");
    session.call("read", json!({"path": "f"}));
    session.sh("echo three >> f");

    let edit = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n";
    assert_eq!(vmtool(&project, "diff 1").ok(), edit);
    let stat =
        "created binary | binary\nrenamed d -> e | folder\ndeleted gone | +0 -1\ncreated new | +1 -0\n4 files, +1 -1\n";
    assert_eq!(vmtool(&project, "diff 2 --stat").ok(), stat);
    let coloured = run(project.vmtool(&["diff", "2"]).env("CLICOLOR_FORCE", "1")).ok();
    assert!(coloured.contains("\x1b[31m-old\x1b[0m\n") && !coloured.contains("\x1b[2J"), "{coloured}");
    assert!(vmtool(&project, "diff 3").stderr.contains("changed nothing"));
    vmtool(&project, "diff 9").refused("there is no call");
    let latest: Value = serde_json::from_str(&vmtool(&project, "diff --json --stat").ok()).unwrap();
    assert_eq!(latest["files"], json!([{"path": "f", "change": "changed", "folder": false, "added": 1, "removed": 0}]));
    assert!(vmtool(&project, "log").ok().contains("\n    created binary, new; renamed e; deleted gone\n"));
    let log = vmtool(&project, "log --json").ok();
    let changes: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .filter(|line: &Value| line["event"] == "changes")
        .collect();
    assert_eq!((changes.len(), &changes[2]["id"], &changes[1]["files"][1]["from"]), (3, &latest["call"], &json!("d")));

    // Undos go back one call after the other, and the live session sees that.
    undo(&project, "");
    let seen = session.text("bash", json!({"command": "cat f"}));
    assert!(seen.starts_with("one\n2\n") && seen.contains("[vmtool: The user put the files back"), "{seen}");
    project.host("echo mine > gone; echo mine > e/mine");
    assert_conflict(&project, "", "gone has been created since");
    project.host("rm gone");
    undo(&project, "");
    assert_eq!(project.host("ls -m . d; cat gone"), ".:\nd, f, gone\n\nd:\nmine, x\nold\n");

    // Even an edit that keeps the size and the time.
    project.host("cp -p f ../f; echo ONE 1<> f; touch -r ../f f");
    assert_conflict(&project, "", "f has been changed since");
    let forced = undo(&project, "--force");
    assert_eq!(project.read("f"), "one\ntwo\n");
    undo(&project, &format!("--to {forced}"));
    assert_eq!(project.read("f"), "ONE\n2\n");

    // An edit in the middle of a call, between two of its writes.
    let running = session.begin_until_ready(
        "echo 1 >> gone; echo ready; until [ -e ../workspace/go ]; do sleep .1; done; echo 2 >> gone",
    );
    project.host("echo mine >> gone; touch go");
    session.finish(running);
    assert_conflict(&project, "", "gone has been changed since");

    session.sh("echo changed > d/x; rm d/mine; touch d/made");
    project.host("rm -r d; ln -s ../outside d; touch ../outside/made");
    assert_conflict(&project, "", "d has been created since");
    undo(&project, "--force");
    assert_eq!(project.host("ls -m ../outside; cat ../outside/x d/x d/mine; [ ! -L d ]"), "made, x\nkept\nx\nmine\n");

    // Each of two calls that overlap gets its receipt, whichever ends first.
    session.call("initialize", json!({"protocolVersion": 1, "interactive": true}));
    let waiting = session.begin_until_ready("echo ready; until [ -e Makefile ]; do sleep .1; done");
    let writing = session.begin_until_ready("touch Makefile; echo ready; until [ -e go-on ]; do sleep .1; done");
    session.finish(waiting);
    project.write("go-on", "");
    session.finish(writing);
    assert_eq!(session.next_receipt(), "created Makefile. Your machine may run: Makefile");
    project.host("rm Makefile go-on");

    // A background job's writes are its call's. Those of another session come in their order.
    session.sh("(until [ -e later ]; do sleep .1; done; echo job > by-job) &>/dev/null &");
    project.exec(&[], "touch later").ok();
    wait_until("the job writes", 120, || vmtool(&project, "diff --stat").ok().contains("by-job"));
    let log = vmtool(&project, "log").ok();
    assert!(log.contains("\n    created later\n") && log.contains("\n    created by-job\n"), "{log}");
    wait_until("its last write is known", 120, || vmtool(&project, "undo --dry-run").code == Some(0));
    undo(&project, "");
    assert_eq!(project.host("ls -m"), "d, f, go, gone, later\n");
}

#[test]
fn gits_refreshing_of_what_a_call_has_staged_is_no_conflict_but_the_users_staging_is() {
    let project = Project::default();
    project.host("git init -q; touch a b mine");
    let mut session = project.serve(&[]);
    let refresh = |time: u32| project.host(&format!("touch -d @{time} a; git status -s"));
    session.sh("git add a");
    refresh(1000);
    session.sh("git add b");
    refresh(2000);
    undo(&project, "--to 1");
    assert_eq!(project.host("git ls-files"), "");

    session.sh("git add a");
    project.host("git add mine");
    assert_conflict(&project, "", ".git/index has been changed since");
    session.sh("git add b");
    assert_conflict(&project, "--to 3", ".git/index has been changed since");
}

#[test]
fn a_job_that_still_writes_is_a_conflict_but_another_session_in_turn_is_none() {
    let project = Project::default();
    project.host("echo 0 > f; echo 1 > turn");
    let (mut one, mut other) = (project.serve(&[]), project.serve(&[]));
    // `turn` is read past the guest's cache, so that each write follows the other's within milliseconds.
    let take_turns = |first: u32| {
        format!(
            r#"python3 -ISuc 'import os, time
turn, log = os.open("turn", os.O_RDWR | os.O_DIRECT), os.open("f", os.O_WRONLY | os.O_APPEND)
print("ready")
for n in range({first}, 10, 2):
    while os.pread(turn, 1, 0) != b"%d" % n: pass
    time.sleep(.03); os.write(log, b"%d\n" % n); os.pwrite(turn, b"%d" % ((n + 1) % 10), 0)'"#
        )
    };
    let running = [other.begin_until_ready(&take_turns(2)), one.begin_until_ready(&take_turns(1))];
    other.finish(running[0]);
    one.finish(running[1]);
    assert_eq!(project.read("f"), project.host("seq 0 9"));
    let id = one.call("info", json!({}))["id"].as_str().unwrap().to_owned();
    undo(&project, &format!("--to {id}:1"));
    assert_eq!(project.read("f"), "0\n");

    one.sh("(while :; do echo a; sleep .5; done) > tick 2>&- & echo $! > /tmp/job; sleep .1");
    let outcome = vmtool(&project, "undo --yes");
    assert!(outcome.code == Some(1) && outcome.stderr.contains("tick is still being written"), "{outcome:?}");
    one.sh("kill $(cat /tmp/job); sleep .2");
    undo(&project, &format!("--to {id}:2"));
    project.host("test ! -e tick");
}

#[test]
fn a_wipe_is_told_loudly_and_its_undo_restores_extended_attributes() {
    let mut project = Project::default();
    project.workspace = project.outside("home/project");
    project.write("folder/file", "text\n");
    project.write("replaced", "text\n");
    let each = "python3 -c \"import os\nfor path in 'folder', 'folder/file', 'replaced':";
    project.host(&format!("{each} os.setxattr(path, 'user.note', path.encode() + b'\\xff')\""));
    let attributes = format!("{each} print(os.getxattr(path, 'user.note'))\"");
    let before = project.host(&attributes);
    let outcome = project.exec(&[], "sed -i s/text/other/ replaced; rm -rf ~/*");
    assert!(outcome.stderr.contains("WARNING: THIS CALL EMPTIED THE WORKSPACE (2 files)"), "{outcome:?}");
    undo(&project, "");
    assert_eq!(project.host(&attributes), before);
}

#[test]
fn a_diff_takes_the_memory_of_one_file() {
    let project = Project::default();
    project.host("for n in $(seq 40); do yes $(printf %0999d $n) | head -c 3M > $n; done");
    project.exec(&[], "rm *").ok();
    let peak = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)";
    for option in ["--stat", "--json"] {
        let mebibytes = run(project.command("python3").args(["-c", peak, &setting("VMTOOL_BIN"), "diff", option])).ok();
        assert!(mebibytes.trim().parse::<u32>().unwrap() < 60, "{option} took {mebibytes} MiB");
    }
}
