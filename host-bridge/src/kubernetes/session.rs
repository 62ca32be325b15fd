//! The life of a session's pod: it is created, gets the workspace, runs the task, gives its changes back, and is deleted.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use vmtool_base::prompts::Notify;
use vmtool_base::{shutdown, text};
use vmtool_settings::config::ObjectName;
use vmtool_settings::pod::PodSettings;
use vmtool_settings::{Options, RemoteSettings, Settings};
use vmtool_trace::OrTrace;

use super::cluster::{Cluster, Kind};
use super::janitor::Janitor;
use super::manifest::{self, Origin};
use super::state::{self, State};
use super::watch::{Observed, Watch};
use super::workspace::PodWorkspace;
use super::{Error, Pod, inventory, start};
use crate::remote::{Link, LinkError, Task};
use crate::transfer::archive;

/// How long to wait for the pod's status to explain a lost link. The node reports that later than the link breaks.
const EXPLANATION_TIMEOUT: Duration = Duration::from_secs(15);
/// For how long the last download is tried again, as the API server may be restarting, and the pause between the attempts.
const RETRY_PERIOD: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// A transfer that takes longer is announced.
const QUIET_TRANSFER_TIME: Duration = Duration::from_secs(2);

/// One task in a pod of its own.
pub struct PodSession<'a> {
    pub remote: &'a RemoteSettings,
    pub settings: &'a PodSettings,
    /// The options for downloads.
    pub options: Options,
    /// The settings of the workspace to upload. Without them, the pod's workspace starts empty and is not downloaded.
    pub local: Option<Arc<Settings>>,
    /// Told about the start, if the client is a program. Without it, `notify` is told about the start and the download.
    pub progress: Option<Notify>,
    /// Told what the user must know after the task has ended.
    pub notify: Notify,
    /// Cancelled if the client goes away. That ends a start, while a task sees it for itself.
    pub abandoned: CancellationToken,
}

/// What became of a task.
struct Outcome<T> {
    result: Result<T, Error>,
    /// Set if the pod has changes that could not be downloaded, and may still run.
    keeps_pod: bool,
}

impl<T> Outcome<T> {
    fn failed(error: Error) -> Self {
        Self { result: Err(error), keeps_pod: false }
    }
}

impl PodSession<'_> {
    /// Has `work` relay a link that runs `task` in a new pod.
    pub async fn run<T>(&self, task: Task, work: impl AsyncFnOnce(Link) -> Result<T, Error>) -> Result<T, Error> {
        let base = self.remote.local();
        let workspace = self.remote.local_workspace().ok_or("a pod needs a workspace on this machine")?;
        let (kind, name) = (Kind::created_for(self.settings), manifest::new_name()?);
        let object =
            manifest::build(&name, self.settings, &Origin { settings: base, workspace, fork: self.options.fork() })?;
        let cluster = Cluster::connect(base, self.settings).await?;
        archive::notices(base.user(), workspace).iter().for_each(|notice| self.start_progress()(notice));

        let mut janitor = Janitor::start(base.user(), &cluster, kind, &name, self.options.clone())?;
        let created = cluster.create(kind, &object).await?;
        // Until here a signal ends this process at once, and the janitor deletes whatever has been created.
        let _deferral = shutdown::defer_signals()?;
        let outcome = match self
            .unless_stopped(start::wait(&cluster, self.settings, created.clone(), self.start_progress()))
            .await
        {
            Ok((pod, watch)) => self.use_pod(&name, &pod, &watch, &mut janitor, task, work).await,
            Err(error) => Outcome::failed(error),
        };
        if !outcome.keeps_pod
            && let Err(error) = inventory::remove(&cluster, kind, &created, base.user()).await
        {
            (self.notify)(&format!("{error}. It ends by itself, and 'vmtool kubernetes prune' then removes it"));
        }
        outcome.result
    }

    fn start_progress(&self) -> &Notify {
        self.progress.as_ref().unwrap_or(&self.notify)
    }

    /// Tells a person how the download is going. A program's connection has closed by then.
    fn report_download(&self, message: &str) {
        if self.progress.is_none() {
            (self.notify)(message);
        }
    }

    /// `name` is that of the object which was created for the pod.
    async fn use_pod<T>(
        &self,
        name: &ObjectName,
        pod: &Pod,
        watch: &Watch,
        janitor: &mut Janitor,
        task: Task,
        work: impl AsyncFnOnce(Link) -> Result<T, Error>,
    ) -> Outcome<T> {
        let mut workspace = self.local.clone().map(|local| PodWorkspace::new(pod, self.remote, local));
        let link = match self.unless_stopped(self.prepare(name, pod, watch, workspace.as_ref(), task)).await {
            Ok(link) => link,
            Err(error) => return Outcome::failed(error),
        };
        workspace.take_if(|_| !self.settings.config.download || self.remote.local().read_only());
        if workspace.is_some() {
            janitor.expect_changes();
        }

        let (session, end) = (link.handle(), CancellationToken::new());
        let run_task = async {
            let _ends_downloads = end.clone().drop_guard();
            // A pod that is being deleted has a grace period, which is better spent on the download than on the task.
            let close_in_time = async {
                why_ended(pod, watch).await;
                session.close();
                std::future::pending().await
            };
            tokio::select! {
                result = work(link) => result,
                never = close_in_time => never,
            }
        };
        let download = async {
            let workspace = workspace.as_mut()?;
            workspace.keep_downloading(&session, &end).await;
            let announce = || self.report_download(&format!("downloading the changes from the pod {}", pod.name));
            Some(announcing_if_slow(self.download_all(pod, watch, workspace), announce).await)
        };
        let (result, downloaded) = tokio::join!(run_task, download);
        self.conclude(pod, watch, result, downloaded).await
    }

    /// Uploads the workspace, and opens the task's link.
    async fn prepare(
        &self,
        name: &ObjectName,
        pod: &Pod,
        watch: &Watch,
        workspace: Option<&PodWorkspace<'_>>,
        task: Task,
    ) -> Result<Link, Error> {
        let opened = async {
            if let Some(workspace) = workspace {
                let announce = || self.start_progress()(&format!("uploading the workspace to the pod {}", pod.name));
                announcing_if_slow(workspace.upload(self.start_progress()), announce).await?;
            }
            let link = pod.open(self.remote, task).await?;
            // Now that the pod has had a client, it ends by itself.
            if Kind::created_for(self.settings) == Kind::Claim {
                pod.cluster.patch(Kind::Claim, name, &manifest::without_expiry()).await?;
            }
            Ok(link)
        };
        tokio::select! {
            opened = opened => opened,
            why = why_ended(pod, watch) => Err(why.into()),
        }
    }

    /// Makes the last download. After a failure it tries again, unless the pod has ended.
    async fn download_all(&self, pod: &Pod, watch: &Watch, workspace: &mut PodWorkspace<'_>) -> Result<(), Error> {
        let start = Instant::now();
        let count = loop {
            let error = match workspace.download_all(&self.notify).await {
                Ok(count) => break count,
                Err(error) => error,
            };
            if timeout(RETRY_PAUSE, why_ended(pod, watch)).await.is_ok() || start.elapsed() > RETRY_PERIOD {
                return Err(error);
            }
            pod.cluster.log_in_again(self.remote.local()).await.ok_or_trace("log in to the cluster again");
        };
        if count > 0 {
            let destination = self.options.fork().map(|name| format!(" into the fork {name}")).unwrap_or_default();
            self.report_download(&format!("downloaded {}{destination}", text::count(count, "changed file")));
        }
        Ok(())
    }

    /// Combines the results of the task and of the last download with what the cluster says about the pod.
    async fn conclude<T>(
        &self,
        pod: &Pod,
        watch: &Watch,
        result: Result<T, Error>,
        downloaded: Option<Result<(), Error>>,
    ) -> Outcome<T> {
        let is_link_lost =
            result.as_ref().is_err_and(|error| matches!(error.downcast_ref(), Some(LinkError::Lost(..))));
        // A download has either shown that the pod is alive, or has waited for news of its end.
        let patience = if is_link_lost && downloaded.is_none() { EXPLANATION_TIMEOUT } else { Duration::ZERO };
        match (downloaded.transpose(), timeout(patience, why_ended(pod, watch)).await.ok()) {
            (Ok(downloaded), Some(why)) if is_link_lost => {
                let saved = if downloaded.is_some() { ". Its changes have been downloaded" } else { "" };
                Outcome::failed(format!("{why}{saved}").into())
            }
            (Ok(_), _) => Outcome { result, keeps_pod: false },
            (Err(_), Some(why)) => {
                Outcome::failed(format!("{why}. Its changes since the last download are lost").into())
            }
            (Err(error), None) => {
                let fork = self.options.fork().map(|name| format!(" --fork {name}")).unwrap_or_default();
                let message = format!(
                    "the pod's changes could not be downloaded: {}\nThe pod keeps them for {}. To try again: vmtool download --kubernetes {} --pod {}{fork}",
                    text::describe(&*error),
                    humantime::format_duration(self.settings.config.idle_timeout),
                    pod.cluster.namespace,
                    pod.name,
                );
                // The error itself is not printed after a signal.
                (self.notify)(&message);
                Outcome { result: result.and(Err("the download has failed".into())), keeps_pod: true }
            }
        }
    }

    /// Runs a step of the start, unless a signal arrives or the client goes away.
    async fn unless_stopped<T>(&self, step: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        shutdown::unless_requested(self.abandoned.run_until_cancelled(step)).await?.ok_or(shutdown::Interrupted)?
    }
}

/// Runs a transfer, and calls `announce` if it does not end soon.
async fn announcing_if_slow<T>(transfer: impl Future<Output = T>, announce: impl FnOnce()) -> T {
    let mut transfer = pin!(transfer);
    if let Ok(result) = timeout(QUIET_TRANSFER_TIME, &mut transfer).await {
        return result;
    }
    announce();
    transfer.await
}

/// Waits until the pod has ended or is being deleted, and returns why.
async fn why_ended(pod: &Pod, watch: &Watch) -> String {
    let mut why = String::new();
    let has_ended = |observed: &Observed| match state::of_pod(&observed.object, observed.is_gone, false) {
        State::Ended(reason) => {
            why = reason;
            true
        }
        _ => false,
    };
    // This cannot fail, because the watch ends only after the pod has gone.
    watch.observed.clone().wait_for(has_ended).await.ok();
    format!("the pod {} {why}", pod.name)
}
