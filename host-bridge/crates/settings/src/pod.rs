//! The settings of a VM that runs in a Kubernetes pod.

use std::collections::BTreeMap;

use vmtool_base::user::User;

use crate::config::{Config, KubernetesConfig, ObjectName, Size};

/// The pod has the value of the network secret `NAME` in the variable that is this prefix and `NAME`.
pub const SECRET_PREFIX: &str = "VMTOOL_SECRET_";
/// The workspace in the pod.
pub(crate) const POD_WORKSPACE: &str = "~/workspace";
// The defaults cannot follow a node, since none has been chosen when the pod is made.
const DEFAULT_CPUS: u8 = 2;
const DEFAULT_MEMORY: Size = Size::from_mib(4 << 10);
const DEFAULT_DISK: Size = Size::from_mib(10 << 10);

/// What the client needs to make a pod.
#[derive(Clone)]
pub struct PodSettings {
    /// It is `None` if neither a flag nor the project names one.
    pub namespace: Option<ObjectName>,
    /// Its `secrets` are only those that the session uses.
    pub config: KubernetesConfig,
    pub cpus: u8,
    pub memory: Size,
    pub disk: Size,
    pub is_emulated: bool,
}

impl PodSettings {
    /// The config's `backend` describes this machine, so only a flag or `emulation` can ask for emulation.
    pub(crate) fn new(config: &Config, flag_asks_for_emulation: bool) -> Self {
        let mut kubernetes = config.kubernetes.clone();
        kubernetes.secrets.retain(|name, _| config.network.secrets.contains_key(name));
        Self {
            namespace: config.namespace.clone(),
            cpus: config.cpus.unwrap_or(DEFAULT_CPUS),
            memory: config.memory.unwrap_or(DEFAULT_MEMORY),
            disk: config.disk.unwrap_or(DEFAULT_DISK),
            is_emulated: flag_asks_for_emulation || kubernetes.emulation,
            config: kubernetes,
        }
    }
}

/// In a pod, gives each of the session's secrets its usual variable, and removes the pod's own variables. Those may hold
/// secrets that this session does not use, which nothing else would keep from the guest.
pub(crate) fn adapt_environment(user: &mut User, config: &Config) {
    if user.pod_name().is_none() {
        return;
    }
    let value_of = |name: &String| Some((name.clone(), user.env.get(&format!("{SECRET_PREFIX}{name}"))?.clone()));
    let secrets: BTreeMap<_, _> = config.network.secrets.keys().filter_map(value_of).collect();
    // With the API server's address, programs in the VM would take themselves for part of the cluster.
    user.env.retain(|name, _| !name.starts_with(SECRET_PREFIX) && !name.starts_with("KUBERNETES_"));
    user.env.extend(secrets);
}
