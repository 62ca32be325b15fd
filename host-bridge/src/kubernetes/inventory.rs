//! The pods or claims that clients have created in a namespace.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::Value;
use vmtool_base::user::User;
use vmtool_settings::config::ObjectName;
use vmtool_settings::pod::PodSettings;
use vmtool_trace::OrTrace;

use super::Error;
use super::cluster::{Cluster, Kind};
use super::manifest::{CLIENT, MANAGED_BY, Origin, START_TIMEOUT, WORKSPACE};
use super::pod::{Pod, name_of, uid_of};
use super::state::{self, State};
use crate::transfer;

/// How long after its client has given up a start counts as abandoned. It allows for clocks that differ.
const ABANDONMENT_MARGIN: Duration = Duration::from_secs(5);

/// One pod or claim, as `vmtool kubernetes list --json` prints it. Programs read this, so fields may only be added.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub name: ObjectName,
    /// `pod` or `claim`.
    pub kind: &'static str,
    /// `starting`, `running`, `abandoned`, `ended` or `deleting`.
    pub state: &'static str,
    /// Why it does not run.
    pub reason: Option<String>,
    pub created: String,
    pub client: String,
    pub workspace: String,
    #[serde(skip)]
    object: Value,
}

impl Entry {
    fn new(kind: Kind, object: Value) -> Result<Self, String> {
        let metadata = &object["metadata"];
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let created = text(&metadata["creationTimestamp"]);
        let start_timeout = humantime::parse_duration(&text(&metadata["annotations"][START_TIMEOUT])).ok();
        let age = humantime::parse_rfc3339(&created).ok().and_then(|time| SystemTime::now().duration_since(time).ok());
        let is_overdue =
            age.zip(start_timeout).is_some_and(|(age, timeout)| age.saturating_sub(timeout) > ABANDONMENT_MARGIN);
        let state =
            if kind == Kind::Claim { state::of_claim(&object, false) } else { state::of_pod(&object, false, false) };
        let (state, reason) = match state {
            _ if state::is_being_deleted(&object) => ("deleting", None),
            State::Running => ("running", None),
            State::Ended(why) => ("ended", Some(why)),
            State::Waiting(why) | State::Stuck(why) => (if is_overdue { "abandoned" } else { "starting" }, Some(why)),
        };
        let (client, workspace) = (text(&metadata["annotations"][CLIENT]), text(&metadata["annotations"][WORKSPACE]));
        Ok(Self { name: name_of(&object)?, kind: kind.noun(), state, reason, created, client, workspace, object })
    }

    /// Whether no client can have a use for it any more.
    pub fn is_left_over(&self) -> bool {
        matches!(self.state, "ended" | "abandoned")
    }

    pub async fn remove(&self, cluster: &Cluster, settings: &PodSettings, user: &User) -> Result<(), Error> {
        remove(cluster, Kind::created_for(settings), &self.object, user).await
    }
}

/// Lists the namespace's pods, or with a pool its claims. `origin` limits that to one workspace's.
pub async fn list(cluster: &Cluster, settings: &PodSettings, origin: Option<&Origin<'_>>) -> Result<Vec<Entry>, Error> {
    let kind = Kind::created_for(settings);
    let of_origin = origin.map(|origin| format!(",{WORKSPACE}={}", origin.label())).unwrap_or_default();
    let objects = cluster.list(kind, &format!("{MANAGED_BY}=vmtool{of_origin}")).await?;
    let mut entries = objects.into_iter().map(|object| Entry::new(kind, object)).collect::<Result<Vec<_>, _>>()?;
    entries.sort_by(|a, b| a.created.cmp(&b.created));
    Ok(entries)
}

/// Finds the running pod that is called `name`, or whose claim is. Without a name, it finds the only one of `origin`.
pub async fn find_running(
    cluster: &Cluster,
    settings: &PodSettings,
    origin: &Origin<'_>,
    name: Option<&ObjectName>,
) -> Result<Pod, Error> {
    let kind = Kind::created_for(settings);
    let mut entries = list(cluster, settings, Some(origin).filter(|_| name.is_none())).await?;
    entries.retain(|entry| entry.state == "running");
    if let Some(name) = name {
        let is_named =
            |entry: &Entry| entry.name == *name || entry.object["status"]["sandbox"]["name"] == name.to_string();
        if kind == Kind::Claim && !entries.iter().any(is_named) {
            // Only its sandbox knows the name of a pod that an older controller has made.
            for entry in &entries {
                let pod = Pod::of(cluster, kind, &entry.object).await?;
                if pod.name == *name {
                    return Ok(pod);
                }
            }
        }
        entries.retain(is_named);
    }
    let namespace = &cluster.namespace;
    match (&entries[..], name) {
        ([only], _) => Pod::of(cluster, kind, &only.object).await,
        ([], Some(name)) => Err(format!("no pod {name} runs in the namespace {namespace}; 'vmtool kubernetes list' shows those that do").into()),
        ([], None) => Err(format!(
            "no pod of {} runs in the namespace {namespace}; a pod lasts only as long as its session, or name another with --pod",
            origin.workspace.display()
        )
        .into()),
        (several, _) => {
            let names: Vec<_> = several.iter().map(|entry| entry.name.to_string()).collect();
            Err(format!("this workspace has several pods; choose one with --pod: {}", names.join(", ")).into())
        }
    }
}

/// Deletes a pod or a claim, and this machine's records of its transfers.
pub(super) async fn remove(cluster: &Cluster, kind: Kind, object: &Value, user: &User) -> Result<(), Error> {
    cluster.delete(kind, &name_of(object)?).await?;
    transfer::forget_pod(user, &uid_of(object)).ok_or_trace("remove the pod's transfer records");
    Ok(())
}
