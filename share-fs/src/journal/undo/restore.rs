//! Makes the disk what a picture has become. Each change is journalled like the guest's, so an undo that is cut short can
//! be finished, and any can be undone.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::disk::{Disk, Found};
use super::picture::{Id, Listed, Object, Picture, Place, Source, TOP, Version, When};
use crate::journal::record::{State, Xattrs};
use crate::journal::{Intent, Journal, JournalError, Recorder, files, xattrs};

pub struct Restorer<'r> {
    journal: &'r Journal,
    picture: &'r Picture<'r>,
    disk: &'r Disk<'r>,
    recorder: &'r mut Recorder,
    /// The names that each object has on the disk at this moment.
    names: HashMap<Id, Vec<Place>>,
    /// Those that wait under a name of ours for their place to be ready.
    parked: HashSet<Id>,
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> JournalError {
    move |error| JournalError::File(path.to_owned(), error)
}

impl<'r> Restorer<'r> {
    pub fn run(
        journal: &'r Journal,
        picture: &'r Picture<'r>,
        disk: &'r Disk<'r>,
        recorder: &'r mut Recorder,
    ) -> Result<(), JournalError> {
        let mut this = Self { journal, picture, disk, recorder, names: HashMap::new(), parked: HashSet::new() };
        let (present, mut wanted) = (picture.list(When::Present), picture.list(When::Wanted));
        wanted.retain(|listed| {
            picture.objects[listed.id].on_disk.is_some() || picture.objects[listed.id].now.source != Source::Lost
        });
        let wanted_ids: HashSet<_> = wanted.iter().map(|listed| listed.id).chain([TOP]).collect();
        present.iter().for_each(|listed| this.names.entry(listed.id).or_default().push(listed.place.clone()));

        for Listed { place, id, path } in present.iter().rev() {
            if !picture.is_steady(place) || !wanted_ids.contains(&place.0) {
                this.clear(place, *id, &wanted_ids).map_err(at(path))?;
            }
        }
        let mut done = HashSet::new();
        for Listed { place, id, path } in &wanted {
            let is_new = !this.names.contains_key(id);
            if !picture.is_steady(place) {
                this.fill(place, *id).map_err(at(path))?;
            }
            if done.insert(*id) && !picture.state(*id).is_folder() {
                this.restore_file(path, &picture.objects[*id], is_new).map_err(at(path))?;
            }
        }
        // Last, and from the inside out, as each change of their entries moves their times.
        for Listed { id, path, .. } in wanted.iter().rev().filter(|listed| picture.state(listed.id).is_folder()) {
            this.restore_folder(path, &picture.objects[*id]).map_err(at(path))?;
        }
        Ok(())
    }

    fn path_of(&self, place: &Place) -> PathBuf {
        let upwards = std::iter::successors(Some(place), |(folder, _)| self.names.get(folder)?.first());
        upwards
            .map(|(_, name)| name)
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
            .fold("/".into(), |path: PathBuf, name| path.join(name))
    }

    fn folder_of(&self, place: &Place) -> io::Result<(Found, PathBuf)> {
        let path = self.path_of(place);
        Ok((self.disk.find(path.parent().unwrap_or(&path))?, path))
    }

    fn note_changed(&mut self, files: &[&Found]) -> io::Result<()> {
        files.iter().try_for_each(|found| found.stat_now().map(|stat| self.recorder.note_changed(&stat)))
    }

    /// Frees a name. If it is the last of an object that is wanted elsewhere, that is parked in a folder that stays.
    fn clear(&mut self, place: &Place, id: Id, wanted: &HashSet<Id>) -> io::Result<()> {
        if wanted.contains(&id) && self.names[&id].len() == 1 {
            let upwards = std::iter::successors(Some(place.0), |folder| Some(self.names.get(folder)?.first()?.0));
            let staying = upwards.into_iter().find(|folder| wanted.contains(folder)).unwrap_or(TOP);
            let name = OsString::from(format!(".vmtool-undo-{}-{id}", self.recorder.step()?.number));
            self.parked.insert(id);
            return self.rename(id, (staying, name));
        }
        let (folder, path) = self.folder_of(place)?;
        let (victim, _unlocked) = (self.disk.find(&path)?, self.disk.unlock(&folder));
        let flags = if victim.stat.identity.is_folder() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let remove = || fs::unlinkat(&folder.file, &place.1, flags);
        self.recorder.around(&[(&folder.path, &folder.stat)], Intent::Remove(victim.subject()), remove)?;
        self.names.entry(id).or_default().retain(|other| other != place);
        self.note_changed(&[&folder, &victim])?;
        self.recorder.forget(victim.stat.identity);
        Ok(())
    }

    fn rename(&mut self, id: Id, to: Place) -> io::Result<()> {
        let from = self.names[&id][0].clone();
        let ((old_folder, old_path), (new_folder, new_path)) = (self.folder_of(&from)?, self.folder_of(&to)?);
        let source = self.disk.find(&old_path)?;
        let unlocked = [&old_folder, &new_folder, &source].map(|found| self.disk.unlock(found));
        let intent = Intent::Rename { source: source.subject(), to: &new_path, target: None, is_exchange: false };
        let rename =
            || match fs::renameat_with(&old_folder.file, &from.1, &new_folder.file, &to.1, RenameFlags::NOREPLACE) {
                // Network file systems know no flags.
                Err(Errno::INVAL) if matches!(self.disk.find_if_there(&new_path), Ok(None)) => {
                    fs::renameat(&old_folder.file, &from.1, &new_folder.file, &to.1)
                }
                other => other,
            };
        self.recorder.around(
            &[(&old_folder.path, &old_folder.stat), (&new_folder.path, &new_folder.stat)],
            intent,
            rename,
        )?;
        drop(unlocked);
        self.names.insert(id, vec![to]);
        self.note_changed(&[&old_folder, &new_folder, &source])
    }

    /// Gives an object a free name: by moving it there, linking it, or making it, for now empty.
    fn fill(&mut self, place: &Place, id: Id) -> io::Result<()> {
        if self.parked.remove(&id) {
            return self.rename(id, place.clone());
        }
        let (folder, path) = self.folder_of(place)?;
        let twin = self
            .names
            .get(&id)
            .and_then(|names| names.first())
            .map(|name| self.disk.find(&self.path_of(name)))
            .transpose()?;
        let (Version { state, source }, name, unlocked) =
            (&self.picture.objects[id].now, &place.1, self.disk.unlock(&folder));
        let intent = match &twin {
            Some(twin) => Intent::Link { source: twin.subject(), path: &path },
            None => Intent::Create { path: &path, is_folder: state.is_folder(), was: Some(state.inode) },
        };
        let make = || match (&twin, state.kind(), source) {
            (Some(twin), ..) => self.disk.proc_fds.link(&twin.file, &folder.file, name),
            (_, FileType::Directory, _) => fs::mkdirat(&folder.file, name, Mode::RWXU),
            (_, FileType::Symlink, Source::Target(target)) => fs::symlinkat(&target.0, &folder.file, name),
            (_, kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket), _) => {
                fs::mknodat(&folder.file, name, kind, Mode::RUSR | Mode::WUSR, 0)
            }
            _ => Err(Errno::PERM),
        };
        self.recorder.around(&[(&folder.path, &folder.stat)], intent, make)?;
        drop(unlocked);
        let made = self.disk.find(&path)?;
        if twin.is_none() {
            self.recorder.note_created(&made.stat);
        }
        self.names.entry(id).or_default().push(place.clone());
        self.note_changed(&[&folder, &made])
    }

    /// In place, so that the file keeps its other names, and whatever else the host has attached to it.
    fn restore_file(&mut self, path: &Path, Object { base, now, xattrs, .. }: &Object, is_new: bool) -> io::Result<()> {
        if (!is_new && base == now) || now.source == Source::Lost {
            return Ok(());
        }
        let found = self.disk.find(path)?;
        let saved = match &now.source {
            Source::Saved(saved) => Some(self.journal.open_saved(saved)?),
            _ => None,
        };
        let is_cut = now.state.kind() == FileType::RegularFile && now.state.size != found.stat.stamp.size;
        let from = if matches!(now.source, Source::Saved(_) | Source::Bytes(_)) {
            Some(0)
        } else {
            is_cut.then_some(now.state.size)
        };
        self.recorder.before_changing(found.subject(), from)?;
        if let Some(length) = from {
            let mut file: File = files::reopen(self.disk.proc_fds, &found.file, OFlags::WRONLY)?;
            file.set_len(length)?;
            if let Source::Bytes(bytes) = &now.source {
                file.write_all(bytes)?;
            }
            saved
                .iter()
                .try_for_each(|saved| files::copy(saved, &file, now.state.size, || self.recorder.show_life()))?;
        }
        self.set_xattrs(&found, xattrs.as_ref().filter(|_| is_new))?;
        self.set_attributes(&found, &now.state, true)
    }

    fn restore_folder(
        &mut self,
        path: &Path,
        Object { base, now, on_disk, restores_time, xattrs, .. }: &Object,
    ) -> io::Result<()> {
        if on_disk.is_some() && base == now && !restores_time {
            return Ok(());
        }
        let found = self.disk.find(path)?;
        self.recorder.before_changing(found.subject(), None)?;
        self.set_xattrs(&found, xattrs.as_ref().filter(|_| on_disk.is_none()))?;
        self.set_attributes(&found, &now.state, *restores_time)
    }

    fn set_xattrs(&self, found: &Found, saved: Option<&Xattrs>) -> io::Result<()> {
        let restore = |saved| xattrs::restore(&files::reopen(self.disk.proc_fds, &found.file, OFlags::RDONLY)?, saved);
        saved.map_or(Ok(()), restore)
    }

    fn set_attributes(&mut self, found: &Found, state: &State, with_time: bool) -> io::Result<()> {
        let itself = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        // What was someone else's becomes ours, which is better than gone.
        let foreign = |error: Errno| if error == Errno::PERM { Ok(()) } else { Err(error) };
        if (state.uid, state.gid) != (found.stat.uid, found.stat.gid)
            && state.inode != 0
            && state.uid.max(state.gid) != u32::MAX
        {
            fs::chownat(&found.file, "", Some(Uid::from_raw(state.uid)), Some(Gid::from_raw(state.gid)), itself).ok();
        }
        if state.kind() != FileType::Symlink {
            self.disk.proc_fds.chmod(&found.file, state.mode).or_else(foreign)?;
        }
        if with_time {
            let last_modification = Timespec { tv_sec: state.modified.0, tv_nsec: state.modified.1.into() };
            let times = Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }, last_modification };
            fs::utimensat(&found.file, "", &times, itself).or_else(foreign)?;
        }
        self.note_changed(&[found])
    }
}
