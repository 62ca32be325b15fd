//! The diff of what one call has changed, in git's format.

use std::io;
use std::time::Duration;

use serde::Serialize;
use similar::{ChangeTag, TextDiff};
use vmtool_base::text;
use vmtool_share_fs::journal::{Comparison, DiffSide, FileChange, FileChangeKind, Journal, JournalError};

use super::summary::{ChangeEntry, is_in_git_folder, without_implied_folders};
use super::{HistoryError, JournalStore, Moment};

/// A larger file is treated as binary.
const MAX_TEXT_BYTES: u64 = 8 << 20;
/// How long to search for one file's shortest diff. After that the diff is still correct, but may be longer than
/// necessary.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

/// The changes of one call. The files are read one at a time, as [`Self::files`] is iterated.
pub struct Diff<'j> {
    /// The call's id, or `None` if none was named and no call has changed anything.
    pub call: Option<String>,
    /// The call's tool and main argument, or `None` if it changed nothing.
    pub label: Option<String>,
    /// The files that something else has changed since the call. Their diffs include those changes, or are missing.
    pub changed_since: Vec<String>,
    store: &'j JournalStore,
    comparison: Option<Comparison<'j>>,
}

/// The diff of one file. Programs read its JSON, so fields may only be added.
#[derive(Serialize)]
pub struct FileDiff {
    #[serde(flatten)]
    pub entry: ChangeEntry,
    /// The number of added lines. This and `removed` are null if either version is binary, too large or not in the
    /// journal.
    pub added: Option<usize>,
    pub removed: Option<usize>,
    /// The diff in git's format.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub diff: String,
}

impl<'j> Diff<'j> {
    /// Returns the diff of `call`, or by default of the latest call that has not been undone.
    pub fn of(store: &'j JournalStore, journal: &'j Journal, call: Option<&str>) -> Result<Self, HistoryError> {
        let moment = call.map_or(Moment::Latest, |call| Moment::Call(call.to_owned()));
        let first_step = store.first_step_after(journal, &moment)?;
        let call_id = call.map(|call| store.full_call_id(call));
        // If the named call changed nothing, the first step after it belongs to a later call.
        let owner = first_step.map(|step| step.owner());
        let Some(owner) = owner.filter(|owner| call_id.as_ref().is_none_or(|id| *id == owner.call)) else {
            return Ok(Self { call: call_id, label: None, changed_since: Vec::new(), store, comparison: None });
        };
        let comparison = journal.compare(&owner.call)?;
        Ok(Self {
            call: Some(owner.call.clone()),
            label: Some(owner.label.clone()),
            changed_since: comparison.blurred.iter().map(|path| store.display_path(path)).collect(),
            store,
            comparison: Some(comparison),
        })
    }

    /// Returns the diff of each changed file, sorted by path.
    pub fn files(&self) -> impl Iterator<Item = Result<FileDiff, HistoryError>> {
        self.comparison.iter().flat_map(move |comparison| {
            without_implied_folders(&comparison.changes).into_iter().filter_map(move |change| {
                let with_path = |error| JournalError::File(change.path.clone(), error).into();
                file_diff(self.store, comparison, change).map_err(with_path).transpose()
            })
        })
    }

    /// Passes each file's diff to `show`, except for the files in `.git`, which are only counted. Returns the remarks
    /// to print after the diffs.
    pub fn show_files<E: From<HistoryError>>(
        &self,
        mut show: impl FnMut(FileDiff) -> Result<(), E>,
    ) -> Result<Vec<String>, E> {
        let mut has_changes = false;
        let mut git_changes = 0;
        for file in self.files() {
            let file = file?;
            has_changes = true;
            if is_in_git_folder(file.entry.path.as_ref()) {
                git_changes += 1;
            } else {
                show(file)?;
            }
        }

        let mut remarks = Vec::new();
        if !has_changes {
            remarks.push(match &self.call {
                Some(call) => format!("call {} changed nothing", text::one_line(call)),
                None => "no call that is still in effect has changed anything".to_owned(),
            });
        }
        if git_changes > 0 {
            remarks.push(format!("not shown: {} in .git", text::count(git_changes, "change")));
        }
        if let Some(first) = self.changed_since.first() {
            let more = if self.changed_since.len() > 1 { " and more" } else { "" };
            remarks.push(format!("changed by someone else since the call, so the diff is not exact: {first}{more}"));
        }
        Ok(remarks)
    }
}

/// Returns the diff of one change, or `None` if only the file's timestamps have changed.
fn file_diff(store: &JournalStore, comparison: &Comparison<'_>, change: &FileChange) -> io::Result<Option<FileDiff>> {
    // A file that does not exist counts as empty. `None` means that the content is not available.
    let read = |side: &Option<DiffSide>| match side {
        None => Ok(Some(Vec::new())),
        Some(side) if side.size() > MAX_TEXT_BYTES => Ok(None),
        Some(side) => comparison.content(side),
    };
    let old = read(&change.before)?;
    let new = read(&change.after)?;
    let new_path = store.display_path(&change.path);
    let old_path =
        if let FileChangeKind::Renamed(from) = &change.kind { store.display_path(from) } else { new_path.clone() };

    let mut diff = format!("diff --git a/{old_path} b/{new_path}\n");
    match [&change.before, &change.after].map(|side| side.as_ref().map(DiffSide::mode)) {
        [None, Some(mode)] => diff += &format!("new file mode {mode:06o}\n"),
        [Some(mode), None] => diff += &format!("deleted file mode {mode:06o}\n"),
        [Some(before), Some(after)] if before != after => {
            diff += &format!("old mode {before:06o}\nnew mode {after:06o}\n")
        }
        _ if change.kind == FileChangeKind::Changed && old.is_some() && old == new => return Ok(None),
        _ => {}
    }
    if old_path != new_path {
        diff += &format!("rename from {old_path}\nrename to {new_path}\n");
    }

    let old_name = if change.before.is_some() { format!("a/{old_path}") } else { "/dev/null".to_owned() };
    let new_name = if change.after.is_some() { format!("b/{new_path}") } else { "/dev/null".to_owned() };
    let mut file = FileDiff { entry: ChangeEntry::of(store, change), added: None, removed: None, diff };
    if let (Some(old), Some(new)) = (as_text(old.as_deref()), as_text(new.as_deref())) {
        // The lines are split here, because `similar` would also end a line at a lone carriage return.
        let [old, new] = [old, new].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
        let lines = TextDiff::configure().timeout(DIFF_TIMEOUT).newline_terminated(true).diff_slices(&old, &new);
        let count = |tag| lines.iter_all_changes().filter(|line| line.tag() == tag).count();
        file.added = Some(count(ChangeTag::Insert));
        file.removed = Some(count(ChangeTag::Delete));
        file.diff += &lines.unified_diff().header(&old_name, &new_name).to_string();
    } else if change.before != change.after && (old.is_none() || old != new) {
        file.diff += &format!("Binary files {old_name} and {new_name} differ\n");
    }
    Ok(Some(file))
}

/// Returns `bytes` as text, if they are UTF-8 without a NUL.
fn as_text(bytes: Option<&[u8]>) -> Option<&str> {
    str::from_utf8(bytes?).ok().filter(|text| !text.contains('\0'))
}
