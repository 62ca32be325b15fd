//! A change that vmtool itself makes to a workspace, such as a download or a merge. It counts as the only call of a
//! session of its own, so that `vmtool log` shows it and `vmtool undo` reverses it.

use std::io;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use vmtool_base::text;
use vmtool_settings::Settings;
use vmtool_share_fs::journal::Owner;
use vmtool_share_fs::{Denial, LocalShare};
use vmtool_trace::OrTrace;

use crate::audit::{AuditLog, CallOutcome};
use crate::fork;
use crate::journal::{JournalStore, summary};

/// The temporary name that a file has until it has arrived whole.
pub const PARTIAL_FILE: &str = ".vmtool-partial";

/// One such call.
pub struct HostCall<'s> {
    pub settings: &'s Settings,
    /// Whether it changes the fork of the settings, and not the workspace itself.
    pub is_in_fork: bool,
    pub session_id: String,
    /// The call's name in the audit log.
    pub tool: &'static str,
    /// Its description in the journal.
    pub label: String,
}

impl HostCall<'_> {
    /// The call's id, as `undo --to` takes it.
    pub fn id(&self) -> String {
        format!("{}:1", self.session_id)
    }

    fn journal(&self) -> JournalStore {
        if self.is_in_fork {
            fork::journal_for(self.settings)
        } else {
            JournalStore::of(self.settings.user(), self.settings.workspace())
        }
    }

    /// Journals the changes that are made through `share`, which is open on `root`, unless undo is turned off.
    pub fn start_journal(&self, share: &mut LocalShare, root: &Path) -> io::Result<()> {
        let undo = self.settings.undo();
        if !undo.is_enabled() {
            return Ok(());
        }
        let store = self.journal();
        store.prepare([root.to_owned()].into_iter(), undo.limits()).map_err(io::Error::other)?;
        let owner = Owner { call: self.id(), label: self.label.clone() };
        share.start_journal(&store.steps_folder(), undo.limits().max_bytes, owner)
    }

    /// Logs the call, after its shares have been closed. Returns the journal's summary of its changes, if there is one.
    pub fn finish(&self, arguments: Value, denials: &[Denial]) -> Option<String> {
        let user = self.settings.user();
        let (workspace, fork) = (self.settings.workspace(), self.settings.fork().filter(|_| self.is_in_fork));
        let log = AuditLog::new(user, &self.session_id, workspace, fork, Arc::new(|_| {}));
        let mut record = log.begin_call(self.tool, arguments, self.settings.env().redactor(&user.env, &[]));
        record.outcome = CallOutcome::Ok;
        for denial in denials {
            let rule = text::variant_name(denial.rule);
            if denial.held {
                record.add_held_change(&rule, &denial.path);
            } else {
                record.add_denial(&rule, Some(&denial.path), denial.detail.as_deref());
            }
        }
        drop(record);
        log.flush_blocking();

        let store = Some(self.journal()).filter(|_| self.settings.undo().is_enabled())?;
        let recorded = store.changes_of(&self.id()).ok_or_trace("read the call's changes")?;
        let receipt = summary::receipt(&store, &recorded).filter(|_| !recorded.changes.is_empty());
        store.trim(self.settings.undo().limits()).ok_or_trace("trim the journal");
        receipt.map(|receipt| receipt.message)
    }
}
