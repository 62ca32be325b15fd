//! What `--kubernetes` does that needs no cluster.

use serde_json::{Value, json};
use vmtool_tests::{Project, run, setting};

fn with_table(lines: &str) -> Project {
    let project = Project::default();
    project.configure(&format!("[kubernetes]\nimage = 'images.test/vmtool:1'\n{lines}"));
    project
}

fn manifest(project: &Project, flags: &str) -> Value {
    serde_json::from_str(&project.run_vmtool(&format!("kubernetes manifest --json {flags}")).ok()).unwrap()
}

#[test]
fn the_pods_requests_follow_the_vm() {
    let project = with_table("kvm-resource = 'example.test/kvm'\nresources.limits.cpu = 4");
    let pod = manifest(&project, "--kubernetes agents --cpus 3 --memory 2G --disk 5G");
    assert_eq!(pod["metadata"]["namespace"], "agents");
    assert_eq!(
        pod["spec"]["containers"][0]["resources"],
        json!({
            "requests": {"cpu": "3", "memory": "2560Mi", "ephemeral-storage": "7168Mi", "example.test/kvm": "1"},
            "limits": {"cpu": "4", "memory": "2560Mi", "example.test/kvm": "1"},
        })
    );
    assert!(!manifest(&project, "--backend qemu").to_string().contains("example.test/kvm"));
    assert!(project.run_vmtool("kubernetes manifest").ok().contains("\nkind: Pod\n"));
}

#[test]
fn a_pod_gets_only_the_secrets_that_its_session_uses() {
    let mut project = with_table("secrets = { USED = 'tokens/a', UNUSED = 'tokens/b' }");
    project.env.insert("USED".into(), "the-local-value".into());
    let pod = manifest(&project, "--secret USED=api.test");
    let reference =
        json!({"name": "VMTOOL_SECRET_USED", "valueFrom": {"secretKeyRef": {"name": "tokens", "key": "a"}}});
    assert!(pod["spec"]["containers"][0]["env"].as_array().unwrap().contains(&reference));
    assert!(!pod.to_string().contains("UNUSED") && !pod.to_string().contains("the-local-value"));
}

#[test]
fn a_template_is_merged_into_the_pod() {
    let project = with_table("pod-template = '~/pod.yaml'\nnode-selector = { 'example.test/pool' = 'kvm' }");
    let template = "kind: Pod\nmetadata: { name: mine, labels: { team: a } }\nspec:\n  securityContext: { runAsUser: null }\n  \
        containers:\n    - name: vmtool\n      volumeMounts: [{ name: tmp, mountPath: /var/tmp }]\n    - name: other\n";
    for saved in [template.to_owned(), format!("\u{feff}---\n{}", template.replace('\n', "\r\n"))] {
        project.write(project.outside("home/pod.yaml"), saved);
        let pod = manifest(&project, "");
        let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
        assert!(
            metadata["labels"]["team"] == "a" && metadata["name"].as_str().unwrap().starts_with("vmtool-"),
            "{pod}"
        );
        assert!(spec["securityContext"].get("runAsUser").is_none() && spec["securityContext"]["runAsNonRoot"] == true);
        assert_eq!(spec["nodeSelector"], json!({"example.test/pool": "kvm"}));
        assert_eq!(spec["containers"][0]["volumeMounts"].as_array().unwrap().len(), 3);
        assert_eq!(spec["containers"][1], json!({"name": "other"}));
    }
    for (saved, cause) in [("tolerations: []", "write it as one Pod"), ("spec: [", "line 1"), ("", "pod.yaml")] {
        project.write(project.outside("home/pod.yaml"), saved);
        project.run_vmtool("kubernetes manifest").refused(cause);
    }
}

#[test]
fn bad_settings_name_their_cure() {
    Project::default().run_vmtool("exec --kubernetes agents true").refused("set `image` under [kubernetes]");
    for (line, cause) in [
        ("namespace = 'a'", "the valid keys are context,"),
        ("secrets.API = 'the-value-itself'", "written \"SECRET/KEY\""),
        ("node-selector.example.test = 'a'", "a name that has a dot"),
        ("idle-timeout = '1s'", "from 10s to a year"),
    ] {
        with_table(line).run_vmtool("kubernetes manifest").refused(cause);
    }
    let project = with_table("");
    project.run_vmtool("exec --kubernetes ../a true").refused("lower-case letters");
    project.run_vmtool("exec --kubernetes a --keep disk true").refused("--keep");
    project.run_vmtool("exec --kubernetes a true").refused("there is no kubeconfig");
}

#[test]
fn nothing_that_a_guest_can_write_decides_about_a_cluster() {
    let project = with_table("");
    project.write("kubeconfig", "");
    let mut command = project.vmtool(&["exec", "--kubernetes", "a", "true"]);
    run(command.env("KUBECONFIG", "kubeconfig")).refused("is within the VM's reach");
    project.configure(&format!("[kubernetes]\npod-template = '{}/pod.yaml'", project.workspace.display()));
    project.run_vmtool("kubernetes manifest").refused("a VM could change it");
    project.write(".vmtool.toml", "[kubernetes]\nimage = 'other'");
    project.run_vmtool("exec --kubernetes a true").refused("cannot choose");
}

#[test]
fn a_projects_namespace_applies_unless_a_flag_names_another_machine() {
    let project = with_table("");
    project.configure(&format!("[kubernetes]\nimage = 'a'\n[projects.{:?}]\nkubernetes = 'agents'", project.workspace));
    assert_eq!(manifest(&project, "")["metadata"]["namespace"], "agents");
    project.run_vmtool("tool ls").refused("there is no kubeconfig");
    project.run_vmtool("tool ls --remote false").refused("'false' did not reach vmtool");
    assert!(project.run_vmtool("status").ok().contains("sessions run in Kubernetes pods"));
}

/// Runs its other arguments under a seccomp filter that refuses the system call whose number is the first, as a
/// container's profile may.
const REFUSE_CALL: &str = r#"
import ctypes, os, struct, sys
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN, NO_SUCH_CALL, ALLOW = 0x20, 0x15, 0x06, 0x50026, 0x7FFF0000
steps = [(LOAD_NUMBER, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, int(sys.argv[1])), (RETURN, 0, 0, NO_SUCH_CALL), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
SET_NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2
prctl = ctypes.CDLL(None).prctl
assert prctl(SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert prctl(SET_SECCOMP, FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[2], sys.argv[2:])
"#;

#[test]
fn status_names_the_confinement_that_a_containers_profile_refuses() {
    let project = Project::default();
    for (system_call, layer, code) in [("317", "seccomp", 1), ("444", "landlock", 0)] {
        let status =
            run(project.command("python3").args(["-c", REFUSE_CALL, system_call, &setting("VMTOOL_BIN"), "status"]));
        assert!(status.code == Some(code) && status.stdout.contains(&format!("{layer} (NOT active)")), "{status:?}");
    }
}
