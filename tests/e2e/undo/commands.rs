//! `vmtool log`, `diff`, `undo` and `gc`.

use serde_json::{Value, json};
use vmtool_tests::{Project, Session, SharedSession, run, setting, shared_vm, wait_until};

use super::{assert_conflict, tree, undo};

#[test]
fn an_undo_without_a_journal_is_refused() {
    Project::default().run_vmtool("undo --yes").refused("no call has been journalled");
}

#[test]
fn a_wiped_project_comes_back_with_git_and_ignored_files() {
    let (project, mut session) = shared_vm();
    project.host(
        "git init -q; echo target > .gitignore; mkdir -p src target/empty; seq 1000 > src/a; ln -s src/a link; git add .
         git commit -qm one
         echo uncommitted >> src/a; head -c 3M /dev/urandom > target/big; ln target/big target/twin; truncate -s 64M target/sparse
         mkfifo target/pipe; chmod 555 target/empty; echo made-up > .env",
    );
    let first_undo = a_wipe_is_undone_after_its_session_has_ended(&project);
    undoing_a_refresh_of_the_index_keeps_the_users_staging(&project, &mut session);

    undo(&project, &format!("--force --to {first_undo}"));
    assert_eq!(project.host("ls -A"), ".env\n");
    only_gc_all_drops_a_journal_that_is_within_its_limits(&project, session.last_call());
}

/// Returns the undo's name.
fn a_wipe_is_undone_after_its_session_has_ended(project: &Project) -> String {
    let before = tree(project);
    project.exec(&[], "rm -rf /workspace/{*,.[!.]*}");
    assert_eq!(project.host("ls -A"), ".env\n");
    assert!(project.run_vmtool("log").ok().contains("\n    deleted .gitignore, link, src/a, 5 files in target; "));
    let wiped = tree(project);

    assert!(project.run_vmtool("undo --dry-run").ok().contains("\n  restore target/big\n"));
    project.run_vmtool("undo").refused("pass --yes");
    assert_eq!(tree(project), wiped);
    let name = undo(project, "");
    assert_eq!(tree(project), before);
    assert_eq!(project.host("git fsck; git status -s; du -k target/sparse | cut -f1"), " M src/a\n?? .env\n0\n");
    assert_eq!(project.run_vmtool("undo --yes").ok(), "There is nothing to undo.\n");
    name
}

/// A file that the user has put back already is no conflict either.
fn undoing_a_refresh_of_the_index_keeps_the_users_staging(project: &Project, session: &mut Session) {
    session.sh("touch .gitignore; git status -s; rm link");
    project.host("git checkout -q link; touch -d @1000 .gitignore; git status -s; git add src/a");
    undo(project, "");
    assert_eq!(project.host("git diff --cached --name-only; git reset -q"), "src/a\n");
}

fn only_gc_all_drops_a_journal_that_is_within_its_limits(project: &Project, call: u64) {
    // The shared cache has files that `gc` would count too.
    let gc = run(project.command(&setting("VMTOOL_BIN")).env("XDG_CACHE_HOME", project.outside("cache")).arg("gc"));
    assert!(gc.ok().starts_with("Freed 0.0 MiB."));
    assert!(project.run_vmtool("gc --all").ok().contains("keep 0.0 MiB for this workspace"));
    project.run_vmtool(&format!("undo --yes --to {call}")).refused("no longer reaches back");
}

/// Makes four calls: an edit, a command with every kind of change, a read, and an append. Returns their numbers.
fn make_four_calls(project: &Project, session: &mut SharedSession) -> [u64; 4] {
    project.host("printf 'one\\ntwo\\n' > f; echo old > gone; mkdir d; echo x > d/x");
    session.call("edit", json!({"path": "f", "edits": [{"oldText": "two", "newText": "2"}]}));
    let first = session.last_call();
    session.sh("rm gone; mv d e; printf '\\e[2J' > new; printf '\\0' > binary; touch temporary; rm temporary");
    session.call("read", json!({"path": "f"}));
    session.sh("echo three >> f");
    [first, first + 1, first + 2, first + 3]
}

#[test]
fn diff_shows_what_each_call_changed() {
    let (project, mut session) = shared_vm();
    let [edit, command, read, append] = make_four_calls(&project, &mut session);
    let patch = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n";
    assert_eq!(project.run_vmtool(&format!("diff {edit}")).ok(), patch);
    let stat =
        "created binary | binary\nrenamed d -> e | folder\ndeleted gone | +0 -1\ncreated new | +1 -0\n4 files, +1 -1\n";
    assert_eq!(project.run_vmtool(&format!("diff {command} --stat")).ok(), stat);
    let coloured = run(project.vmtool(&["diff", &command.to_string()]).env("CLICOLOR_FORCE", "1")).ok();
    assert!(coloured.contains("\x1b[31m-old\x1b[0m\n") && !coloured.contains("\x1b[2J"), "{coloured}");
    assert!(project.run_vmtool(&format!("diff {read}")).stderr.contains("changed nothing"));
    project.run_vmtool(&format!("diff {}", append + 1)).refused("there is no call");
}

#[test]
fn log_lists_each_calls_changes_under_the_id_that_diff_gives() {
    let (project, mut session) = shared_vm();
    make_four_calls(&project, &mut session);
    let latest: Value = serde_json::from_str(&project.run_vmtool("diff --json --stat").ok()).unwrap();
    assert_eq!(latest["files"], json!([{"path": "f", "change": "changed", "folder": false, "added": 1, "removed": 0}]));
    assert!(project.run_vmtool("log").ok().contains("\n    created binary, new; renamed e; deleted gone\n"));
    let log = project.run_vmtool("log --json").ok();
    let changes: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .filter(|line: &Value| line["event"] == "changes")
        .collect();
    assert_eq!((changes.len(), &changes[2]["id"], &changes[1]["files"][1]["from"]), (3, &latest["call"], &json!("d")));
}

#[test]
fn undos_go_back_one_call_at_a_time_and_keep_what_the_user_made_since() {
    let (project, mut session) = shared_vm();
    make_four_calls(&project, &mut session);
    undo(&project, "");
    let seen = session.text("bash", json!({"command": "cat f"}));
    assert!(seen.starts_with("one\n2\n") && seen.contains("[vmtool: The user put the files back"), "{seen}");
    project.host("echo mine > gone; echo mine > e/mine");
    assert_conflict(&project, "", "gone has been created since");
    project.host("rm gone");
    undo(&project, "");
    assert_eq!(project.host("ls -m . d; cat gone"), ".:\nd, f, gone\n\nd:\nmine, x\nold\n");
}

#[test]
fn an_edit_that_keeps_the_size_and_time_is_a_conflict_and_survives_a_forced_undo() {
    let (project, mut session) = shared_vm();
    project.write("f", "one\ntwo\n");
    session.call("edit", json!({"path": "f", "edits": [{"oldText": "two", "newText": "2"}]}));
    // The pause lets the kernel's coarse clock tick, so that the file gets a new ctime.
    project.host("sleep .1; cp -p f ../f; echo ONE 1<> f; touch -r ../f f");
    assert_conflict(&project, "", "f has been changed since");
    let forced = undo(&project, "--force");
    assert_eq!(project.read("f"), "one\ntwo\n");
    undo(&project, &format!("--to {forced}"));
    assert_eq!(project.read("f"), "ONE\n2\n");
}

#[test]
fn an_edit_between_two_writes_of_a_call_is_a_conflict() {
    let (project, mut session) = shared_vm();
    project.write("gone", "old\n");
    let running = session.begin_until_ready(
        "echo 1 >> gone; echo ready; until [ -e ../workspace/go ]; do sleep .1; done; echo 2 >> gone",
    );
    project.host("echo mine >> gone; touch go");
    session.finish(running);
    assert_conflict(&project, "", "gone has been changed since");
}

#[test]
fn an_undo_does_not_follow_a_symlink_that_has_replaced_a_folder() {
    let (project, mut session) = shared_vm();
    project.host("mkdir d ../outside; echo x > d/x; echo mine > d/mine; echo kept > ../outside/x");
    session.sh("echo changed > d/x; rm d/mine; touch d/made");
    project.host("rm -r d; ln -s ../outside d; touch ../outside/made");
    assert_conflict(&project, "", "d has been created since");
    undo(&project, "--force");
    assert_eq!(project.host("ls -m ../outside; cat ../outside/x d/x d/mine; [ ! -L d ]"), "made, x\nkept\nx\nmine\n");
}

#[test]
fn gits_refreshing_of_what_a_call_has_staged_is_no_conflict() {
    let (project, mut session) = shared_vm();
    project.host("git init -q; touch a b");
    let refresh = |time: u32| project.host(&format!("touch -d @{time} a; git status -s"));
    session.sh("git add a");
    let first = session.last_call();
    refresh(1000);
    session.sh("git add b");
    refresh(2000);
    undo(&project, &format!("--to {first}"));
    assert_eq!(project.host("git ls-files"), "");
}

#[test]
fn the_users_staging_after_a_calls_is_a_conflict() {
    let (project, mut session) = shared_vm();
    project.host("git init -q; touch a b mine");
    session.sh("git add a");
    let first = session.last_call();
    project.host("git add mine");
    assert_conflict(&project, "", ".git/index has been changed since");
    session.sh("git add b");
    assert_conflict(&project, &format!("--to {first}"), ".git/index has been changed since");
}

#[test]
fn a_file_that_a_job_still_writes_is_a_conflict() {
    let (project, mut session) = shared_vm();
    session.sh("(while :; do echo a; sleep .5; done) > tick 2>&- & echo $! > /tmp/ticking-job; sleep .1");
    let call = session.last_call();
    let outcome = project.run_vmtool("undo --yes");
    assert!(outcome.code == Some(1) && outcome.stderr.contains("tick is still being written"), "{outcome:?}");
    session.sh("kill $(cat /tmp/ticking-job); sleep .2");
    undo(&project, &format!("--to {call}"));
    project.host("test ! -e tick");
}

#[test]
fn changes_are_attributed_and_ordered_when_calls_and_sessions_overlap() {
    let (project, mut one) = shared_vm();
    let mut other = project.serve(&[]);
    a_jobs_writes_belong_to_its_call_and_follow_those_of_another_session(&project, &mut one, &mut other);
    two_sessions_that_take_turns_on_a_file_are_no_conflict(&project, &mut one, &mut other);
    a_call_that_overlaps_another_gets_its_receipt(&project, &mut other);
}

fn a_jobs_writes_belong_to_its_call_and_follow_those_of_another_session(
    project: &Project,
    one: &mut Session,
    other: &mut Session,
) {
    // The other VM boots first, so that the job does not poll for all that time.
    other.sh("true");
    one.sh("(until [ -e later ]; do sleep .1; done; echo job > by-job) &>/dev/null &");
    other.sh("touch later");
    wait_until("the job writes", 120, || project.run_vmtool("diff --stat").ok().contains("by-job"));
    let log = project.run_vmtool("log").ok();
    assert!(log.contains("\n    created later\n") && log.contains("\n    created by-job\n"), "{log}");
    wait_until("its last write is known", 120, || project.run_vmtool("undo --dry-run").code == Some(0));
    undo(project, "");
    assert_eq!(project.host("ls -m"), "later\n");
}

fn two_sessions_that_take_turns_on_a_file_are_no_conflict(
    project: &Project,
    one: &mut SharedSession,
    other: &mut Session,
) {
    project.host("echo 0 > f; echo 1 > turn");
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
    let even = other.begin_until_ready(&take_turns(2));
    let odd = one.begin_until_ready(&take_turns(1));
    other.finish(even);
    one.finish(odd);
    assert_eq!(project.read("f"), project.host("seq 0 9"));
    undo(project, &format!("--to {}:{}", one.id(), one.last_call()));
    assert_eq!(project.read("f"), "0\n");
}

/// The call that makes the change ends last. This makes the session interactive, so that it sends receipts.
fn a_call_that_overlaps_another_gets_its_receipt(project: &Project, session: &mut Session) {
    session.call("initialize", json!({"protocolVersion": 1, "interactive": true}));
    let waiting = session.begin_until_ready("echo ready; until [ -e Makefile ]; do sleep .1; done");
    let writing = session.begin_until_ready("touch Makefile; echo ready; until [ -e go-on ]; do sleep .1; done");
    session.finish(waiting);
    project.write("go-on", "");
    session.finish(writing);
    assert_eq!(session.next_receipt(), "created Makefile. Your machine may run: Makefile");
}

#[test]
fn a_wipe_gets_a_warning_and_its_undo_restores_extended_attributes() {
    let mut project = Project::default();
    project.workspace = project.outside("home/project");
    project.write("folder/file", "text\n");
    project.write("replaced", "text\n");
    let for_each_path = "python3 -c \"import os\nfor path in 'folder', 'folder/file', 'replaced':";
    project.host(&format!("{for_each_path} os.setxattr(path, 'user.note', path.encode() + b'\\xff')\""));
    let attributes = format!("{for_each_path} print(os.getxattr(path, 'user.note'))\"");
    let before = project.host(&attributes);
    let outcome = project.exec(&[], "sed -i s/text/other/ replaced; rm -rf ~/*");
    assert!(outcome.stderr.contains("WARNING: THIS CALL EMPTIED THE WORKSPACE (2 files)"), "{outcome:?}");
    undo(&project, "");
    assert_eq!(project.host(&attributes), before);
}

#[test]
fn a_diff_takes_the_memory_of_one_file() {
    let (project, mut session) = shared_vm();
    project.host("for n in $(seq 40); do yes $(printf %0999d $n) | head -c 3M > $n; done");
    session.sh("rm *");
    let peak = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)";
    for option in ["--stat", "--json"] {
        let mebibytes = run(project.command("python3").args(["-c", peak, &setting("VMTOOL_BIN"), "diff", option])).ok();
        assert!(mebibytes.trim().parse::<u32>().unwrap() < 60, "{option} took {mebibytes} MiB");
    }
}
