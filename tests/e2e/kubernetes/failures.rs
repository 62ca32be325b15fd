//! Pods that cannot be made, or cannot start. The start timeout is long, so an error that does not name it is prompt.

use vmtool_tests::{Namespace, run};

use super::{exec, new_namespace, vmtool};

/// Checks that a command fails with all of `words`, leaves no pod, and has not run on this machine instead.
#[track_caller]
fn assert_refused(namespace: &Namespace, words: &[&str]) {
    let outcome = exec(namespace, "touch ran");
    assert!(
        outcome.code == Some(125) && words.iter().all(|word| outcome.stderr.contains(word)),
        "{words:?}: {outcome:?}"
    );
    assert_eq!(namespace.project.host("ls"), "");
    namespace.assert_nothing_left();
}

#[test]
fn a_pod_that_fits_on_no_node() {
    let namespace = new_namespace();
    for (config, reason) in [
        ("node-selector.absent = 'true'", "didn't match Pod's node affinity/selector"),
        ("kvm-resource = 'example.test/kvm'", "Insufficient example.test/kvm"),
        ("resources.requests.cpu = 99", "Insufficient cpu"),
    ] {
        namespace.configure(config);
        assert_refused(&namespace, &["fits on no node", reason, "`node-selector`"]);
    }
    namespace.configure("node-selector.absent = 'true'\nautoscaler = true\nstart-timeout = '8s'");
    assert_refused(
        &namespace,
        &["vmtool: the pod vmtool-", "is waiting for room", "after 8s", "raise `start-timeout`"],
    );
}

#[test]
fn an_image_that_cannot_be_pulled() {
    let namespace = new_namespace();
    namespace.configure("image = 'images.test/absent:1'");
    assert_refused(&namespace, &["cannot get its image", "images.test/absent:1", "check `image`"]);
}

#[test]
fn a_secret_that_does_not_exist() {
    let namespace = new_namespace();
    namespace.configure("secrets.API = 'absent/key'\n[secrets.API]\nhosts = ['api.test']");
    assert_refused(&namespace, &["secret \"absent\" not found", "check [kubernetes.secrets]"]);
}

#[test]
fn a_pod_without_the_device_is_not_emulated_unless_that_is_asked_for() {
    let namespace = new_namespace();
    let none = "{ devices.kubevirt.io/kvm: null }";
    let template =
        format!("spec: {{ containers: [{{ name: vmtool, resources: {{ requests: {none}, limits: {none} }} }}] }}");
    namespace.configure(&namespace.template(&template));
    assert_refused(&namespace, &["the pod cannot use /dev/kvm", "`kvm-resource`"]);
    // The tests' image has no QEMU.
    namespace.configure("emulation = true\nkvm-resource = 'example.test/kvm'");
    assert_refused(&namespace, &["the qemu machine cannot run"]);
}

#[test]
fn a_pod_that_the_cluster_does_not_admit() {
    let namespace = new_namespace();
    namespace.configure(&namespace.template("spec: { hostNetwork: true }"));
    assert_refused(&namespace, &["violates PodSecurity \"restricted", "`pod-template`"]);
    namespace.configure(&namespace.template("spec: { tolerashions: [] }"));
    assert_refused(&namespace, &["unknown field \"spec.tolerashions\""]);

    namespace.configure("");
    namespace.admin("create quota small --hard requests.memory=100Mi");
    namespace.wait_for("resourcequotas", "the quota counts", |quotas| quotas[0]["status"]["used"].is_object());
    assert_refused(&namespace, &["exceeded quota: small", "run fewer sandboxes"]);
}

#[test]
fn each_right_of_the_role_is_needed() {
    let namespace = new_namespace();
    let grant = |verbs: &str, exec: &str| {
        let rules = format!(
            "[{{apiGroups: [''], resources: [pods], verbs: [{verbs}]}}, {{apiGroups: [''], resources: [pods/exec], verbs: [{exec}]}}]"
        );
        namespace.admin(&format!("patch role vmtool-client --type merge --patch \"rules: {rules}\""));
    };
    grant("list, watch, delete", "get");
    assert_refused(&namespace, &["cannot create resource \"pods\"", "rbac.yaml"]);
    grant("create, list, delete", "get");
    assert_refused(&namespace, &["cannot watch resource \"pods\"", "rbac.yaml"]);
    grant("create, watch, delete", "create");
    assert_refused(&namespace, &["cannot get resource \"pods/exec\"", "rbac.yaml"]);
    vmtool(&namespace, "kubernetes list").refused("cannot list resource \"pods\"");
    grant("create, list, watch", "get");
    namespace.configure("node-selector.absent = 'true'");
    exec(&namespace, "true").refused("cannot delete resource \"pods\"");
}

#[test]
fn a_login_is_made_by_a_plugin_that_no_guest_controls() {
    let mut namespace = new_namespace();
    let project = &mut namespace.project;
    project.host(
        r#"token=$(sed -n 's/.*token: \([^ ]*\).*/\1/p' ~/.kube/config); mkdir bin ~/bin
        echo "{\"kind\": \"ExecCredential\", \"status\": {\"token\": \"$token\"}}" > ~/credential
        printf '#!/bin/sh\necho "$PWD $PATH" > ~/plugin-saw; cat ~/credential' > ~/bin/log-in
        printf '#!/bin/sh\ntouch ~/planted-ran' > bin/log-in; chmod +x bin/* ~/bin/*
        sed 's/token: [^ ]*/token: expired/' ~/.kube/config > ~/expired
        sed -i 's,token: [^ ]*,exec: { apiVersion: client.authentication.k8s.io/v1\, command: log-in },' ~/.kube/config"#,
    );
    let safe_path = format!("{}/bin:/usr/bin", project.env["HOME"]);
    let mut list = project.vmtool(&["kubernetes", "list"]);
    run(list.env("PATH", format!("{}/bin:{safe_path}", project.workspace.display()))).ok();
    assert_eq!(project.host("test ! -e ~/planted-ran; cat ~/plugin-saw"), format!("/ {safe_path}\n"));
    run(list.env("KUBECONFIG", project.outside("home/expired"))).refused("log in to the cluster again");
}
