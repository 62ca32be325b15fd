//! Writes imported objects and their branches into the host's git folder, through the guard and the journal.
//!
//! It takes git's own locks, and writes a branch only after its objects are on the disk. So the user's git can run
//! meanwhile, and a kill at any moment leaves a valid repository.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use vmtool_share_fs::LocalShare;
use vmtool_trace::OrTrace;

use super::Branch;
use super::folder::Folder;
use super::git::{Git, Scratch};
use super::names::{self, Origin};
use super::refs::{BRANCHES, RefState};
use super::reftable::{self, Tables};

/// The name of a file that is still being written. `git gc` removes such a file from a pack folder after a kill.
const PARTIAL_FILE: &str = "tmp_vmtool";

/// One branch to create or move.
pub struct RefUpdate {
    pub origin: Origin,
    pub branch: Branch,
    /// The object files that it needs, as paths in a git folder.
    pub files: Vec<PathBuf>,
}

impl RefUpdate {
    pub fn ref_name(&self) -> PathBuf {
        Path::new(BRANCHES).join(&self.branch.name)
    }
}

/// All that one of the host's repositories is about to get.
pub struct Delivery {
    pub git: Git,
    /// The shared folder that holds `git_folder`. Both are absolute.
    pub share: PathBuf,
    pub git_folder: PathBuf,
    /// The scratch repository that has the object files.
    pub verified: Scratch,
    pub updates: Vec<RefUpdate>,
}

impl Delivery {
    /// Carries out one of the updates. `share` must be open on [`Self::share`].
    pub fn deliver(&self, update: &RefUpdate, share: &mut LocalShare) -> io::Result<()> {
        let git_folder = self.git_folder.strip_prefix(&self.share).map_err(io::Error::other)?;
        let host = Folder::on_disk(&self.share)?.join(git_folder);
        let mut writer = Writer { share, git_folder };
        for name in &update.files {
            writer.add_file(name, File::open(self.verified.files.path().join(name))?)?;
        }
        if reftable::is_used_in(&host)? {
            return self.update_reftable(update, &host, &mut writer);
        }
        let value = format!("{}\n", update.branch.commit);
        writer.replace_locked(&update.ref_name(), value.as_bytes(), || self.check_unchanged(update, &host))
    }

    /// Fails if the user has changed or checked out the branch since the plan was made.
    fn check_unchanged(&self, update: &RefUpdate, host: &Folder<'_>) -> io::Result<()> {
        let state = RefState::read(host, Some(&self.git))?;
        let name = update.ref_name();
        let is_unchanged = match &update.branch.previous {
            Some(previous) => state.refs.get(&name) == Some(previous),
            None => !state.refs.keys().any(|other| names::collide(&name, other)),
        };
        if is_unchanged && !state.checked_out(host)?.contains(&name) { Ok(()) } else { Err(changed_meanwhile()) }
    }

    /// Lets git update a copy of the tables, and then puts the result in their place.
    fn update_reftable(&self, update: &RefUpdate, host: &Folder<'_>, writer: &mut Writer<'_>) -> io::Result<()> {
        let Tables { scratch, original } = Tables::copy(&self.git, host)?.ok_or_else(changed_meanwhile)?;
        scratch.borrow_objects(&self.git_folder)?;
        scratch.run(&["update-ref", "--no-deref", &update.ref_name().to_string_lossy(), &update.branch.commit], "")?;
        let open = |name: &Path| File::open(scratch.files.path().join(name));
        let tables = reftable::listed_in(&Folder::on_disk(scratch.files.path())?)?;
        for table in &tables {
            writer.add_file(table, open(table)?)?;
        }
        writer.replace_locked(reftable::LIST.as_ref(), open(reftable::LIST.as_ref())?, || {
            self.check_unchanged(update, host)?;
            if reftable::listed_in(host)? == original { Ok(()) } else { Err(changed_meanwhile()) }
        })?;
        for merged in original.iter().filter(|table| !tables.contains(table)) {
            writer.share.remove(&writer.git_folder.join(merged)).ok_or_trace("remove a compacted reftable");
        }
        Ok(())
    }
}

fn changed_meanwhile() -> io::Error {
    io::Error::other("your branches changed during the merge; merge again")
}

/// Writes files in one git folder.
struct Writer<'w> {
    share: &'w mut LocalShare,
    git_folder: &'w Path,
}

impl Writer<'_> {
    /// Adds a file whose name follows from its content, unless it is there already.
    fn add_file(&mut self, name: &Path, content: File) -> io::Result<()> {
        let path = self.git_folder.join(name);
        if self.share.mode(&path)?.is_some() {
            return Ok(());
        }
        let partial = path.with_file_name(PARTIAL_FILE);
        // There is one only if an earlier merge was killed.
        self.share.remove(&partial).ok();
        self.write_and_rename(&partial, &path, 0o444, content, || Ok(()))
    }

    /// Replaces the file `name` under git's lock, if `check` passes once the lock is held.
    fn replace_locked(
        &mut self,
        name: &Path,
        content: impl Read,
        check: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let path = self.git_folder.join(name);
        let mut lock = path.clone().into_os_string();
        lock.push(".lock");
        self.write_and_rename(lock.as_ref(), &path, 0o666, content, check)
    }

    fn write_and_rename(
        &mut self,
        temporary: &Path,
        path: &Path,
        permissions: u32,
        content: impl Read,
        check: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        self.share.make_folders(path.parent().unwrap_or(path))?;
        let created = match self.share.mode(temporary)? {
            Some(_) => Err(io::ErrorKind::AlreadyExists.into()),
            None => self.share.make_file(temporary, permissions, content),
        };
        // The share reports a name that has been taken since it looked as stale.
        let is_taken = |kind| matches!(kind, io::ErrorKind::AlreadyExists | io::ErrorKind::StaleNetworkFileHandle);
        if created.as_ref().is_err_and(|error| is_taken(error.kind())) {
            let lock = temporary.display();
            return Err(io::Error::other(format!("{lock} exists; if no git is running, remove it and merge again")));
        }
        let result = created
            .and_then(|()| self.share.open_file(temporary)?.sync_all())
            .and_then(|()| check())
            .and_then(|()| self.share.rename(temporary, path));
        if result.is_err() {
            self.share.remove(temporary).ok_or_trace("remove a temporary file from a git folder");
        }
        result
    }
}
