//! Finds a file's hard links by walking folders, since no system call lists them.

use std::collections::HashMap;
use std::os::unix::fs::DirEntryExt;
use std::path::PathBuf;

/// Returns the paths of all files below `roots` other than folders, by inode number.
///
/// The result is only a hint. The caller must open each path safely and check what it names.
pub fn names_by_inode(roots: &[PathBuf]) -> HashMap<u64, Vec<PathBuf>> {
    let mut names = HashMap::<_, Vec<_>>::new();
    let mut folders = roots.to_vec();
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(entry.path());
            } else {
                names.entry(entry.ino()).or_default().push(entry.path());
            }
        }
    }
    names
}
