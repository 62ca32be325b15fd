//! Lists what an overlay has changed, in the terms that a merge needs.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::record::Record;
use super::repositories::GIT;
use super::state::{join, nearest};
use super::{Base, FileInfo, Overlay, OverlayKind, SNAPSHOTS, trees};
use crate::Result;
use crate::files::TemporaryAccess;

/// The most entries that are listed, which take about 1 GB.
const MAX_ENTRIES: usize = 4_000_000;

/// All that an overlay has changed.
#[derive(Debug, Clone, Default)]
pub struct Changes {
    /// The files and folders that it has touched, sorted by path, with or without a net change.
    /// Nothing in a git folder of the lower folder is among them.
    pub entries: Vec<Change>,
    /// The folders that it has renamed, and that the lower folder still has in their old places.
    pub moves: Vec<Move>,
    /// The git folders that it has taken over.
    pub repositories: Vec<Repository>,
}

/// One file or folder that an overlay has touched.
///
/// Two can have the same path, if a moved folder has taken the place of a deleted one.
#[derive(Debug, Clone)]
pub struct Change {
    /// Its path in the view.
    pub path: PathBuf,
    /// The path of its counterpart in the lower folder, before the moves are made there.
    /// It is `None` if what the lower folder has at `path` is going to be moved away.
    pub host_path: Option<PathBuf>,
    /// What the lower file was, or `None` if the overlay has never shown one there.
    /// A folder has a base only if it was deleted or its attributes were changed.
    pub base: Option<Base>,
    /// What the view has, or `None` if the file is deleted.
    pub new: Option<FileInfo>,
}

/// A renamed folder.
#[derive(Debug, Clone)]
pub struct Move {
    /// Its path in the lower folder now. The user may have removed it.
    pub from: PathBuf,
    /// Its path in the view.
    pub to: PathBuf,
    origin: PathBuf,
}

/// A git folder that a fork has taken over.
#[derive(Debug, Clone)]
pub struct Repository {
    /// Its path in the view, which is empty for [`OverlayKind::ForkOfGitFolder`].
    pub git_dir: PathBuf,
    /// The absolute path of the git folder as it was then.
    pub snapshot: PathBuf,
    /// When that was, as seconds and nanoseconds since 1970.
    pub taken_at: (i64, u32),
}

/// Maps `path` by the longest key of `moves` that it is at or below.
fn moved(moves: &BTreeMap<PathBuf, PathBuf>, path: &Path) -> Option<PathBuf> {
    nearest(moves, path).map(|(to, _, rest)| join(to, rest))
}

fn is_in_git_folder(path: &Path) -> bool {
    path.iter().any(|name| name == GIT)
}

impl Overlay {
    /// Returns all that the overlay has changed.
    pub fn changes(&self) -> io::Result<Changes> {
        let _lock = self.lock()?;
        let (redirects, snapshots) = {
            let state = &self.memory().state;
            (state.redirects.clone(), state.snapshots.clone())
        };
        let paths_by_origin: BTreeMap<_, _> = redirects.iter().map(|(to, from)| (from.clone(), to.clone())).collect();
        let path_of = |origin: &Path| moved(&paths_by_origin, origin).unwrap_or_else(|| origin.to_owned());
        let repository = |(origin, (number, taken_at)): (PathBuf, (u64, _))| Repository {
            git_dir: path_of(&origin),
            snapshot: self.0.spec.folder.join(SNAPSHOTS).join(number.to_string()),
            taken_at,
        };
        let repositories = snapshots.into_iter().map(repository).collect();
        if self.0.spec.kind == OverlayKind::ForkOfGitFolder {
            return Ok(Changes { repositories, ..Changes::default() });
        }

        // A redirect is no move if the moves above it bring its folder there anyway. Parents come first in this order.
        let mut sources = BTreeMap::new();
        let mut moves = Vec::new();
        let is_displaced = |(to, from): &(&PathBuf, PathBuf)| from != *to;
        let all_sources = redirects.iter().map(|(to, origin)| (to, self.path_on_host(origin))).filter(is_displaced);
        let all_sources: Vec<_> = all_sources.map(|(_, from)| from).collect();
        for (to, origin) in redirects.into_iter().filter(|(_, origin)| !is_in_git_folder(origin)) {
            let from = self.path_on_host(&origin);
            let inherited = moved(&sources, &to).unwrap_or_else(|| to.clone());
            let is_below_another = all_sources.iter().any(|other| from.starts_with(other) && from != *other);
            if from != inherited || is_below_another {
                sources.insert(to.clone(), from.clone());
                moves.push(Move { from, to, origin });
            }
        }
        let destinations: BTreeMap<_, _> = moves.iter().map(|it| (it.from.clone(), it.to.clone())).collect();
        let host_path_of = |path: &Path| {
            let host_path = moved(&sources, path).unwrap_or_else(|| path.to_owned());
            moved(&destinations, &host_path).is_none_or(|after| after == path).then_some(host_path)
        };

        let mut entries = self.upper_entries(host_path_of)?;
        let by_path: BTreeMap<_, _> = entries.iter().enumerate().map(|(index, it)| (it.path.clone(), index)).collect();
        for (origin, base) in self.touched_origins() {
            let is_gits = origin.parent().is_some_and(is_in_git_folder)
                || (origin.ends_with(GIT) && base.as_ref().is_none_or(|base| base.info.is_folder()));
            if is_gits {
                continue;
            }
            let path = path_of(&origin);
            let host_path = Some(self.path_on_host(&origin));
            match by_path.get(&path).map(|index| &mut entries[*index]) {
                Some(entry) if entry.host_path == host_path => {
                    // After a merge has moved a folder onto a deleted one, the files of both have this place.
                    let is_live = self.memory().state.origin(&path).as_ref() == Some(&origin);
                    entry.base = if is_live { base.or(entry.base.take()) } else { entry.base.take().or(base) };
                }
                // A process was killed between recording the base and making its change.
                _ if self.memory().state.origin(&path).as_ref() == Some(&origin)
                    && self.find_optional(&path)?.is_some() => {}
                // A merge has put a moved folder there, which is hidden so that the view does not show it twice.
                _ if base.is_none() && (by_path.contains_key(&path) || destinations.contains_key(&path)) => {}
                _ => entries.push(Change { path, host_path, base, new: None }),
            }
        }
        entries.sort_by(|one, other| (&one.path, one.new.is_some()).cmp(&(&other.path, other.new.is_some())));
        Ok(Changes { entries, moves, repositories })
    }

    /// Returns each origin that is hidden or has a base.
    fn touched_origins(&self) -> BTreeMap<PathBuf, Option<Base>> {
        let state = &self.memory().state;
        let hidden = state.hidden.iter().map(|origin| (origin.clone(), None));
        hidden.chain(state.bases.iter().map(|(origin, base)| (origin.clone(), Some(base.clone())))).collect()
    }

    /// Returns a change without a base for each file and folder of the upper tree.
    fn upper_entries(&self, host_path_of: impl Fn(&Path) -> Option<PathBuf>) -> Result<Vec<Change>> {
        let mut entries = Vec::new();
        let mut accesses = Vec::new();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            let Some(upper) = self.find_upper(&folder)? else { continue };
            accesses.extend(TemporaryAccess::new(&self.0.proc_fds, upper.file.as_fd(), libc::S_IRUSR | libc::S_IXUSR));
            for name in trees::names(&self.0.proc_fds, upper.file.as_fd())? {
                let path = folder.join(name);
                let entry = self.find(&path)?;
                let host_path = host_path_of(&path);
                let is_git_folder_on_host = || {
                    let on_host = host_path.as_ref().and_then(|path| self.find_on_host(path).ok()?);
                    on_host.is_some_and(|it| it.stat.identity.is_folder() || entry.is_folder())
                };
                if entry.lower.as_ref().is_some_and(|lower| is_in_git_folder(&lower.origin))
                    || (path.ends_with(GIT) && is_git_folder_on_host())
                {
                    continue;
                }
                if entries.len() == MAX_ENTRIES {
                    return Err(rustix::io::Errno::TOOBIG);
                }
                if entry.is_folder() {
                    folders.push(path.clone());
                }
                entries.push(Change { path, host_path, base: None, new: Some((&entry.stat).into()) });
            }
        }
        Ok(entries)
    }

    /// Records that a merge is about to make this move in the lower folder.
    /// The view then finds the folder in either place, so it stays the same whether the merge is made, fails or is undone.
    pub fn note_placed(&self, moved: &Move) -> io::Result<()> {
        let lock = self.lock_for_change()?;
        if let Some(folder) = self.find_on_host(&moved.from)? {
            let inode = folder.stat.identity.inode;
            self.append(Record::Placed { origin: (&*moved.origin).into(), at: (&*moved.to).into(), inode })?;
            self.sync_log()?;
        }
        drop(lock);
        self.publish()
    }
}
