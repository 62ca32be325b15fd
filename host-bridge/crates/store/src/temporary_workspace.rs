//! An empty workspace that is deleted with its session, along with its journal, its forks and its held changes.

use std::fs::{self, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{io, thread};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use vmtool_base::user::{User, canonical_so_far};
use vmtool_base::{helper, stored};
use vmtool_trace::OrTrace;

use crate::fork::ForkStore;
use crate::held_overlay::held_overlay;
use crate::journal::JournalStore;

/// How often the removal is tried. The VM of a killed session may write for a moment longer.
const ATTEMPTS: usize = 20;
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The workspace exists until this is dropped, or until this process ends in any other way.
pub struct TemporaryWorkspace {
    /// The canonical path.
    pub path: PathBuf,
    janitor: Child,
}

impl TemporaryWorkspace {
    pub fn create(user: &User) -> io::Result<Self> {
        let create = || {
            let private =
                tempfile::Builder::new().prefix("vmtool-").permissions(Permissions::from_mode(0o700)).tempdir()?;
            let path = private.path().canonicalize()?.join("workspace");
            // The guest's other accounts must be able to enter it.
            fs::create_dir(&path).and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)))?;
            let folders = [
                private.path().to_owned(),
                JournalStore::of(user, &path).folder().to_owned(),
                ForkStore::of(user, &path).folder().to_owned(),
                held_overlay(user, &path).folder,
            ]
            .map(|folder| canonical_so_far(&folder));
            let mut janitor = helper::self_command(helper::WORKSPACE_JANITOR_ROLE);
            janitor
                .arg(serde_json::to_string(&folders)?)
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            // It must outlive a signal to the session's process group.
            let janitor = janitor.process_group(0).spawn()?;
            drop(private.keep());
            io::Result::Ok(Self { path, janitor })
        };
        create().map_err(|error| io::Error::other(format!("cannot create an empty workspace: {error}; check TMPDIR")))
    }
}

impl Drop for TemporaryWorkspace {
    fn drop(&mut self) {
        // Waiting first closes its input, which tells it to begin.
        self.janitor.wait().ok_or_trace("wait for the workspace's janitor");
    }
}

/// The janitor's main function. It removes the folders in the JSON list `folders` when its input ends.
pub fn clean_up_after_session(folders: &[u8]) -> io::Result<()> {
    let folders: Vec<PathBuf> = serde_json::from_slice(folders)?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    for _ in 0..ATTEMPTS {
        let failed: Vec<_> = folders.iter().filter(|folder| stored::remove_folder(folder).is_err()).collect();
        if failed.is_empty() {
            return Ok(());
        }
        thread::sleep(RETRY_DELAY);
        failed.into_iter().for_each(|folder| make_removable(folder));
    }
    Err(io::Error::other("the temporary workspace could not be removed"))
}

/// Gives the user full access to each folder in a tree, as Go's module cache needs. It follows no symlink.
fn make_removable(top: &Path) {
    let mut pending = vec![top.to_owned()];
    while let Some(folder) = pending.pop() {
        // The path is resolved without symlinks, in case the guest is still able to swap a folder for one.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let Ok(handle) = rustix::fs::openat2(CWD, &folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) else {
            continue;
        };
        let by_handle = format!("/proc/self/fd/{}", handle.as_raw_fd());
        fs::set_permissions(&by_handle, Permissions::from_mode(0o700)).ok_or_trace("make a folder writable");
        let entries = fs::read_dir(by_handle).into_iter().flatten().flatten();
        let subfolders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        pending.extend(subfolders.map(|entry| folder.join(entry.file_name())));
    }
}
