//! TLS clients that send no server name.

use serde_json::json;
use vmtool_tests::{Hosts, Project, run};

fn connect_without_name(host: &str) -> String {
    format!("openssl s_client -brief -verify_return_error -noservername -connect {host}:443 </dev/null")
}

#[test]
fn tls_without_a_server_name_passes_where_a_rule_allows_it_and_else_gets_the_cure() {
    let mut project = Project::default();
    let hosts = Hosts::start(&mut project);
    // The proxy leads `api.test` to the test server, so that it needs no mapping.
    project.env.insert("https_proxy".into(), format!("http://{}", hosts.address("proxy")));
    project.configure(&(hosts.mapping(&["other.test", "git.test"]) + "allow-hosts = ['api.test']"));
    let mut session = project.serve(&["--secret", "TOKEN=git.test"]);
    session.allowed(&connect_without_name("other.test"));

    let inspected = session.text("bash", json!({"command": connect_without_name("git.test")}));
    assert!(inspected.contains("`servername`") && !inspected.contains("vmtool allow"), "{inspected}");

    let without_port = session.text("bash", json!({"command": connect_without_name("api.test")}));
    assert!(
        without_port.contains("`servername`") && without_port.contains("`vmtool allow api.test:443`"),
        "{without_port}"
    );
    run(&mut project.vmtool(&["allow", "api.test:443"])).ok();
    session.allowed(&connect_without_name("api.test"));
}
