//! Describes a workspace's forks.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use vmtool_base::text;
use vmtool_settings::Settings;
use vmtool_store::fork::{Fork, ForkError, ForkStore};
use vmtool_store::merge::{MergeError, folders_to_fold, top_folder};

/// One fork in `fork list` and `listForks`. Programs read its JSON, so fields may only be added.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedFork {
    name: String,
    workspace: PathBuf,
    folder: PathBuf,
    /// As RFC 3339 in UTC.
    created: String,
    start_commit: Option<String>,
    used_bytes: u64,
    in_use: bool,
}

impl ListedFork {
    pub fn of(fork: Fork, store: &ForkStore) -> Result<Self, ForkError> {
        // humantime writes no year beyond 9999.
        let seconds = fork.created.0.clamp(0, 1 << 37).unsigned_abs();
        Ok(Self {
            name: fork.name.to_string(),
            created: humantime::format_rfc3339(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).to_string(),
            used_bytes: fork.disk_usage(),
            in_use: store.is_in_use(&fork.name)?,
            workspace: fork.workspace,
            folder: fork.folder,
            start_commit: fork.start_commit,
        })
    }

    pub fn row(&self) -> [String; 5] {
        let commit = self.start_commit.as_deref().map_or("-".to_owned(), |id| id.chars().take(10).collect());
        let in_use = if self.in_use { "yes" } else { "no" };
        [self.name.clone(), self.created.clone(), commit, text::mebibytes(self.used_bytes), in_use.to_owned()]
    }
}

/// Returns lines that name what only the fork has: files, whether or not a merge could bring them, branches and stashes.
/// Each list has at most `limit` lines.
pub fn unmerged_work(fork: &Fork, settings: &Settings, limit: usize) -> Result<Vec<String>, MergeError> {
    let unmerged = vmtool_store::merge::review(fork, &vmtool_sandbox::destination(settings))?;
    let folded = folders_to_fold(unmerged.files.iter().map(|file| &*file.path), limit);
    let files = unmerged.files.iter().filter(|file| !folded.contains_key(top_folder(&file.path)));
    let mut lines: Vec<_> = files.map(|file| format!("{} {}", file.change, file.name())).collect();
    if lines.len() > limit {
        let more = lines.split_off(limit).len();
        lines.push(format!("and {more} more"));
    }
    lines.extend(folded.iter().map(|(folder, count)| format!("{} in {folder}/", text::count(*count, "change"))));
    lines.extend(unmerged.branches.iter().map(|branch| format!("branch {branch}")));
    lines.extend(unmerged.left_behind);
    Ok(lines)
}
