//! Pi stays in its fork when it is resumed, and so does a Pi that an extension starts.

use serde_json::json;
use vmtool_tests::{Terminal, setting};

use crate::driver::{Pi, machine, model, ok, project, source};

#[test]
fn the_command_that_pi_prints_resumes_in_the_fork() {
    let mut project = project();
    project.env.remove("VMTOOL_BIN");
    let mut model = model(&project, json!([{"tool": "bash", "args": {"command": "echo first | tee f"}}]));
    let terminal = Terminal::open(&project);
    terminal.enter("vmtool pi --fork a go");
    terminal.wait_for("Saw: first");
    terminal.enter("/quit");
    terminal.wait_for_prompt("host>");
    let screen = terminal.screen();
    let printed = screen.trim_end().lines().rev().nth(1).unwrap();

    model.call("queue", json!({"calls": [{"tool": "bash", "args": {"command": "echo again >> f; xargs < f"}}]}));
    terminal.clear();
    terminal.enter(&format!("cd /; {printed}"));
    terminal.wait_for(&format!("vmtool: {}", machine()));
    terminal.enter("go on");
    terminal.wait_for("Saw: first again");
    terminal.enter("/quit");
    terminal.wait_for_prompt("host>");
    assert_eq!(project.host("ls -A"), "");
}

mod slow {
    use super::*;

    #[test]
    fn a_pi_that_an_extension_starts_works_in_the_same_fork() {
        let project = project();
        let arguments = ["pi", "--fork", "a", "-e", &source("tests/pi/subagent.mjs")];
        let mut pi = Pi::start(&project, &setting("VMTOOL_BIN"), &arguments);
        pi.queue(json!([{"tool": "bash", "args": {"command": "echo child > f"}}]));
        pi.prompt("/subagent");
        assert_eq!((ok(pi.bash("cat f")), project.host("ls -A")), ("child\n".into(), String::new()));
    }
}
