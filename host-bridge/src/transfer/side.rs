//! One side's workspace. All content is read and written through the file server's code, and so within its rules.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ring::digest::{Context, SHA256};
use rustix::fs::FileType;
use vmtool_base::text;
use vmtool_sandbox::plan::Plan;
use vmtool_sandbox::session::{self};
use vmtool_settings::Settings;
use vmtool_share_fs::Folder;
use vmtool_share_fs::git_index::{self, Index};
use vmtool_share_fs::journal::Owner;
use vmtool_store::audit::{AuditLog, CallOutcome};
use vmtool_store::journal::{Store, summary};

use super::entry::{self, Entry, Listing, Place};
use super::ignored::{Ignored, PARTIAL};

pub struct Side<'s> {
    pub settings: &'s Settings,
    pub folder: Folder,
    ignored: Ignored,
    /// While it receives: the lock on the workspace, the call's label, and the id of its session.
    receiving: Option<(File, &'static str, String)>,
}

impl<'s> Side<'s> {
    pub fn open(settings: &'s Settings, is_guarded: bool) -> io::Result<Self> {
        let plan = Plan::new(settings);
        let rules = is_guarded.then(|| plan.guard_rules(settings));
        let mut folder = Folder::open(plan.shares[0].to_share(), rules).map_err(io::Error::other)?;
        let index = folder.open_file(".git/index".as_ref()).and_then(|file| Index::read(&file));
        let tracked = index.ok().flatten().unwrap_or_default().paths.into_iter().filter_map(Place::new).collect();
        Ok(Self { settings, folder, ignored: Ignored::new(settings.workspace(), tracked)?, receiving: None })
    }

    /// Keeps other transfers out, and makes this one a call that can be undone.
    pub fn prepare_to_receive(&mut self, label: &'static str) -> io::Result<()> {
        let (user, workspace, undo) = (self.settings.user(), self.settings.workspace(), self.settings.undo());
        let (lock, id) = (File::open(workspace)?, session::new_id());
        if matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            return Err(io::Error::other(format!(
                "another transfer is writing to {}; wait for it",
                workspace.display()
            )));
        }
        // From one that was killed.
        self.folder.remove(PARTIAL.as_ref()).ok();
        if undo.is_enabled() {
            let store = Store::of(user, workspace);
            store.prepare([workspace.to_owned()].into_iter(), undo.limits()).map_err(io::Error::other)?;
            let owner = Owner { call: format!("{id}:1"), label: label.to_owned() };
            self.folder.keep_journal(&store.steps(), undo.limits().max_bytes, owner)?;
        }
        self.receiving = Some((lock, label, id));
        Ok(())
    }

    /// Returns a receipt, if it has changed files and kept a journal.
    pub fn close(self) -> Option<String> {
        let (store, trouble) = (Store::of(self.settings.user(), self.settings.workspace()), self.folder.close());
        let ((_lock, label, id), call) = self.receiving.zip(trouble.recorded_for)?;
        let user = self.settings.user();
        let log = AuditLog::new(user, &id, self.settings.workspace(), Arc::new(|_| {}));
        let redactor = self.settings.env().redactor(&user.env, &[]);
        log.begin_call(label, serde_json::json!({}), redactor).outcome = CallOutcome::Ok;
        log.flush_blocking();
        let (changes, is_incomplete) = store.changes_of(&call).ok()?;
        let receipt = summary::receipt(&store, &changes, is_incomplete).filter(|_| !changes.is_empty());
        store.trim(self.settings.undo().limits()).ok();
        receipt.map(|(receipt, _)| receipt)
    }

    /// All that is not ignored, and whichever of `known` are there.
    pub fn list(&mut self, known: impl IntoIterator<Item = Place>) -> io::Result<Listing> {
        let (mut listing, mut folders) = (Listing::new(), vec![PathBuf::new()]);
        while let Some(folder) = folders.pop() {
            // Names only: a folder that has just become a symlink shows some, at which nothing is then found.
            let names =
                self.settings.workspace().join(&folder).read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>);
            if let (Err(error), Some(place)) = (&names, Place::new(folder.clone())) {
                listing.insert(place, Entry::Withheld(error.kind().to_string()));
                continue;
            }
            for place in names?.iter().filter_map(|name| Place::new(folder.join(name.file_name()))) {
                if let Some(entry) = self.look_unless_ignored(&place)?.filter(|entry| *entry != Entry::Ignored) {
                    folders.extend((entry == Entry::Folder).then(|| place.to_path_buf()));
                    listing.insert(place, entry);
                }
            }
        }
        self.add_present(known.into_iter().chain(self.ignored.tracked.clone()), &mut listing).map(|()| listing)
    }

    pub fn add_present(&mut self, places: impl Iterator<Item = Place>, listing: &mut Listing) -> io::Result<()> {
        for place in places {
            if !listing.contains_key(&place) {
                listing.extend(self.look_unless_ignored(&place)?.map(|entry| (place, entry)));
            }
        }
        Ok(())
    }

    /// So that the far side cannot bring what git would never show here.
    pub fn mark_ignored(&mut self, offered: &Listing, ours: &mut Listing) -> io::Result<()> {
        for (place, entry) in offered {
            if !ours.contains_key(place) && self.ignored.covers(place, *entry == Entry::Folder)? {
                ours.insert(place.clone(), Entry::Ignored);
            }
        }
        Ok(())
    }

    fn look_unless_ignored(&mut self, place: &Place) -> io::Result<Option<Entry>> {
        if let Ok(Some(mode)) = self.folder.mode(place)
            && self.ignored.covers(place, FileType::from_raw_mode(mode) == FileType::Directory)?
        {
            return Ok(Some(Entry::Ignored));
        }
        Ok(self.look(place, place).unwrap_or_else(|error| Some(Entry::Withheld(self.explain(&error)))))
    }

    /// What is at `path`, taken as it would be at `place`.
    pub fn look(&mut self, path: &Path, place: &Place) -> io::Result<Option<Entry>> {
        let Some(mode) = self.folder.mode(path)? else { return Ok(None) };
        Ok(Some(match FileType::from_raw_mode(mode) {
            FileType::Directory => Entry::Folder,
            FileType::Symlink => Entry::Link(entry::encode(&self.folder.read_link(path)?)),
            FileType::RegularFile => {
                Entry::File { digest: digest(self.folder.open_file(path)?, place)?, executable: mode & 0o100 != 0 }
            }
            _ => Entry::Ignored,
        }))
    }

    /// Names the rule, if one is behind the error.
    pub fn explain(&mut self, error: &io::Error) -> String {
        let Some(denial) = self.folder.take_denials().pop() else { return error.to_string() };
        let detail = denial.detail.map(|detail| format!(" ({})", text::excerpt(&detail))).unwrap_or_default();
        format!("rule {}{detail}", text::name_of(denial.rule))
    }
}

fn digest(mut file: File, place: &Place) -> io::Result<String> {
    if let Some(index) = git_index::is_at(place).then(|| Index::read(&file)).transpose()?.flatten() {
        return Ok(index.digest());
    }
    let (mut context, mut chunk) = (Context::new(&SHA256), [0; 32 << 10]);
    file.rewind()?;
    while let count @ 1.. = file.read(&mut chunk)? {
        context.update(&chunk[..count]);
    }
    Ok(text::hex(context.finish()))
}
