//! Finds the other names of a file, which no file system can be asked for.

use std::collections::HashMap;
use std::os::unix::fs::DirEntryExt;
use std::path::PathBuf;

/// The names of each inode below `roots` that is no folder. Only a hint: the caller must find them again.
pub fn names_by_inode(roots: &[PathBuf]) -> HashMap<u64, Vec<PathBuf>> {
    let (mut names, mut folders) = (HashMap::<_, Vec<_>>::new(), roots.to_vec());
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
