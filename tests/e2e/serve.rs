//! The JSON-RPC of `vmtool serve`.

use serde_json::{Value, json};
use vmtool_tests::{Project, setting, shared_vm};

#[test]
fn bad_messages_get_the_standard_errors_and_the_session_goes_on() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    let too_long = "x".repeat(65 << 20);
    for (line, code) in [
        ("{not json", -32700),
        ("[]", -32600),
        (r#"{"id": 1, "method": "ls"}"#, -32600),
        (r#"{"jsonrpc": "2.0", "id": 1, "method": "nope"}"#, -32601),
        (r#"{"jsonrpc": "2.0", "id": 1, "method": "read", "params": {"path": 7}}"#, -32602),
        (&too_long, -32000),
    ] {
        session.send_line(line);
        assert_eq!(session.next_message()["error"]["code"], code, "{line:.80}");
    }
    assert_eq!(session.call("initialize", json!({"protocolVersion": 1}))["protocolVersion"], 1);
}

#[test]
fn a_batch_gets_no_response_for_its_notifications() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    session.send_line(r#"[{"jsonrpc": "2.0", "method": "nope"}, {"jsonrpc": "2.0", "id": "a", "method": "initialize", "params": {"protocolVersion": 9}}]"#);
    let batch = session.next_message();
    assert_eq!(
        (batch.as_array().unwrap().len(), &batch[0]["id"], &batch[0]["result"]["protocolVersion"]),
        (1, &json!("a"), &json!(1))
    );
}

#[test]
fn a_timeout_of_zero_is_refused() {
    let (_project, mut session) = shared_vm();
    assert_eq!(
        session.text("bash", json!({"command": "true", "timeout": 0})),
        "Invalid timeout: must be a finite number of seconds"
    );
}

#[test]
fn requests_that_are_piped_in_are_answered() {
    let project = Project::default();
    project.write("requests", r#"{"jsonrpc": "2.0", "id": 1, "method": "ls"}"#);
    let response: Value =
        serde_json::from_str(&project.host(&format!("{} serve < requests", setting("VMTOOL_BIN")))).unwrap();
    assert_eq!(response["result"], json!({"content": [{"type": "text", "text": "requests"}], "isError": false}));
}

/// Returns whether `found` matches `expected`, in which `"..."` stands for any value. `found` may have more fields.
fn matches_pattern(expected: &Value, found: &Value) -> bool {
    match (expected, found) {
        (Value::Object(expected), Value::Object(found)) => {
            expected.iter().all(|(key, expected)| found.get(key).is_some_and(|found| matches_pattern(expected, found)))
        }
        (Value::Array(expected), Value::Array(found)) => {
            expected.len() == found.len() && expected.iter().zip(found).all(|(a, b)| matches_pattern(a, b))
        }
        _ => expected == "..." || expected == found,
    }
}

/// Sends the `-->` lines of a file, and expects its `<--` lines.
pub fn replay(file: &std::path::Path) {
    let (project, mut session) = shared_vm();
    let mut answers = 0;
    for line in project.read(file).lines() {
        if let Some(request) = line.strip_prefix("--> ") {
            session.send_line(request);
        } else if let Some(expected) = line.strip_prefix("<-- ") {
            let found = std::iter::repeat_with(|| session.next_message())
                .find(|message| message["method"] != "notice")
                .unwrap();
            assert!(
                matches_pattern(&serde_json::from_str(expected).unwrap(), &found),
                "expected {expected}\nfound {found}"
            );
            answers += 1;
        }
    }
    assert!(answers > 15, "the examples have gone");
}

#[test]
fn the_examples_in_the_manual_happen_as_written() {
    replay((setting("VMTOOL_TEST_SOURCE") + "/docs/protocol.md").as_ref());
}
