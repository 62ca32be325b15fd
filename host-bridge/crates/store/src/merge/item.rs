//! One changed path of a merge: its three versions, and what is to be done about it.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use vmtool_base::text;
use vmtool_share_fs::overlay::{Base, Change, FileInfo, Overlay};
use vmtool_share_fs::{Denial, LocalShare};

use super::lines::Clash;
use super::records::{MergedFile, Records};
use super::report::{FileEntry, Outcome, escaped, shown};
use super::version::{Files, Version};
use crate::host_call::PARTIAL_FILE;

/// What a merge does to the workspace's file.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Leave,
    Remove,
    SetPermissions(u32),
    /// Puts the overlay's file there, or a regular file with the `combined` content.
    Write {
        permissions: u32,
        combined: Option<Vec<u8>>,
    },
}

/// One path at which the overlay differs from its effective base.
pub struct Item {
    /// The path in the overlay, and in the workspace after the moves.
    pub path: PathBuf,
    /// The path in the workspace before the moves, or `None` if they leave nothing at `path`.
    pub host_path: Option<PathBuf>,
    /// The attributes of `theirs`.
    pub info: Option<FileInfo>,
    pub overlay_base: Option<Base>,
    /// What the latest merge of this path has taken.
    pub merged: Option<MergedFile>,
    /// The effective base: the version of `merged`, or else of `overlay_base`.
    pub base: Option<Version>,
    pub ours: Option<Version>,
    pub theirs: Option<Version>,
    /// Whether one of the two sides may not or cannot be read, so that nothing of the file is shown.
    pub is_unreadable: bool,
    /// See [`MergedFile::has_user_edit`].
    pub has_user_edit: bool,
    /// Whether it lies in a folder that git ignores.
    pub is_in_ignored_folder: bool,
    pub action: Action,
    pub outcome: Outcome,
    pub reason: Option<String>,
    /// What the guard has said, if it holds or refuses the change.
    pub denial: Option<Denial>,
}

impl Item {
    /// Returns an item of which neither side has been read yet.
    pub fn new(Change { path, host_path, base: overlay_base, new }: Change, merged: Option<MergedFile>) -> Self {
        let base = match &merged {
            Some(merged) => merged.version.clone(),
            None => overlay_base.as_ref().map(Version::of_base),
        };
        Self {
            path,
            host_path,
            info: new,
            overlay_base,
            merged,
            base,
            ours: None,
            theirs: None,
            is_unreadable: false,
            has_user_edit: false,
            is_in_ignored_folder: false,
            action: Action::Leave,
            outcome: Outcome::Applied,
            reason: None,
            denial: None,
        }
    }

    /// Decides that the workspace's file stays as it is.
    pub fn leave(&mut self, outcome: Outcome, reason: impl Into<String>) {
        self.action = Action::Leave;
        self.outcome = outcome;
        self.reason = Some(reason.into()).filter(|reason| !reason.is_empty());
    }

    /// Leaves the change out, because `share` has returned `error`.
    pub fn refuse(&mut self, share: &mut LocalShare, error: &io::Error) {
        let (mut reason, denial) = explain(share, error);
        let is_own = |path: &Path| path.ends_with(&self.path) || path.ends_with(PARTIAL_FILE);
        // Creating `.husky/_`, for example, turns the files beside it into hooks, and no diff has shown those.
        if let Some(other) = denial.as_ref().map(|denial| Path::new(&denial.path)).filter(|path| !is_own(path)) {
            reason +=
                &format!(", because of its effect on {}; check that, and make this change yourself", shown(other));
        }
        self.leave(Outcome::Refused, reason);
        self.denial = denial;
    }

    /// The path at which the workspace's file is looked for.
    pub fn place(&self) -> &Path {
        self.host_path.as_deref().unwrap_or(&self.path)
    }

    pub fn is_folder(&self) -> bool {
        match self.info {
            Some(info) => info.is_folder(),
            None => self.base.as_ref().is_some_and(Version::is_folder),
        }
    }

    /// Whether the workspace's file has to be removed, which it does not if a rename can replace it.
    pub fn removes(&self) -> bool {
        match (&self.action, &self.ours) {
            (Action::Remove, _) => true,
            (Action::Write { .. }, Some(ours)) => ours.is_folder() != self.is_folder(),
            _ => false,
        }
    }

    /// Whether the overlay's version counts as merged, once the action is done.
    pub fn is_settled(&self) -> bool {
        self.outcome.arrives() || matches!(self.outcome, Outcome::Held | Outcome::Kept)
    }

    /// Whether there is nothing to do and nothing to say.
    pub fn is_silent(&self) -> bool {
        self.action == Action::Leave && self.outcome == Outcome::Applied
    }

    /// Returns the content of the effective base, if it is to be had.
    pub fn base_content(
        &self,
        overlay: &Overlay,
        records: &Records,
        share: &mut LocalShare,
    ) -> io::Result<Option<Vec<u8>>> {
        let Some(base) = &self.base else { return Ok(None) };
        if self.ours.as_ref().is_some_and(|ours| ours.has_content_of(base)) {
            return share.content(self.place(), base);
        }
        let stored = match (&self.merged, &self.overlay_base) {
            (Some(merged), _) => records.content(merged)?,
            (None, Some(base)) => overlay.base_content(base)?,
            (None, None) => None,
        };
        Ok(stored.filter(|content| base.holds(content)))
    }

    /// Describes it as the item number `index` of its plan.
    pub fn entry(&self, index: usize) -> FileEntry {
        let change = match (&self.base, self.info) {
            (_, None) => "deleted",
            (None, Some(_)) => "created",
            (Some(_), Some(_)) => "changed",
        };
        let reason = self.reason.clone();
        FileEntry {
            path: shown(&self.path),
            change,
            from: None,
            folder: self.is_folder(),
            outcome: self.outcome,
            reason,
            item: Some(index),
        }
    }

    /// The type of what would be at the path, or of what is removed there.
    pub fn kind(&self) -> FileType {
        self.theirs.as_ref().or(self.ours.as_ref()).map_or(FileType::RegularFile, Version::kind)
    }
}

/// Says why two texts cannot be combined.
pub fn describe_clash(clash: Clash) -> &'static str {
    match clash {
        Clash::Binary => "both sides have changed it, and it is binary or larger than 8 MiB",
        Clash::SameLines => "both sides have changed the same lines",
        Clash::TooDifferent => "both sides have changed it, in too many lines to compare",
    }
}

/// Names the rule behind a refusal or a held change.
pub fn describe_denial(denial: &Denial) -> String {
    let detail = denial.detail.as_ref().map(|detail| format!(" ({})", escaped(text::excerpt(detail).as_bytes())));
    format!("rule {}{}", text::variant_name(denial.rule), detail.unwrap_or_default())
}

/// Describes the error that `share` has just returned, and returns the guard's denial too if one has caused it.
pub fn explain(share: &mut LocalShare, error: &io::Error) -> (String, Option<Denial>) {
    let denial = share.take_denials().into_iter().rfind(|denial| !denial.held);
    (denial.as_ref().map_or_else(|| text::one_line(&error.to_string()), describe_denial), denial)
}
