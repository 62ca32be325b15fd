//! A pod that runs, to which links can be opened.

use serde_json::Value;
use vmtool_settings::RemoteSettings;
use vmtool_settings::config::ObjectName;

use super::cluster::{Cluster, Kind};
use super::{Error, exec};
use crate::remote::{Link, Task};

/// The annotation by which older releases of agent-sandbox name a pod whose name differs from its sandbox's.
const POD_NAME: &str = "agents.x-k8s.io/pod-name";

/// One running pod.
pub struct Pod {
    pub cluster: Cluster,
    pub name: ObjectName,
    /// The uid of the object that the client has created, which is the pod or its claim.
    pub uid: String,
}

impl Pod {
    /// Returns the pod of a pod's object, or of a claim that has been answered.
    pub(super) async fn of(cluster: &Cluster, kind: Kind, object: &Value) -> Result<Self, Error> {
        let mut name = name_of(object)?;
        if kind == Kind::Claim {
            name = object["status"]["sandbox"]["name"].as_str().unwrap_or_default().parse()?;
            let sandbox = cluster.find(Kind::Sandbox, &name).await?.0.unwrap_or_default();
            if let Some(other) = sandbox["metadata"]["annotations"][POD_NAME].as_str().filter(|name| !name.is_empty()) {
                name = other.parse()?;
            }
        }
        Ok(Self { cluster: cluster.clone(), name, uid: uid_of(object) })
    }

    pub async fn open(&self, remote: &RemoteSettings, task: Task) -> Result<Link, Error> {
        Ok(Link::open(exec::connect(&self.cluster, &self.name).await?, remote, task).await?)
    }
}

pub(super) fn name_of(object: &Value) -> Result<ObjectName, String> {
    object["metadata"]["name"].as_str().unwrap_or_default().parse()
}

pub(super) fn uid_of(object: &Value) -> String {
    object["metadata"]["uid"].as_str().unwrap_or_default().to_owned()
}
