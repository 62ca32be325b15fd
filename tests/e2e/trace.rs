//! The trace log that `VMTOOL_LOG` turns on.

use serde_json::json;
use vmtool_tests::{Hosts, Project, Session, TOKEN, run};

fn traced(level: &str) -> Project {
    let mut project = Project::default();
    project.env.insert("VMTOOL_LOG".into(), level.into());
    project
}

fn traced_to_file(level: &str) -> Project {
    let mut project = traced(level);
    project.env.insert("VMTOOL_LOG_FILE".into(), project.outside("trace").display().to_string());
    project
}

#[track_caller]
fn assert_in_order(log: &str, parts: &[&str]) {
    let mut rest = log;
    for part in parts {
        rest = rest.split_once(part).unwrap_or_else(|| panic!("{part:?} is missing, or out of order:\n{log}")).1;
    }
}

#[test]
fn debug_shows_the_boot_and_the_call_in_every_process() {
    let outcome = traced("debug").exec(&[], "echo out");
    assert_eq!((outcome.code, &*outcome.stdout), (Some(0), "out\n"));
    let log = outcome.stderr;
    assert_in_order(
        &log,
        &["boot: start the VMM took=", "boot: boot the guest took=", "verify: probe the boundary took="],
    );
    let call = "call{tool=\"exec\" number=1}: ";
    let stages =
        ["the call has arrived", "sending the call to the guest", "the guest has answered", "the call has ended"];
    assert_in_order(&log, &stages.map(|stage| format!("{call}{stage}")).each_ref().map(String::as_str));
    for process in ["] vmm: ", "] egress: ", "] guest: boot: ", "] guest: call"] {
        assert!(log.contains(process), "nothing from{process}\n{log}");
    }
}

#[test]
fn the_most_detailed_trace_holds_no_secret_command_or_content() {
    let mut project = traced_to_file("trace");
    let hosts = Hosts::start(&mut project);
    project.env.insert("PASSED".into(), "private-variable".into());
    project.write(".env", "private-file");
    project.configure(&hosts.mapping(&["api.test"]));
    let mut session = project.serve(&["--secret", "TOKEN=api.test"]);
    session.text("write", json!({"path": "a", "content": "private-content"}));
    session.text("edit", json!({"path": "a", "oldText": "private-content", "newText": "private-edit"}));
    session.text("read", json!({"path": "a"}));
    session.text("grep", json!({"pattern": "private-pattern|edit"}));
    session.text("bash", json!({"command": "echo private-command $PASSED; cat a .env"}));
    session.sh("curl -sSf -H \"Authorization: Bearer $TOKEN\" -d private-body 'https://api.test/echo?private-query'");
    drop(session);
    let log = project.read(project.outside("trace"));
    assert!(log.contains("api.test") && log.contains("TRACE"), "{log}");
    let leaks: Vec<_> = log.lines().filter(|line| line.contains("private-") || line.contains(TOKEN)).collect();
    assert!(leaks.is_empty(), "{leaks:#?}");
}

#[test]
fn a_guest_can_neither_forge_a_line_nor_control_the_terminal() {
    let project = traced_to_file("debug");
    let outcome = project.exec(&["--root"], r"printf '\036ERROR forged\033[2J\rvmm: line\n' > /dev/console");
    assert_eq!((outcome.code, &*outcome.stderr), (Some(0), ""));
    let log = project.read(project.outside("trace"));
    assert!(log.contains(r"] guest: forged\x1b[2J\rvmm: line"), "{log}");
    assert!(!log.contains(['\x1b', '\r', '\x1e']));
}

#[test]
fn an_mcp_server_logs_the_trace_of_its_serve_process() {
    let project = traced_to_file("info");
    let mut session = Session::start(&mut project.vmtool(&["mcp"]));
    let client = json!({"name": "test", "version": "1"});
    session.call("initialize", json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}));
    session.call("tools/call", json!({"name": "ls", "arguments": {}}));
    drop(session);
    assert_in_order(&project.read(project.outside("trace")), &["INFO mcp[", "] serve: ", "a VM has booted"]);
}

#[test]
fn an_unknown_level_is_refused() {
    run(&mut traced("verbose").vmtool(&["log"])).refused("use off, error, warn, info, debug or trace");
}

#[test]
fn a_symlink_in_place_of_the_log_is_not_followed() {
    let project = traced_to_file("debug");
    project.host("touch target; ln -s \"$PWD/target\" ../trace");
    run(&mut project.vmtool(&["log"])).refused("is not a symlink");
    assert_eq!(project.read("target"), "");
}
