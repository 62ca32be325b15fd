//! Which connections are refused, and how the model and the user are told.

use serde_json::{Value, json};
use vmtool_tests::{Hosts, Project, Session, run, wait_until};

#[test]
fn nothing_is_reached_until_the_user_allows_it() {
    let mut project = Project::default();
    let hosts = Hosts::start(&mut project);
    let mut session = project.serve(&[]);
    a_refusal_gets_a_note_that_says_how_to_allow_the_host(&mut session);
    a_background_jobs_refusal_is_logged_at_once_and_noted_with_the_next_command(&project, &mut session);
    the_allow_command_adds_hosts_to_the_live_session(&project, &mut session);
    drop(session);
    only_a_host_that_is_always_allowed_outlives_the_session(&project);
    assert_eq!(hosts.take_requests(), "");
}

fn a_refusal_gets_a_note_that_says_how_to_allow_the_host(session: &mut Session) {
    let text = session.text("bash", json!({"command": "curl -sS -m 60 https://denied.test/"}));
    let note = "\n\n[vmtool: rule network-host refused denied.test: the VM reaches only allowed hosts. \
                The user can allow one with `vmtool allow denied.test` in a live session, or --allow-host denied.test.]";
    assert!(text.contains("Could not resolve host: denied.test") && text.ends_with(note), "{text}");
    session.denied("network-protocol", &["exec 3<>/dev/udp/198.19.0.1/443; echo x >&3; read -t 60 <&3"]);
}

fn a_background_jobs_refusal_is_logged_at_once_and_noted_with_the_next_command(
    project: &Project,
    session: &mut Session,
) {
    session.allowed("(until [ -e go ]; do sleep .1; done; getent hosts late.test) &>/dev/null &");
    project.write("go", "");
    let log = || run(&mut project.vmtool(&["log"])).ok();
    wait_until("it is logged", 120, || log().contains("denied by network-host: late.test"));
    assert!(session.text("bash", json!({"command": "true"})).contains("refused late.test"));
}

fn the_allow_command_adds_hosts_to_the_live_session(project: &Project, session: &mut Session) {
    run(&mut project.vmtool(&["allow", "GET a.test"])).refused("start a new one with --allow-host 'GET a.test'");
    assert!(
        run(&mut project.vmtool(&["allow", "*.allowed.test"])).ok().starts_with("Allowed *.allowed.test in session")
    );
    run(&mut project.vmtool(&["allow", "--always", "kept.test:443"])).ok();
    assert_eq!(session.call("info", json!({}))["allowedHosts"], json!(["*.allowed.test", "kept.test:443"]));
}

fn only_a_host_that_is_always_allowed_outlives_the_session(project: &Project) {
    let status: Value = serde_json::from_str(&run(&mut project.vmtool(&["status", "--json"])).ok()).unwrap();
    assert_eq!(status["network"]["rememberedHosts"], json!(["kept.test:443"]));
    run(&mut project.vmtool(&["allow", "a.test"])).refused("no session is live");
}

#[test]
fn an_allowed_connection_carries_only_what_its_rule_says() {
    let mut project = Project::default();
    let hosts = Hosts::start(&mut project);
    project.configure(&(hosts.mapping(&["api.test", "reg.test"]) + "allow-hosts = ['GET reg.test/bytes']"));
    let mut session = project.serve(&[]);
    tls_is_intercepted_only_where_a_rule_needs_the_requests(&mut session);
    other_protocols_pass_to_a_host_that_is_allowed_whole(&mut session);
    hosts.take_requests();
    a_connection_cannot_be_used_for_another_port_or_name(&mut session);
    a_request_outside_the_rule_is_refused(&mut session);
    a_rule_cannot_be_evaded_as_another_protocol(&mut session);
    assert_eq!(hosts.take_requests(), "GET api.test/\n");
}

fn tls_is_intercepted_only_where_a_rule_needs_the_requests(session: &mut Session) {
    let issuers = "for host in api reg; do curl -sSv https://$host.test/bytes/0 2>&1 | grep -o 'issuer: .*'; done";
    assert_eq!(session.allowed(issuers), "issuer: CN=authority\nissuer: CN=vmtool session authority\n");
}

fn other_protocols_pass_to_a_host_that_is_allowed_whole(session: &mut Session) {
    assert_eq!(session.allowed("curl -sS --http2-prior-knowledge http://api.test:81/"), "ok\n");
    let talk = "exec 3<>/dev/tcp/api.test/7 4<>/dev/tcp/api.test/25
                printf ping >&3; read -N4 a <&3; read b <&4; echo QUIT >&4; read c <&4; echo $a $b $c";
    assert_eq!(session.allowed(talk), "ping 220 ready QUIT\n");
}

fn a_connection_cannot_be_used_for_another_port_or_name(session: &mut Session) {
    session.denied("network-host", &["echo > /dev/tcp/api.test/22"]);
    session.denied(
        "network-name",
        &[
            "curl -sS --connect-to denied.test:443:api.test:443 https://denied.test/",
            "openssl s_client -noservername -connect reg.test:443 </dev/null",
            "curl -fsS http://api.test/ --next -fsS -H 'Host: denied.test' http://api.test/",
            "curl -fsS -H 'Host: denied.test' https://reg.test/bytes/1",
        ],
    );
}

fn a_request_outside_the_rule_is_refused(session: &mut Session) {
    session.denied(
        "network-request",
        &[
            "curl -fsS -T /etc/hostname https://reg.test/bytes/1",
            "curl -fsS --path-as-is http://reg.test/bytes/../echo",
        ],
    );
}

fn a_rule_cannot_be_evaded_as_another_protocol(session: &mut Session) {
    session.denied(
        "network-protocol",
        &[
            "exec 3<>/dev/tcp/reg.test/7; echo '{}' >&3; read <&3",
            // The request line pauses, so that its start might be taken for another protocol.
            r"exec 3<>/dev/tcp/api.test/80; printf GE >&3; sleep 2; printf 'T / HTTP/1.1\r\nHost: denied.test\r\n\r\n' >&3; read <&3",
        ],
    );
}
