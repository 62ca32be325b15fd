//! A VM on the far side.

use std::process::Stdio;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;
use vmtool_tests::{Far, Project, Session, TOKEN, is_alive, run, wait_until};

use super::vmtool;

fn assert_all_end(far: &Far, running: &[(u32, String)], seconds: u64) {
    assert!(running.iter().any(|(_, line)| line.contains("__vmm")), "{running:?}");
    wait_until("the far VM has gone", seconds, || {
        !running.iter().any(|(pid, _)| is_alive(*pid)) && far.project.leftovers().is_empty()
    });
}

#[test]
fn exec_and_tool_carry_arguments_streams_and_exit_codes_as_data() {
    let project = Project::default();
    let far = Far::start(&project, "");
    project.host("head -c 5000000 /dev/urandom > input");
    let words = ["$(touch ~/pwned)", "a b", "'", "\"; touch ~/pwned; \"", "*", "", "line\nbreak"];
    let script = r#"cat > copy; sha256sum < copy; printf '%s|' "$@" >&2; exit 7"#;
    let mut command = project.vmtool(&["exec", "--", "sh", "-c", script, "sh"]);
    let outcome = run(command.args(words).stdin(std::fs::File::open(project.workspace.join("input")).unwrap()));
    let sum = project.host("sha256sum < input");
    assert_eq!((outcome.code, &outcome.stdout, outcome.stderr), (Some(7), &sum, words.join("|") + "|"));
    assert_eq!((far.project.host("test ! -e ~/pwned; sha256sum < copy"), project.host("ls")), (sum, "input\n".into()));

    let odd = far.project.outside("home/$(touch pwned) 'x");
    far.project.write(odd.join("there"), "");
    let flags = ["--remote", &far.command, "--remote-workspace", "~/$(touch pwned) 'x"];
    assert_eq!(run(project.vmtool(&["tool", "ls"]).args(flags)).ok(), "there\n");
    vmtool(&project, "tool ls --remote-workspace absent").refused("on the far side: there is no folder");
    vmtool(&project, "shell").refused("cannot use --remote");
    assert!(vmtool(&project, "status").ok().contains("describes only this machine"));
}

#[test]
fn our_rules_hold_there_and_no_secret_leaves() {
    let mut project = Project::default();
    let rules = "[guard]\ndeny-write = ['frozen']\n[env]\ndeny = ['MINE_*']\n[env.set]\nSET = 'set'";
    let far = Far::start(&project, rules);
    project.write(".vmtool.toml", "cpus = 3\n[policy]\ndeny-commands = ['forbidden']");
    let secrets = [("GITHUB_TOKEN", TOKEN), ("MINE_TOO", "denied-by-config"), ("PLAIN_COPY", TOKEN)];
    let others = [("PLAIN", "plain"), ("MY_KEY", "passed-by-name"), ("SOME_HOME", "/only/here")];
    project.env.extend(secrets.iter().chain(&others).map(|(name, value)| ((*name).into(), (*value).into())));
    let wire = project.outside("wire");
    let tapped = format!(r#"sh -c 'tee {} | {} "$@"' sh"#, wire.display(), far.command);
    let mut session = project.serve(&["--remote", &tapped, "--env", "MY_KEY"]);

    assert_eq!(session.call("info", json!({}))["hostWorkspace"], json!(far.project.workspace));
    assert!(session.notices.concat().contains("keys are ignored: cpus"), "{:?}", session.notices);
    let show = "echo $PLAIN/$MY_KEY/$SET/$SOME_HOME/$GITHUB_TOKEN$MINE_TOO$PLAIN_COPY/$HOME";
    assert_eq!(session.sh(show), format!("plain/passed-by-name/set///{}\n", far.project.env["HOME"]));
    let env = json!({"GIVEN": "given", "NPM_TOKEN": "given-secret", "PATH": "/only/here"});
    for params in [json!({"command": "printenv GIVEN", "env": env}), json!(["printenv GIVEN", null, env])] {
        let id = session.begin("exec", params);
        assert_eq!((session.finish(id)["result"]["exitCode"].clone(), &*session.output(id)), (json!(0), "given\n"));
    }
    for (line, code) in [
        (format!("{{{env}"), -32700),
        (json!({"jsonrpc": "2.0", "id": 0, "method": "exec", "params": {"env": env}}).to_string(), -32602),
    ] {
        session.send_line(&line);
        assert_eq!(session.next_message()["error"]["code"], code);
    }

    // A file that could not be sent is sent when it is next mentioned.
    let log = project.outside("tmp/output.log");
    project.write(&log, "logged\n");
    session.call("expose", json!({"paths": [log]}));
    project.host("chmod 0 ../tmp/output.log");
    session.call("read", json!({"path": log}));
    project.host("chmod 600 ../tmp/output.log");
    assert_eq!(session.text("read", json!({"path": log})), "logged\n");

    session.denied("deny-write", &["touch frozen"]);
    assert_eq!(session.call("bash", json!({"command": "echo forbidden"}))["exitCode"], 126);
    session.call("write", json!({"path": project.workspace.join("made"), "content": "there"}));
    assert_eq!(far.project.read("made"), "there");
    let running = far.processes();
    drop(session);
    assert_all_end(&far, &running, 5);
    let sent = String::from_utf8_lossy(&std::fs::read(wire).unwrap()).into_owned();
    assert!(
        sent.contains("passed-by-name")
            && ![TOKEN, "denied-by-config", "given-secret"].iter().any(|secret| sent.contains(secret))
    );
    vmtool(&far.project, "undo --yes").ok();
    assert_eq!(far.project.host("ls"), "");
}

#[test]
fn a_link_that_is_cut_fails_the_command_and_ends_the_far_vm() {
    let project = Project::default();
    let far = Far::start(&project, "");
    // Its input is never read, so the cut has to be seen past a full window.
    let mut command = project.vmtool(&["exec", "--", "sh", "-c", "touch up; while echo more; do sleep 0.1; done"]);
    let child = command
        .stdin(std::fs::File::open("/dev/zero").unwrap())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("the command runs", 300, || far.project.workspace.join("up").exists());
    let running = far.processes();
    far.wire.cut_at.store(1, Relaxed);
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(125)
            && String::from_utf8_lossy(&output.stderr).contains("was lost: it has closed"),
        "{output:?}"
    );
    assert_all_end(&far, &running, 10);
}

#[test]
fn what_is_no_matching_vmtool_is_named_and_is_sent_nothing() {
    let project = Project::default();
    project.write("ssh", "#!/bin/sh\n");
    project.host("chmod +x ssh");
    for (remote, cause) in [
        ("sh -c 'printf \"motd\\nvmtool-link 2 9.9.9\\n\"; cat > ~/got'", "the far side's vmtool is 9.9.9 (link 2)"),
        ("sh -c 'exit 125'", "the versions do not match"),
        ("env PATH=/nowhere", "the far side has no vmtool on its PATH"),
        ("sh -c 'printf \"de\\033[2Jnied\" >&2; exit 255'", "de[2Jnied"),
        ("sh -c 'echo vmtool-link 1 0.1.0; echo garbage'", "its data is garbled"),
        ("yes", "it gave no greeting"),
        ("./ssh host", "lies in the workspace"),
        ("absent-program", "not on PATH"),
        ("ssh 'host", "a quote is not closed"),
    ] {
        project.exec(&["--remote", remote], "touch ran").refused(cause);
    }
    project.exec(&["--remote-workspace", "x"], "touch ran").refused("needs --remote");
    vmtool(&project, "upload").refused("name the other machine");
    assert_eq!(project.host("ls; cat ~/got 2>&- || true"), "ssh\n");
}

mod slow {
    use super::*;

    #[test]
    fn an_idle_link_lasts_and_one_that_falls_silent_is_given_up_on_both_sides() {
        let project = Project::default();
        let far = Far::start(&project, "");
        let errors = project.outside("errors");
        let mut session = Session::start(project.vmtool(&["serve"]).stderr(std::fs::File::create(&errors).unwrap()));
        session.sh("sleep 35");
        session.begin_until_ready("echo ready; sleep 999");
        let running = far.processes();
        far.wire.is_dead.store(true, Relaxed);
        assert_eq!(session.child.wait().unwrap().code(), Some(125));
        assert!(project.read(errors).contains("nothing has come for 30 seconds"));
        assert_all_end(&far, &running, 30);
    }
}
