//! Pi's terminal UI, under `script`.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use serde_json::json;
use vmtool_tests::{descendants, setting, wait_until};

use crate::driver::{assert_nothing_left, machine, model, project, source};

#[test]
fn an_edit_shows_the_guests_diff_and_no_host_file() {
    let mut project = project();
    project.env.insert("TERM".into(), "xterm".into());
    let host_only = project.outside("home/host-only");
    let screen = project.outside("screen");
    project.write(&host_only, "host-secret\nold\n");
    project.write("shared", "shared-context\x1b]0;guest-title\x07\nold\n");
    let edit = |path| json!({"tool": "edit", "args": {"path": path, "edits": [{"oldText": "old", "newText": "new"}]}});
    let _model = model(&project, json!([edit(host_only.to_str().unwrap()), edit("shared")]));

    let command = format!("stty rows 50 cols 120; exec '{}' -e '{}' go", setting("PI_BIN"), source("extension"));
    let mut terminal = project.command("script");
    terminal.args(["-qfec", &command, "/dev/null"]).stdin(Stdio::piped()).stdout(File::create(&screen).unwrap());
    let mut terminal = terminal.spawn().unwrap();
    let shown = || String::from_utf8_lossy(&std::fs::read(&screen).unwrap()).into_owned();
    wait_until("the model answers", 180, || shown().contains("Saw: Successfully"));

    let processes = descendants(terminal.id());
    terminal.stdin.as_ref().unwrap().write_all(b"\x04").unwrap();
    assert!(terminal.wait().unwrap().success());
    assert_nothing_left(&project, &processes);

    let shown = shown();
    for wanted in ["shared-context", "ENOENT", &format!("vmtool: {}", machine())] {
        assert!(shown.contains(wanted), "no {wanted:?} in {shown:?}");
    }
    for unwanted in ["host-secret", "\x1b]0;guest-title"] {
        assert!(!shown.contains(unwanted), "{unwanted:?} in {shown:?}");
    }
}
