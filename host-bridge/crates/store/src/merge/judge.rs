//! Reads the three versions of a path, and applies the rules to them.

use std::io;

use rustix::fs::FileType;
use vmtool_share_fs::LocalShare;
use vmtool_share_fs::overlay::Overlay;

use super::item::{Action, Item, describe_clash};
use super::lines::{self, Clash};
use super::records::Records;
use super::report::Outcome;
use super::reverts::{self, Past, Reading};
use super::rules::{self, Decision};
use super::version::{self, Files, Version, is_same};
use crate::branches::Version as Committed;
use crate::host_call::PARTIAL_FILE;

/// The most bytes of combined texts that one merge holds in memory.
const MAX_COMBINED_BYTES: usize = 256 << 20;

/// Decides about one item after another.
pub struct Judge<'j> {
    pub overlay: &'j Overlay,
    pub records: &'j Records,
    /// It is `None` for held changes.
    pub past: Option<Past<'j>>,
    pub combined_bytes: usize,
}

/// A version that stands in for one of an item's, with its content.
struct Substitute {
    version: Option<Version>,
    content: Option<Vec<u8>>,
}

impl Substitute {
    fn new(model: &Version, content: Option<Vec<u8>>) -> Self {
        Self { version: content.as_ref().map(|content| model.with_content(content)), content }
    }
}

impl Judge<'_> {
    /// Fills in `item`. Returns false if the overlay has no net change there.
    pub fn judge(&mut self, item: &mut Item, share: &mut LocalShare) -> bool {
        let read = self.read_sides(item, share);
        item.is_unreadable = read.is_err();
        let judged =
            read.and_then(|has_change| if has_change { self.decide(item, share).map(|()| true) } else { Ok(false) });
        judged.unwrap_or_else(|error| {
            item.refuse(share, &error);
            true
        })
    }

    /// Reads their version and, if that differs from the base, ours. Returns whether it differs.
    fn read_sides(&mut self, item: &mut Item, share: &mut LocalShare) -> io::Result<bool> {
        let peers = [item.base.as_ref()];
        item.theirs = item.info.map(|info| self.overlay.version(&item.path, &info, &peers)).transpose()?;
        if is_same(item.base.as_ref(), item.theirs.as_ref()) {
            return Ok(false);
        }
        if let Some(path) = &item.host_path {
            item.ours = share.info(path)?.map(|info| share.version(path, &info, &peers)).transpose()?;
        }
        // The user may have copied a large file from the fork.
        if let (Some(ours), Some(theirs), Some(path)) = (&mut item.ours, &mut item.theirs, &item.host_path)
            && ours.is_large()
            && ours.size == theirs.size
            && !item.base.as_ref().is_some_and(|base| base.has_content_of(ours))
        {
            ours.sha256 = Some(version::hash(share.open(path)?, ours.size)?);
            theirs.sha256 = Some(version::hash(self.overlay.open(&item.path)?, theirs.size)?);
        }
        Ok(true)
    }

    fn decide(&mut self, item: &mut Item, share: &mut LocalShare) -> io::Result<()> {
        item.has_user_edit = self.past.as_ref().is_some_and(|past| past.has_user_edit(item));
        if is_same(item.ours.as_ref(), item.theirs.as_ref()) {
            return Ok(());
        }
        if item.path.ends_with(PARTIAL_FILE) {
            return Err(io::Error::other("vmtool uses that name itself"));
        }
        if matches!(item.kind(), FileType::CharacterDevice | FileType::BlockDevice | FileType::Unknown) {
            return Err(io::Error::other("it is a device"));
        }
        let (mut base, mut theirs) = (None, None);
        match (self.reading(item, share)?, &item.theirs) {
            (Reading::Revert, Some(_)) => item.leave(Outcome::Kept, "the fork has only put back an older version"),
            (Reading::Revert, None) => {
                item.leave(Outcome::Kept, "the fork has deleted it, but you wrote it after the fork was made");
            }
            (Reading::Conflict(clash), _) => item.leave(Outcome::Conflict, describe_clash(clash)),
            (Reading::FromEarlier(content), Some(model)) => {
                // With their mode, the base lets the user's mode stay too.
                base = Some(Substitute::new(model, content));
            }
            (Reading::Restored(content), Some(model)) => theirs = Some(Substitute::new(model, Some(content))),
            _ => {}
        }
        if item.outcome == Outcome::Applied { self.merge(item, share, base, theirs) } else { Ok(()) }
    }

    /// Finds out whether the fork has made its change on top of an older version than the base.
    fn reading(&mut self, item: &mut Item, share: &mut LocalShare) -> io::Result<Reading> {
        let Some(past) = &mut self.past else { return Ok(Reading::AsItIs) };
        let may_be_restored = item.merged.is_none() && item.base.is_none() && item.ours.is_none();
        let earlier = if item.has_user_edit {
            past.earlier_versions(item)
        } else if may_be_restored && !item.is_folder() && !item.is_in_ignored_folder && item.host_path.is_some() {
            past.deleted_since_start(item.place()).map(|version| vec![version])
        } else {
            None
        };
        let Some(earlier) = earlier else { return Ok(Reading::AsItIs) };
        let Some(theirs) = &mut item.theirs else { return Ok(Reading::Revert) };
        if item.base.as_ref().is_some_and(|base| base.has_content_of(theirs)) {
            return Ok(Reading::AsItIs);
        }
        if theirs.is_large() && earlier.iter().any(|version| matches!(version, Committed::Sha256(_))) {
            theirs.sha256 = Some(version::hash(self.overlay.open(&item.path)?, theirs.size)?);
        }
        let theirs = theirs.clone();
        let is_older = earlier.iter().any(|version| reverts::is_content_of(version, &theirs));
        let Some(overlay_base) = &item.overlay_base else {
            // The base is the file that the user has deleted, and any other content conflicts with that alike.
            return Ok(if is_older { Reading::Revert } else { Reading::FromEarlier(Some(Vec::new())) });
        };
        if overlay_base.info.kind() != theirs.kind() && !is_older {
            return Ok(Reading::FromEarlier(None));
        }

        let as_text = |content: Option<Vec<u8>>| content.filter(|content| theirs.is_file() && lines::is_text(content));
        let effective_base = as_text(item.base_content(self.overlay, self.records, share)?);
        let (base, merged) = match item.merged {
            Some(_) => (as_text(self.overlay.base_content(overlay_base)?), effective_base),
            None => (effective_base, None),
        };
        let text_of = |version: &Committed| match version {
            Committed::Absent => Some(None),
            Committed::Content(content) => Some(Some(content.clone())),
            Committed::Sha256(_) => None,
        };
        Ok(match (base, as_text(self.overlay.content(&item.path, &theirs)?)) {
            (Some(base), Some(theirs)) if item.merged.is_none() || merged.is_some() => {
                reverts::read_text(earlier.iter().filter_map(text_of).collect(), &base, merged.as_deref(), &theirs)
            }
            _ if is_older => Reading::Revert,
            _ if earlier.is_empty() || item.merged.is_some() || !theirs.is_file() => Reading::AsItIs,
            // Nothing shows which version a binary file was made from.
            _ => Reading::Conflict(Clash::Binary),
        })
    }

    /// Sets the item's action, with substitutes for its base and for their version if there are any.
    fn merge(
        &mut self,
        item: &mut Item,
        share: &mut LocalShare,
        base: Option<Substitute>,
        theirs: Option<Substitute>,
    ) -> io::Result<()> {
        let mut decision = rules::decide(
            base.as_ref().map_or(&item.base, |base| &base.version).as_ref(),
            item.ours.as_ref(),
            theirs.as_ref().map_or(&item.theirs, |theirs| &theirs.version).as_ref(),
        );
        let has_user_mode = self.past.as_ref().is_some_and(|past| past.has_user_mode(item));
        if let Some(ours) = item.ours.as_ref().filter(|ours| has_user_mode && ours.kind() == item.kind()) {
            match &mut decision {
                Decision::Take(permissions) | Decision::Combine(permissions) => *permissions = ours.permissions(),
                Decision::SetPermissions(_) => {
                    item.leave(Outcome::Kept, "you have changed its mode since the fork was made");
                    return Ok(());
                }
                _ => {}
            }
        }
        let is_restored = theirs.is_some();
        let restored = theirs.and_then(|theirs| theirs.content);
        match decision {
            Decision::Leave if is_restored && is_same(item.base.as_ref(), item.ours.as_ref()) => {
                item.leave(Outcome::Kept, "the fork has only put back an older version");
            }
            Decision::Leave => {}
            Decision::Remove => item.action = Action::Remove,
            Decision::SetPermissions(permissions) => item.action = Action::SetPermissions(permissions),
            Decision::Conflict(reason) => item.leave(Outcome::Conflict, reason),
            Decision::Take(permissions) => self.write(item, permissions, restored),
            Decision::Combine(permissions) => {
                let base = match base {
                    Some(base) => base.content,
                    None => item.base_content(self.overlay, self.records, share)?,
                };
                let ours = item.ours.as_ref().map(|ours| share.content(item.place(), ours)).transpose()?.flatten();
                let theirs = match (restored, &item.theirs) {
                    (None, Some(theirs)) => self.overlay.content(&item.path, theirs)?,
                    (restored, _) => restored,
                };
                match (base, ours, theirs) {
                    (Some(base), Some(ours), Some(theirs)) => match lines::combine(&base, &ours, &theirs) {
                        Ok(combined) => self.write(item, permissions, Some(combined)),
                        Err(clash) => item.leave(Outcome::Conflict, describe_clash(clash)),
                    },
                    (None, Some(ours), Some(theirs)) if lines::is_text(&ours) && lines::is_text(&theirs) => {
                        item.leave(
                            Outcome::Conflict,
                            "both sides have changed it, and their common version is not kept",
                        );
                    }
                    _ => item.leave(Outcome::Conflict, describe_clash(Clash::Binary)),
                }
            }
        }
        Ok(())
    }

    fn write(&mut self, item: &mut Item, permissions: u32, combined: Option<Vec<u8>>) {
        if let Some(combined) = &combined {
            if item.ours.as_ref().is_some_and(|ours| ours.holds(combined) && ours.permissions() == permissions) {
                return;
            }
            self.combined_bytes += combined.len();
            if self.combined_bytes > MAX_COMBINED_BYTES {
                return item.leave(Outcome::Conflict, "there is too much text to combine in one merge");
            }
            item.outcome = Outcome::Combined;
        }
        item.action = Action::Write { permissions, combined };
    }
}
