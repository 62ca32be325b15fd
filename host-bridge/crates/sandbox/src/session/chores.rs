//! What follows a call's changes, and no result waits for: its receipt, and trimming the journal.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use vmtool_base::prompts::{Notify, Prompts};
use vmtool_base::text;
use vmtool_protocol::session::Prompt;
use vmtool_share_fs::journal::Limits;
use vmtool_store::journal::{HistoryError, Store, summary, wipe};

/// Trimming reads every step. So within the limit of size it is done only this often, for age and for other sessions' steps.
const TRIM_INTERVAL: Duration = Duration::from_secs(600);

pub enum Chore {
    /// Pi shows what write and edit do, so their receipts are only for warnings.
    Receipt { call: String, is_command: bool },
    /// The journal has grown by so many bytes.
    Grown(u64),
    /// Dropped once all before it are done.
    Mark(#[expect(dead_code, reason = "only its drop counts")] oneshot::Sender<()>),
}

/// One thread does them, in order.
pub struct Chores(mpsc::Sender<Chore>);

impl Chores {
    pub fn start(store: Store, limits: Limits, prompts: Arc<Prompts>, notify: Notify) -> Self {
        let (sender, waiting) = mpsc::channel();
        let mut worker = Worker { store, limits, prompts, notify: notify.clone(), bytes: 0, last_trim: None };
        std::thread::spawn(move || {
            while let Ok(first) = waiting.recv() {
                let batch: Vec<_> = [first].into_iter().chain(waiting.try_iter()).collect();
                if let Err(error) = worker.carry_out(&batch) {
                    notify(&text::describe(&error));
                }
            }
        });
        Self(sender)
    }

    pub fn add(&self, chore: Chore) {
        self.0.send(chore).ok();
    }

    pub async fn finish(&self) {
        let (mark, done) = oneshot::channel();
        self.add(Chore::Mark(mark));
        done.await.ok();
    }
}

struct Worker {
    store: Store,
    limits: Limits,
    prompts: Arc<Prompts>,
    notify: Notify,
    /// What the journal held after the last trim, and what this session has added.
    bytes: u64,
    last_trim: Option<Instant>,
}

impl Worker {
    fn carry_out(&mut self, chores: &[Chore]) -> Result<(), HistoryError> {
        let (mut has_grown, mut receipts) = (false, Ok(()));
        for chore in chores {
            match chore {
                Chore::Receipt { call, is_command } => receipts = self.give_receipt(call, *is_command).and(receipts),
                Chore::Grown(bytes) => (has_grown, self.bytes) = (true, self.bytes.saturating_add(*bytes)),
                Chore::Mark(_) => {}
            }
        }
        let is_due =
            self.bytes > self.limits.max_bytes || self.last_trim.is_none_or(|time| time.elapsed() > TRIM_INTERVAL);
        if has_grown && is_due {
            if self.last_trim.replace(Instant::now()).is_none() {
                self.store.trim_others();
            }
            self.bytes = self.store.trim(self.limits)?.1;
        }
        receipts
    }

    fn give_receipt(&self, call: &str, is_command: bool) -> Result<(), HistoryError> {
        // Where no user is shown receipts, only a wipe is told of, as a notice.
        if !self.prompts.has_user() {
            if wipe::is_possible(&self.store.workspace) {
                wipe::warning(&self.store, &self.store.changes_of(call)?.0).inspect(|warning| (self.notify)(warning));
            }
            return Ok(());
        }
        let (changes, is_incomplete) = self.store.changes_of(call)?;
        let receipt = summary::receipt(&self.store, &changes, is_incomplete);
        if let Some((message, warning)) = receipt.filter(|(_, warns)| is_command || *warns) {
            self.prompts.send(Prompt::Receipt { call: call.to_owned(), message, warning });
        }
        Ok(())
    }
}
