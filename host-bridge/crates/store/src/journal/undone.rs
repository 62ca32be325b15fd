//! Remembers which calls have been undone, for longer than the journal keeps their steps.
//!
//! A fork's merge counts only while its call is in effect. Without this list, trimming would make an undone merge count
//! again, and its changes would never arrive.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_share_fs::journal::Journal;

use super::{HistoryError, JournalStore};

const VERSION: u32 = 1;
const FILE: &str = "undone.json";

#[derive(Default, Serialize, Deserialize)]
struct StoredCalls {
    version: u32,
    calls: BTreeSet<String>,
}

/// Which of a journal's calls are in effect.
#[derive(Default)]
pub struct CallStates {
    /// The calls that have been taken back, including those that have since been trimmed.
    pub undone: HashSet<String>,
    /// The last call that is in effect.
    pub latest: Option<String>,
}

impl JournalStore {
    /// Finds out which calls are undone, and stores that. Each undo calls it.
    pub fn update_undone_calls(&self) -> Result<CallStates, HistoryError> {
        if !self.steps_folder().exists() {
            return Ok(CallStates::default());
        }
        // Only the steps' headings are read, for which no roots are needed.
        let journal = Journal::open(&self.steps_folder(), Vec::new())?;
        let file = self.folder.join(FILE);
        let stored: Option<StoredCalls> =
            stored::read_versioned(&file, VERSION).map_err(|error| self.io_error(error))?;
        let old = stored.unwrap_or_default().calls;
        let undone = journal.undone_calls();
        let mut calls = old.clone();
        let mut latest = None;
        for call in journal.calls().into_iter().filter(|step| !step.is_undo()).map(|step| &step.owner().call) {
            if undone.contains(&**call) {
                calls.insert(call.clone());
            } else {
                calls.remove(call);
                latest = Some(call.clone());
            }
        }
        let new = StoredCalls { version: VERSION, calls };
        if new.calls != old {
            let write = || stored::write_atomically(&file, serde_json::to_vec(&new)?);
            write().map_err(|error| self.io_error(error))?;
        }
        Ok(CallStates { undone: new.calls.into_iter().collect(), latest })
    }
}
