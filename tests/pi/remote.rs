//! Pi on this machine, with its tools on a remote one.

use serde_json::json;
use vmtool_tests::{RemoteMachine, setting};

use crate::driver::{Pi, assert_fails, ok, project};

#[test]
fn tools_skills_and_logs_work_over_ssh_and_a_lost_link_is_restored() {
    let mut project = project();
    project.env.insert("OPENAI_API_KEY".into(), "made-up-key".into());
    let remote = RemoteMachine::start(&project, "");
    project.configure("");
    let skill = project.outside("home/.pi/agent/skills/one/SKILL.md");
    project.write(&skill, "---\nname: one\ndescription: A skill\n---\nUse it.\n");
    let flags = ["pi", "--remote", &remote.command, "--remote-workspace", remote.project.workspace.to_str().unwrap()];
    let mut pi = Pi::start(&project, &setting("VMTOOL_BIN"), &flags);

    pi.guest_boot_id();
    assert_eq!(ok(pi.bash("echo $PI_MODEL$OPENAI_API_KEY | tee made")), "mock\n");
    assert_eq!((remote.project.host("ls"), project.host("ls")), ("made\n".into(), String::new()));
    assert_eq!(ok(pi.read(&skill)), project.read(&skill));
    let truncated = ok(pi.bash("seq 900000"));
    let log = truncated.rsplit_once("Full output: ").unwrap().1.trim_end_matches(']');
    assert_eq!(ok(pi.bash(&format!("seq 900000 | cmp - {log} && echo same"))), "same\n");

    let id = pi.begin_until_ready(json!({"tool": "bash", "args": {"command": "echo ready; sleep 999"}}));
    remote.relay.cut();
    assert_fails(pi.finish(id), "was lost");
    remote.relay.restore();
    assert!(ok(pi.read(&skill)).contains("Use it.\n\n\n[vmtool: A new VM was started."));
    pi.quit();
}
