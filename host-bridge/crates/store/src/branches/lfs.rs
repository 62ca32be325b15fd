//! Finds the Git LFS objects that imported commits refer to, and verifies them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::PathBuf;

use vmtool_share_fs::git_objects::ObjectFile;
use vmtool_share_fs::git_refs::is_object_id;

use super::batch::ObjectReader;
use super::folder::Folder;
use super::git::Scratch;

/// Git LFS takes no larger blob for a pointer.
const MAX_POINTER_SIZE: u64 = 1024;

/// Returns the SHA-256 of the content that `blob` stands for, if it is a pointer.
pub fn pointer_target(blob: &[u8]) -> Option<&str> {
    let is_pointer = blob.len() as u64 <= MAX_POINTER_SIZE && blob.starts_with(b"version https://git-lfs");
    let text = str::from_utf8(blob).ok().filter(|_| is_pointer)?;
    text.lines().find_map(|line| line.strip_prefix("oid sha256:")).filter(|id| id.len() == 64 && is_object_id(id))
}

/// Copies into `verified` each object that the commits in `range` point to, and that only the fork has.
/// Returns their paths in a git folder. It is an error if one does not match its hash.
pub fn copy_objects(verified: &Scratch, range: &str, fork: &Folder<'_>, host: &Folder<'_>) -> io::Result<Vec<PathBuf>> {
    if fork.entries("lfs/objects")?.is_empty() {
        return Ok(Vec::new());
    }
    let only_small = format!("--filter=blob:limit={}", MAX_POINTER_SIZE + 1);
    let walk = ["rev-list", "--objects", "--no-object-names", "--missing=allow-any", &only_small, "--stdin"];
    let mut objects = ObjectReader::new(verified)?;
    let mut targets = BTreeSet::new();
    for id in verified.run(&walk, range)?.lines() {
        let blob = objects.read(id, "blob", MAX_POINTER_SIZE)?.unwrap_or_default();
        targets.extend(pointer_target(&blob).map(str::to_owned));
    }

    let mut copied = Vec::new();
    for id in targets {
        let name = PathBuf::from(format!("lfs/objects/{}/{}/{id}", &id[..2], &id[2..4]));
        if host.kind(&name)?.is_some() {
            continue;
        }
        // An object that the fork has never downloaded is on the LFS server.
        let Some(content) = fork.open(&name)? else { continue };
        verified.files.write(&name, content)?;
        if !ObjectFile::Lfs(id.clone()).matches(File::open(verified.files.path().join(&name))?) {
            return Err(io::Error::other(format!("the Git LFS object {id} does not match its hash")));
        }
        copied.push(name);
    }
    Ok(copied)
}
