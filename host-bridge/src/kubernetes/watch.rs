//! Follows one object, for as long as a session needs it.

use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use vmtool_settings::config::ObjectName;

use super::cluster::{ApiError, Cluster, Kind, WATCH_DURATION, version_of};

/// The pause before a watch that has ended or failed is made again.
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// How long after its time a watch is given up, in case its connection has silently broken.
const OVERTIME: Duration = Duration::from_secs(15);

/// What is known of the object.
#[derive(Default)]
pub struct Observed {
    /// Its last state, which is null until it has been seen.
    pub object: Value,
    pub is_gone: bool,
    /// Why the server refuses to tell, if it does.
    pub refusal: Option<String>,
}

/// The watch ends when this is dropped.
pub struct Watch {
    pub observed: watch::Receiver<Observed>,
    _task: AbortOnDropHandle<()>,
}

impl Watch {
    /// Starts from `created` if the object has just been created. Otherwise it need not exist yet.
    pub fn start(cluster: &Cluster, kind: Kind, name: &ObjectName, created: Option<Value>) -> Self {
        let mut version = created.as_ref().map(version_of);
        let (sender, observed) =
            watch::channel(Observed { object: created.unwrap_or_default(), ..Observed::default() });
        let (cluster, name) = (cluster.clone(), name.clone());
        let task = tokio::spawn(async move {
            while !sender.borrow().is_gone {
                let following = follow(&cluster, kind, &name, version.take(), &sender);
                if let Ok(Err(error)) = tokio::time::timeout(WATCH_DURATION + OVERTIME, following).await {
                    tracing::debug!(%error, "a watch has failed");
                    if matches!(error.status, Some(401 | 403)) {
                        sender.send_modify(|observed| observed.refusal = Some(error.to_string()));
                    }
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        });
        Self { observed, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits for news. Once the object has gone, that is for ever.
    pub async fn changed(&mut self) {
        if self.observed.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// Publishes the object's changes until the server ends the watch. Without a `version`, it looks the object up first.
async fn follow(
    cluster: &Cluster,
    kind: Kind,
    name: &ObjectName,
    version: Option<String>,
    sender: &watch::Sender<Observed>,
) -> Result<(), ApiError> {
    let publish = |object, is_gone| sender.send_replace(Observed { object, is_gone, refusal: None });
    let version = match version {
        Some(version) => version,
        None => {
            let (found, version) = cluster.find(kind, name).await?;
            match found {
                Some(object) => drop(publish(object, false)),
                None => sender.send_modify(|observed| observed.is_gone = !observed.object.is_null()),
            }
            version
        }
    };
    let mut events = pin!(cluster.watch(kind, name, &version).await?);
    while let Some(mut event) = events.next().await
        && event["type"] != "ERROR"
    {
        publish(event["object"].take(), event["type"] == "DELETED");
    }
    Ok(())
}
