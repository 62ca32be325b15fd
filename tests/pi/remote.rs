//! Pi here, and its tools on another machine.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;
use vmtool_tests::{Far, setting};

use crate::driver::{Pi, assert_fails, ok, project};

#[test]
fn tools_skills_and_logs_work_over_ssh_and_a_lost_link_is_mended() {
    let mut project = project();
    project.env.insert("OPENAI_API_KEY".into(), "made-up-key".into());
    let far = Far::start(&project, "");
    project.configure("");
    let skill = project.outside("home/.pi/agent/skills/one/SKILL.md");
    project.write(&skill, "---\nname: one\ndescription: A skill\n---\nUse it.\n");
    let flags = ["pi", "--remote", &far.command, "--remote-workspace", far.project.workspace.to_str().unwrap()];
    let mut pi = Pi::start(&project, &setting("VMTOOL_BIN"), &flags);

    pi.guest_boot_id();
    assert_eq!(ok(pi.bash("echo $PI_MODEL$OPENAI_API_KEY | tee made")), "mock\n");
    assert_eq!((far.project.host("ls"), project.host("ls")), ("made\n".into(), String::new()));
    assert_eq!(ok(pi.read(&skill)), project.read(&skill));
    let truncated = ok(pi.bash("seq 900000"));
    let log = truncated.rsplit_once("Full output: ").unwrap().1.trim_end_matches(']');
    assert_eq!(ok(pi.bash(&format!("seq 900000 | cmp - {log} && echo same"))), "same\n");

    let id = pi.begin_until_ready(json!({"tool": "bash", "args": {"command": "echo ready; sleep 999"}}));
    far.wire.cut_at.store(1, Relaxed);
    assert_fails(pi.finish(id), "was lost");
    far.wire.cut_at.store(0, Relaxed);
    assert!(ok(pi.read(&skill)).contains("Use it.\n\n\n[vmtool: A new VM was started."));
    pi.quit();
}
