//! Reads from the undo journal what each call has changed, to be shown beside the audit log.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use vmtool_base::text;
use vmtool_share_fs::journal::JournalError;
use vmtool_store::audit::record::VERSION;
use vmtool_store::journal::summary::{self, ChangeEntry};
use vmtool_store::journal::{HistoryError, JournalStore, session_of};

/// How many calls of other sessions are shown.
const MAX_OTHERS: usize = 20;
const MAX_FILES_IN_JSON: usize = 1000;

/// What one call has changed.
pub struct CallChanges {
    /// The call's full name, as `SESSION:NUMBER`.
    pub call: String,
    pub time: String,
    pub label: String,
    /// The summary for people.
    pub line: String,
    /// The `changes` event.
    pub json: Value,
}

/// Returns the changes of all of `session`'s calls, oldest first. `with_others` adds the latest calls of other
/// sessions. `notify` is told of a damaged step.
pub fn of(
    store: &JournalStore,
    session: &str,
    with_others: bool,
    notify: &dyn Fn(&str),
) -> Result<Vec<CallChanges>, HistoryError> {
    let journal = match store.open() {
        Err(HistoryError::Empty(_)) => return Ok(Vec::new()),
        journal => journal?,
    };
    let undone = journal.undone_calls();
    let mut others = 0;
    let mut all = Vec::new();
    for step in journal.calls().into_iter().rev() {
        let owner = step.owner();
        let is_own = session_of(&owner.call) == session;
        if !is_own && (!with_others || others >= MAX_OTHERS) {
            continue;
        }
        let (changes, is_incomplete) = match journal.changes_of(&owner.call) {
            Err(damage @ JournalError::Damaged { .. }) => {
                notify(&text::describe(&damage));
                (Vec::new(), true)
            }
            found => found?,
        };
        if changes.is_empty() && !is_incomplete {
            continue;
        }
        if !is_own {
            others += 1;
        }
        // humantime writes no year beyond 9999.
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(step.time().min(1 << 47));
        let time = humantime::format_rfc3339_millis(time).to_string();
        let is_undone = undone.contains(&*owner.call);
        let files = summary::without_implied_folders(&changes);
        let listed: Vec<_> =
            files.iter().take(MAX_FILES_IN_JSON).map(|change| ChangeEntry::of(store, change)).collect();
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
        all.push(CallChanges {
            call: owner.call.clone(),
            label: owner.label.clone(),
            line: summary::line(store, &changes, &journal.ref_changes_of(&owner.call, &changes)?) + remark,
            json,
            time,
        });
    }
    all.reverse();
    Ok(all)
}
