//! The policy, which blocks calls by their tool or their text.

use serde_json::json;
use vmtool_tests::Project;

#[test]
fn a_blocked_call_gets_a_message_and_the_session_goes_on() {
    let project = Project::default();
    project.configure("[policy]\nallow-tools = ['read', 'write', 'bash']\ndeny-commands = ['\\btouch\\b']\n");
    project.write(".vmtool.toml", "[policy]\nallow-tools = ['write', 'bash', 'ls']\ndeny-paths = ['^dist/']\n");
    let mut session = project.serve(&[]);
    let host_path = project.workspace.join("src/../dist/ran");
    for (tool, arguments, rule) in [
        ("ls", json!({}), "allow-tools"),
        ("read", json!({"path": "f"}), "allow-tools"),
        ("bash", json!({"command": "touch ran"}), "deny-commands"),
        ("write", json!({"path": "@./dist/ran", "content": ""}), "deny-paths"),
        ("write", json!({"path": host_path, "content": ""}), "deny-paths"),
    ] {
        let result = session.call(tool, arguments);
        let text = result["content"][0]["text"].as_str().unwrap();
        assert!(
            result["isError"] == true && text.starts_with("[vmtool") && text.contains(&format!("(rule {rule})")),
            "{text}"
        );
    }
    let command = session.call("exec", json!({"command": "touch ran"}));
    assert!(command["exitCode"] == 126 && command["notes"][0].as_str().unwrap().contains("deny-commands"));
    assert_eq!(session.sh("ls"), "");
}

#[test]
fn the_allow_tools_flag_blocks_a_command() {
    let by_flag = Project::default().run_vmtool("exec --allow-tools read,ls -- mkdir ran");
    assert!(by_flag.code == Some(126) && by_flag.stderr.contains("may not use bash"), "{by_flag:?}");
}
