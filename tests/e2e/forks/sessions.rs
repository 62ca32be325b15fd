//! What a session in a fork sees, and that it leaves the workspace alone.

use serde_json::json;
use vmtool_tests::{Project, RemoteMachine, Session, run};

use super::{EXACT_TREE, IN_FORK, list, repository};
use crate::mcp;

#[test]
fn a_fork_shows_the_whole_workspace_and_takes_every_write() {
    let project = repository();
    project.host("mkdir keys; echo KEY=made-up-secret > keys/.env; echo mine > CLAUDE.md; mkdir .claude");
    let before = project.host(EXACT_TREE);
    let mut session = project.serve(&["--fork", "a", "--guest-dir", "own/modules"]);
    it_starts_as_the_workspace_is(&project, &mut session);
    every_kind_of_change_works(&mut session);
    secrets_stay_hidden_wherever_their_folder_goes(&mut session);
    only_what_the_host_would_run_at_once_is_refused(&mut session);
    a_stored_guest_path_gets_its_note(&mut session);
    a_second_vm_shares_the_fork(&project, &mut session);
    it_is_kept_apart_from_the_workspaces_sessions(&project, &mut session);
    assert_eq!(project.host(EXACT_TREE), before);
    it_sees_later_changes_to_the_files_that_it_has_not_changed(&project, &mut session);
}

fn it_starts_as_the_workspace_is(project: &Project, session: &mut Session) {
    let look = "git --no-optional-locks status -s; git log --format=%s; cat top node_modules/dep/index.js";
    assert_eq!(session.sh(look), project.host(look));
    assert_eq!(session.sh(&format!("cat {}/src/a", project.workspace.display())), "one\n");
}

fn every_kind_of_change_works(session: &mut Session) {
    session.text("write", json!({"path": "new/file", "content": "new\n"}));
    session.text("edit", json!({"path": "src/a", "edits": [{"oldText": "one", "newText": "forked"}]}));
    session.allowed(
        "chmod +x top; ln -s top link; ln src/a hard; mv src/deep moved; rm -r node_modules; touch own/modules/x
         git add top src moved; git commit -qm second",
    );
    let seen = session.sh("cat new/file hard moved/b link; ls src; not test -e node_modules; git log --format=%s");
    assert_eq!(seen, "new\nforked\ntwo\ntop\nedited\na\nsecond\nfirst\n");
}

fn secrets_stay_hidden_wherever_their_folder_goes(session: &mut Session) {
    session.denied("secret", &["cat .env", "mv .env plain", "cat keys/.env", "echo > .env", "rm .env"]);
    let attempts = "ln .env linked; mv keys open; mv open/.env open/plain; cp -r open keys copy; grep -r KEY= .; true";
    let printed = session.sh(&format!("set +e; {attempts}"));
    assert!(!printed.contains("made-up-secret"), "{printed}");
}

fn only_what_the_host_would_run_at_once_is_refused(session: &mut Session) {
    session.denied("git-hook", &["echo true > .git/hooks/pre-commit"]);
    assert_eq!(session.call("write", json!({"path": ".claude/settings.json", "content": "{}"}))["isError"], true);
    session.allowed("echo {} > .claude/settings.json");
}

fn a_stored_guest_path_gets_its_note(session: &mut Session) {
    let text =
        session.text("bash", json!({"command": "mkdir build; echo DIR=/workspace/build > build/CMakeCache.txt"}));
    assert!(text.contains("[vmtool: ") && text.contains("build/CMakeCache.txt"), "{text}");
}

fn a_second_vm_shares_the_fork(project: &Project, session: &mut Session) {
    session.sh("cat top moved/b; ls; not test -e second");
    let printed = project.exec(IN_FORK, "cat new/file; echo second | tee second >> top; mv moved back").ok();
    assert_eq!(printed, "new\n");
    assert_eq!(session.sh("tail -qn1 top second back/b; not test -e moved"), "second\nsecond\ntwo\n");
}

fn it_is_kept_apart_from_the_workspaces_sessions(project: &Project, session: &mut Session) {
    let id = session.id();
    assert!(project.run_vmtool("status").ok().contains(&format!("in the fork a of {}", project.workspace.display())));
    assert_eq!(project.run_vmtool(&format!("exec --session {id} -- cat second")).ok(), "second\n");
    project.run_vmtool("allow a.test").refused(&format!("{id} in the fork a"));
    project.run_vmtool("allow a.test --fork b").refused("no session is live in the fork b");
    assert!(project.run_vmtool("allow a.test --fork a").ok().contains(&id));
    project.run_vmtool("fork rm a --yes").refused("is in use");
    assert_eq!(list(project)[0]["inUse"], true);
}

fn it_sees_later_changes_to_the_files_that_it_has_not_changed(project: &Project, session: &mut Session) {
    session.sh("cat CLAUDE.md .gitignore; ls src; not test -e later");
    project.host("echo host | tee CLAUDE.md src/a src/c later > /dev/null; rm .gitignore");
    assert_eq!(session.sh("cat CLAUDE.md src/a src/c later; not test -e .gitignore"), "host\nforked\nhost\nhost\n");
}

#[test]
fn each_front_end_works_in_the_fork_which_outlives_its_vm() {
    let project = Project::default();
    project.write("log", "host\n");
    let before = project.host(EXACT_TREE);
    run(&mut project.vmtool(&["tool", "--fork", "a", "bash", r#"{"command": "echo tool >> log"}"#])).ok();
    project.write("../input", "echo shell >> log\n");
    let input = std::fs::File::open(project.outside("input")).unwrap();
    run(project.vmtool(&["shell", "--fork", "a"]).stdin(input)).ok();
    mcp::call(&mut mcp::connect(&project, IN_FORK, json!("legacy")), "bash", json!({"command": "echo mcp >> log"}));
    let read_only = ["run", "--fork", "a", "--read-only", "--", "sh", "-c", "cat log; ! touch log 2> /dev/null"];
    assert_eq!(run(&mut project.vmtool(&read_only)).ok(), "host\ntool\nshell\nmcp\n");
    assert_eq!(project.host(EXACT_TREE), before);
}

mod slow {
    use super::*;

    #[test]
    fn a_remote_session_works_in_a_fork_of_the_remote_workspace() {
        let project = Project::default();
        let remote = RemoteMachine::start(&project, "");
        project.exec(IN_FORK, "echo there > new").ok();
        assert_eq!(project.serve(IN_FORK).sh("cat new"), "there\n");
        assert_eq!((remote.project.host("ls"), list(&remote.project).len()), (String::new(), 1));
        assert_eq!((project.host("ls"), list(&project).len()), (String::new(), 0));
    }

    #[test]
    fn a_check_of_the_boundary_creates_no_fork_and_no_mount_point() {
        let project = Project::default();
        assert!(project.run_vmtool("status --check --fork a --guest-dir own").ok().contains("stopped: "));
        assert_eq!((project.host("ls -A"), list(&project).len()), (String::new(), 0));
    }

    #[test]
    fn two_vms_write_to_one_fork_at_the_same_time() {
        let project = Project::default();
        project.host("mkdir d; for i in $(seq 200); do echo lower > d/x$i; echo lower > d/y$i; done");
        let mut sessions = ["x", "y"].map(|name| (name, project.serve(IN_FORK)));
        for (_, session) in &mut sessions {
            session.sh("cat d/*");
        }
        let calls = sessions.each_mut().map(|(name, session)| {
            let work = format!("set -e; for f in d/{name}*; do echo upper >> $f; mv $f $f.done; done");
            session.begin("exec", json!({"command": work}))
        });
        for ((_, session), call) in sessions.iter_mut().zip(calls) {
            assert_eq!(session.finish(call)["result"]["exitCode"], 0, "{}", session.output(call));
        }
        for (_, session) in &mut sessions {
            assert_eq!(session.sh("ls d | wc -l; cat d/*.done | sort | uniq -c | xargs"), "400\n400 lower 400 upper\n");
        }
    }
}
