//! Waits until a new pod runs, and says meanwhile what it is waiting for.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;
use vmtool_base::prompts::Notify;
use vmtool_settings::pod::PodSettings;

use super::Error;
use super::cluster::{Cluster, Kind};
use super::pod::{Pod, name_of};
use super::state::{self, State};
use super::watch::Watch;

/// A state that lasts for less than this is not worth a message.
const PROGRESS_DELAY: Duration = Duration::from_secs(2);
/// The least time between two messages, since the scheduler's reasons keep changing in a busy cluster.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);

/// Waits for the pod of the object that has just been `created`. Also returns the watch on that pod.
pub async fn wait(
    cluster: &Cluster,
    settings: &PodSettings,
    created: Value,
    progress: &Notify,
) -> Result<(Pod, Watch), Error> {
    let (kind, name) = (Kind::created_for(settings), name_of(&created)?);
    let mut waiter = Waiter::new(settings.config.start_timeout, progress);
    let mut watch = Watch::start(cluster, kind, &name, Some(created));
    let claim_state = |watch: &Watch| state_of(watch, &format!("the claim {name}"), state::of_claim);
    while kind == Kind::Claim
        && let Some(waiting) = claim_state(&watch)?
    {
        waiter.pause(waiting, watch.changed()).await?;
    }
    let object = watch.observed.borrow().object.clone();
    let pod = Pod::of(cluster, kind, &object).await?;
    let mut claim = None;
    if kind == Kind::Claim {
        claim = Some(std::mem::replace(&mut watch, Watch::start(cluster, Kind::Pod, &pod.name, None)));
    }
    let of_pod = |object: &Value, is_gone| state::of_pod(object, is_gone, settings.config.autoscaler);
    while let Some(waiting) = state_of(&watch, &format!("the pod {}", pod.name), of_pod)? {
        // A pod that could not be created has no status, so only its claim can tell.
        claim.as_ref().map(claim_state).transpose()?;
        let news = async {
            match &mut claim {
                Some(claim) => tokio::select! { () = claim.changed() => {}, () = watch.changed() => {} },
                None => watch.changed().await,
            }
        };
        waiter.pause(waiting, news).await?;
    }
    Ok((pod, watch))
}

/// Returns what the watched object, which is called `subject`, is waiting for, or `None` if it runs.
fn state_of(watch: &Watch, subject: &str, read: impl Fn(&Value, bool) -> State) -> Result<Option<String>, String> {
    let observed = watch.observed.borrow();
    if let Some(refusal) = &observed.refusal {
        return Err(refusal.clone());
    }
    match read(&observed.object, observed.is_gone) {
        State::Running => Ok(None),
        State::Waiting(what) => Ok(Some(format!("{subject} {what}"))),
        State::Stuck(why) | State::Ended(why) => Err(format!("{subject} {why}")),
    }
}

/// Keeps the time of a start, and reports its progress.
struct Waiter<'a> {
    timeout: Duration,
    deadline: Instant,
    progress: &'a Notify,
    last_report: String,
    next_report: Instant,
}

impl<'a> Waiter<'a> {
    fn new(timeout: Duration, progress: &'a Notify) -> Self {
        let now = Instant::now();
        Self {
            timeout,
            deadline: now + timeout,
            progress,
            last_report: String::new(),
            next_report: now + PROGRESS_DELAY,
        }
    }

    /// Waits until there is `news`, or until it is time to report `waiting`.
    async fn pause(&mut self, waiting: String, news: impl Future<Output = ()>) -> Result<(), String> {
        tokio::select! {
            () = news => {}
            () = tokio::time::sleep_until(self.next_report), if waiting != self.last_report => {
                (self.progress)(&waiting);
                self.last_report = waiting;
                self.next_report = Instant::now() + PROGRESS_INTERVAL;
            }
            () = tokio::time::sleep_until(self.deadline) => {
                let timeout = humantime::format_duration(self.timeout);
                return Err(format!(
                    "after {timeout}, {waiting}; raise `start-timeout` in [kubernetes], or look for the cause in 'kubectl get events'"
                ));
            }
        }
        Ok(())
    }
}
