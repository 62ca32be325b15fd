//! One end's workspace. All content is read and written through the file server's code, so its rules apply.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ring::digest::{Context, SHA256};
use rustix::fs::FileType;
use vmtool_base::text;
use vmtool_sandbox::plan::SharePlan;
use vmtool_sandbox::session;
use vmtool_settings::Settings;
use vmtool_share_fs::LocalShare;
use vmtool_share_fs::git_index::{self, Index};
use vmtool_share_fs::journal::Owner;
use vmtool_store::audit::{AuditLog, CallOutcome};
use vmtool_store::journal::{JournalStore, summary};
use vmtool_trace::OrTrace;

use super::ignored::{IgnoreRules, PARTIAL_FILE};
use super::listing::{self, ContentId, FileState, Listing, RelativePath};

/// Whether the guard's rules apply to an endpoint, as they do to a VM.
#[derive(Clone, Copy)]
pub enum Guard {
    On,
    Off,
}

/// The workspace on this machine, as the sender or the receiver of a transfer.
pub struct Endpoint<'s> {
    pub settings: &'s Settings,
    pub folder: LocalShare,
    ignore_rules: IgnoreRules,
    receiving: Option<Receiving>,
}

/// The state of an endpoint that receives. The transfer counts as the only call of a session of its own.
struct Receiving {
    /// The lock on the workspace, which keeps other transfers out.
    _lock: File,
    /// The call's name in the journal and the audit log.
    label: &'static str,
    session_id: String,
}

impl<'s> Endpoint<'s> {
    /// Opens the workspace, and reads which files git tracks in it.
    pub fn open(settings: &'s Settings, guard: Guard) -> io::Result<Self> {
        let plan = SharePlan::new(settings);
        let rules = match guard {
            Guard::On => Some(plan.guard_rules(settings)),
            Guard::Off => None,
        };
        let mut folder = LocalShare::open(plan.shares[0].to_share(), rules).map_err(io::Error::other)?;
        let path = Path::new(".git/index");
        let index = folder.open_file(path).and_then(|file| read_index(&mut folder, &file, path));
        let index = index.ok().flatten().unwrap_or_default();
        let tracked = index.paths().filter_map(|path| RelativePath::new(path.to_owned())).collect();
        Ok(Self { settings, folder, ignore_rules: IgnoreRules::new(settings.workspace(), tracked)?, receiving: None })
    }

    /// Keeps other transfers out, and makes this one a call that can be undone.
    pub fn prepare_to_receive(&mut self, label: &'static str) -> io::Result<()> {
        let workspace = self.settings.workspace();
        let lock = File::open(workspace)?;
        if matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            return Err(io::Error::other(format!(
                "another transfer is writing to {}; wait for it",
                workspace.display()
            )));
        }
        // There is one only if an earlier transfer was killed.
        self.folder.remove(PARTIAL_FILE.as_ref()).ok();
        let session_id = session::new_id();
        let undo = self.settings.undo();
        if undo.is_enabled() {
            let store = JournalStore::of(self.settings.user(), workspace);
            store.prepare([workspace.to_owned()].into_iter(), undo.limits()).map_err(io::Error::other)?;
            let owner = Owner { call: format!("{session_id}:1"), label: label.to_owned() };
            self.folder.start_journal(&store.steps_folder(), undo.limits().max_bytes, owner)?;
        }
        self.receiving = Some(Receiving { _lock: lock, label, session_id });
        Ok(())
    }

    /// Ends the transfer. If it has changed files and kept a journal, this logs it as a call and returns its receipt.
    pub fn close(self) -> Option<String> {
        let user = self.settings.user();
        let store = JournalStore::of(user, self.settings.workspace());
        let journal_report = self.folder.close();
        let receiving = self.receiving?;
        let call = journal_report.recorded_for?;
        let log = AuditLog::new(user, &receiving.session_id, self.settings.workspace(), Arc::new(|_| {}));
        let redactor = self.settings.env().redactor(&user.env, &[]);
        log.begin_call(receiving.label, serde_json::json!({}), redactor).outcome = CallOutcome::Ok;
        log.flush_blocking();
        let recorded = store.changes_of(&call).ok_or_trace("read the transfer's changes")?;
        let receipt = summary::receipt(&store, &recorded).filter(|_| !recorded.changes.is_empty());
        store.trim(self.settings.undo().limits()).ok_or_trace("trim the journal");
        receipt.map(|receipt| receipt.message)
    }

    /// Lists all that is not ignored, and also the paths of `known` and of git's index that exist.
    pub fn list(&mut self, known: impl IntoIterator<Item = RelativePath>) -> io::Result<Listing> {
        let mut listing = Listing::new();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            // This bypasses the file server, but reads only names. If the folder has just become a symlink, they come from
            // elsewhere, and the file server then finds nothing at them.
            let names =
                self.settings.workspace().join(&folder).read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>);
            // An unreadable subfolder is withheld, but an unreadable workspace is an error.
            if let (Err(error), Some(path)) = (&names, RelativePath::new(folder.clone())) {
                listing.insert(path, FileState::Withheld(error.kind().to_string()));
                continue;
            }
            for path in names?.iter().filter_map(|name| RelativePath::new(folder.join(name.file_name()))) {
                let Some(state) = self.listed_state(&path)?.filter(|state| *state != FileState::Ignored) else {
                    continue;
                };
                if state == FileState::Folder {
                    folders.push(path.to_path_buf());
                }
                listing.insert(path, state);
            }
        }
        self.add_present(known.into_iter().chain(self.ignore_rules.tracked.clone()), &mut listing)?;
        Ok(listing)
    }

    /// Adds those of `paths` that exist here and are not in `listing` yet, even if they are ignored.
    pub fn add_present(&mut self, paths: impl Iterator<Item = RelativePath>, listing: &mut Listing) -> io::Result<()> {
        for path in paths {
            if !listing.contains_key(&path)
                && let Some(state) = self.listed_state(&path)?
            {
                listing.insert(path, state);
            }
        }
        Ok(())
    }

    /// Marks the new paths in `offered` that our ignore rules cover. Otherwise the remote machine could plant a file that
    /// git would never show here.
    pub fn mark_ignored(&mut self, offered: &Listing, ours: &mut Listing) -> io::Result<()> {
        for (path, state) in offered {
            if !ours.contains_key(path) && self.ignore_rules.covers(path, *state == FileState::Folder)? {
                ours.insert(path.clone(), FileState::Ignored);
            }
        }
        Ok(())
    }

    /// Returns the state of `path` for a listing, in which it may be ignored, or withheld because it cannot be read.
    fn listed_state(&mut self, path: &RelativePath) -> io::Result<Option<FileState>> {
        if let Ok(Some(mode)) = self.folder.mode(path)
            && self.ignore_rules.covers(path, FileType::from_raw_mode(mode) == FileType::Directory)?
        {
            return Ok(Some(FileState::Ignored));
        }
        Ok(self.state_of(path, path).unwrap_or_else(|error| Some(FileState::Withheld(self.explain(&error)))))
    }

    /// Returns the state of what is at `path`. `final_path` is where it belongs, which decides how its digest is made.
    pub fn state_of(&mut self, path: &Path, final_path: &RelativePath) -> io::Result<Option<FileState>> {
        let Some(mode) = self.folder.mode(path)? else { return Ok(None) };
        Ok(Some(match FileType::from_raw_mode(mode) {
            FileType::Directory => FileState::Folder,
            FileType::Symlink => FileState::Link(listing::encode(&self.folder.read_link(path)?)),
            FileType::RegularFile => {
                let file = self.folder.open_file(path)?;
                FileState::File {
                    content: content_id(&mut self.folder, file, final_path)?,
                    executable: mode & 0o100 != 0,
                }
            }
            _ => FileState::Ignored,
        }))
    }

    /// Describes an error of the folder's, and names the guard's rule if one has caused it.
    pub fn explain(&mut self, error: &io::Error) -> String {
        let Some(denial) = self.folder.take_denials().pop() else { return error.to_string() };
        let detail = denial.detail.map(|detail| format!(" ({})", text::excerpt(&detail))).unwrap_or_default();
        format!("rule {}{detail}", text::variant_name(denial.rule))
    }
}

/// Parses `file` as the git index that belongs at `path`. Returns `None` if it is not one.
fn read_index(folder: &mut LocalShare, file: &File, path: &Path) -> io::Result<Option<Index>> {
    let read_shared = |name: &str| git_index::read_bytes(&folder.open_file(&path.with_file_name(name)).ok()?).ok();
    Ok(Index::parse(&git_index::read_bytes(file)?, read_shared))
}

/// Identifies a file's content. Git's index counts by what it stages, because every `git status` changes its bytes.
fn content_id(folder: &mut LocalShare, file: File, path: &RelativePath) -> io::Result<ContentId> {
    let index = if git_index::is_at(path) { read_index(folder, &file, path)? } else { None };
    Ok(match index {
        Some(index) if !index.is_unusual() => ContentId { digest: index.digest(), staged: None },
        _ => ContentId { digest: sha256(file)?, staged: index.map(|index| index.digest()) },
    })
}

fn sha256(mut file: File) -> io::Result<String> {
    let mut context = Context::new(&SHA256);
    let mut chunk = [0; 32 << 10];
    file.rewind()?;
    while let count @ 1.. = file.read(&mut chunk)? {
        context.update(&chunk[..count]);
    }
    Ok(text::hex(context.finish()))
}
