//! Pi itself in the VM, which under emulation is slow to start.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use serde_json::json;
use vmtool_tests::{Terminal, run, setting};

use crate::driver::{project, source};

const KEY: &str = "sk-ant-api03-madeUpRealValue0123456789abcdefABCDEF";

#[test]
fn the_whole_agent_runs_inside_with_a_placeholder_and_its_own_folder() {
    let mut project = project();
    project.env.insert("ANTHROPIC_API_KEY".into(), KEY.into());
    let pi = setting("PI_BIN");
    project.configure(&format!("toolchains = [{:?}]", Path::new(&pi).ancestors().nth(2).unwrap()));
    project.write(project.outside("home/.pi/agent/auth.json"), "the host's logins");
    let mut model = project.command("node");
    let mut model =
        model.arg(source("tests/pi/keyed-model.mjs")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let port = BufReader::new(model.stdout.take().unwrap()).lines().next().unwrap().unwrap();

    project.write("models.json", json!({"providers": {"anthropic": {"baseUrl": "http://model.test"}}}).to_string());
    let extension = "import fs from 'node:fs'; import os from 'node:os'; export default () => fs.writeFileSync('ran-on', os.hostname());";
    project.write("other.js", extension);
    let prepare = "test ! -e ~/.pi && mkdir -p ~/.pi/agent/extensions && mv models.json ~/.pi/agent && mv other.js ~/.pi/agent/extensions";
    project.exec(&["--keep", "agent"], prepare).ok();

    let terminal = Terminal::open(&project);
    let usual = terminal.modes();
    let options =
        format!("--keep agent --secret ANTHROPIC_API_KEY=model.test --map-host model.test:80=127.0.0.1:{port}");
    terminal.enter(&format!("vmtool run {options} -- pi 'echo $ANTHROPIC_API_KEY > key; hostname'"));
    terminal.wait_for("Saw: vmtool");
    let placeholder = project.read("key");
    assert!(placeholder.trim().len() == KEY.len() && placeholder.trim() != KEY, "{placeholder}");
    assert_eq!(project.read("ran-on"), "vmtool");

    terminal.press("C-z");
    terminal.assert_exit_code(148);
    terminal.clear();
    terminal.enter("fg");
    terminal.wait_for("(auto)");
    terminal.enter("echo x > .envrc && echo held$((1+1))");
    terminal.wait_for("held2");
    project.host("test ! -e .envrc");
    terminal.press("C-d");
    terminal.assert_exit_code(0);
    assert_eq!(terminal.modes(), usual);
    assert_eq!(
        project.host("ls ~/.pi/agent; cat ~/.pi/agent/auth.json"),
        "auth.json\nsettings.json\nthe host's logins"
    );

    project.exec(&["--keep", "agent"], "grep -rq 'Saw: vmtool' ~/.pi/agent/sessions").ok();
    project.host(&format!("! grep -rqF {KEY} ~/.local"));
    assert_eq!(
        run(project.command("curl").args([
            "-sf",
            "-H",
            &format!("x-api-key: {}", placeholder.trim()),
            &format!("127.0.0.1:{port}")
        ]))
        .code,
        Some(22)
    );
    drop(model.stdin.take());
    model.wait().unwrap();
}
