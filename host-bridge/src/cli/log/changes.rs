//! What the undo journal adds to the log.

use std::time::{Duration, SystemTime};

use serde_json::json;
use vmtool_base::text;
use vmtool_share_fs::journal::JournalError;
use vmtool_store::audit::record::VERSION;
use vmtool_store::journal::summary::{self, Entry};
use vmtool_store::journal::{HistoryError, Store, session_of};

use crate::cli::tell;

/// How many calls of other sessions are shown.
const MAX_OTHERS: usize = 20;
const MAX_FILES_IN_JSON: usize = 1000;

/// A call that has changed something.
pub struct Changed {
    pub call: String,
    pub time: String,
    pub label: String,
    pub line: String,
    pub json: String,
}

/// Oldest first: all of `session`'s, and the latest of the others if those are wanted.
pub fn of(store: &Store, session: &str, with_others: bool) -> Result<Vec<Changed>, HistoryError> {
    let journal = match store.open(false) {
        Err(HistoryError::Empty(_)) => return Ok(Vec::new()),
        journal => journal?,
    };
    let (undone, mut others, mut all) = (journal.undone_calls(), 0, Vec::new());
    for step in journal.calls().into_iter().rev() {
        let owner = step.owner();
        let is_own = session_of(&owner.call) == session;
        if !is_own && (!with_others || others >= MAX_OTHERS) {
            continue;
        }
        let (changes, is_incomplete) = match journal.changes_of(&owner.call) {
            Err(damage @ JournalError::Damaged { .. }) => {
                tell(&text::describe(&damage));
                (Vec::new(), true)
            }
            found => found?,
        };
        if changes.is_empty() && !is_incomplete {
            continue;
        }
        others += usize::from(!is_own);
        // humantime writes no year beyond 9999.
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(step.time().min(1 << 47));
        let (time, is_undone) = (humantime::format_rfc3339_millis(time).to_string(), undone.contains(&*owner.call));
        let files = summary::without_mere_folders(&changes);
        let listed: Vec<_> = files.iter().take(MAX_FILES_IN_JSON).map(|change| Entry::of(store, change)).collect();
        let json = json!({
            "version": VERSION, "time": time, "event": "changes", "id": owner.call, "label": owner.label,
            "undone": is_undone, "undoable": !is_incomplete, "count": files.len(), "files": listed,
        });
        let remark = if is_undone {
            " (undone)"
        } else if is_incomplete {
            " (cannot be undone in full)"
        } else {
            ""
        };
        all.push(Changed {
            call: owner.call.clone(),
            label: owner.label.clone(),
            line: summary::line(store, &changes) + remark,
            json: text::escape_in_json(&json.to_string()),
            time,
        });
    }
    all.reverse();
    Ok(all)
}
