//! Claims on a warm pool. agent-sandbox's controller does not run here: these tests do its part, with a real pod.

use serde_json::{Value, json};
use vmtool_tests::{Namespace, Project, setting};

use super::{end, exec, serve, vmtool};

fn with_pool() -> Namespace {
    let namespace = Namespace::with_role(Project::default(), "pool-");
    namespace.configure("pool = 'vmtool'");
    // The API server refuses a field that the definitions lack.
    namespace
        .admin(&format!("create --validate=strict -f {}/deploy/kubernetes/pool.yaml", setting("VMTOOL_TEST_SOURCE")));
    namespace
}

fn create(namespace: &Namespace, object: &Value) {
    namespace.project.write("../object.json", object.to_string());
    namespace.admin("create --validate=strict -f ../object.json");
}

/// Waits for a claim, and gives it this status.
fn answer(namespace: &Namespace, status: &Value) -> Value {
    let claim = namespace.wait_for("sandboxclaims", "there is a claim", |claims| claims.len() == 1).remove(0);
    let (name, patch) = (claim["metadata"]["name"].as_str().unwrap(), json!({"status": status}));
    namespace.admin(&format!("patch sandboxclaim {name} --subresource status --type merge --patch '{patch}'"));
    claim
}

#[test]
fn the_pools_template_is_the_default_pod() {
    let namespace = with_pool();
    let mut template = namespace.objects("sandboxtemplates")[0]["spec"]["podTemplate"]["spec"].clone();
    namespace.project.configure("[kubernetes]\nimage = 'registry.example.com/vmtool:latest'");
    let mut pod: Value = serde_json::from_str(&vmtool(&namespace, "kubernetes manifest --json").ok()).unwrap();
    pod["spec"]["containers"][0]["command"].as_array_mut().unwrap().push(json!("--pooled"));
    template["containers"][0].as_object_mut().unwrap().remove("lifecycle").unwrap();
    template["nodeSelector"] = json!({});
    assert_eq!(template, pod["spec"]);
}

#[test]
fn a_session_claims_a_warm_pod() {
    let namespace = with_pool();
    let template = namespace.objects("sandboxtemplates")[0]["spec"]["podTemplate"].to_string();
    let replacements = [
        ("registry.example.com/vmtool:latest", "images.test/vmtool:vmtool"),
        ("--idle-timeout=10m", "--idle-timeout=30s"),
        (r#"--cpus=2","--memory=4G","--disk=10G"#, r#"--cpus=1","--memory=512M","--disk=1G"#),
    ];
    let mut pod: Value =
        serde_json::from_str(&replacements.iter().fold(template, |text, (a, b)| text.replace(a, b))).unwrap();
    (pod["apiVersion"], pod["kind"], pod["metadata"]["name"]) = (json!("v1"), json!("Pod"), json!("warm-pod"));
    create(&namespace, &pod);
    let metadata = json!({"name": "warm", "annotations": {"agents.x-k8s.io/pod-name": "warm-pod"}});
    create(&namespace, &json!({"apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox", "metadata": metadata}));
    namespace.admin("wait pod/warm-pod --for condition=Ready --timeout 600s");
    assert!(namespace.admin("exec warm-pod -- sh -c 'sleep 35; ls ~/.cache/vmtool'").contains("snapshots"));

    namespace.project.write("sent", "sent\n");
    let mut session = serve(&namespace, &[]);
    let claim = answer(&namespace, &json!({"sandbox": {"name": "warm"}}));
    assert!(claim["spec"]["warmPoolRef"]["name"] == "vmtool" && claim["spec"]["lifecycle"]["shutdownTime"].is_string());
    assert_eq!(session.call("info", json!({}))["pod"], "warm-pod");
    session.sh("cp sent made");
    assert_eq!(namespace.objects("sandboxclaims")[0]["spec"]["lifecycle"]["shutdownTime"], Value::Null);
    assert!(vmtool(&namespace, "kubernetes list").ok().contains("running"));
    assert!(vmtool(&namespace, "log --pod warm-pod").ok().contains("cp sent made"));
    assert_eq!((end(&namespace, session), namespace.project.read("made")), (String::new(), "sent\n".into()));
    assert_eq!(namespace.objects("sandboxclaims"), [Value::Null; 0]);
    namespace.wait_for("pods", "the used pod ends by itself", |pods| pods[0]["status"]["phase"] == "Succeeded");
}

#[test]
fn a_claim_that_the_controller_refuses_is_explained_and_deleted() {
    let namespace = with_pool();
    let refusal = json!({"type": "Ready", "status": "False", "reason": "WarmPoolNotFound", "message": "no such pool"});
    std::thread::scope(|scope| {
        scope.spawn(|| answer(&namespace, &json!({"conditions": [refusal]})));
        exec(&namespace, "true").refused("has failed (WarmPoolNotFound: no such pool); check `pool`");
    });
    assert_eq!(namespace.objects("sandboxclaims"), [Value::Null; 0]);
}
