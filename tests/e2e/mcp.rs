//! `vmtool mcp`, with the official TypeScript client.

use serde_json::{Value, json};
use vmtool_tests::{Project, RemoteMachine, Session, descendants, have_ended, setting, wait_until};

/// Starts the client, and connects it to `vmtool mcp`. `mode` selects how the client negotiates the protocol's version.
pub fn connect(project: &Project, options: &[&str], mode: Value) -> Session {
    let script = setting("VMTOOL_TEST_SOURCE") + "/tests/mcp/client.mjs";
    let mut client = Session::start(project.command("node").args([script, setting("PI_BIN")]));
    let arguments = [&["mcp"], options].concat();
    let connected = client.call("connect", json!({"command": setting("VMTOOL_BIN"), "args": arguments, "mode": mode}));
    let instructions = connected["instructions"].as_str().unwrap();
    let is_python = project.workspace.join("pyproject.toml").exists();
    let workdir = if is_python { project.workspace.to_str().unwrap() } else { "/workspace" };
    assert!(
        connected["server"]["name"] == "vmtool" && instructions.contains(&format!("is at {workdir},")),
        "{connected}"
    );
    client
}

/// Calls a tool through the client.
pub fn call(client: &mut Session, name: &str, arguments: Value) -> Value {
    client.call("call", json!({"name": name, "arguments": arguments}))
}

#[track_caller]
fn assert_fails(result: &Value, cause: &str) {
    assert!(result["isError"] == true && result["content"][0]["text"].as_str().unwrap().contains(cause), "{result}");
}

#[test]
fn a_python_project_is_described_at_its_host_path() {
    let project = Project::default();
    project.write("pyproject.toml", "");
    let result = call(&mut connect(&project, &[], json!("legacy")), "bash", json!({"command": "pwd"}));
    assert_eq!(result["content"][0]["text"], format!("{}\n", project.workspace.display()));
}

#[test]
fn the_seven_tools_run_under_the_same_policy_log_and_undo() {
    let project = Project::default();
    project.configure("[policy]\ndeny-commands = ['forbidden']");
    project.write("dot.gif", b"GIF89a\x01\0\x01\0");
    project.write(
        "dot.bmp",
        [&b"BM\x3a\0\0\0\0\0\0\0\x36\0\0\0\x28\0\0\0\x01\0\0\0\x01\0\0\0\x01\0\x18"[..], &[0; 29]].concat(),
    );
    let mut client = connect(&project, &[], json!("legacy"));
    each_listed_tool_works_with_all_its_parameters(&mut client);
    an_image_is_returned_only_in_a_format_that_clients_know(&mut client);
    bad_and_forbidden_calls_fail(&mut client);
    assert_eq!(client.call("seen", json!({}))["errors"], json!([]));

    let running = descendants(client.child.id());
    drop(client);
    wait_until("all has ended", 30, || have_ended(&running) && project.leftovers().is_empty());
    assert!(project.run_vmtool("log").ok().contains("deny-commands"));
    project.run_vmtool("undo --yes").ok();
    assert_eq!(project.read("a/b"), "two\n");
}

fn each_listed_tool_works_with_all_its_parameters(client: &mut Session) {
    let tools = client.call("list", json!({}))["tools"].as_array().unwrap().clone();
    let calls = [
        ("write", json!({"path": "a/b", "content": "one\n"}), "Successfully wrote"),
        ("edit", json!({"path": "a/b", "edits": [{"oldText": "one", "newText": "two"}]}), "Successfully replaced"),
        ("read", json!({"path": "a/b", "offset": 1, "limit": 1}), "two"),
        ("bash", json!({"command": "hostname; rm a/b; echo TWO > c", "timeout": 600}), "vmtool\n"),
        (
            "grep",
            json!({"pattern": "two", "path": ".", "glob": "c", "ignoreCase": true, "literal": true, "context": 0, "limit": 9}),
            "c:1: TWO",
        ),
        ("find", json!({"pattern": "*.gif", "path": ".", "limit": 9}), "dot.gif"),
        ("ls", json!({"path": ".", "limit": 9}), "a/\nc\n"),
    ];
    assert_eq!(tools.len(), calls.len());
    for (name, arguments, start) in calls {
        let tool = tools.iter().find(|tool| tool["name"] == name).unwrap();
        assert!(
            tool["inputSchema"]["properties"].as_object().unwrap().keys().eq(arguments.as_object().unwrap().keys()),
            "{tool}"
        );
        assert_eq!(tool["annotations"]["readOnlyHint"], !["write", "edit", "bash"].contains(&name));
        let result = call(client, name, arguments);
        assert!(
            result["isError"] == false && result["content"][0]["text"].as_str().unwrap().starts_with(start),
            "{result}"
        );
    }
}

fn an_image_is_returned_only_in_a_format_that_clients_know(client: &mut Session) {
    let image = call(client, "read", json!({"path": "dot.gif"}))["content"][1].clone();
    assert_eq!(image, json!({"type": "image", "mimeType": "image/gif", "data": "R0lGODlhAQABAA=="}));
    assert!(call(client, "read", json!({"path": "dot.bmp"}))["content"][1]["text"].to_string().contains("convert it"));
}

fn bad_and_forbidden_calls_fail(client: &mut Session) {
    assert_fails(&call(client, "read", json!({})), "missing field `path`");
    assert_fails(&call(client, "bash", json!({"command": "forbidden"})), "rule deny-commands");
    assert_fails(&call(client, "write", json!({"path": ".mcp.json", "content": ""})), "rule agent-file");
    let unknown = client.begin("call", json!({"name": "approve", "arguments": {"paths": [".mcp.json"]}}));
    assert_eq!(client.finish(unknown)["error"]["code"], -32602);
}

#[test]
fn a_long_call_reports_progress_and_can_be_cancelled() {
    let project = Project::default();
    let mut client = connect(&project, &["--allow-tools", "bash"], json!({"pin": "2026-07-28"}));
    assert_eq!(client.call("list", json!({}))["tools"].as_array().unwrap().len(), 1);
    assert_fails(&call(&mut client, "ls", json!({})), "rule allow-tools");
    let id = client
        .begin("call", json!({"name": "bash", "arguments": {"command": "touch up; sleep 999"}, "abortable": true}));
    wait_until("it runs and reports", 300, || {
        let reports = client.call("seen", json!({}))["progress"].clone();
        project.workspace.join("up").exists() && reports[1]["progress"].as_f64() > reports[0]["progress"].as_f64()
    });
    client.call("abort", json!({}));
    assert!(client.finish(id)["error"].is_object());
    let gone = call(
        &mut client,
        "bash",
        json!({"command": "while grep -qsx sleep /proc/[0-9]*/comm; do :; done", "timeout": 120}),
    );
    assert_eq!(gone["isError"], false, "{gone}");
}

#[test]
fn a_bad_config_stops_the_server_at_its_start() {
    let project = Project::default();
    project.configure("cpus = 0");
    project.run_vmtool("mcp").refused("config.toml, line");
}

#[test]
fn with_remote_a_lost_link_fails_the_call_and_the_next_gets_a_new_vm() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    let mut client = connect(&project, &[], json!("auto"));
    let id = client.begin("call", json!({"name": "bash", "arguments": {"command": "touch up; sleep 999"}}));
    wait_until("it runs there", 300, || remote.project.workspace.join("up").exists());
    remote.relay.cut();
    assert_fails(&client.finish(id)["result"], "was lost");
    remote.relay.restore();
    let text = call(&mut client, "ls", json!({}))["content"][0]["text"].to_string();
    assert!(text.starts_with(r#""up\n\n[vmtool: A new VM was started"#), "{text}");
}
