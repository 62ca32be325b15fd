//! A namespace of the test cluster, which `tests/kubernetes/cluster` runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::{Project, Relay, setting, wait_until};

/// The pods' image, as the node has it.
const IMAGE: &str = "images.test/vmtool:vmtool";

/// A namespace that enforces the restricted Pod Security level. Its project has only the rights of `deploy/kubernetes`.
pub struct Namespace {
    /// The user who runs the client.
    pub project: Project,
    /// The value for `--kubernetes`.
    pub name: String,
}

impl Namespace {
    /// Adds a namespace, and gives `project` a kubeconfig for it. `role` is empty, or `pool-` for a pool's client.
    pub fn with_role(project: Project, role: &str) -> Self {
        let name = project.host("echo test-$$-$RANDOM").trim().to_owned();
        let (cluster, source) = (setting("VMTOOL_TEST_CLUSTER"), setting("VMTOOL_TEST_SOURCE"));
        let add = format!("VMTOOL_TEST_CLUSTER={cluster} {source}/tests/kubernetes/add-namespace {name} {role}");
        project.write(project.outside("home/.kube/config"), project.host(&add));
        let namespace = Self { project, name };
        namespace.configure("");
        namespace
    }

    /// Like [`Self::with_role`], for a client that creates pods.
    pub fn new(project: Project) -> Self {
        Self::with_role(project, "")
    }

    /// Writes a config with a small VM, in which `lines` continue the `[kubernetes]` table.
    pub fn configure(&self, lines: &str) {
        let image = if lines.starts_with("image") { String::new() } else { format!("image = {IMAGE:?}") };
        self.project.configure(&format!("cpus = 1\nmemory = '512M'\ndisk = '1G'\n[kubernetes]\n{image}\n{lines}"));
    }

    /// Writes a pod template, and returns the line of the config that names it.
    pub fn template(&self, yaml: &str) -> String {
        self.project.write(self.project.outside("home/pod.yaml"), yaml);
        "pod-template = '~/pod.yaml'\n".to_owned()
    }

    /// Puts a relay between the client and the API server.
    pub fn add_relay(&self) -> Arc<Relay> {
        let file = self.project.outside("home/.kube/config");
        let config = self.project.read(&file);
        let server = config.split_once("https://").unwrap().1.split_once('"').unwrap().0;
        let (relay, port) = Relay::start(server.parse().unwrap());
        self.project.write(file, config.replace(server, &format!("127.0.0.1:{port}")));
        relay
    }

    /// Returns the shell command that runs kubectl in this namespace with all rights.
    pub fn kubectl(&self) -> String {
        format!("kubectl --kubeconfig {}/admin.yaml --namespace {}", setting("VMTOOL_TEST_CLUSTER"), self.name)
    }

    /// Runs that command with `arguments`, which the shell reads, and returns its output.
    #[track_caller]
    pub fn admin(&self, arguments: &str) -> String {
        self.project.host(&format!("{} {arguments}", self.kubectl()))
    }

    /// Returns the namespace's objects of one kind.
    pub fn objects(&self, kind: &str) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.admin(&format!("get {kind} -o json"))).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    /// Waits until the objects of one kind are as `holds` wants them, and returns them.
    #[track_caller]
    pub fn wait_for(&self, kind: &str, what: &str, holds: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let mut objects = Vec::new();
        wait_until(what, 600, || {
            objects = self.objects(kind);
            holds(&objects) || {
                // Each kubectl takes processor time from the node.
                std::thread::sleep(std::time::Duration::from_secs(1));
                false
            }
        });
        objects
    }

    /// Checks that the client has deleted every pod, and left no record of its transfers. Waits until the pods have gone.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        for pod in self.objects("pods") {
            assert!(pod["metadata"]["deletionTimestamp"].is_string(), "{pod}");
        }
        assert_eq!(self.project.host("find ~ -path '*/vmtool/transfers/pods/*'"), "");
        self.wait_for("pods", "the pods have gone", <[_]>::is_empty);
    }

    /// Counts the client's requests in the API server's audit log, by verb and resource, such as `get pods/exec`.
    pub fn requests(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for line in self.project.read(format!("{}/audit.jsonl", setting("VMTOOL_TEST_CLUSTER"))).lines() {
            let event: Value = serde_json::from_str(line).unwrap();
            if event["user"]["username"].as_str().unwrap().contains(&format!(":{}:", self.name)) {
                let parts = ["resource", "subresource"].map(|field| event["objectRef"][field].as_str());
                let resource = parts.into_iter().flatten().collect::<Vec<_>>().join("/");
                *counts.entry(format!("{} {resource}", event["verb"].as_str().unwrap())).or_default() += 1;
            }
        }
        counts
    }
}

impl Drop for Namespace {
    /// The pods of a test that has failed would keep the node's devices from the next.
    fn drop(&mut self) {
        self.project.command("sh").args(["-c", &format!("{} delete pods --all --now", self.kubectl())]).output().ok();
    }
}
