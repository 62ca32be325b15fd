//! What one call changed, line by line.

use std::time::Duration;

use serde::Serialize;
use similar::{ChangeTag, TextDiff};
use vmtool_base::text;
use vmtool_share_fs::journal::{Comparison, Fate, FileChange, Journal, JournalError, Side};

use super::summary::{Entry, is_gits, without_mere_folders};
use super::{HistoryError, Moment, Store};

const MAX_TEXT: u64 = 8 << 20;
/// After this a file's diff is still right, but may be longer than it need be.
const PATIENCE: Duration = Duration::from_secs(2);

/// Its files are read one at a time, as they are asked for.
pub struct Diff<'j> {
    /// `None` if no call has changed anything.
    pub call: Option<String>,
    pub label: Option<String>,
    /// What someone else has changed since, and is shown with their changes, or not at all.
    pub blurred: Vec<String>,
    store: &'j Store,
    comparison: Option<Comparison<'j>>,
}

/// Programs read this: fields may only be added.
#[derive(Serialize)]
pub struct FileDiff {
    #[serde(flatten)]
    pub entry: Entry,
    /// Null if either side is binary, huge or not kept.
    pub added: Option<usize>,
    pub removed: Option<usize>,
    /// In git's form.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub diff: String,
}

impl<'j> Diff<'j> {
    /// Of the latest call in effect, if none is named.
    pub fn of(store: &'j Store, journal: &'j Journal, call: Option<&str>) -> Result<Self, HistoryError> {
        let first =
            store.first_step_after(journal, &call.map_or(Moment::Latest, |call| Moment::Call(call.to_owned())))?;
        let name = call.map(|call| store.full_name(call));
        let Some(owner) =
            first.map(|step| step.owner()).filter(|owner| name.as_ref().is_none_or(|name| *name == owner.call))
        else {
            return Ok(Self { call: name, label: None, blurred: Vec::new(), store, comparison: None });
        };
        let comparison = journal.compare(&owner.call)?;
        Ok(Self {
            call: Some(owner.call.clone()),
            label: Some(owner.label.clone()),
            blurred: comparison.blurred.iter().map(|path| store.show(path)).collect(),
            store,
            comparison: Some(comparison),
        })
    }

    pub fn files(&self) -> impl Iterator<Item = Result<FileDiff, HistoryError>> {
        self.comparison.iter().flat_map(move |comparison| {
            without_mere_folders(&comparison.changes).into_iter().filter_map(move |change| {
                let failed = |error| JournalError::File(change.path.clone(), error).into();
                file_diff(self.store, comparison, change).map_err(failed).transpose()
            })
        })
    }

    /// Gives `show` each file but git's own, which are only counted. Returns the remarks that should follow.
    pub fn for_people<E: From<HistoryError>>(
        &self,
        mut show: impl FnMut(FileDiff) -> Result<(), E>,
    ) -> Result<Vec<String>, E> {
        let (mut shown, mut of_git) = (0, 0);
        for file in self.files() {
            let file = file?;
            if is_gits(file.entry.path.as_ref()) {
                of_git += 1;
            } else {
                shown += 1;
                show(file)?;
            }
        }
        let remarks = [
            (shown + of_git == 0).then(|| match &self.call {
                Some(call) => format!("call {} changed nothing", text::one_line(call)),
                None => "no call that is still in effect has changed anything".to_owned(),
            }),
            (of_git > 0).then(|| format!("not shown: {} in .git", text::count(of_git, "change"))),
            self.blurred.first().map(|first| {
                format!(
                    "changed by someone else since, so not exactly as the call left it: {first}{}",
                    if self.blurred.len() > 1 { " and more" } else { "" }
                )
            }),
        ];
        Ok(remarks.into_iter().flatten().collect())
    }
}

/// `None` if only its times have changed.
fn file_diff(store: &Store, comparison: &Comparison<'_>, change: &FileChange) -> std::io::Result<Option<FileDiff>> {
    let read = |side: &Option<Side>| match side {
        None => Ok(Some(Vec::new())),
        Some(side) if side.size() > MAX_TEXT => Ok(None),
        Some(side) => comparison.content(side),
    };
    let (old, new) = (read(&change.before)?, read(&change.after)?);
    let path = store.show(&change.path);
    let from = if let Fate::Renamed(from) = &change.fate { store.show(from) } else { path.clone() };
    let mut diff = format!("diff --git a/{from} b/{path}\n");
    match [&change.before, &change.after].map(|side| side.as_ref().map(Side::mode)) {
        [None, Some(mode)] => diff += &format!("new file mode {mode:06o}\n"),
        [Some(mode), None] => diff += &format!("deleted file mode {mode:06o}\n"),
        [Some(before), Some(after)] if before != after => {
            diff += &format!("old mode {before:06o}\nnew mode {after:06o}\n")
        }
        _ if change.fate == Fate::Changed && old.is_some() && old == new => return Ok(None),
        _ => {}
    }
    if from != path {
        diff += &format!("rename from {from}\nrename to {path}\n");
    }
    let name = |side: &Option<Side>, prefix, path| {
        side.as_ref().map_or("/dev/null".to_owned(), |_| format!("{prefix}/{path}"))
    };
    let (old_name, new_name) = (name(&change.before, "a", &from), name(&change.after, "b", &path));
    let mut counts = None;
    if let Some((old, new)) = as_text(old.as_deref()).zip(as_text(new.as_deref())) {
        // Not the crate's own lines, which also end at a lone carriage return.
        let [old, new] = [old, new].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
        let lines = TextDiff::configure().timeout(PATIENCE).newline_terminated(true).diff_slices(&old, &new);
        let count = |tag| lines.iter_all_changes().filter(|line| line.tag() == tag).count();
        counts = Some((count(ChangeTag::Insert), count(ChangeTag::Delete)));
        diff += &lines.unified_diff().header(&old_name, &new_name).to_string();
    } else if change.before != change.after && (old.is_none() || old != new) {
        diff += &format!("Binary files {old_name} and {new_name} differ\n");
    }
    Ok(Some(FileDiff {
        entry: Entry::of(store, change),
        added: counts.map(|both| both.0),
        removed: counts.map(|both| both.1),
        diff,
    }))
}

fn as_text(bytes: Option<&[u8]>) -> Option<&str> {
    str::from_utf8(bytes?).ok().filter(|text| !text.contains('\0'))
}
