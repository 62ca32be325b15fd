//! The audit log.

use serde_json::{Value, json};
use vmtool_tests::{Project, kill, run};

#[test]
fn the_log_has_each_call_and_denial_but_no_secret_and_no_escape() {
    let mut project = Project::default();
    project.env.insert("DEMO_API_KEY".into(), "made-up-value".into());
    project.configure("[policy]\ndeny-commands = ['^forbidden']\n");
    let id = make_calls_and_kill_the_session(&project);

    let file = format!("~/.local/state/vmtool/log/{id}.jsonl");
    assert_eq!(project.host(&format!("stat -c %a {file} $(dirname {file})")), "600\n700\n");
    let stored = project.host(&format!("cat {file}"));
    assert_eq!(run(&mut project.vmtool(&["log", "--json", "--session", &id])).ok(), stored);
    the_stored_log_is_short_and_redacted(&stored);
    each_call_and_result_has_a_record(&stored);
    the_shown_log_names_denials_and_cannot_be_forged(&project);
}

/// Makes calls with secrets, a large argument, denials and terminal escapes. Returns the session's id.
fn make_calls_and_kill_the_session(project: &Project) -> String {
    let token = format!("ghp_{}", "a1".repeat(18));
    let mut session = project.serve(&["--env", "PASSED_TOKEN=passed-on-purpose"]);
    session.sh(&format!(": made-up-value passed-on-purpose {token}; echo 12345"));
    // The token straddles the point at which the log cuts a long text.
    let content = format!("{}{token}{}", " ".repeat(2040), "x".repeat(100_000));
    session.call("write", json!({"path": "big", "content": content}));
    session.call("bash", json!({"command": "forbidden"}));
    let forged_line = "\n2000-01-01T00:00:00.000Z #9 forged \x1b[2J\u{9b}";
    session.denied("git-hook", &[&format!("git init -q; touch '.git/hooks/{forged_line}'")]);
    session.begin_until_ready("echo ready; sleep 600");
    let id = session.id();
    kill(session.child.id());
    id
}

fn the_stored_log_is_short_and_redacted(stored: &str) {
    assert!(stored.len() < 8000, "{stored}");
    for secret in ["made-up-value", "passed-on", "ghp_", "\u{9b}"] {
        assert!(!stored.contains(secret), "{stored}");
    }
}

fn each_call_and_result_has_a_record(stored: &str) {
    let records: Vec<Value> = stored.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(records.len() == 10 && records.iter().all(|record| record["version"] == 1));
    let command = records[1]["arguments"]["command"].as_str().unwrap();
    assert!(command.ends_with(": [redacted] [redacted] [redacted]; echo 12345"));
    assert!(records[2]["resultBytes"] == 6 && records[2]["exitCode"] == 0 && records[2]["durationMs"].is_u64());
    assert_eq!(records[6]["outcome"], "blocked");
    assert_eq!(records[8]["denials"][0]["rule"], "git-hook");
}

fn the_shown_log_names_denials_and_cannot_be_forged(project: &Project) {
    let shown = project.run_vmtool("log").ok();
    assert!(
        shown.contains("\n    denied by deny-commands: ^forbidden\n") && shown.ends_with("\n    not finished\n"),
        "{shown}"
    );
    assert!(!shown.contains("\n2000") && !shown.contains(['\x1b', '\u{9b}']), "{shown}");
}

#[test]
fn a_workspace_without_calls_has_no_log() {
    Project::default().run_vmtool("log").refused("no call has been logged");
}

#[test]
fn a_log_of_version_1_stays_readable() {
    let project = Project::default();
    let stored = r#"{"version":1,"time":"2026-01-02T03:04:05.000Z","event":"session","id":"0000abcd","workspace":"HERE"}
{"version":1,"time":"2026-01-02T03:04:05.000Z","event":"call","call":1,"tool":"read","arguments":{"path":".env"}}
{"version":1,"time":"2026-01-02T03:04:06.000Z","event":"result","call":1,"outcome":"error","exitCode":null,"durationMs":7,"resultBytes":9,"denials":[{"rule":"secret","path":"/p/.env","detail":null}]}
{"version":1,"time":"2026-01-02T03:04:07.000Z","event":"approval","path":"/p/.envrc"}
{"version":1,"time":"2026-01-0"#;
    let here = project.workspace.to_str().unwrap();
    let file = project.outside("home/.local/state/vmtool/log/0000abcd.jsonl");
    project.write(&file, stored.replace("HERE", here));
    let heading = format!("2026-01-02T03:04:05.000Z session 0000abcd in {here}\n");
    assert_eq!(run(&mut project.vmtool(&["log", "--list"])).ok(), heading);
    let shown = run(&mut project.vmtool(&["log"]));
    assert!(shown.stderr.contains("line 5 of") && shown.stderr.contains("is damaged"));
    let calls = "2026-01-02T03:04:05.000Z #1 read {\"path\":\".env\"}\n    error, 7 ms, 9 bytes\n    denied by secret: /p/.env\n\
                 2026-01-02T03:04:07.000Z the user approved a change of /p/.envrc\n";
    assert_eq!(shown.ok(), heading + calls);
}

#[test]
fn a_log_of_a_newer_version_is_refused() {
    let project = Project::default();
    project.write(project.outside("home/.local/state/vmtool/log/0000abcd.jsonl"), "{\"version\":2}\n");
    run(&mut project.vmtool(&["log", "--session", "0000abcd"])).refused("upgrade vmtool");
}
