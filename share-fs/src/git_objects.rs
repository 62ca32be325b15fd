//! Recognises the files in which git and Git LFS store objects. Each is named after its content, and never changes.

use std::io::Read;
use std::path::Path;

use flate2::read::ZlibDecoder;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::git_refs::is_object_id;

/// The extensions of the files that make up a pack. A `.keep` file is a setting, and is not part of the pack.
const PACK_EXTENSIONS: [&str; 6] = ["pack", "idx", "rev", "bitmap", "mtimes", "promisor"];

/// The hash that names an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ObjectId {
    /// An id in git's default format.
    Sha1([u8; 20]),
    /// An id in a SHA-256 repository.
    Sha256([u8; 32]),
}

impl ObjectId {
    pub(crate) const SHA1_SIZE: usize = 20;
    /// The sizes that an id can have, in bytes.
    pub(crate) const SIZES: [usize; 2] = [Self::SHA1_SIZE, 32];

    pub(crate) fn new(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().map(Self::Sha1).or_else(|_| bytes.try_into().map(Self::Sha256)).ok()
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Sha1(bytes) => bytes,
            Self::Sha256(bytes) => bytes,
        }
    }

    /// Returns whether this is the id of the blob with `content`.
    pub(crate) fn names_blob(&self, content: &[u8]) -> bool {
        let header = format!("blob {}\0", content.len());
        hashes_to_id(header.as_bytes().chain(content), &hex(self.as_bytes()))
    }
}

/// Returns `bytes` as lower-case hexadecimal digits.
pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Removes a number in git's variable-length "offset" encoding from the start of `bytes`.
pub(crate) fn read_offset(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0_usize;
    loop {
        let byte = *bytes.split_off_first()?;
        number = number.checked_add((byte & 0x7f).into())?;
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number = number.checked_add(1)?.checked_mul(128)?;
    }
}

/// A file that stores objects.
#[derive(Debug, PartialEq, Eq)]
pub enum ObjectFile {
    /// A loose object, with its object id.
    Loose(String),
    /// A Git LFS object, with its SHA-256.
    Lfs(String),
    /// One of a pack's files.
    Pack,
}

impl ObjectFile {
    /// Classifies the file at `name`, which is relative to a git folder.
    pub fn at(name: &Path) -> Option<Self> {
        match name.iter().map(|part| part.to_str()).collect::<Option<Vec<_>>>()?[..] {
            ["objects", "pack", file] => {
                let (stem, extension) = file.split_once('.')?;
                let is_named_by_hash = !file.starts_with("multi-pack-index") && is_object_id(stem.rsplit_once('-')?.1);
                (is_named_by_hash && PACK_EXTENSIONS.contains(&extension)).then_some(Self::Pack)
            }
            ["objects", start, rest] => {
                let id = [start, rest].concat();
                (start.len() == 2 && is_object_id(&id)).then_some(Self::Loose(id))
            }
            ["lfs", "objects", _, _, id] => is_object_id(id).then(|| Self::Lfs(id.to_owned())),
            _ => None,
        }
    }

    /// Returns whether `content` hashes to the file's name. A pack always passes, since only git can verify it.
    pub fn matches(&self, content: impl Read) -> bool {
        match self {
            Self::Loose(id) => hashes_to_id(ZlibDecoder::new(content), id),
            Self::Lfs(id) => hashes_to::<Sha256>(content, id),
            Self::Pack => true,
        }
    }
}

/// Returns whether `object` has the id `id`, whose length tells the hash function.
fn hashes_to_id(object: impl Read, id: &str) -> bool {
    if id.len() == 2 * ObjectId::SHA1_SIZE { hashes_to::<Sha1>(object, id) } else { hashes_to::<Sha256>(object, id) }
}

fn hashes_to<H: Digest>(mut content: impl Read, id: &str) -> bool {
    let mut hasher = H::new();
    let mut chunk = [0; 32 << 10];
    loop {
        match content.read(&mut chunk) {
            Ok(0) => return hex(&hasher.finalize()) == id,
            Ok(count) => hasher.update(&chunk[..count]),
            Err(_) => return false,
        }
    }
}

/// Splits the path of an object file into the git folder and the rest. Returns `None` for any other path.
pub(crate) fn split(path: &Path) -> Option<(&Path, &Path)> {
    [3, 5].into_iter().find_map(|depth| {
        let git_dir = path.ancestors().nth(depth)?;
        let name = path.strip_prefix(git_dir).ok()?;
        ObjectFile::at(name).is_some().then_some((git_dir, name))
    })
}
