//! Secrets that the guest can use but never see.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use base64::Engine;
use vmtool_tests::{Hosts, Project, Session, TOKEN, descendants, status_field};

const FROM_FILE: &str = "made-up-value-in-a-file";
const FROM_COMMAND: &str = "made-up-value-of-a-command";

/// Returns the value of an `Authorization` header for HTTP basic authentication.
fn basic(password: &str) -> String {
    format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(format!("x:{password}")))
}

/// Returns those of `texts` that are anywhere in a process's memory, which for the VMM includes the guest's.
fn found_in_memory<'t>(pid: u32, texts: &[&'t str]) -> Vec<&'t str> {
    const STEP: usize = 1 << 20;
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    // The chunks overlap, so that a text on a boundary is found too.
    let mut chunk = vec![0; STEP + 256];
    let mut found = Vec::new();
    for line in fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines().filter(|line| line.contains(" rw")) {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        for at in (u64::from_str_radix(start, 16).unwrap()..u64::from_str_radix(end, 16).unwrap()).step_by(STEP) {
            let length = memory.read_at(&mut chunk, at).unwrap_or(0);
            found.extend(texts.iter().filter(|text| memchr::memmem::find(&chunk[..length], text.as_bytes()).is_some()));
        }
    }
    texts.iter().copied().filter(|text| found.contains(text)).collect()
}

#[test]
fn a_secret_reaches_its_hosts_and_is_nowhere_to_be_found() {
    let mut project = Project::default();
    let hosts = Hosts::start(&mut project);
    project.write(project.outside("home/token"), format!("{FROM_FILE}\r\n"));
    project.write(project.outside("home/other"), FROM_COMMAND);
    project.write(".env", format!("# {}\r\nTOKEN={TOKEN}\r\n", "comment ".repeat(500)));
    project.env.insert("COPY".into(), format!("the {TOKEN}"));
    project.configure(&format!(
        "{}[guard]\nmask = ['.env']\n[secrets.FILED]\nhosts = ['*.test']\nfile = '~/token'\nheaders = ['X-Own']\n\
         [secrets.ASKED]\nhosts = ['api.test:443']\ncommand = ['sh', '-c', 'cat ~/other']",
        hosts.mapping(&["api.test", "other.test", "unknown.test"])
    ));
    let mut session =
        project.serve(&["--secret", "TOKEN=api.test", "--env", "TOKEN", "--env", "COPY", "--memory", "512M"]);
    let placeholder = session.allowed("printf %s $TOKEN; [ \"$COPY\" = \"the $TOKEN\" ]");
    assert!(placeholder.starts_with("ghp_") && placeholder.len() == TOKEN.len() && placeholder != TOKEN);
    its_hosts_get_the_value_in_the_allowed_headers(&hosts, &mut session, &placeholder);
    other_hosts_never_get_the_value(&hosts, &mut session, &placeholder);
    a_reply_cannot_bring_the_value_back(&mut session, &placeholder);
    assert_eq!(session.sh("unset TOKEN; source .env; printf %s $TOKEN"), placeholder);
    no_value_is_in_memory_that_can_be_read(&session, &placeholder);
    project.host("rm .env");
    no_value_is_in_a_file_or_a_notice(&project, &mut session);
}

fn its_hosts_get_the_value_in_the_allowed_headers(hosts: &Hosts, session: &mut Session, placeholder: &str) {
    let version = session.allowed(
        r#"curl -fsS -w '%{http_version}' -H "Authorization: Bearer $TOKEN" -H "X-Api-Key: $ASKED" -H "X-Own: $FILED" -H "X-Other: $TOKEN" https://api.test/
           curl -fsS --http1.1 -u "x:$TOKEN" https://api.test/ http://api.test/ >/dev/null"#,
    );
    let with_basic = format!("GET api.test/ {}\n", basic(TOKEN));
    let expected =
        format!("GET api.test/ Bearer {TOKEN} {FROM_COMMAND} {FROM_FILE} {placeholder}\n{with_basic}{with_basic}");
    assert_eq!((&*version, hosts.take_requests()), ("ok\n2", expected));
}

fn other_hosts_never_get_the_value(hosts: &Hosts, session: &mut Session, placeholder: &str) {
    let elsewhere = session.allowed(r#"curl -sS -H "Authorization: $TOKEN" -d "saw $TOKEN" https://other.test/echo"#);
    assert_eq!(
        (elsewhere, hosts.take_requests()),
        (format!("saw {placeholder}"), format!("POST other.test/echo {placeholder}\n"))
    );
    session.denied("network-upstream", &[r#"curl -ksS -H "Authorization: $FILED" https://unknown.test/"#]);
    assert_eq!(hosts.take_requests(), "");
}

fn a_reply_cannot_bring_the_value_back(session: &mut Session, placeholder: &str) {
    let reflected = session.allowed(
        r#"curl -isS --http1.1 -H 'TE: trailers' -H "Authorization: $TOKEN" https://api.test/reflect
           curl -isS -u "x:$TOKEN" https://api.test/reflect
           curl -sS --compressed -H "Authorization: $TOKEN" https://api.test/gzip"#,
    );
    assert_eq!([placeholder, &basic(placeholder)].map(|text| reflected.matches(text).count()), [4, 3], "{reflected}");
    session.denied(
        "network-secret",
        &[r#"curl -fsS --compressed -H "Authorization: $TOKEN" https://api.test/gzip/always"#],
    );
}

fn no_value_is_in_memory_that_can_be_read(session: &Session, placeholder: &str) {
    let encoded = basic(TOKEN);
    let texts = [placeholder, TOKEN, &encoded, FROM_FILE, FROM_COMMAND];
    let vmm = session.helper_pid("__vmm");
    for pid in descendants(vmm).into_iter().map(|(pid, _)| pid).chain([vmm]) {
        assert_eq!(found_in_memory(pid, &texts), [placeholder]);
    }
    let egress = session.helper_pid("__egress");
    assert_eq!(["Seccomp", "NoNewPrivs", "Threads"].map(|field| status_field(egress, field)), [2, 1, 1]);
    assert!(File::open(format!("/proc/{egress}/mem")).is_err());
}

fn no_value_is_in_a_file_or_a_notice(project: &Project, session: &mut Session) {
    session.sh(&format!(": the user pastes {FROM_FILE}"));
    let written = project.host("cat $(find ~/.local $XDG_RUNTIME_DIR $TMPDIR . -type f)") + &session.notices.concat();
    assert!(written.contains("pastes [redacted]"), "{written}");
    for value in [TOKEN, &basic(TOKEN), FROM_FILE, FROM_COMMAND] {
        assert!(!written.contains(value), "{written}");
    }
}

#[test]
fn a_secret_flag_without_a_usable_value_stops_the_start() {
    let mut project = Project::default();
    project.env.insert("SHORT".into(), "abc".into());
    project.exec(&["--secret", "UNSET=a.test"], "true").refused("that variable is not set");
    project.exec(&["--secret", "SHORT=a.test"], "true").refused("one line of 8 to");
    let pasted = project.exec(&["--secret", "TOKEN=made/up+value"], "true");
    assert!(!pasted.stderr.contains("made/up"));
    pasted.refused("put the value in the variable");
}

#[test]
fn a_secret_from_a_source_that_the_guest_controls_stops_the_start() {
    let mut project = Project::default();
    project.host(
        "mkdir bin; printf '#!/bin/sh\ntouch ~/ran' > bin/planted; chmod +x bin/planted; echo made-up-value > token",
    );
    project.env.insert("PATH".into(), format!("{}/bin:{}", project.workspace.display(), project.env["PATH"]));
    for (source, cause) in [
        (format!("file = '{}/token'", project.workspace.display()), "within the VM's reach"),
        ("command = ['planted']".to_owned(), "no program \"planted\" outside the workspace"),
        ("command = ['sh', '-c', 'planted']".to_owned(), "sh failed"),
    ] {
        project.configure(&format!("[secrets.A]\nhosts = ['a.test']\n{source}"));
        project.exec(&["--secret", "A=a.test"], "true").refused(cause);
    }
    assert!(!project.outside("home/ran").exists());
}
