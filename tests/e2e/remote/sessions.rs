//! Sessions whose VM runs on a remote machine.

use std::process::Stdio;

use serde_json::{Value, json};
use vmtool_tests::{Project, RemoteMachine, Session, TOKEN, have_ended, run, wait_until};

/// Checks that the `running` processes include a VM, and that they end and leave no file within `seconds`.
fn assert_all_end(remote: &RemoteMachine, running: &[(u32, String)], seconds: u64) {
    assert!(running.iter().any(|(_, line)| line.contains("__vmm")), "{running:?}");
    wait_until("the remote VM has gone", seconds, || have_ended(running) && remote.project.leftovers().is_empty());
}

#[test]
fn exec_carries_arguments_streams_and_exit_codes_as_data() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    project.host("head -c 5000000 /dev/urandom > input");
    let words = ["$(touch ~/pwned)", "a b", "'", "\"; touch ~/pwned; \"", "*", "", "line\nbreak"];
    let script = r#"cat > copy; sha256sum < copy; printf '%s|' "$@" >&2; exit 7"#;
    let mut command = project.vmtool(&["exec", "--", "sh", "-c", script, "sh"]);
    let outcome = run(command.args(words).stdin(std::fs::File::open(project.workspace.join("input")).unwrap()));
    let sum = project.host("sha256sum < input");
    assert_eq!((outcome.code, &outcome.stdout, outcome.stderr), (Some(7), &sum, words.join("|") + "|"));
    assert_eq!(
        (remote.project.host("test ! -e ~/pwned; sha256sum < copy"), project.host("ls")),
        (sum, "input\n".into())
    );
}

#[test]
fn a_tool_runs_in_a_remote_workspace_whose_name_is_passed_as_data() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    let odd = remote.project.outside("home/$(touch pwned) 'x");
    remote.project.write(odd.join("there"), "");
    let flags = ["--remote", &remote.command, "--remote-workspace", "~/$(touch pwned) 'x"];
    assert_eq!(run(project.vmtool(&["tool", "ls"]).args(flags)).ok(), "there\n");
}

#[test]
fn what_does_not_work_remotely_says_so() {
    let project = Project::default();
    let _remote = RemoteMachine::start(&project, "");
    project.run_vmtool("tool ls --remote-workspace absent").refused("on the remote machine: there is no folder");
    assert!(project.run_vmtool("status").ok().contains("this status describes the local one"));
}

#[test]
fn the_local_rules_hold_remotely_and_no_secret_is_sent() {
    let mut project = Project::default();
    let rules = "[guard]\ndeny-write = ['frozen']\n[env]\ndeny = ['MINE_*']\n[env.set]\nSET = 'set'";
    let remote = RemoteMachine::start(&project, rules);
    project.write(".vmtool.toml", "cpus = 3\n[policy]\ndeny-commands = ['forbidden']");
    let secrets = [("GITHUB_TOKEN", TOKEN), ("MINE_TOO", "denied-by-config"), ("PLAIN_COPY", TOKEN)];
    let others = [("PLAIN", "plain"), ("MY_KEY", "passed-by-name"), ("SOME_HOME", "/only/here")];
    project.env.extend(secrets.iter().chain(&others).map(|(name, value)| ((*name).into(), (*value).into())));
    let capture = project.outside("capture");
    let capturing_command = format!(r#"sh -c 'tee {} | {} "$@"' sh"#, capture.display(), remote.command);
    let mut session = project.serve(&["--remote", &capturing_command, "--env", "MY_KEY"]);

    assert_eq!(session.call("info", json!({}))["hostWorkspace"], json!(remote.project.workspace));
    assert!(session.notices.concat().contains("keys are ignored: cpus"), "{:?}", session.notices);
    the_environment_is_filtered_before_it_is_sent(&remote, &mut session);
    a_malformed_request_with_an_environment_is_refused(&mut session);
    an_exposed_file_that_could_not_be_sent_is_sent_when_next_mentioned(&project, &mut session);
    the_guard_the_policy_and_local_paths_apply(&project, &remote, &mut session);

    let running = remote.processes();
    drop(session);
    assert_all_end(&remote, &running, 5);
    let sent = String::from_utf8_lossy(&std::fs::read(capture).unwrap()).into_owned();
    assert!(
        sent.contains("passed-by-name")
            && ![TOKEN, "denied-by-config", "given-secret"].iter().any(|secret| sent.contains(secret))
    );
    remote.project.run_vmtool("undo --yes").ok();
    assert_eq!(remote.project.host("ls"), "");
}

/// Returns an environment for a request, with a secret that must not be sent.
fn given_environment() -> Value {
    json!({"GIVEN": "given", "NPM_TOKEN": "given-secret", "PATH": "/only/here"})
}

fn the_environment_is_filtered_before_it_is_sent(remote: &RemoteMachine, session: &mut Session) {
    let show = "echo $PLAIN/$MY_KEY/$SET/$SOME_HOME/$GITHUB_TOKEN$MINE_TOO$PLAIN_COPY/$HOME";
    assert_eq!(session.sh(show), format!("plain/passed-by-name/set///{}\n", remote.project.env["HOME"]));
    let env = given_environment();
    for params in [json!({"command": "printenv GIVEN", "env": env}), json!(["printenv GIVEN", null, env])] {
        let id = session.begin("exec", params);
        assert_eq!((session.finish(id)["result"]["exitCode"].clone(), &*session.output(id)), (json!(0), "given\n"));
    }
}

fn a_malformed_request_with_an_environment_is_refused(session: &mut Session) {
    let env = given_environment();
    for (line, code) in [
        (format!("{{{env}"), -32700),
        (json!({"jsonrpc": "2.0", "id": 0, "method": "exec", "params": {"env": env}}).to_string(), -32602),
    ] {
        session.send_line(&line);
        assert_eq!(session.next_message()["error"]["code"], code);
    }
}

fn an_exposed_file_that_could_not_be_sent_is_sent_when_next_mentioned(project: &Project, session: &mut Session) {
    let log = project.outside("tmp/output.log");
    project.write(&log, "logged\n");
    session.call("expose", json!({"paths": [log]}));
    project.host("chmod 0 ../tmp/output.log");
    session.call("read", json!({"path": log}));
    project.host("chmod 600 ../tmp/output.log");
    assert_eq!(session.text("read", json!({"path": log})), "logged\n");
}

fn the_guard_the_policy_and_local_paths_apply(project: &Project, remote: &RemoteMachine, session: &mut Session) {
    session.denied("deny-write", &["touch frozen"]);
    assert_eq!(session.call("bash", json!({"command": "echo forbidden"}))["exitCode"], 126);
    session.call("write", json!({"path": project.workspace.join("made"), "content": "there"}));
    assert_eq!(remote.project.read("made"), "there");
}

#[test]
fn a_link_that_is_cut_fails_the_command_and_ends_the_remote_vm() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    // The command never reads its input, so the cut must be noticed while the flow-control window is full.
    let mut command = project.vmtool(&["exec", "--", "sh", "-c", "touch up; while echo more; do sleep 0.1; done"]);
    let child = command
        .stdin(std::fs::File::open("/dev/zero").unwrap())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("the command runs", 300, || remote.project.workspace.join("up").exists());
    let running = remote.processes();
    remote.relay.cut();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(125)
            && String::from_utf8_lossy(&output.stderr).contains("was lost: the connection has closed"),
        "{output:?}"
    );
    assert_all_end(&remote, &running, 10);
}

#[test]
fn a_remote_command_that_reaches_no_matching_vmtool_is_refused_and_sent_nothing() {
    let project = Project::default();
    project.write("ssh", "#!/bin/sh\n");
    project.host("chmod +x ssh");
    for (command, cause) in [
        (
            "sh -c 'printf \"motd\\nvmtool-link 2 9.9.9\\n\"; cat > ~/got'",
            "the remote machine's vmtool is 9.9.9 (link 2)",
        ),
        ("sh -c 'exit 125'", "the versions do not match"),
        ("env PATH=/nowhere", "the remote machine has no vmtool on its PATH"),
        ("sh -c 'printf \"de\\033[2Jnied\" >&2; exit 255'", "de[2Jnied"),
        ("sh -c 'echo vmtool-link 1 0.1.0; echo garbage'", "its data is garbled"),
        ("yes", "the reply did not come from vmtool"),
        ("./ssh host", "lies in the workspace"),
        ("absent-program", "not on PATH"),
        ("ssh 'host", "a quote is not closed"),
    ] {
        project.exec(&["--remote", command], "touch ran").refused(cause);
    }
    project.exec(&["--remote-workspace", "x"], "touch ran").refused("needs --remote");
    project.run_vmtool("upload").refused("name the remote machine");
    assert_eq!(project.host("ls; cat ~/got 2>&- || true"), "ssh\n");
}

mod slow {
    use super::*;

    #[test]
    fn an_idle_link_lasts_and_one_that_falls_silent_is_given_up_on_both_sides() {
        let project = Project::default();
        let remote = RemoteMachine::start(&project, "");
        let errors = project.outside("errors");
        let mut session = Session::start(project.vmtool(&["serve"]).stderr(std::fs::File::create(&errors).unwrap()));
        session.sh("sleep 35");
        session.begin_until_ready("echo ready; sleep 999");
        let running = remote.processes();
        remote.relay.stall();
        assert_eq!(session.child.wait().unwrap().code(), Some(125));
        assert!(project.read(errors).contains("nothing has arrived for 30 seconds"));
        assert_all_end(&remote, &running, 30);
    }
}
