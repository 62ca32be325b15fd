//! Clients and pods that end at a bad moment.

use serde_json::{Value, json};
use vmtool_tests::{Namespace, kill, run, wait_until};

use super::{end, new_namespace, serve, vmtool};

fn listed(namespace: &Namespace) -> Vec<Value> {
    serde_json::from_str(&vmtool(namespace, "kubernetes list --json").ok()).unwrap()
}

fn wait_until_all_have_ended(namespace: &Namespace) {
    namespace
        .wait_for("pods", "the pods have ended", |pods| pods.iter().all(|pod| pod["status"]["phase"] == "Succeeded"));
}

#[test]
fn a_killed_clients_changes_are_downloaded_and_its_pod_is_deleted() {
    let namespace = new_namespace();
    let mut session = serve(&namespace, &[]);
    session.begin_until_ready("echo work > made; echo ready; sleep 999");
    let janitor = session.helper_pid("__pod");
    kill(session.child.id());
    wait_until("the janitor has finished", 300, || !vmtool_tests::is_alive(janitor));
    assert_eq!(namespace.project.read("made"), "work\n");
    namespace.assert_nothing_left();
}

#[test]
fn a_pod_whose_client_has_vanished_or_never_came_ends_by_itself() {
    let namespace = new_namespace();
    let project = &namespace.project;
    namespace.configure("idle-timeout = '30s'\ndownload = false");
    project.write("../unused.yaml", vmtool(&namespace, "kubernetes manifest").ok());
    namespace.admin("create -f ../unused.yaml");
    let mut session = serve(&namespace, &[]);
    session.sh("echo work > made");
    let pod = session.call("info", json!({}))["pod"].as_str().unwrap().to_owned();
    namespace
        .wait_for("pods", "the unused pod ends", |pods| pods.iter().any(|pod| pod["status"]["phase"] == "Succeeded"));
    session.sh("true");
    kill(session.helper_pid("__pod"));
    kill(session.child.id());

    // Until then, the work can be rescued.
    vmtool(&namespace, "download").ok();
    assert_eq!(project.read("made"), "work\n");
    let through_kubectl = format!("{} exec -i {pod} --", namespace.kubectl());
    let log =
        run(&mut project.vmtool(&["log", "--remote", &through_kubectl, "--remote-workspace", "~/workspace"])).ok();
    assert!(log.contains("echo work > made"), "{log}");

    wait_until_all_have_ended(&namespace);
    assert_eq!(listed(&namespace).iter().map(|entry| &entry["state"]).collect::<Vec<_>>(), ["ended"; 2]);
    assert!(vmtool(&namespace, "kubernetes prune --dry-run").ok().contains(&format!("Would delete {pod}")));
    assert!(project.run_vmtool("kubernetes prune").ok().contains(&format!("Deleted {pod}")));
    namespace.assert_nothing_left();
}

#[test]
fn prune_removes_a_pod_that_never_started_and_others_only_if_asked() {
    let namespace = new_namespace();
    for timeout in ["1s", "1h"] {
        namespace.configure(&format!("node-selector.absent = 'true'\nstart-timeout = '{timeout}'"));
        namespace.project.write("../pod.json", vmtool(&namespace, "kubernetes manifest --json").ok());
        namespace.admin("create -f ../pod.json");
    }
    wait_until("one counts as abandoned", 60, || listed(&namespace).iter().any(|entry| entry["state"] == "abandoned"));
    assert!(vmtool(&namespace, "kubernetes prune").ok().contains("(abandoned)\nKept 1 "));
    vmtool(&namespace, "kubernetes prune absent").refused("vmtool has no absent");
    vmtool(&namespace, "kubernetes prune --all").refused("pass --yes");
    let entry = listed(&namespace).remove(0);
    let fields = ["client", "created", "kind", "name", "reason", "state", "workspace"];
    assert!(entry["state"] == "starting" && fields.iter().all(|field| entry[field].is_string()), "{entry}");
    vmtool(&namespace, "kubernetes prune --all --yes").ok();
    namespace.assert_nothing_left();
}

/// Calls `disrupt` with the pod's name during a call, and returns the client's error.
fn disrupt_a_call(namespace: &Namespace, disrupt: impl FnOnce(&str)) -> String {
    let mut session = serve(namespace, &[]);
    let pod = session.call("info", json!({}))["pod"].as_str().unwrap().to_owned();
    session.begin_until_ready("echo work > made; echo ready; sleep 999");
    disrupt(&pod);
    wait_until("the client gives up", 600, || session.child.try_wait().unwrap().is_some());
    assert_eq!(session.child.wait().unwrap().code(), Some(125));
    let printed = end(namespace, session);
    namespace.assert_nothing_left();
    printed
}

#[test]
fn a_pod_that_is_deleted_during_a_call_gives_up_its_changes_first() {
    let namespace = new_namespace();
    let printed = disrupt_a_call(&namespace, |pod| drop(namespace.admin(&format!("delete pod {pod} --wait=false"))));
    assert!(printed.contains("was deleted; start again") && printed.contains("have been downloaded"), "{printed}");
    assert_eq!(namespace.project.read("made"), "work\n");
}

#[test]
fn a_pod_that_its_node_evicts_says_why() {
    let namespace = new_namespace();
    namespace.configure(&namespace.template("spec: { volumes: [{ name: tmp, emptyDir: { sizeLimit: 10Mi } }] }"));
    let fill = |pod: &str| drop(namespace.admin(&format!("exec {pod} -- fallocate -l 20M /tmp/large")));
    let printed = disrupt_a_call(&namespace, fill);
    assert!(printed.contains("was evicted (Usage of EmptyDir volume \"tmp\" exceeds the limit"), "{printed}");
}

#[test]
fn a_lost_connection_to_the_cluster_loses_no_changes() {
    let namespace = new_namespace();
    let relay = namespace.add_relay();
    let printed = disrupt_a_call(&namespace, |_| {
        relay.cut();
        std::thread::sleep(std::time::Duration::from_secs(12));
        relay.restore();
    });
    assert!(printed.contains("was lost"), "{printed}");
    assert_eq!(namespace.project.read("made"), "work\n");

    let mut session = serve(&namespace, &[]);
    session.sh("echo more > made");
    relay.cut();
    let printed = end(&namespace, session);
    relay.restore();
    let (_, rest) = printed.split_once("The pod keeps them for 10m. To try again: vmtool ").expect(&printed);
    namespace.project.run_vmtool(rest.lines().next().unwrap()).ok();
    assert_eq!(namespace.project.read("made"), "more\n");
}
