//! Recognises the files in which git and Git LFS store objects. Each is named after its content, and never changes.

use std::io::{self, Read};
use std::path::Path;

use flate2::read::ZlibDecoder;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::git_refs::is_object_id;

/// The files that make up a pack. A `.keep` file is a setting, and no part of it.
const PACK_EXTENSIONS: [&str; 6] = ["pack", "idx", "rev", "bitmap", "mtimes", "promisor"];

#[derive(Debug, PartialEq, Eq)]
pub enum ObjectFile {
    /// With its id.
    Loose(String),
    /// With its SHA-256.
    Lfs(String),
    /// One of a pack's files.
    Pack,
}

impl ObjectFile {
    /// `name` is a path from a git directory.
    pub fn at(name: &Path) -> Option<Self> {
        match name.iter().map(|part| part.to_str()).collect::<Option<Vec<_>>>()?[..] {
            ["objects", "pack", file] => {
                let (stem, extension) = file.split_once('.')?;
                let is_named_by_hash = !file.starts_with("multi-pack-index") && is_object_id(stem.rsplit_once('-')?.1);
                (is_named_by_hash && PACK_EXTENSIONS.contains(&extension)).then_some(Self::Pack)
            }
            ["objects", start, rest] => {
                Some([start, rest].concat()).filter(|id| start.len() == 2 && is_object_id(id)).map(Self::Loose)
            }
            ["lfs", "objects", _, _, id] => is_object_id(id).then(|| Self::Lfs(id.to_owned())),
            _ => None,
        }
    }

    /// Whether `content` is what the name says. Of a pack, only git can tell.
    pub fn matches(&self, content: impl Read) -> bool {
        match self {
            Self::Loose(id) if id.len() == 40 => hashes_to::<Sha1>(ZlibDecoder::new(content), id),
            Self::Loose(id) => hashes_to::<Sha256>(ZlibDecoder::new(content), id),
            Self::Lfs(id) => hashes_to::<Sha256>(content, id),
            Self::Pack => true,
        }
    }
}

fn hashes_to<H: Digest + io::Write>(mut content: impl Read, id: &str) -> bool {
    let mut hasher = H::new();
    io::copy(&mut content, &mut hasher).is_ok()
        && hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>() == id
}

/// The git directory, and the path from there, if `path` looks like an object file's.
pub fn split(path: &Path) -> Option<(&Path, &Path)> {
    [3, 5].into_iter().find_map(|depth| {
        let git_dir = path.ancestors().nth(depth)?;
        Some((git_dir, path.strip_prefix(git_dir).ok().filter(|name| ObjectFile::at(name).is_some())?))
    })
}
