//! Moves folders in the workspace.
//!
//! The folders of a group can swap places or turn inside out. So each is first taken out of the tree, from the deepest on,
//! and then put in its new place, from the top down.

use std::io;
use std::path::{Path, PathBuf};

use vmtool_share_fs::LocalShare;
use vmtool_share_fs::overlay::Move;

use super::records::{Rename, StoredPath};
use super::writer::{make_parents, with_writable};

/// The renames that make one group of moves.
pub struct Relocation {
    pub taking_out: Vec<Rename>,
    pub putting_in: Vec<Rename>,
    /// Their overall effect.
    pub moves: Vec<Rename>,
}

impl Relocation {
    /// Plans the renames. `session_id` makes the temporary names unique.
    pub fn new(share: &mut LocalShare, group: &[Move], session_id: &str) -> io::Result<Self> {
        let mut relocation = Self { taking_out: Vec::new(), putting_in: Vec::new(), moves: Vec::new() };
        for (number, Move { from, to, .. }) in group.iter().enumerate() {
            let inode = share.info(from)?.ok_or(io::ErrorKind::NotFound)?.inode;
            let aside = PathBuf::from(format!(".vmtool-moving-{session_id}-{number}"));
            let rename =
                |from: &Path, to: &Path| Rename { from: StoredPath(from.into()), to: StoredPath(to.into()), inode };
            relocation.taking_out.push(rename(from, &aside));
            relocation.putting_in.push(rename(&aside, to));
            relocation.moves.push(rename(from, to));
        }
        relocation.taking_out.sort_by(|one, other| other.from.0.cmp(&one.from.0));
        relocation.putting_in.sort_by(|one, other| one.to.0.cmp(&other.to.0));
        Ok(relocation)
    }

    /// Returns all renames, in order.
    pub fn renames(&self) -> Vec<Rename> {
        [&self.taking_out[..], &self.putting_in].concat()
    }
}

/// Renames a folder, without replacing anything.
pub fn rename(share: &mut LocalShare, from: &Path, to: &Path) -> io::Result<()> {
    make_parents(share, to)?;
    let [old_parent, new_parent] = [from, to].map(|path| path.parent().unwrap_or(path));
    let folders = [(old_parent, old_parent), (new_parent, new_parent), (from, to)];
    with_writable(share, &folders, |share| share.rename_new(from, to))
}

/// Reverses those of `renames` that have been made.
pub fn take_back(share: &mut LocalShare, renames: &[Rename]) -> io::Result<()> {
    for Rename { from: StoredPath(from), to: StoredPath(to), inode } in renames.iter().rev() {
        if share.info(to)?.is_some_and(|info| info.inode == *inode) {
            remove_empty_folders(share, from);
            rename(share, to, from)?;
        }
    }
    Ok(())
}

/// Removes `folder` if there are only folders in it. A rename has then made them as the parents of its target.
fn remove_empty_folders(share: &mut LocalShare, folder: &Path) {
    let Ok(names) = share.names_in(folder) else { return };
    for name in names {
        remove_empty_folders(share, &folder.join(name));
    }
    // If it stays, the rename reports that.
    share.remove(folder).ok();
}
