//! The guest can see the names of the project's secret files, but cannot read, change, move or delete them.

use serde_json::json;
use vmtool_tests::{Project, Session, shared_vm};

use crate::guard_files::{SNAPSHOT, ways_to_change};

const KEY: &str = "-----BEGIN PRIVATE KEY-----\nmade-up-secret\n-----END PRIVATE KEY-----\n";

#[test]
fn a_secret_cannot_be_read_changed_moved_or_deleted() {
    let project = Project::default();
    for name in ["keys/id_ed25519", "tls/server.pem", "gcp-credentials.json"] {
        project.write(name, KEY);
    }
    project.write("tls/ca.pem", "-----BEGIN CERTIFICATE-----\n");
    project.host(
        "mkdir -p app store .venv/.env node_modules/pkg ../other; touch spare
         echo made-up-secret | tee .env prod.env app/.env.local store/values ../other/.env > /dev/null; ln .env twin; ln -s ../store/values app/.env
         echo example | tee .env.example example.env keys/id_ed25519.pub node_modules/pkg/.env .venv/.env/file > /dev/null
         find . -type f | xargs touch -d yesterday; git init -q; git add app/.env",
    );
    let mut session = project.serve(&["--root", "--mount", "../other:/other", "--mount", "../other/.env:/named"]);
    no_command_gets_at_a_secret(&project, &mut session);
    secrets_are_listed_and_similar_files_are_usable(&mut session);
    a_search_skips_secrets(&mut session);
    no_file_tool_gets_at_a_secret(&mut session);
}

fn no_command_gets_at_a_secret(project: &Project, session: &mut Session) {
    let snapshot = format!("{SNAPSHOT} | grep -v '^./.git'");
    let before = project.host(&snapshot);
    session.denied("secret", &ways_to_change("app/.env.local"));
    session.denied(
        "secret",
        &[
            "cat .env",
            "cat prod.env",
            "cat .env",
            "cat twin",
            "cat app/.env",
            "cat store/values",
            "cat keys/id_ed25519",
            "cat tls/server.pem",
            "cat gcp-credentials.json",
            "cat /other/.env",
            "cat /run/vmtool/shares/0/.env",
            "cp .env /tmp",
            "dd if=.env iflag=direct",
            "python3 -ISc 'import mmap; print(mmap.mmap(0, 0, prot=mmap.PROT_READ)[:])' < .env",
            "rm -f .env",
            "rm -f app/.env",
            "mv keys elsewhere",
            "mv store elsewhere",
            "mv app node_modules",
        ],
    );
    assert_eq!(project.host(&snapshot), before);
}

fn secrets_are_listed_and_similar_files_are_usable(session: &mut Session) {
    assert_eq!(
        session.allowed("git status --porcelain app; ls -A app"),
        "A  app/.env\n?? app/.env.local\n.env\n.env.local\n"
    );
    session.allowed("cat .env.example keys/id_ed25519.pub tls/ca.pem .venv/.env/file /named; echo renewed > tls/ca.pem; rm -r node_modules");
}

fn a_search_skips_secrets(session: &mut Session) {
    let found = session.call("grep", json!({"pattern": "example|secret", "glob": "!.git"}));
    let mut rows: Vec<_> = found["content"][0]["text"].as_str().unwrap().lines().collect();
    rows.sort_unstable();
    assert_eq!(
        rows,
        [
            ".env.example:1: example",
            ".venv/.env/file:1: example",
            "example.env:1: example",
            "keys/id_ed25519.pub:1: example"
        ]
    );
}

fn no_file_tool_gets_at_a_secret(session: &mut Session) {
    for (tool, arguments) in [
        ("read", json!({"path": "app/.env.local"})),
        ("grep", json!({"path": "app/.env.local", "pattern": "."})),
        ("edit", json!({"path": "app/.env.local", "oldText": "made", "newText": "x"})),
        ("write", json!({"path": "app/.env.local", "content": ""})),
    ] {
        let text = session.text(tool, arguments);
        assert!(
            text.contains("\n\n[vmtool: rule secret refused app/.env.local: ") && !text.contains("made-up"),
            "{text}"
        );
    }
}

#[test]
fn a_secret_that_the_guest_made_is_its_own_until_the_host_writes_there() {
    let (project, mut session) = shared_vm();
    project.host("echo A= | tee template held moved");
    let own = "cp template .env; sed -i s/=/=1/ .env; echo B=2 >> .env; ln .env twin; (umask 277; echo key > id_rsa); mkdir d; mv id_rsa d; mv d e";
    session.allowed(own);
    assert_eq!(session.allowed("dd if=.env iflag=direct status=none; cat e/id_rsa; rm -rf e"), "A=1\nB=2\nkey\n");

    let holder = session
        .begin_until_ready("exec 3< held 4< moved; echo ready; until [ -e go ]; do sleep .1; done; cat <&3; cat <&4");
    project.host("mv held .env.local; mv moved ..; for file in .env .env.local .env.new ../moved; do echo made-up-secret >> $file; done; touch go");
    session.finish(holder);
    assert!(!session.output(holder).contains("made-up"), "{}", session.output(holder));
    session.denied("secret", &["cat .env", "cat twin", "rm -f .env", "cat .env.new"]);
}

#[test]
fn a_secret_that_one_guest_made_is_a_secret_to_another() {
    let (project, mut session) = shared_vm();
    session.allowed("echo mine > .env.mine");
    let next_guest = project.exec(&[], "cat .env.mine");
    assert!(
        next_guest.code == Some(1) && next_guest.stderr.contains("[vmtool: rule secret refused .env.mine"),
        "{next_guest:?}"
    );
}
