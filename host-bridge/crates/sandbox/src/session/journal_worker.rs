//! The thread for the journal work that no call's result waits for: describing a call's changes, and trimming the journal.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use vmtool_base::prompts::{Notify, Prompts};
use vmtool_base::text;
use vmtool_protocol::session::Prompt;
use vmtool_share_fs::journal::Limits;
use vmtool_store::journal::summary::{self, Receipt};
use vmtool_store::journal::{HistoryError, JournalStore, wipe};
use vmtool_trace::OrTrace;

/// How often the journal is trimmed while this session keeps it within its size limit. Trimming reads every step, and is
/// then needed only for old steps and for those of other sessions.
const TRIM_INTERVAL: Duration = Duration::from_secs(600);

pub enum JournalJob {
    /// Tell the user what a call changed. Pi itself shows what write and edit do, so their receipts are sent only if they
    /// hold a warning.
    Receipt(EndedCall),
    /// The journal has grown by this many bytes.
    Grown(u64),
    /// Its sender is dropped when all earlier jobs are done.
    Barrier(#[expect(dead_code, reason = "only its drop counts")] oneshot::Sender<()>),
}

/// A call that has changed something.
pub struct EndedCall {
    pub call: String,
    pub is_command: bool,
    /// Whether the journal has its changes. It does not if undo is turned off.
    pub is_journalled: bool,
    /// The paths of its held changes, as a text that is safe to print.
    pub held: Option<String>,
}

/// The handle of the thread, which does its jobs in order.
pub struct JournalWorker(mpsc::Sender<JournalJob>);

impl JournalWorker {
    pub fn start(store: JournalStore, limits: Limits, prompts: Arc<Prompts>, notify: Notify) -> Self {
        let (sender, jobs) = mpsc::channel();
        let mut state = WorkerState { store, limits, prompts, notify, bytes: 0, last_trim: None };
        std::thread::spawn(move || {
            while let Ok(first) = jobs.recv() {
                let batch: Vec<_> = [first].into_iter().chain(jobs.try_iter()).collect();
                if let Err(error) = state.run(&batch) {
                    (state.notify)(&text::describe(&error));
                }
            }
        });
        Self(sender)
    }

    pub fn add(&self, job: JournalJob) {
        self.0.send(job).ok_or_trace("queue work on the journal");
    }

    /// Waits until the jobs so far are done.
    pub async fn finish(&self) {
        let (barrier, passed) = oneshot::channel();
        self.add(JournalJob::Barrier(barrier));
        // The sender is dropped without a message, so this is always an error.
        passed.await.ok();
    }
}

struct WorkerState {
    store: JournalStore,
    limits: Limits,
    prompts: Arc<Prompts>,
    notify: Notify,
    /// What the journal held after the last trim, plus what this session has added since.
    bytes: u64,
    last_trim: Option<Instant>,
}

impl WorkerState {
    fn run(&mut self, jobs: &[JournalJob]) -> Result<(), HistoryError> {
        let mut has_grown = false;
        let mut receipts = Ok(());
        for job in jobs {
            match job {
                JournalJob::Receipt(call) => receipts = self.tell_user(call).and(receipts),
                JournalJob::Grown(bytes) => {
                    has_grown = true;
                    self.bytes = self.bytes.saturating_add(*bytes);
                }
                JournalJob::Barrier(_) => {}
            }
        }
        let is_due =
            self.bytes > self.limits.max_bytes || self.last_trim.is_none_or(|time| time.elapsed() > TRIM_INTERVAL);
        if has_grown && is_due {
            let is_first_trim = self.last_trim.is_none();
            self.last_trim = Some(Instant::now());
            if is_first_trim {
                self.store.trim_others();
            }
            self.bytes = self.store.trim(self.limits)?.kept_bytes;
        }
        receipts
    }

    fn tell_user(&self, call: &EndedCall) -> Result<(), HistoryError> {
        if self.prompts.has_user() { self.send_receipt(call) } else { self.send_notices(call) }
    }

    /// A client without a user shows no receipts. It only gets a notice of held changes, and of a wiped workspace.
    fn send_notices(&self, EndedCall { call, is_journalled, held, .. }: &EndedCall) -> Result<(), HistoryError> {
        if let Some(paths) = held {
            (self.notify)(&format!(
                "held for your review: {paths}; see 'vmtool held diff', and then run 'vmtool held accept' or 'vmtool held drop'"
            ));
        }
        if *is_journalled
            && wipe::is_possible(&self.store)
            && let Some(warning) = wipe::warning(&self.store, &self.store.changes_of(call)?.changes)
        {
            (self.notify)(&warning);
        }
        Ok(())
    }

    fn send_receipt(
        &self,
        EndedCall { call, is_command, is_journalled, held }: &EndedCall,
    ) -> Result<(), HistoryError> {
        // The user must hear of held changes even if the journal cannot be read.
        let changes = is_journalled.then(|| self.store.changes_of(call)).transpose();
        let mut receipt = changes.as_ref().ok().and_then(|changes| summary::receipt(&self.store, changes.as_ref()?));
        if let Some(paths) = held {
            let start = receipt.map(|receipt| receipt.message + ". ").unwrap_or_default();
            receipt = Some(Receipt { message: format!("{start}Held for your review: {paths}"), is_warning: true });
        }
        if let Some(Receipt { message, is_warning }) = receipt.filter(|receipt| *is_command || receipt.is_warning) {
            self.prompts.send(Prompt::Receipt { call: call.clone(), message, warning: is_warning });
        }
        changes.map(drop)
    }
}
