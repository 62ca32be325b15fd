//! Builds the object that vmtool creates for a session: a pod, or with a pool a claim.

use std::path::Path;
use std::time::SystemTime;

use serde_json::{Value, json};
use vmtool_base::helper::REMOTE_ROLE;
use vmtool_base::stored;
use vmtool_base::user::POD_VARIABLE;
use vmtool_settings::config::{ObjectName, SecretKey};
use vmtool_settings::pod::{PodSettings, SECRET_PREFIX};
use vmtool_settings::{BaseSettings, ForkName};

use super::{Error, template};

/// The name of the container that holds vmtool.
pub const CONTAINER: &str = "vmtool";
/// What a link runs in that container.
pub const LINK_COMMAND: [&str; 2] = ["vmtool", REMOTE_ROLE];
/// The label that marks the objects which a client has created, with the value `vmtool`.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// The label that holds [`Origin::label`], and the annotation that holds the workspace's path.
pub const WORKSPACE: &str = "vmtool/workspace";
/// The annotation that holds `USER@HOST` of the client.
pub const CLIENT: &str = "vmtool/client";
/// The annotation that holds how long the client waits for the start.
pub const START_TIMEOUT: &str = "vmtool/start-timeout";

const HOME: &str = "/home/vmtool";
const USER_ID: u32 = 1000;
/// The memory for vmtool's own processes, besides the VM's.
const MEMORY_OVERHEAD_MIB: u64 = 512;
/// The space for the workspace and its journal, besides the VM's disk.
const STORAGE_OVERHEAD_MIB: u64 = 2048;
/// How long a claim whose pod has ended is kept, so that its client can read why.
const CLAIM_RETENTION_SECONDS: u32 = 60;

/// Whose work a pod does.
pub struct Origin<'a> {
    pub settings: &'a BaseSettings,
    pub workspace: &'a Path,
    pub fork: Option<&'a ForkName>,
}

impl Origin<'_> {
    fn client(&self) -> String {
        format!("{}@{}", self.settings.user().name, rustix::system::uname().nodename().to_string_lossy())
    }

    /// Returns the value by which commands find the pods of this user, machine, workspace and fork.
    pub fn label(&self) -> String {
        let key = json!([self.client(), self.workspace.to_string_lossy(), self.fork]).to_string();
        stored::sha256_hex(key.as_bytes())[..32].to_owned()
    }
}

/// Returns a name that no other object has.
pub fn new_name() -> Result<ObjectName, Error> {
    let mut random = [0; 6];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    Ok(format!("vmtool-{}", vmtool_base::text::hex(random)).parse()?)
}

/// Returns the object to create.
pub fn build(name: &ObjectName, settings: &PodSettings, origin: &Origin<'_>) -> Result<Value, Error> {
    let config = &settings.config;
    let mut object = match &config.pool {
        Some(pool) => claim(pool, settings),
        None => pod(settings),
    };
    if config.pool.is_none() {
        if let Some(file) = &config.pod_template {
            template::merge(&mut object, template::read(file, origin.settings)?);
        }
        let containers = object["spec"]["containers"].as_array();
        if !containers
            .into_iter()
            .flatten()
            .any(|container| container["name"] == CONTAINER && container["image"].is_string())
        {
            let file = origin.settings.user().config_file();
            return Err(format!(
                "the pod needs an image that holds vmtool; build one with deploy/kubernetes/build-image, and set `image` under [kubernetes] in {}",
                file.display()
            )
            .into());
        }
    }
    let metadata = json!({
        "name": name,
        "namespace": settings.namespace,
        "labels": {"app.kubernetes.io/name": "vmtool", MANAGED_BY: "vmtool", WORKSPACE: origin.label()},
        "annotations": {
            CLIENT: origin.client(),
            WORKSPACE: origin.workspace.to_string_lossy(),
            START_TIMEOUT: humantime::format_duration(config.start_timeout).to_string(),
        },
    });
    template::merge(&mut object, json!({"metadata": metadata}));
    Ok(object)
}

fn pod(settings: &PodSettings) -> Value {
    let config = &settings.config;
    let mut env = vec![
        json!({"name": "HOME", "value": HOME}),
        json!({"name": "USER", "value": "vmtool"}),
        json!({"name": POD_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}),
    ];
    env.extend(config.secrets.iter().map(|(name, SecretKey { secret, key })| {
        json!({"name": format!("{SECRET_PREFIX}{name}"), "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
    }));
    let idle_timeout = format!("--idle-timeout={}", humantime::format_duration(config.idle_timeout));
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        // The autoscaler would otherwise end a session in order to remove a node.
        "metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}},
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "nodeSelector": config.node_selector,
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": USER_ID,
                "runAsGroup": USER_ID,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [{
                "name": CONTAINER,
                "image": config.image,
                "command": ["vmtool", "kubernetes", "entrypoint", idle_timeout],
                "env": env,
                "resources": resources(settings),
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "readOnlyRootFilesystem": true,
                    "capabilities": {"drop": ["ALL"]},
                },
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": [{"name": "home", "mountPath": HOME}, {"name": "tmp", "mountPath": "/tmp"}],
            }],
            "volumes": [{"name": "home", "emptyDir": {}}, {"name": "tmp", "emptyDir": {}}],
        },
    })
}

/// The VM itself bounds its use of processors. Storage has no limit, because reaching one would evict the pod with its work.
fn resources(settings: &PodSettings) -> Value {
    let config = &settings.config;
    let memory = format!("{}Mi", (settings.memory.bytes() >> 20) + MEMORY_OVERHEAD_MIB);
    let storage = format!("{}Mi", (settings.disk.bytes() >> 20) + STORAGE_OVERHEAD_MIB);
    let mut resources = json!({
        "requests": {"cpu": settings.cpus.to_string(), "memory": memory, "ephemeral-storage": storage},
        "limits": {"memory": memory},
    });
    if !settings.is_emulated {
        let device = json!({&config.kvm_resource: "1"});
        template::merge(&mut resources, json!({"requests": device, "limits": device}));
    }
    template::merge(&mut resources, json!({"requests": config.requests, "limits": config.limits}));
    resources
}

/// A pool's pod waits for its first client for ever, so the claim expires unless its client arrives and lifts the time.
fn claim(pool: &ObjectName, settings: &PodSettings) -> Value {
    let expiry = SystemTime::now() + settings.config.start_timeout + settings.config.idle_timeout;
    json!({
        "apiVersion": "extensions.agents.x-k8s.io/v1beta1",
        "kind": "SandboxClaim",
        "spec": {
            "warmPoolRef": {"name": pool},
            "lifecycle": {
                "shutdownPolicy": "Delete",
                "shutdownTime": humantime::format_rfc3339_seconds(expiry).to_string(),
                "ttlSecondsAfterFinished": CLAIM_RETENTION_SECONDS,
            },
        },
    })
}

/// Returns the patch that lifts a claim's expiry.
pub fn without_expiry() -> Value {
    json!({"spec": {"lifecycle": {"shutdownTime": null}}})
}
