//! Copies the workspace to a pod, and brings the pod's changes back before it is deleted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use vmtool_base::prompts::Notify;
use vmtool_settings::{RemoteSettings, Settings};

use super::{Error, Pod};
use crate::remote::{LinkHandle, Task, transfers};
use crate::transfer::archive::{self, SkippedPaths};
use crate::transfer::{Direction, TransferOptions, TransferReport};

/// A file that the user saves during an upload is skipped, and the VM would take it for deleted. Another upload sends it.
const UPLOAD_ATTEMPTS: usize = 3;
/// The least time between two downloads during a session.
const DOWNLOAD_INTERVAL: Duration = Duration::from_secs(30);
/// Each download reads every file on both machines, so the pause is at least this many times as long as the last one took.
const PAUSE_FACTOR: u32 = 10;

/// A local workspace, and its copy in a pod.
pub struct PodWorkspace<'a> {
    pod: &'a Pod,
    remote: &'a RemoteSettings,
    local: Arc<Settings>,
    /// What all downloads so far have done, and what the last one has left.
    downloaded: TransferReport,
}

impl<'a> PodWorkspace<'a> {
    pub fn new(pod: &'a Pod, remote: &'a RemoteSettings, local: Arc<Settings>) -> Self {
        Self { pod, remote, local, downloaded: TransferReport::default() }
    }

    async fn transfer(&self, direction: Direction) -> Result<(TransferReport, Result<(), Error>), Error> {
        let link = self.pod.open(self.remote, Task::Transfer(direction)).await?;
        let options = TransferOptions { pod: Some(self.pod.uid.clone()), ..TransferOptions::default() };
        let (report, result) = transfers::run(link, self.local.clone(), direction, options).await;
        Ok((report, result.map_err(Into::into)))
    }

    /// Fills the pod's workspace, and tells the user which files it lacks.
    pub async fn upload(&self, notify: &Notify) -> Result<(), Error> {
        for attempt in 1..=UPLOAD_ATTEMPTS {
            let (report, result) = self.transfer(Direction::Upload).await?;
            result?;
            if report.skipped.is_empty() || attempt == UPLOAD_ATTEMPTS {
                report.exceptions("use a new pod").iter().for_each(|paragraph| notify(paragraph));
                break;
            }
        }
        Ok(())
    }

    async fn download(&mut self) -> Result<(), Error> {
        let (mut report, result) = self.transfer(Direction::Download).await?;
        report.add_earlier(std::mem::take(&mut self.downloaded));
        self.downloaded = report;
        result
    }

    /// Downloads from time to time while `session` is active, until `end` is cancelled. A pod that is lost then takes
    /// little work with it.
    pub async fn keep_downloading(&mut self, session: &LinkHandle, end: &CancellationToken) {
        let mut pause = DOWNLOAD_INTERVAL;
        let mut is_due = false;
        while tokio::time::timeout(pause, end.cancelled()).await.is_err() {
            if session.take_activity() || is_due {
                let start = Instant::now();
                is_due = self
                    .download()
                    .await
                    .inspect_err(|error| tracing::debug!(%error, "a download has failed"))
                    .is_err();
                pause = DOWNLOAD_INTERVAL.max(start.elapsed() * PAUSE_FACTOR);
            }
        }
    }

    /// Downloads for the last time, and saves what cannot be put in the workspace. `notify` is told about that. Returns how
    /// many files all downloads have changed.
    pub async fn download_all(&mut self, notify: &Notify) -> Result<usize, Error> {
        self.download().await?;
        self.downloaded.exceptions("the pod's versions are saved").iter().for_each(|paragraph| notify(paragraph));
        if let Some(paths) = SkippedPaths::of(&self.downloaded) {
            let file =
                archive::folder(self.local.user(), self.local.workspace()).join(format!("{}.tar", self.pod.name));
            let link = self.pod.open(self.remote, Task::Transfer(Direction::Download)).await?;
            let target = file.clone();
            if transfers::converse(link, move |stream| archive::save(&paths, &target, (stream, stream))).await? {
                notify(&archive::notice(&file));
            }
        }
        let (copied, removed) = self.downloaded.copied_and_removed();
        Ok(copied.len() + removed.len())
    }
}
