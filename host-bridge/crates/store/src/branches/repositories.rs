//! Finds the repositories that a fork has changed, each in its three versions.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use vmtool_base::untrusted;
use vmtool_share_fs::git_refs;
use vmtool_share_fs::overlay::{Changes, Overlay, OverlaySpec};

use super::folder::Folder;

/// The most submodules that are looked at in one git folder.
const MAX_SUBMODULES: usize = 2000;

/// A repository that a fork has taken over.
#[derive(Clone)]
pub struct ForkedRepository<'o> {
    /// The shared folder that holds the git folder: the workspace, or the repository of a linked worktree.
    pub share: PathBuf,
    /// The git folder's absolute path on the host.
    pub host_path: PathBuf,
    /// The git folder as the host has it now, if it does.
    pub host: Option<Folder<'o>>,
    /// The git folder as it was when the fork took it over.
    pub snapshot: Folder<'o>,
    /// The git folder as the fork has it now.
    pub fork: Folder<'o>,
    /// The folder with the `HEAD` that the fork works on: the empty path, or `worktrees/NAME`.
    pub worktree: PathBuf,
}

/// Returns the git folder of the checkout at `top`. For a linked worktree, that is `worktrees/NAME` in the main one.
pub fn git_folder_of(top: &Path) -> Option<PathBuf> {
    let dot_git = top.join(".git");
    match untrusted::read_start(&dot_git, git_refs::MAX_SIZE) {
        Some(pointer) => {
            top.join(OsStr::from_bytes(pointer.strip_prefix(b"gitdir:")?.trim_ascii())).canonicalize().ok()
        }
        None => dot_git.canonicalize().ok(),
    }
}

/// Splits the git folder of a checkout into the repository's main one, and `worktrees/NAME` or the empty path.
pub fn split_worktree(git_folder: &Path) -> (&Path, &Path) {
    let main = git_folder.parent().filter(|parent| parent.ends_with("worktrees")).and_then(Path::parent);
    let main = main.unwrap_or(git_folder);
    (main, git_folder.strip_prefix(main).unwrap_or("".as_ref()))
}

/// Returns the repositories that the `overlay` over `share` has taken over, and their submodules.
pub fn in_overlay<'o>(
    workspace: &Path,
    (share, spec): (&Path, &OverlaySpec),
    overlay: &'o Overlay,
    changes: &Changes,
) -> io::Result<Vec<ForkedRepository<'o>>> {
    let own_git_folder = git_folder_of(workspace).unwrap_or_default();
    let (own_repository, own_worktree) = split_worktree(&own_git_folder);
    let mut found = Vec::new();
    for repository in &changes.repositories {
        let moves =
            changes.moves.iter().filter_map(|moved| Some((moved, repository.git_dir.strip_prefix(&moved.to).ok()?)));
        let innermost = moves.min_by_key(|(_, rest)| rest.iter().count());
        let on_host = innermost.map_or_else(|| repository.git_dir.clone(), |(moved, rest)| moved.from.join(rest));
        let host_path: PathBuf = share.iter().chain(&on_host).collect();
        let snapshot = repository.snapshot.strip_prefix(&spec.folder).map_err(io::Error::other)?;
        let top = ForkedRepository {
            share: share.to_owned(),
            worktree: if host_path == own_repository { own_worktree.to_owned() } else { PathBuf::new() },
            host_path,
            host: if_git_folder(Folder::on_disk(share)?.join(on_host))?,
            snapshot: Folder::on_disk(&spec.folder)?.join(snapshot),
            fork: Folder::in_view(overlay).join(&repository.git_dir),
        };
        found.extend(top.with_submodules()?);
    }
    Ok(found)
}

fn if_git_folder(folder: Folder<'_>) -> io::Result<Option<Folder<'_>>> {
    Ok(folder.is_git_folder()?.then_some(folder))
}

impl ForkedRepository<'_> {
    /// Returns this repository, followed by its submodules at any depth.
    pub fn with_submodules(self) -> io::Result<Vec<Self>> {
        let mut all = vec![self];
        let mut next = 0;
        while let Some(parent) = all.get(next).cloned() {
            // A submodule's name can have slashes, so its git folder can be at any depth.
            let is_repository = |path: &Path| parent.fork.join(path).is_git_folder().unwrap_or(false);
            let below = parent.fork.walk(parent.worktree.join("modules"), |path| !is_repository(path))?;
            for path in below.into_iter().filter(|path| is_repository(path)) {
                all.push(Self {
                    share: parent.share.clone(),
                    host_path: parent.host_path.join(&path),
                    host: parent.host.as_ref().map(|host| if_git_folder(host.join(&path))).transpose()?.flatten(),
                    snapshot: parent.snapshot.join(&path),
                    fork: parent.fork.join(&path),
                    worktree: PathBuf::new(),
                });
            }
            if all.len() > MAX_SUBMODULES {
                return Err(io::Error::other("the fork's repository has too many submodules"));
            }
            next += 1;
        }
        Ok(all)
    }
}
