//! Changes the disk to the wanted version of a [`ShadowTree`].
//!
//! Each change is journalled like the guest's. So an interrupted undo can be finished, and any undo can be undone.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use vmtool_trace::OrTrace;

use super::disk::UndoDisk;
use super::held;
use super::shadow_tree::{
    ContentSource, FileId, FileVersion, Location, ROOT, ShadowEntry, ShadowFile, ShadowTree, When,
};
use crate::files;
use crate::journal::record::{FileState, Xattrs};
use crate::journal::{FoundFile, Journal, JournalError, NameChange, Recorder, xattrs};

/// Makes a system call act on the file that a descriptor names, even if that is a symlink.
const THE_FILE_ITSELF: AtFlags = AtFlags::EMPTY_PATH.union(AtFlags::SYMLINK_NOFOLLOW);

/// The state of an undo while it changes the disk.
pub struct Restorer<'r> {
    journal: &'r Journal,
    tree: &'r ShadowTree<'r>,
    disk: &'r UndoDisk<'r>,
    recorder: &'r mut Recorder,
    /// The names that each file has on the disk at this moment.
    names: HashMap<FileId, Vec<Location>>,
    /// The files that wait under a temporary name until their wanted location is ready.
    parked: HashSet<FileId>,
}

impl<'r> Restorer<'r> {
    /// Removes the names that must go, adds those that are wanted, and restores content and attributes.
    pub fn run(
        journal: &'r Journal,
        tree: &'r ShadowTree<'r>,
        disk: &'r UndoDisk<'r>,
        recorder: &'r mut Recorder,
    ) -> Result<(), JournalError> {
        let mut restorer = Self { journal, tree, disk, recorder, names: HashMap::new(), parked: HashSet::new() };
        let check = |path: &Path, outcome: io::Result<()>| match outcome {
            // A held file can vanish or appear meanwhile, as the same undo changes the host's file beneath it.
            Err(error) if held::contains(disk, path) && held::is_about_existence(&error) => Ok(()),
            outcome => outcome.map_err(|error| JournalError::File(path.to_owned(), error)),
        };
        let present = tree.list(When::Present);
        let mut wanted = tree.list(When::Wanted);
        // A file that is neither on the disk nor in the journal cannot be brought back.
        wanted.retain(|entry| {
            tree.files[entry.id].on_disk.is_some() || tree.files[entry.id].wanted.source != ContentSource::Lost
        });
        let wanted_ids: HashSet<_> = wanted.iter().map(|entry| entry.id).chain([ROOT]).collect();
        for entry in &present {
            restorer.names.entry(entry.id).or_default().push(entry.location.clone());
        }

        for ShadowEntry { location, id, path } in present.iter().rev() {
            if !tree.is_unchanged(location) || !wanted_ids.contains(&location.0) {
                check(path, restorer.free_name(location, *id, &wanted_ids))?;
            }
        }
        let mut done = HashSet::new();
        for ShadowEntry { location, id, path } in &wanted {
            let is_new = !restorer.names.contains_key(id);
            if !tree.is_unchanged(location) {
                check(path, restorer.give_name(location, *id))?;
            }
            if done.insert(*id) && !tree.state(*id).is_folder() {
                check(path, restorer.restore_file(path, &tree.files[*id], is_new))?;
            }
        }
        // Folders come last, and from the inside out, since each change of their entries moves their times.
        for ShadowEntry { id, path, .. } in wanted.iter().rev().filter(|entry| tree.state(entry.id).is_folder()) {
            check(path, restorer.restore_folder(path, &tree.files[*id]))?;
        }
        Ok(())
    }

    /// Returns the path that a location has on the disk at this moment.
    fn path_of(&self, location: &Location) -> PathBuf {
        let upwards = std::iter::successors(Some(location), |(folder, _)| self.names.get(folder)?.first());
        let names: Vec<_> = upwards.map(|(_, name)| name).collect();
        let mut path = PathBuf::from("/");
        path.extend(names.into_iter().rev());
        path
    }

    /// Opens the folder of a location, and returns it with the location's own path.
    fn folder_of(&self, location: &Location) -> io::Result<(FoundFile, PathBuf)> {
        let path = self.path_of(location);
        Ok((self.disk.find(path.parent().unwrap_or(&path))?, path))
    }

    /// Tells the recorder the state of each of `files` after a change.
    fn note_changed(&mut self, files: &[&FoundFile]) -> io::Result<()> {
        for found in files {
            self.recorder.note_changed(&self.disk.stat_now(found)?);
        }
        Ok(())
    }

    /// Removes a name.
    /// If it is the last name of a file that is wanted elsewhere, the file is parked in a folder that stays.
    fn free_name(&mut self, location: &Location, id: FileId, wanted: &HashSet<FileId>) -> io::Result<()> {
        if wanted.contains(&id) && self.names[&id].len() == 1 {
            let upwards = std::iter::successors(Some(location.0), |folder| Some(self.names.get(folder)?.first()?.0));
            let staying = upwards.into_iter().find(|folder| wanted.contains(folder)).unwrap_or(ROOT);
            let name = OsString::from(format!(".vmtool-undo-{}-{id}", self.recorder.step()?.number));
            self.parked.insert(id);
            return self.rename(id, (staying, name));
        }
        let (folder, path) = self.folder_of(location)?;
        let victim = self.disk.find(&path)?;
        let _access = self.disk.grant_access(&folder);
        let remove = || self.disk.remove(&folder, &location.1, &victim);
        self.recorder.record_name_change(
            &[(&folder.path, &folder.stat)],
            NameChange::Remove(victim.file_ref()),
            remove,
        )?;
        self.names.entry(id).or_default().retain(|other| other != location);
        self.note_changed(&[&folder, &victim])?;
        self.recorder.forget(victim.stat.identity);
        Ok(())
    }

    /// Moves a file that has one name to the free location `to`.
    fn rename(&mut self, id: FileId, to: Location) -> io::Result<()> {
        let from = self.names[&id][0].clone();
        let (old_folder, old_path) = self.folder_of(&from)?;
        let (new_folder, new_path) = self.folder_of(&to)?;
        let source = self.disk.find_for_change(&old_path, false)?;
        let access = [&old_folder, &new_folder, &source].map(|found| self.disk.grant_access(found));
        let name_change =
            NameChange::Rename { source: source.file_ref(), to: &new_path, target: None, is_exchange: false };
        let rename = || self.disk.rename((&old_folder, &from.1), (&new_folder, &to.1));
        self.recorder.record_name_change(
            &[(&old_folder.path, &old_folder.stat), (&new_folder.path, &new_folder.stat)],
            name_change,
            rename,
        )?;
        drop(access);
        self.names.insert(id, vec![to]);
        self.note_changed(&[&old_folder, &new_folder, &source])
    }

    /// Gives a file a name that is free, by moving it there, linking it, or creating it empty.
    fn give_name(&mut self, location: &Location, id: FileId) -> io::Result<()> {
        if self.parked.remove(&id) {
            return self.rename(id, location.clone());
        }
        let (folder, path) = self.folder_of(location)?;
        let linked = match self.names.get(&id).and_then(|names| names.first()) {
            Some(other_name) => Some(self.disk.find_for_change(&self.path_of(other_name), false)?),
            None => None,
        };
        let FileVersion { state, source } = &self.tree.files[id].wanted;
        let name = &location.1;
        let access = self.disk.grant_access(&folder);
        let name_change = match &linked {
            Some(linked) => NameChange::Link { source: linked.file_ref(), path: &path },
            None => NameChange::Create { path: &path, is_folder: state.is_folder(), original_inode: Some(state.inode) },
        };
        let make_in = |folder: BorrowedFd<'_>| match (&linked, state.kind(), source) {
            (Some(linked), ..) => self.disk.proc_fds.link(&linked.file, folder, name),
            (_, FileType::Directory, _) => fs::mkdirat(folder, name, Mode::RWXU),
            (_, FileType::Symlink, ContentSource::Target(target)) => fs::symlinkat(&target.0, folder, name),
            (_, kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket), _) => {
                fs::mknodat(folder, name, kind, Mode::RUSR | Mode::WUSR, 0)
            }
            _ => Err(Errno::PERM),
        };
        let make = || match source {
            ContentSource::Lower(origin) if linked.is_none() && self.disk.undelete(&path, origin)? => Ok(()),
            _ => self.disk.create(&folder, name, make_in),
        };
        self.recorder.record_name_change(&[(&folder.path, &folder.stat)], name_change, make)?;
        drop(access);
        let made = self.disk.find(&path)?;
        if linked.is_none() {
            self.recorder.note_created(&made.stat);
        }
        self.names.entry(id).or_default().push(location.clone());
        self.note_changed(&[&folder, &made])
    }

    /// Restores the content and attributes of a file other than a folder.
    /// `is_new` says that the undo has just created it.
    ///
    /// It writes in place, so that the file keeps its other names, and whatever else the host has attached to it.
    fn restore_file(&mut self, path: &Path, file: &ShadowFile, is_new: bool) -> io::Result<()> {
        let ShadowFile { present, wanted, xattrs, .. } = file;
        if (!is_new && present == wanted) || wanted.source == ContentSource::Lost {
            return Ok(());
        }
        // A lower file that the view shows again needs nothing more.
        if matches!(wanted.source, ContentSource::Lower(_)) && self.disk.find(path)?.origin.is_some() {
            return Ok(());
        }
        let found = self.disk.find_for_change(path, true)?;
        let saved = match &wanted.source {
            ContentSource::Saved(saved) => Some(self.journal.open_saved(saved)?),
            ContentSource::Lower(origin) => Some(self.open_unchanged_lower(origin, &wanted.state)?),
            _ => None,
        };
        let is_resized = wanted.state.kind() == FileType::RegularFile && wanted.state.size != found.stat.stamp.size;
        // The offset from which the content changes. A file that was only appended to is just truncated.
        let from = if saved.is_some() || matches!(wanted.source, ContentSource::Bytes(_)) {
            Some(0)
        } else {
            is_resized.then_some(wanted.state.size)
        };
        self.recorder.save_before_change(found.file_ref(), from)?;
        if let Some(length) = from {
            let mut file: File = files::reopen(self.disk.proc_fds, &found.file, OFlags::WRONLY)?;
            file.set_len(length)?;
            if let ContentSource::Bytes(bytes) = &wanted.source {
                file.write_all(bytes)?;
            }
            if let Some(saved) = &saved {
                files::copy(saved, &file, wanted.state.size, || self.recorder.heartbeat())?;
            }
        }
        if is_new && let Some(xattrs) = xattrs {
            self.set_xattrs(&found, xattrs)?;
        }
        self.set_owner_and_mode(&found, &wanted.state)?;
        set_mtime(&found, &wanted.state)?;
        self.note_changed(&[&found])
    }

    /// Opens an overlay's lower file in order to copy it. One that the user has changed may have become a secret.
    fn open_unchanged_lower(&self, origin: &Path, state: &FileState) -> io::Result<File> {
        let lower = self.disk.find_lower(origin)?;
        if !state.has_content_of(&(&lower.stat).into()) {
            return Err(io::Error::other("it has been changed outside the fork since"));
        }
        self.disk.open(&lower)
    }

    /// Restores a folder's attributes.
    fn restore_folder(&mut self, path: &Path, folder: &ShadowFile) -> io::Result<()> {
        let ShadowFile { present, wanted, on_disk, restores_mtime, xattrs, .. } = folder;
        if on_disk.is_some() && present == wanted && !restores_mtime {
            return Ok(());
        }
        let now = self.disk.find(path)?.stat;
        let changes_mode = (now.mode, now.uid, now.gid) != (wanted.state.mode, wanted.state.uid, wanted.state.gid);
        let found = self.disk.find_for_change(path, changes_mode)?;
        self.recorder.save_before_change(found.file_ref(), None)?;
        if on_disk.is_none()
            && let Some(xattrs) = xattrs
        {
            self.set_xattrs(&found, xattrs)?;
        }
        if changes_mode {
            self.set_owner_and_mode(&found, &wanted.state)?;
        }
        if *restores_mtime {
            set_mtime(&found, &wanted.state)?;
        }
        self.note_changed(&[&found])
    }

    fn set_xattrs(&self, found: &FoundFile, saved: &Xattrs) -> io::Result<()> {
        xattrs::restore(&files::reopen(self.disk.proc_fds, &found.file, OFlags::RDONLY)?, saved)
    }

    fn set_owner_and_mode(&self, found: &FoundFile, state: &FileState) -> io::Result<()> {
        // A state without an inode was made up by the undo, and has no owner.
        let has_owner = state.inode != 0 && state.uid.max(state.gid) != u32::MAX;
        if has_owner && (state.uid, state.gid) != (found.stat.uid, found.stat.gid) {
            // If this fails, another user's file comes back as ours, which is better than losing it.
            fs::chownat(
                &found.file,
                "",
                Some(Uid::from_raw(state.uid)),
                Some(Gid::from_raw(state.gid)),
                THE_FILE_ITSELF,
            )
            .ok_or_trace("restore a file's owner");
        }
        if state.kind() != FileType::Symlink {
            ignore_eperm(self.disk.proc_fds.chmod(&found.file, state.mode))?;
        }
        Ok(())
    }
}

fn set_mtime(found: &FoundFile, state: &FileState) -> io::Result<()> {
    let last_modification = Timespec { tv_sec: state.mtime.0, tv_nsec: state.mtime.1.into() };
    let times = Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }, last_modification };
    ignore_eperm(fs::utimensat(&found.file, "", &times, THE_FILE_ITSELF))
}

/// Ignores the failure to set an attribute of another user's file.
fn ignore_eperm(result: crate::Result<()>) -> io::Result<()> {
    match result {
        Ok(()) | Err(Errno::PERM) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
