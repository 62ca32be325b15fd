//! The network, as Pi's user sees it.

use serde_json::json;
use vmtool_tests::{Hosts, Project, run, setting, wait_until};

use crate::driver::{Pi, assert_fails, ok, project};

#[test]
fn the_user_is_asked_about_a_new_host_and_told_of_a_new_port() {
    let mut project = project();
    let hosts = Hosts::start(&mut project);
    // Each name leads to the test server on loopback, which needs a rule for its address.
    let server = hosts.address("http");
    project.configure(&format!("[network]\nallow-hosts = ['{server}']"));
    project.write(project.outside("home/hosts"), "127.0.0.1 once.test session.test always.test no.test\n");
    let script = "mount --bind ~/hosts /etc/hosts; exec \"$0\" pi \"$@\"";
    let mut pi = Pi::start(
        &project,
        "unshare",
        &["--map-current-user", "--keep-caps", "--mount", "sh", "-ec", script, &setting("VMTOOL_BIN")],
    );
    each_answer_about_a_host_lasts_as_long_as_it_says(&project, &hosts, &mut pi);
    a_new_server_is_announced_and_can_be_published(&project, &mut pi);
    pi.quit();
}

fn each_answer_about_a_host_lasts_as_long_as_it_says(project: &Project, hosts: &Hosts, pi: &mut Pi) {
    let server = hosts.address("http");
    let target = |name: &str| server.replace("127.0.0.1", name);
    let get = |pi: &mut Pi, name: &str, answer: &str| {
        let command = format!("curl -fsS -H 'Connection: close' 'http://{}/?[1-2]'", target(name));
        pi.step(json!({"tool": "bash", "args": {"command": command}, "selects": answer}))
    };

    assert_eq!(ok(get(pi, "once.test", "Once")), "ok\nok\n");
    assert_fails(get(pi, "once.test", "(dismiss)"), "the user was asked, and has not answered");
    for (name, answer) in [("session.test", "For this session"), ("always.test", "Always")] {
        ok(get(pi, name, answer));
        ok(get(pi, name, "No"));
    }
    assert_fails(
        get(pi, "no.test", "No"),
        &format!("[vmtool: rule network-host refused {}: the user said no", target("no.test")),
    );
    assert_fails(get(pi, "no.test", "Always"), "the user said no");
    let asked = ["once.test", "once.test", "session.test", "always.test", "no.test"];
    assert_eq!(pi.questions(), asked.map(|name| format!("Let the VM connect to {}?", target(name))));
    assert!(!hosts.take_requests().contains("no.test"));
    pi.prompt("/vmtool allow-host no.test");
    ok(get(pi, "no.test", "No"));
    let status = run(&mut project.vmtool(&["status"])).ok();
    assert!(status.contains(&format!(".json: {}\n", target("always.test"))), "{status}");
}

fn a_new_server_is_announced_and_can_be_published(project: &Project, pi: &mut Pi) {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    ok(pi.bash(&format!("echo served > page; python3 -m http.server -b 127.0.0.1 {port} &>/dev/null &")));
    wait_until("it is announced", 300, || pi.notices().concat().contains(&format!("/vmtool publish {port}")));
    pi.prompt("/vmtool publish");
    assert_eq!(project.host(&format!("curl -fsS http://127.0.0.1:{port}/page")), "served\n");
}
