//! Host files that the client has named to the model, such as a log or a skill. The guest gets a read-only copy at
//! the same path, made when a call first mentions it, so that what is never used costs nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{fs, io};

use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{AgentClient, CopiedFile};

use crate::paths::GUEST_WORKSPACE;
use crate::settings::Settings;
use crate::user::canonical_so_far;
use crate::vm::{Vm, new_call};

const MAX_FILES: usize = 10_000;
const MAX_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Exposed(Mutex<BTreeSet<PathBuf>>);

impl Exposed {
    pub fn add(&self, paths: impl IntoIterator<Item = PathBuf>) {
        let is_plain = |path: &PathBuf| path.is_absolute() && !path.iter().any(|part| part == "..");
        self.0.lock().unwrap_or_else(PoisonError::into_inner).extend(paths.into_iter().filter(is_plain));
    }

    /// Returns a note for each path that could not be copied.
    pub(super) async fn copy_mentioned(
        &self,
        settings: &Settings,
        vm: &Vm,
        text: &str,
        cancel: &CancellationToken,
    ) -> Vec<String> {
        let mentioned: Vec<_> = {
            let paths = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            paths.iter().filter(|path| is_mentioned(path, &settings.user.home, text)).cloned().collect()
        };
        let mut notes = Vec::new();
        for path in mentioned.into_iter().filter(|path| needs_copy(settings, vm, path)) {
            if let Err(error) = copy(vm, &path, cancel).await {
                notes.push(format!("[vmtool: {} could not be copied into the VM: {error}]", path.display()));
            }
        }
        notes
    }
}

/// Its folder counts too, as a command may reach it by a glob or after a `cd`.
fn is_mentioned(path: &Path, home: &Path, text: &str) -> bool {
    let folder = path.parent().unwrap_or(path);
    let from_home = folder.strip_prefix(home).ok().filter(|rest| !rest.as_os_str().is_empty());
    [Some(folder), from_home].into_iter().flatten().any(|spelling| text.contains(&*spelling.to_string_lossy()))
}

fn needs_copy(settings: &Settings, vm: &Vm, path: &Path) -> bool {
    let Ok(real) = path.canonicalize() else { return false };
    let is_shared =
        |path: &Path| vm.visible_in_place.iter().chain([&settings.workspace]).any(|shared| path.starts_with(shared));
    let is_too_wide = canonical_so_far(&settings.user.home).starts_with(&real);
    !(is_shared(path)
        || path.starts_with(GUEST_WORKSPACE)
        || is_too_wide
        || settings.leads_through_guest_link(path)
        || real.starts_with(&settings.workspace))
}

async fn copy(vm: &Vm, path: &Path, cancel: &CancellationToken) -> io::Result<()> {
    let mut copied = vm.copied.lock().await;
    let mut files = Vec::new();
    list(path, &path.canonicalize()?, &mut files)?;
    let stamp = |stat: &fs::Metadata| (stat.len(), stat.modified().unwrap_or(std::time::UNIX_EPOCH));
    files.retain(|(path, stat)| copied.get(path) != Some(&stamp(stat)));
    if files.is_empty() {
        return Ok(());
    }
    if files.iter().map(|(_, stat)| stat.len()).sum::<u64>() > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }

    let describe = |(path, stat): &(PathBuf, fs::Metadata)| CopiedFile {
        path: path.to_string_lossy().into_owned(),
        size: stat.len(),
        executable: std::os::unix::fs::MetadataExt::mode(stat) & 0o100 != 0,
    };
    let (port, mut guest) = vm.offer_stream().await?;
    let send = async {
        for (path, stat) in &files {
            // Exactly the announced size, even if the file has shrunk since.
            let mut content = tokio::fs::File::open(path).await?.chain(tokio::io::repeat(0)).take(stat.len());
            tokio::io::copy(&mut content, &mut guest).await?;
        }
        io::Result::Ok(())
    };
    let receive = async {
        let request = vm.agent.copy_in(files.iter().map(describe).collect(), port);
        vm.supervise(new_call(), None, cancel, request).await.map_err(io::Error::other)
    };
    tokio::try_join!(send, receive)?;
    copied.extend(files.into_iter().map(|(path, stat)| (path, stamp(&stat))));
    Ok(())
}

/// The regular files at and below `path`. A symlink counts only if it leads to a file below `root`.
fn list(path: &Path, root: &Path, files: &mut Vec<(PathBuf, fs::Metadata)>) -> io::Result<()> {
    let stat = path.metadata()?;
    if stat.is_file() {
        files.push((path.to_owned(), stat));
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
