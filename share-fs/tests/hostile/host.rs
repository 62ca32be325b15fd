//! A share beside a folder that must stay untouched, with symlinks from one to the other.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use vmtool_share_fs::overlay::{Overlay, OverlayKind, OverlaySpec};

use super::trace;

/// A text in every name and file that the guest must not see. No request contains a `%`.
pub const MARKER: &str = "%hidden%from%guest";

/// A temporary folder with `share`, `outside`, `state` for an overlay, and `parked` for the folders that are swapped
/// out of the share.
pub struct Host {
    _folder: tempfile::TempDir,
    top: PathBuf,
    initial_outside: String,
    /// The folders that a symlink has replaced, each with the paths that it contained when it left the share.
    parked: BTreeMap<&'static str, Vec<PathBuf>>,
}

impl Host {
    pub fn new() -> Self {
        let in_memory = if std::env::var_os("TMPDIR").is_some() { None } else { tempfile::tempdir_in("/dev/shm").ok() };
        let folder = in_memory.unwrap_or_else(|| tempfile::tempdir().unwrap());
        let top = folder.path().canonicalize().unwrap();
        for place in ["share/d/e", "outside/e", "parked", "state"] {
            fs::create_dir_all(top.join(place)).unwrap();
        }
        for file in ["share/d/f", "share/d/e/f"] {
            fs::write(top.join(file), "shared").unwrap();
        }
        for file in ["f", "e/f", MARKER] {
            fs::write(top.join("outside").join(file), MARKER.repeat(4)).unwrap();
        }
        symlink(top.join("outside"), top.join("share/out")).unwrap();
        symlink("../outside/f", top.join("share/f")).unwrap();
        Self { initial_outside: snapshot(&top.join("outside")), _folder: folder, top, parked: BTreeMap::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.top.join(name)
    }

    /// Returns the share's overlay, which is created at the first call.
    pub fn overlay(&self, kind: OverlayKind) -> OverlaySpec {
        let folder = self.path("state/overlay");
        Overlay::create(&folder).unwrap();
        OverlaySpec { folder, kind }
    }

    /// Swaps a folder of the share for a symlink to the outside, or back.
    pub fn swap(&mut self, name: &'static str) {
        let place = self.path("share").join(name);
        let parking = self.parking(name);
        // The test itself must not follow a symlink out of the share.
        let parent = place.parent().unwrap();
        if !parent.canonicalize().is_ok_and(|real| real == parent) {
            return;
        }
        if let Some(paths) = self.parked.get(name) {
            assert_eq!(&walk(&parking), paths, "a folder changed after it had left the share");
            if place.is_symlink() && fs::remove_file(&place).is_ok() && fs::rename(&parking, &place).is_ok() {
                trace(format_args!("the host puts {name} back"));
                self.parked.remove(name);
            }
        } else if place.is_dir() && !place.is_symlink() && fs::rename(&place, &parking).is_ok() {
            trace(format_args!("the host swaps {name} for a symlink"));
            symlink(self.path("outside"), place).unwrap();
            self.parked.insert(name, walk(&parking));
        }
    }

    fn parking(&self, name: &str) -> PathBuf {
        self.path("parked").join(name.replace('/', "-"))
    }

    pub fn assert_outside_is_untouched(&self) {
        assert_eq!(snapshot(&self.path("outside")), self.initial_outside);
        assert_eq!(self.top.read_dir().unwrap().count(), 4);
        for (name, paths) in &self.parked {
            assert_eq!(&walk(&self.parking(name)), paths, "a folder changed after it had left the share");
        }
    }
}

impl Drop for Host {
    /// Makes all folders accessible, since otherwise only root could remove those that the guest has locked.
    fn drop(&mut self) {
        fn make_accessible(folder: &Path) {
            // This is only cleanup, so a failure is ignored.
            fs::set_permissions(folder, Permissions::from_mode(0o700)).ok();
            let entries = folder.read_dir().into_iter().flatten().flatten();
            for entry in entries.filter(|entry| entry.file_type().unwrap().is_dir()) {
                make_accessible(&entry.path());
            }
        }
        make_accessible(&self.top);
    }
}

/// Returns `folder` and every path below it that can be listed, sorted. No symlink is followed.
pub fn walk(folder: &Path) -> Vec<PathBuf> {
    let mut paths = vec![folder.to_owned()];
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_type().unwrap().is_dir() { paths.extend(walk(&entry.path())) } else { paths.push(entry.path()) }
    }
    paths.sort_by(|one, other| one.as_os_str().cmp(other.as_os_str()));
    paths
}

/// Describes everything about a tree that a change would alter.
pub fn snapshot(folder: &Path) -> String {
    let describe = |path: PathBuf| {
        let stat = path.symlink_metadata().unwrap();
        let times = (stat.ctime(), stat.ctime_nsec(), stat.mtime(), stat.mtime_nsec());
        // The clock of file times is coarse, so they alone would miss a quick write.
        let content = stat.is_file().then(|| fs::read_to_string(&path).unwrap());
        format!("{path:?} {:?} {times:?} {content:?}\n", (stat.mode(), stat.uid(), stat.gid(), stat.nlink()))
    };
    walk(folder).into_iter().map(describe).collect()
}
