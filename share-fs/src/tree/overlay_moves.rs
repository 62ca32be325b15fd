//! Renames a file between the host and the overlay of held changes, as `sed -i` and most editors do to change one.
//!
//! The file is copied under a temporary name, which then replaces the target. The source is removed last.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{AtFlags, FileType, RenameFlags};
use rustix::io::Errno;
use vmtool_trace::OrTrace;

use super::overlay_changes::{Effect, Place};
use super::{Content, NewFile, NodeId, Tree};
use crate::Result;
use crate::guard::Edit;
use crate::host::Stat;
use crate::name::Name;
use crate::overlay::Overlay;
use crate::scheduler::Attempt;
use crate::wire::{SetattrIn, fattr};

const CHUNK_SIZE: usize = 256 << 10;
/// A larger file is left to the guest, so that the server is not busy for long.
const MAX_SIZE: u64 = 256 << 20;

impl Tree {
    /// Like [`Self::rename`], if only one of the two places is `overlay`'s. `is_to_overlay` says which.
    ///
    /// For a folder it fails with `EXDEV`, upon which programs such as `mv` move the files one by one.
    pub(super) fn rename_across(
        &mut self,
        overlay: &Overlay,
        (from, to): (Place<'_>, Place<'_>),
        is_to_overlay: bool,
        flags: RenameFlags,
    ) -> Result<()> {
        let share = from.folder.share;
        let stat = self.shares[share].find(&from.path())?.stat;
        if is_to_overlay {
            self.check_overlay(overlay, share, &to.path(), Effect::Write)?;
            self.check_guard(share, Edit::Remove(&self.host_path(from.folder, from.name.as_os_str())))?;
        } else {
            self.check_overlay(overlay, share, &from.path(), Effect::Remove)?;
        }
        let is_copyable = matches!(stat.identity.kind(), FileType::RegularFile | FileType::Symlink);
        if !is_copyable || stat.stamp.size > MAX_SIZE || flags.contains(RenameFlags::EXCHANGE) {
            return Err(Errno::XDEV);
        }
        // The steps below cannot be attempted again, so none of them may be deferred.
        self.scheduler.wait_for_all_writes()?;
        self.scheduler.set_attempt(Attempt::Blocking);
        let moved = self.lookup_in(from.folder, from.name)?.id;
        let temporary_name = Name::new(format!(".vmtool-move-{}-{moved}", std::process::id()).as_bytes())?;
        let temporary = Place { name: &temporary_name, ..to };
        let target_overlay = is_to_overlay.then_some(overlay);
        let outcome = self.create_copy(target_overlay, moved, &stat, temporary).and_then(|copy| {
            let renamed = self.fill_moved(moved, copy, &stat).and_then(|()| match target_overlay {
                Some(overlay) => self.rename_in_overlay(overlay, temporary, to, flags),
                None => self.rename(temporary.key(), to.key(), flags),
            });
            if renamed.is_err() {
                self.remove(to.folder.id, &temporary_name, AtFlags::empty()).ok_or_trace("remove an unfinished copy");
            }
            self.forget(copy, 1);
            renamed?;
            self.remove(from.folder.id, from.name, AtFlags::empty())?;
            self.give_node(moved, to)
        });
        self.forget(moved, 1);
        outcome
    }

    /// Creates an empty file like the node `source` at `place`, or a symlink with its target.
    fn create_copy(
        &mut self,
        overlay: Option<&Overlay>,
        source: NodeId,
        stat: &Stat,
        place: Place<'_>,
    ) -> Result<NodeId> {
        let target = if stat.identity.kind() == FileType::Symlink { Some(self.readlink(source)?) } else { None };
        let new =
            target.as_ref().map_or(NewFile::Node(stat.mode), |target| NewFile::Symlink(OsStr::from_bytes(target)));
        let entry = match overlay {
            Some(overlay) => self.create_in_overlay(overlay, place, &new),
            None => self.create(place.folder.id, place.name, new),
        };
        Ok(entry?.id)
    }

    /// Gives the node `copy` the content and the modification time of `source`.
    fn fill_moved(&mut self, source: NodeId, copy: NodeId, stat: &Stat) -> Result<()> {
        let mut chunk = vec![0; CHUNK_SIZE];
        let mut offset = 0;
        while offset < stat.stamp.size && stat.identity.kind() == FileType::RegularFile {
            let content @ Content::File(_) = self.read(source)? else { return Err(Errno::ACCESS) };
            let count = content.read_into(&mut chunk, 0, offset, CHUNK_SIZE)?;
            match self.write(copy, Some(offset), count, &mut &chunk[..count])? {
                0 => break,
                written => offset += written as u64,
            }
        }
        let (mtime, mtimensec) = stat.stamp.mtime;
        self.setattr(copy, &SetattrIn { valid: fattr::MTIME, mtime, mtimensec, ..SetattrIn::default() }).map(drop)
    }

    /// Makes `id` the node of the copy at `place`, as the guest believes it to be.
    fn give_node(&mut self, id: NodeId, place: Place<'_>) -> Result<()> {
        let (share, path) = (place.folder.share, place.path());
        let found = self.shares[share].find(&path)?;
        let node = self.nodes.get_mut(id)?;
        let has_other_names = !node.names.is_empty();
        (node.unlinked_by_guest, node.is_hidden, node.mode_set_by_guest) = (false, false, true);
        self.nodes.attach(place.folder.id, place.name, id);
        if has_other_names {
            self.refresh_name(share, &path)
        } else {
            self.adopt(id, &path, &found)
        }
        Ok(())
    }
}
