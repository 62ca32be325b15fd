//! Exposed files: host files that the client has named to the model, such as a log or a skill.
//!
//! The guest gets a read-only copy at the same path. It is made when a call first mentions the file, so that one which
//! is never used costs nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;
use std::{fs, io};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_base::user::canonical_so_far;
use vmtool_protocol::guest::{AgentClient, CopiedFile};
use vmtool_protocol::session::Provide;
use vmtool_protocol::setup::WORKSPACE;
use vmtool_settings::{BaseSettings, Settings};

use crate::note::Note;
use crate::vm::{FileStamp, Vm, new_call};

/// The most files below one exposed path.
const MAX_FILES: usize = 10_000;
/// The most bytes below one exposed path.
const MAX_BYTES: u64 = 256 << 20;

/// A session's exposed paths.
#[derive(Default)]
pub struct ExposedPaths {
    paths: Mutex<BTreeSet<PathBuf>>,
    /// The files that the local end of `--remote` has sent, if this is the remote end.
    provided: Mutex<BTreeMap<PathBuf, ExposedFile>>,
}

/// One regular file at or below an exposed path.
#[derive(Clone)]
pub struct ExposedFile {
    pub path: PathBuf,
    pub stamp: FileStamp,
    pub is_executable: bool,
    /// The content of a file that came from another machine. Otherwise it is read from `path`.
    content: Option<Arc<Vec<u8>>>,
}

impl ExposedPaths {
    /// Exposes `paths`. One that is relative or holds `..` is ignored.
    pub fn add(&self, paths: impl IntoIterator<Item = PathBuf>) {
        lock(&self.paths).extend(paths.into_iter().filter(|path| is_plain(path)));
    }

    /// Stores one piece of a file from the local end of `--remote`.
    pub fn provide(&self, Provide { path, executable: is_executable, is_first, data }: Provide) {
        let path = PathBuf::from(path);
        let mut provided = lock(&self.provided);
        let mut content = match provided.remove(&path).and_then(|file| file.content) {
            Some(earlier) if !is_first => Arc::unwrap_or_clone(earlier),
            _ => Vec::new(),
        };
        content.extend(data.0);
        let stamp = FileStamp { size: content.len() as u64, modified: SystemTime::now() };
        provided.insert(path.clone(), ExposedFile { path, stamp, is_executable, content: Some(content.into()) });
    }

    /// Returns the exposed paths that `text` mentions. Some of them may not be copied: see [`files_to_copy`].
    pub fn mentioned(&self, home: &Path, text: &str) -> Vec<PathBuf> {
        lock(&self.paths).iter().filter(|path| is_mentioned(path, home, text)).cloned().collect()
    }

    /// Copies the files that `text` mentions into the guest, and returns a note for each path that could not be copied.
    pub(super) async fn copy_mentioned(
        &self,
        settings: &Arc<Settings>,
        vm: &Vm,
        text: &str,
        cancel: &CancellationToken,
    ) -> Vec<Note> {
        let mut copies = Vec::new();
        for path in self.mentioned(&settings.user().home, text) {
            if vm.visible_in_place.iter().any(|shared| path.starts_with(shared)) {
                continue;
            }
            let name = path.display().to_string();
            let settings = settings.clone();
            if let Some(files) = blocking(move || files_to_copy(&settings, Some(settings.workspace()), &path)).await {
                copies.push((files, name));
            }
        }
        let provided: Vec<_> = lock(&self.provided).values().cloned().collect();
        // A copy must not land in a share.
        let is_outside_shares = |file: &ExposedFile| is_plain(&file.path) && !vm.has_share_at(&file.path);
        copies.push((
            Ok(provided.into_iter().filter(is_outside_shares).collect()),
            "a file from the user's machine".to_owned(),
        ));
        // Most calls have nothing to copy, and must not wait for another call's copying.
        copies.retain(|(files, _)| !files.as_ref().is_ok_and(Vec::is_empty));
        let mut notes = Vec::new();
        for (files, name) in copies {
            let copied = match files {
                Ok(files) => copy(vm, files, cancel).await,
                Err(error) => Err(error),
            };
            if let Err(error) = copied {
                notes.push(Note::CopyFailed { name, cause: error.to_string() });
            }
        }
        notes
    }
}

/// Whether `path` is absolute and has no `..`.
fn is_plain(path: &Path) -> bool {
    path.is_absolute() && !path.iter().any(|part| part == "..")
}

/// Whether `text` mentions the folder that holds `path`, in full or relative to `home`. The folder is enough, because a
/// command may reach the file by a glob or after a `cd`.
fn is_mentioned(path: &Path, home: &Path, text: &str) -> bool {
    let folder = path.parent().unwrap_or(path);
    let from_home = folder.strip_prefix(home).ok().filter(|rest| !rest.as_os_str().is_empty());
    [Some(folder), from_home].into_iter().flatten().any(|spelling| text.contains(&*spelling.to_string_lossy()))
}

/// Lists the files at and below an exposed path. Returns `None` if a guest may not have a copy of it. It blocks.
pub fn files_to_copy(
    settings: &BaseSettings,
    workspace: Option<&Path>,
    path: &Path,
) -> Option<io::Result<Vec<ExposedFile>>> {
    if may_copy(settings, workspace, path) { Some(files_at(path)) } else { None }
}

/// Whether a guest may have a copy of an exposed path. It must not hold the home folder, or be under a guest's control.
fn may_copy(settings: &BaseSettings, workspace: Option<&Path>, path: &Path) -> bool {
    let Ok(real) = path.canonicalize() else { return false };
    let holds_home = canonical_so_far(&settings.user().home).starts_with(&real);
    let is_in_workspace = workspace.is_some_and(|workspace| path.starts_with(workspace) || real.starts_with(workspace));
    !(holds_home || is_in_workspace || path.starts_with(WORKSPACE) || settings.leads_through_guest_link(path))
}

/// Copies those of `files` into the guest that it does not have in their current version.
async fn copy(vm: &Vm, mut files: Vec<ExposedFile>, cancel: &CancellationToken) -> io::Result<()> {
    let mut copied = vm.copied.lock().await;
    files.retain(|file| copied.get(&file.path) != Some(&file.stamp));
    if files.is_empty() {
        return Ok(());
    }
    let describe = |file: &ExposedFile| CopiedFile {
        path: file.path.to_string_lossy().into_owned(),
        size: file.stamp.size,
        executable: file.is_executable,
    };
    let (port, mut guest) = vm.offer_stream().await?;
    let send = async {
        for ExposedFile { path, stamp, content, .. } in &files {
            if let Some(content) = content {
                guest.write_all(content).await?;
            } else {
                // Send exactly the announced size, padded with zeros if the file has shrunk since.
                let mut content = tokio::fs::File::open(path).await?.chain(tokio::io::repeat(0)).take(stamp.size);
                tokio::io::copy(&mut content, &mut guest).await?;
            }
        }
        io::Result::Ok(())
    };
    let receive = async {
        let request = vm.agent.copy_in(files.iter().map(describe).collect(), port);
        vm.supervise(new_call(), None, cancel, request).await.map_err(io::Error::other)
    };
    tokio::try_join!(send, receive)?;
    copied.extend(files.into_iter().map(|file| (file.path, file.stamp)));
    Ok(())
}

fn files_at(path: &Path) -> io::Result<Vec<ExposedFile>> {
    let mut files = Vec::new();
    list(path, &path.canonicalize()?, &mut files)?;
    if files.iter().map(|file| file.stamp.size).sum::<u64>() > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    Ok(files)
}

/// Adds the regular files at and below `path`. A symlink counts only if it leads to a file below `root`.
fn list(path: &Path, root: &Path, files: &mut Vec<ExposedFile>) -> io::Result<()> {
    let stat = path.metadata()?;
    if stat.is_file() {
        let stamp = FileStamp { size: stat.len(), modified: stat.modified().unwrap_or(SystemTime::UNIX_EPOCH) };
        files.push(ExposedFile {
            path: path.to_owned(),
            stamp,
            is_executable: stat.mode() & 0o100 != 0,
            content: None,
        });
    } else if stat.is_dir() {
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let stays_inside =
                || entry.path().canonicalize().is_ok_and(|real| real.starts_with(root) && real.is_file());
            // A skill may keep its keys beside it, or be a clone, whose remotes can hold a token.
            let name = entry.file_name().to_string_lossy().into_owned();
            let may_hold_secrets = name == ".git" || name == ".env" || name.starts_with(".env.");
            if !may_hold_secrets && (!entry.file_type()?.is_symlink() || stays_inside()) {
                list(&entry.path(), root, files)?;
            }
        }
    }
    if files.len() > MAX_FILES { Err(io::Error::other(format!("it has more than {MAX_FILES} files"))) } else { Ok(()) }
}
