//! Changes single files of the workspace. Each is checked as late as it can be, because the user may be editing it.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use vmtool_share_fs::LocalShare;
use vmtool_share_fs::overlay::Overlay;

use super::item::Item;
use super::version::{Files, HashingReader, Version, is_same};
use crate::host_call::PARTIAL_FILE;

/// The permissions that the owner needs to change a folder's entries.
const WRITE_AND_SEARCH: u32 = 0o300;

/// Writes an overlay's files to the workspace.
pub struct FileWriter<'w> {
    pub share: &'w mut LocalShare,
    pub overlay: &'w Overlay,
    pub workspace: &'w Path,
    /// Whether the user has approved these changes, so that the guard lets them through.
    pub is_approved: bool,
    /// The workspace's files that equal a file of the overlay, by the inode number of that.
    pub twins: HashMap<u64, (PathBuf, Version)>,
}

fn parent_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn changed_meanwhile() -> io::Error {
    io::Error::other("it has changed during the merge; merge again")
}

/// Runs `change`. If it is not permitted, runs it again with the read-only ones of `folders` writable.
///
/// Each folder is given by its path before the change, and its path after a change that succeeds.
pub fn with_writable(
    share: &mut LocalShare,
    folders: &[(&Path, &Path)],
    mut change: impl FnMut(&mut LocalShare) -> io::Result<()>,
) -> io::Result<()> {
    let error = match change(share) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => error,
        result => return result,
    };
    let mut opened = Vec::new();
    for (before, after) in folders {
        if let Some(mode) = share.mode(before)?.filter(|mode| mode & WRITE_AND_SEARCH != WRITE_AND_SEARCH)
            && share.set_permissions(before, mode | WRITE_AND_SEARCH).is_ok()
        {
            opened.push((before, after, mode));
        }
    }
    let result = if opened.is_empty() { Err(error) } else { change(share) };
    for (before, after, mode) in opened {
        share.set_permissions(if result.is_ok() { after } else { before }, mode)?;
    }
    result
}

/// Fails unless the workspace has `expected` at `path`.
fn check(share: &mut LocalShare, path: &Path, expected: Option<&Version>) -> io::Result<()> {
    let present = share.info(path)?.map(|info| share.version(path, &info, &[expected])).transpose()?;
    let are_folders = present.as_ref().zip(expected).is_some_and(|(one, other)| one.is_folder() && other.is_folder());
    if are_folders || is_same(present.as_ref(), expected) { Ok(()) } else { Err(changed_meanwhile()) }
}

/// Creates the missing folders above `path`.
pub fn make_parents(share: &mut LocalShare, path: &Path) -> io::Result<()> {
    let mut missing = Vec::new();
    for folder in path.ancestors().skip(1).filter(|folder| folder.parent().is_some()) {
        if share.mode(folder)?.is_some() {
            break;
        }
        missing.push(folder);
    }
    let Some(parent) = missing.last().map(|outermost| parent_of(outermost)) else { return Ok(()) };
    with_writable(share, &[(parent, parent)], |share| share.make_folders(parent_of(path)))
}

impl FileWriter<'_> {
    /// Runs `change`, which changes the name `path`.
    fn change_name(&mut self, path: &Path, change: impl FnMut(&mut LocalShare) -> io::Result<()>) -> io::Result<()> {
        if self.is_approved {
            self.share.approve(path);
        }
        self.share.in_one_folder(|share| with_writable(share, &[(parent_of(path), parent_of(path))], change))
    }

    /// Removes the workspace's file, or its folder if that is empty.
    pub fn remove(&mut self, item: &Item) -> io::Result<()> {
        self.change_name(item.place(), |share| {
            check(share, item.place(), item.ours.as_ref())?;
            share.remove(item.place())
        })
    }

    /// Creates a folder, which its owner can fill whatever its `permissions` are.
    pub fn make_folder(&mut self, item: &Item, permissions: u32) -> io::Result<()> {
        self.change_name(&item.path, |share| {
            make_parents(share, &item.path)?;
            share.make_folders(&item.path)
        })?;
        self.set_folder_permissions(item, permissions | 0o700)
    }

    pub fn set_folder_permissions(&mut self, item: &Item, permissions: u32) -> io::Result<()> {
        let info = self.share.info(&item.path)?.filter(|info| info.is_folder()).ok_or_else(changed_meanwhile)?;
        if info.mode & 0o777 == permissions {
            return Ok(());
        }
        self.change_name(&item.path, |share| share.set_permissions(&item.path, permissions))
    }

    pub fn set_file_permissions(&mut self, item: &mut Item, permissions: u32) -> io::Result<()> {
        // The file's other names must keep their mode.
        let has_their_content =
            item.ours.as_ref().zip(item.theirs.as_ref()).is_some_and(|(ours, theirs)| ours.has_content_of(theirs));
        if has_their_content && self.share.link_count(&item.path)? > 1 {
            return self.write(item, permissions, None);
        }
        self.change_name(&item.path, |share| {
            check(share, &item.path, item.ours.as_ref())?;
            share.set_permissions(&item.path, permissions)
        })?;
        self.twins
            .extend(item.info.zip(item.theirs.clone()).map(|(info, theirs)| (info.inode, (item.path.clone(), theirs))));
        Ok(())
    }

    /// Puts their file in place, or one with the `combined` content. It is made under a temporary name, so that it appears
    /// whole or not at all. A large file gets its hash on the way.
    pub fn write(&mut self, item: &mut Item, permissions: u32, combined: Option<&[u8]>) -> io::Result<()> {
        let (Some(theirs), Some(info)) = (&mut item.theirs, item.info) else { return Ok(()) };
        let path = &item.path;
        // An approval is for the path alone, and the folder around that is guarded too.
        let partial = if self.is_approved { PARTIAL_FILE.into() } else { path.with_file_name(PARTIAL_FILE) };
        let expected = item.ours.as_ref().filter(|ours| !ours.is_folder());
        let is_exact = combined.is_none() && permissions == theirs.permissions();
        let twin = self.twin(info.inode, path).filter(|_| is_exact);
        if theirs.is_large() && twin.is_none() {
            let disk = rustix::fs::statvfs(self.workspace)?;
            if theirs.size > disk.f_bavail.saturating_mul(disk.f_frsize) {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        let mut overlay = self.overlay;
        let mut put_in_place = |share: &mut LocalShare| {
            let linked = twin.as_ref().filter(|(twin, _)| share.make_hard_link(twin, &partial).is_ok());
            match (linked, combined, theirs.kind()) {
                (Some((_, twin)), ..) => theirs.sha256.clone_from(&twin.sha256),
                (None, Some(combined), _) => share.make_file(&partial, 0o600, combined)?,
                (None, None, FileType::Symlink) => {
                    let target = overlay.content(path, theirs)?.ok_or_else(changed_meanwhile)?;
                    share.make_link(&partial, std::ffi::OsString::from_vec(target).as_ref())?;
                }
                (None, None, FileType::RegularFile) => {
                    let mut content = HashingReader::new(overlay.open(path)?.take(theirs.size));
                    share.make_file(&partial, 0o600, &mut content)?;
                    let hash = content.finish();
                    let is_as_planned = match &theirs.sha256 {
                        Some(planned) => *planned == hash,
                        None => overlay.info(path)? == Some(info),
                    };
                    if !is_as_planned {
                        return Err(changed_meanwhile());
                    }
                    theirs.sha256 = Some(hash);
                }
                (None, None, _) => share.make_special_file(&partial, theirs.mode)?,
            }
            if linked.is_none() && theirs.kind() != FileType::Symlink {
                share.set_permissions(&partial, permissions)?;
            }
            check(share, path, expected)?;
            if expected.is_some() { share.rename(&partial, path) } else { share.rename_new(&partial, path) }
        };
        self.change_name(path, |share| {
            make_parents(share, path)?;
            // There is one only if an earlier merge was killed.
            remove_if_present(share, &partial)?;
            let result = put_in_place(share);
            // A rename between two links of one file leaves both.
            if result.is_err() || twin.is_some() {
                remove_if_present(share, &partial)?;
            }
            result
        })?;
        if is_exact {
            self.twins.entry(info.inode).or_insert_with(|| (path.clone(), theirs.clone()));
        }
        Ok(())
    }

    /// Returns the workspace's file that the one at `path` should be a hard link to.
    fn twin(&mut self, inode: u64, path: &Path) -> Option<(PathBuf, Version)> {
        let (twin, version) =
            self.twins.remove(&inode).filter(|(_, version)| version.is_file() && !self.is_approved)?;
        // A guarded file must have no other name by which it could be changed.
        let is_guarded = [&twin, path].iter().any(|path| self.share.denial_of_change(path, false, false).is_some());
        if is_guarded || check(self.share, &twin, Some(&version)).is_err() {
            return None;
        }
        self.twins.insert(inode, (twin.clone(), version.clone()));
        Some((twin, version))
    }
}

fn remove_if_present(share: &mut LocalShare, path: &Path) -> io::Result<()> {
    if share.mode(path)?.is_some() { share.remove(path) } else { Ok(()) }
}
