//! The notes for clients that use a placeholder in a way that cannot work.

use serde_json::json;
use vmtool_tests::{Hosts, Project, Session, TOKEN};

/// The header `{"alg":"none"}`, the claims `{"made":"up"}`, and a signature.
const JWT: &str = "eyJhbGciOiJub25lIn0.eyJtYWRlIjoidXAifQ.bWFkZS11cA";

/// Runs a script, and returns its only note.
#[track_caller]
fn only_note(session: &mut Session, script: &str) -> String {
    let result = session.call("exec", json!({"command": script}));
    let [note] = &result["notes"].as_array().unwrap()[..] else { panic!("{script}\n{result}") };
    note.as_str().unwrap().to_owned()
}

#[test]
fn a_placeholder_that_cannot_be_replaced_gets_a_note_with_the_cause() {
    let mut project = Project::default();
    let hosts = Hosts::start(&mut project);
    project.configure(&hosts.mapping(&["api.test"]));
    project.env.insert("SESSION".into(), JWT.into());
    let mut session = project.serve(&["--secret", "TOKEN=api.test", "--secret", "SESSION=other.test"]);
    each_place_is_named_once_and_without_the_secret(&mut session);
    assert!(!hosts.take_requests().contains(TOKEN));
    a_json_web_token_is_mentioned_after_the_first_failure_only(&mut session);
}

fn each_place_is_named_once_and_without_the_secret(session: &mut Session) {
    let placeholder = session.allowed("printf %s $TOKEN");
    for (options, cause) in [
        ("-G -d key=$TOKEN", "is in the URL"),
        ("-H \"X-Other: $TOKEN\"", "`headers = [\"x-other\"]` under [secrets.TOKEN]"),
        ("-d client_secret=$TOKEN", "is in the request's body"),
        ("--aws-sigv4 aws:amz:region:service -u id:$TOKEN", "the request is signed"),
    ] {
        let note = only_note(session, &format!("curl -sS {options} https://api.test/echo https://api.test/md5"));
        assert!(
            note.contains("network-secret refused api.test:443 (secret: TOKEN): ") && note.contains(cause),
            "{note}"
        );
        assert!(!note.contains(TOKEN) && !note.contains(&placeholder), "{note}");
    }
}

fn a_json_web_token_is_mentioned_after_the_first_failure_only(session: &mut Session) {
    let decode = "echo $SESSION | cut -d. -f2 | base64 -d | grep made";
    let text = session.text("bash", json!({"command": decode}));
    assert!(text.contains("[vmtool: SESSION is a JSON Web Token") && text.contains("--env SESSION"), "{text}");
    assert_eq!(session.call("exec", json!({"command": decode}))["notes"], json!([]));
}
