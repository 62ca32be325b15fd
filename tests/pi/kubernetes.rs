//! Pi on this machine, with its tools in a pod of the test cluster.

use serde_json::json;
use vmtool_tests::{Namespace, setting};

use crate::driver::{Pi, assert_fails, ok, project};

#[test]
fn tools_work_in_a_pod_and_go_on_in_another_after_an_eviction() {
    let namespace = Namespace::new(project());
    let project = &namespace.project;
    project.write("notes", "one\n");
    let mut pi = Pi::start(project, &setting("VMTOOL_BIN"), &["pi", "--kubernetes", &namespace.name]);
    let first_boot = pi.guest_boot_id();
    ok(pi.tool("edit", json!({"path": "notes", "edits": [{"oldText": "one", "newText": "two"}]})));
    assert_eq!(ok(pi.bash("cat notes")), "two\n");

    let id = pi.begin_until_ready(json!({"tool": "bash", "args": {"command": "echo ready; sleep 999"}}));
    let pod = namespace.objects("pods")[0]["metadata"]["name"].as_str().unwrap().to_owned();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction", namespace.name);
    namespace.admin(&format!("create --raw {path} -f - <<<'{eviction}'"));
    assert_fails(pi.finish(id), "was evicted (EvictionByEvictionAPI");

    assert!(ok(pi.read("notes")).starts_with("two\n"));
    assert_ne!(pi.guest_boot_id(), first_boot);
    ok(pi.tool("write", json!({"path": "made", "content": "made\n"})));
    pi.quit();
    assert_eq!(project.host("cat notes made"), "two\nmade\n");
    namespace.assert_nothing_left();
}
