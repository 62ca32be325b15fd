//! Keeps a merge from reverting what the user has done since the fork was made.
//!
//! A fork sees the user's later edits, so the base of a file may already have one. `git reset --hard`, or a write of what
//! was read earlier, then puts an older version over it, which looks like a change of the fork's. Git's versions of the
//! file show it for what it is.

use std::path::{Path, PathBuf};

use vmtool_share_fs::overlay::Base;

use super::item::Item;
use super::lines::{self, Clash};
use super::rules;
use super::version::Version;
use crate::branches::{History, Version as Committed};

/// The past of a fork's workspace.
pub struct Past<'h> {
    pub history: History<'h>,
    /// When the fork was made.
    pub created: (i64, u32),
    /// The checkouts whose repositories the fork has taken over, each with the time at which it did.
    pub taken_over: Vec<(PathBuf, (i64, u32))>,
}

/// How a change has to be read.
#[derive(Debug, PartialEq, Eq)]
pub enum Reading {
    /// It was made on top of its base.
    AsItIs,
    /// It does nothing but take back the user's work.
    Revert,
    /// It was made on top of this earlier content, or where there was no file.
    FromEarlier(Option<Vec<u8>>),
    /// This is the fork's content with the user's edits put back.
    Restored(Vec<u8>),
    Conflict(Clash),
}

impl Past<'_> {
    /// Whether the user had changed the file between the fork's creation and the fork's first change of it.
    pub fn has_user_edit(&self, item: &Item) -> bool {
        match (&item.merged, &item.overlay_base) {
            // The overlay's base may be a merge's own work.
            (Some(merged), _) => merged.has_user_edit,
            (None, Some(base)) => !base.info.is_folder() && base.info.ctime > self.created,
            (None, None) => false,
        }
    }

    /// Whether the user's change was not to the content, and so was probably to the mode. Git's versions have no modes to
    /// compare with.
    pub fn has_user_mode(&self, item: &Item) -> bool {
        let is_old = |base: &Base| base.info.mtime <= self.created;
        item.has_user_edit && item.merged.is_none() && item.overlay_base.as_ref().is_some_and(is_old)
    }

    /// Returns the versions that an item with a user's edit may have had in the fork, oldest first. There are none if
    /// the file has only been touched, and none are known outside a repository.
    pub fn earlier_versions(&mut self, item: &Item) -> Option<Vec<Committed>> {
        let base = item.overlay_base.as_ref()?;
        let versions = self.history.versions(item.place());
        let checkouts = self.taken_over.iter().filter(|(top, _)| item.path.starts_with(top));
        let was_taken_earlier = checkouts.max().is_some_and(|(_, time)| *time < base.info.ctime);
        let earlier: Vec<_> =
            versions.at_start.into_iter().chain(versions.in_snapshot.filter(|_| was_taken_earlier)).collect();
        let base = Version::of_base(base);
        let is_only_touched = !earlier.is_empty() && earlier.iter().all(|version| is_content_of(version, &base));
        (!is_only_touched).then_some(earlier)
    }

    /// Returns the version of `path` at the fork's start, if the user has since committed its deletion.
    pub fn deleted_since_start(&mut self, path: &Path) -> Option<Committed> {
        let versions = self.history.versions(path);
        versions.at_start.filter(|start| *start != Committed::Absent && versions.on_host == Some(Committed::Absent))
    }
}

/// Whether `version` has the content that git has.
pub fn is_content_of(committed: &Committed, version: &Version) -> bool {
    match committed {
        Committed::Absent => false,
        Committed::Content(content) => version.holds(content),
        Committed::Sha256(hash) => version.sha256.as_ref() == Some(hash),
    }
}

/// Reads a text of the fork's against the `earlier` versions and the overlay's `base`, which has the user's edit.
/// `merged` is the fork's text at its last merge, if there was one.
pub fn read_text(earlier: Vec<Option<Vec<u8>>>, base: &[u8], merged: Option<&[u8]>, theirs: &[u8]) -> Reading {
    let mut versions = earlier;
    versions.push(Some(base.to_vec()));
    // The last merge has already made up for what the fork's text lacked then.
    let newest = merged.map_or(versions.len() - 1, |merged| rules::closest(&versions, merged));
    let closest = rules::closest(&versions, theirs);
    let newest_text = versions[newest].as_deref().unwrap_or_default();
    if closest >= newest || versions[closest] == versions[newest] {
        let restored = rules::with_lost_edits(&versions[..newest], newest_text, theirs);
        return restored.map_or(Reading::AsItIs, Reading::Restored);
    }
    let older = versions[closest].as_deref();
    if merged.is_some() {
        let restored = lines::combine(older.unwrap_or_default(), newest_text, theirs);
        restored.map_or_else(Reading::Conflict, Reading::Restored)
    } else if older == Some(theirs) {
        Reading::Revert
    } else {
        Reading::FromEarlier(older.map(<[u8]>::to_vec))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMMITTED: &str = "a\nb\nc\nd\n";
    const EDITED: &str = "a\nuser\nb\nc\nd\n";

    fn reading(merged: Option<&str>, theirs: &str) -> Reading {
        read_text(vec![Some(COMMITTED.into())], EDITED.as_bytes(), merged.map(str::as_bytes), theirs.as_bytes())
    }

    #[test]
    fn a_change_on_top_of_the_users_edit_is_taken_as_it_is() {
        assert_eq!(reading(None, "a\nuser\nb\nc\nd\nfork\n"), Reading::AsItIs);
    }

    #[test]
    fn the_committed_version_is_a_revert() {
        assert_eq!(reading(None, COMMITTED), Reading::Revert);
    }

    #[test]
    fn a_change_of_the_committed_version_has_that_as_its_base() {
        assert_eq!(reading(None, "a\nb\nc\nd\nfork\n"), Reading::FromEarlier(Some(COMMITTED.into())));
    }

    #[test]
    fn a_reset_after_a_merge_takes_back_only_the_forks_own_change() {
        assert_eq!(reading(Some("a\nuser\nb\nc\nd\nfork\n"), COMMITTED), Reading::Restored(EDITED.into()));
    }

    #[test]
    fn a_stale_copy_that_was_merged_is_the_base_of_its_next_change() {
        assert_eq!(reading(Some("a\nb\nc\nd\nfork\n"), "a\nb\nc\nd\nfork\nmore\n"), Reading::AsItIs);
    }
}
