//! `guard.mask` gives the guest a dotenv file with the real keys and harmless values.

use serde_json::json;
use vmtool_tests::{Project, Session};

use crate::committed_secrets::output_and_notes;
use crate::guard_files::ways_to_change;

const DOTENV: &str = "\u{feff}# made-up comment\r\nexport NAME='made-up name'\r\nDB_PORT=5433 # made-up\r\n\
    DB=postgres://made-up@db/x\r\nPEM=\"-----BEGIN PRIVATE KEY-----\r\nmade-up=\r\n-----END PRIVATE KEY-----\"\r\n\
    API_TOKEN=made-up-token-123";
const MASKED_VALUES: &str = "masked 8080 postgres://masked:masked@localhost/masked masked\n";

#[test]
fn programs_start_with_a_masked_file() {
    let mut project = Project::default();
    project.env.insert("API_TOKEN".into(), "made-up-token-123".into());
    project.configure(
        "[guard]\nmask = ['.env', 'settings', 'id_rsa', 'denied']\ndeny-read = ['denied']\n\
         [network]\nallow-hosts = ['api.test']\n[secrets.API_TOKEN]\nhosts = ['api.test']\n",
    );
    project.write(".env", DOTENV);
    project.host(
        "mkdir app store; touch spare; echo A=made-up | tee settings store/values denied .env.other; echo made-up > id_rsa
         ln -s ../store/values app/.env",
    );
    assert!(project.run_vmtool("status").ok().contains("settings"));
    let mut session = project.serve(&[]);
    the_model_is_told_once_and_sees_no_value(&mut session);
    each_reader_gets_the_harmless_values_and_the_placeholder(&mut session);
    session.denied("secret", &ways_to_change(".env"));
    assert_eq!(project.read(".env"), DOTENV);
    other_files_stay_closed(&mut session);
    a_change_on_the_host_shows_in_the_next_call(&project, &mut session);
}

fn the_model_is_told_once_and_sees_no_value(session: &mut Session) {
    let seen = output_and_notes(session, "cat .env settings app/.env");
    assert!(seen.contains("[vmtool: rule masked applies to .env, settings, store/values: "), "{seen}");
    let content =
        session.allowed("cat settings app/.env; dd if=.env iflag=direct status=none; cp .env /tmp; cmp .env /tmp/.env");
    assert!(content.contains("\nA=masked\n") && !content.contains("made-up"), "{content}");
    assert!(session.text("read", json!({"path": ".env"})).contains("\nexport NAME=masked\n"));
}

fn each_reader_gets_the_harmless_values_and_the_placeholder(session: &mut Session) {
    let expected = MASKED_VALUES.to_owned() + &session.allowed("echo $API_TOKEN");
    let print = "echo $NAME $DB_PORT $DB $PEM; echo $API_TOKEN";
    for reader in [
        format!("source .env; {print}"),
        format!("node --env-file=.env -e 'child_process.execSync(process.argv[1], {{stdio: \"inherit\"}})' '{print}'"),
    ] {
        assert_eq!(session.allowed(&format!("unset API_TOKEN; {reader}")), expected, "{reader}");
    }
}

fn other_files_stay_closed(session: &mut Session) {
    session.denied(
        "secret",
        &["cat .env.other", "cat id_rsa", "mkdir mine; ln -s ../.env.other mine/.env; cat mine/.env"],
    );
    session.denied("deny-read", &["cat denied"]);
}

fn a_change_on_the_host_shows_in_the_next_call(project: &Project, session: &mut Session) {
    for (change, last_line) in [
        ("echo B=made-up > .env", "B=masked\n"),
        ("echo C=made-up > .env", "C=masked\n"),
        ("sed -i s/C/LONGER/ .env", "LONGER=masked\n"),
    ] {
        project.host(change);
        assert_eq!(session.allowed("tail -n +2 .env"), last_line);
    }
}
