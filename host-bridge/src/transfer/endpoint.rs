//! One end's workspace. All content is read and written through the file server's code, so its rules apply.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use rustix::fs::FileType;
use vmtool_base::text;
use vmtool_sandbox::plan::SharePlan;
use vmtool_sandbox::session;
use vmtool_settings::Settings;
use vmtool_share_fs::{Denial, LocalShare, git_index};
use vmtool_store::fork::Fork;
use vmtool_store::host_call::{HostCall, PARTIAL_FILE};
use vmtool_store::ignored::{IgnoreRules, read_index};

use super::listing::{self, ContentId, FileState, Listing, RelativePath};

/// Whether the guard's rules apply to an endpoint, as they do to a VM.
#[derive(Clone, Copy)]
pub enum Guard {
    On,
    Off,
}

/// Which state of the workspace an endpoint works on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum View {
    /// The folder itself.
    Host,
    /// The folder as a VM sees it: through the fork of the settings, or else with its held changes.
    Guest,
}

/// Keeps other transfers and merges from writing to the workspace until the result is dropped. If one is writing now,
/// this fails unless it `may_wait`.
pub fn lock_workspace(settings: &Settings, may_wait: bool) -> io::Result<File> {
    let lock = File::open(settings.workspace())?;
    if matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
        if !may_wait {
            let workspace = settings.workspace().display();
            return Err(io::Error::other(format!("another transfer is writing to {workspace}; wait for it")));
        }
        lock.lock()?;
    }
    Ok(lock)
}

/// The workspace on this machine, as the sender or the receiver of a transfer.
pub struct Endpoint<'s> {
    pub settings: &'s Settings,
    pub folder: LocalShare,
    view: View,
    /// It cannot be removed while it is open.
    fork: Option<Fork>,
    ignore_rules: IgnoreRules,
    /// The call as which a receiver's changes are journalled.
    call: Option<HostCall<'s>>,
    /// The changes that the guard has held so far.
    held: Vec<Denial>,
}

impl<'s> Endpoint<'s> {
    /// Opens the workspace, and reads which files git tracks in it.
    pub fn open(settings: &'s Settings, guard: Guard, view: View) -> io::Result<Self> {
        let mut plan = SharePlan::new(settings);
        let fork = if view == View::Guest { plan.attach_overlays(settings).map_err(io::Error::other)? } else { None };
        let rules = match guard {
            Guard::On => Some(plan.guard_rules(settings)),
            Guard::Off => None,
        };
        let mut folder = LocalShare::open(plan.shares[0].to_share(), rules).map_err(io::Error::other)?;
        let ignore_rules = IgnoreRules::of_all_files(settings.workspace(), &mut folder)?;
        Ok(Self { settings, folder, view, fork, ignore_rules, call: None, held: Vec::new() })
    }

    /// Makes this transfer a call that can be undone. The workspace must be locked.
    pub fn prepare_to_receive(&mut self, tool: &'static str) -> io::Result<()> {
        // There is one only if an earlier transfer was killed.
        self.folder.remove(PARTIAL_FILE.as_ref()).ok();
        let (settings, is_in_fork) = (self.settings, self.fork.is_some());
        let call = HostCall { settings, is_in_fork, session_id: session::new_id(), tool, label: tool.to_owned() };
        call.start_journal(&mut self.folder, settings.workspace())?;
        self.call = Some(call);
        Ok(())
    }

    /// Ends the transfer. If it has changed files and kept a journal, this logs it as a call and returns its receipt.
    pub fn close(self) -> Option<String> {
        self.folder.close().recorded_for?;
        self.call?.finish(serde_json::json!({}), &self.held)
    }

    /// Returns the paths whose changes the guard has held so far.
    pub fn held_paths(&mut self) -> BTreeSet<PathBuf> {
        self.take_refusal();
        self.held.iter().map(|denial| denial.path.clone().into()).collect()
    }

    /// Returns the last change that the guard has refused since the previous call, and remembers those that it has held.
    fn take_refusal(&mut self) -> Option<Denial> {
        let (held, mut refused): (Vec<_>, _) = self.folder.take_denials().into_iter().partition(|denial| denial.held);
        self.held.extend(held);
        refused.pop()
    }

    fn names_in(&mut self, folder: &Path) -> io::Result<Vec<OsString>> {
        match self.view {
            View::Guest => self.folder.names_in(folder),
            // This bypasses the file server, but reads only names. If the folder has just become a symlink, they come from
            // elsewhere, and the file server then finds nothing at them.
            View::Host => {
                self.settings.workspace().join(folder).read_dir()?.map(|entry| Ok(entry?.file_name())).collect()
            }
        }
    }

    /// Whether `path` is left out of the transfer.
    fn is_ignored(&mut self, path: &RelativePath, is_folder: bool) -> io::Result<bool> {
        if path.git_folder().is_some() {
            // These belong to one machine's running git, or to its last fetch.
            return Ok(path.as_os_str().as_encoded_bytes().ends_with(b".lock") || path.ends_with("FETCH_HEAD"));
        }
        Ok(**path == *PARTIAL_FILE || self.ignore_rules.covers(path, is_folder)?)
    }

    /// Lists all that is not ignored, and also the paths of `known` and of git's index that exist.
    pub fn list(&mut self, known: impl IntoIterator<Item = RelativePath>) -> io::Result<Listing> {
        let mut listing = Listing::new();
        let mut folders = VecDeque::from([PathBuf::new()]);
        while let Some(folder) = folders.pop_front() {
            let names = self.names_in(&folder);
            // An unreadable subfolder is withheld, but an unreadable workspace is an error.
            if let (Err(error), Some(path)) = (&names, RelativePath::new(folder.clone())) {
                listing.insert(path, FileState::Withheld(error.kind().to_string()));
                continue;
            }
            for path in names?.iter().filter_map(|name| RelativePath::new(folder.join(name))) {
                let Some(state) = self.listed_state(&path)?.filter(|state| *state != FileState::Ignored) else {
                    continue;
                };
                // Git's objects are listed after its refs, so that a commit which is made meanwhile is not listed without them.
                match state {
                    FileState::Folder if path.is_git_object() => folders.push_back(path.to_path_buf()),
                    FileState::Folder => folders.push_front(path.to_path_buf()),
                    _ => {}
                }
                listing.insert(path, state);
            }
        }
        let tracked = self.ignore_rules.tracked.clone().into_iter().filter_map(RelativePath::new);
        self.add_present(known.into_iter().chain(tracked), &mut listing)?;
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
            if !ours.contains_key(path) && self.is_ignored(path, *state == FileState::Folder)? {
                ours.insert(path.clone(), FileState::Ignored);
            }
        }
        Ok(())
    }

    /// Returns the state of `path` for a listing, in which it may be ignored, or withheld because it cannot be read.
    fn listed_state(&mut self, path: &RelativePath) -> io::Result<Option<FileState>> {
        if let Ok(Some(mode)) = self.folder.mode(path)
            && self.is_ignored(path, FileType::from_raw_mode(mode) == FileType::Directory)?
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
        let Some(denial) = self.take_refusal() else { return error.to_string() };
        let detail = denial.detail.map(|detail| format!(" ({})", text::excerpt(&detail))).unwrap_or_default();
        format!("rule {}{detail}", text::variant_name(denial.rule))
    }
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
