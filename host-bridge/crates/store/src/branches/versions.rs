//! Reads a path's versions from the commits of one repository.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use vmtool_base::text;

use super::batch::{CheckoutReader, ObjectReader};
use super::folder::{Folder, MAX_LIST_SIZE};
use super::git::Scratch;
use super::lfs;

/// A larger file is known only by its hash.
const MAX_CONTENT_SIZE: u64 = 8 << 20;
const ATTRIBUTES: &str = ".gitattributes";

/// What a commit has at a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Version {
    /// It has no file there.
    Absent,
    /// A file's content as git would check it out, or a symlink's target.
    Content(Vec<u8>),
    /// The SHA-256 of a file that is larger than 8 MiB or stored in Git LFS, in hexadecimal.
    Sha256(String),
}

/// The known versions of one path.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Versions {
    /// In the host's `HEAD` when the fork was made.
    pub at_start: Option<Version>,
    /// In the host's `HEAD` when the fork first changed the repository.
    pub in_snapshot: Option<Version>,
    /// In the host's `HEAD` now.
    pub on_host: Option<Version>,
}

/// The mode and the object id of each entry in a tree.
type Tree = HashMap<OsString, (u32, String)>;

fn parse_tree(mut bytes: &[u8], id_size: usize) -> Option<Tree> {
    let mut tree = Tree::new();
    while !bytes.is_empty() {
        let (entry, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == 0)?);
        let (mode, name) = entry.split_at(entry.iter().position(|byte| *byte == b' ')?);
        let (id, rest) = rest[1..].split_at_checked(id_size)?;
        let mode = u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?;
        tree.insert(OsStr::from_bytes(&name[1..]).to_owned(), (mode, text::hex(id)));
        bytes = rest;
    }
    Some(tree)
}

/// What a search for a path in a commit has found.
#[derive(Clone, PartialEq)]
enum Found {
    Unknown,
    Absent,
    File(String),
    Symlink(String),
}

/// One of the host's checkouts, and the three commits that are looked at.
pub struct Checkout {
    objects: ObjectReader,
    checkout: CheckoutReader,
    scratch: Scratch,
    files: Folder<'static>,
    /// The top tree of each commit, in the order of [`Versions`].
    roots: [Option<String>; 3],
    trees: HashMap<String, Option<Tree>>,
    /// The folders whose attributes have been copied to the scratch repository.
    attributes: HashSet<PathBuf>,
}

impl Checkout {
    /// `files` is the top of the checkout, and `commits` are in the order of [`Versions`].
    pub fn new(scratch: Scratch, files: Folder<'static>, commits: [Option<String>; 3]) -> io::Result<Self> {
        let mut objects = ObjectReader::new(&scratch)?;
        let mut roots = [const { None }; 3];
        for (root, commit) in roots.iter_mut().zip(commits) {
            let Some(commit) = commit.filter(|id| scratch.is_id(id)) else { continue };
            let content = objects.read(&commit, "commit", MAX_CONTENT_SIZE)?.unwrap_or_default();
            let text = String::from_utf8_lossy(&content);
            let tree = text.lines().next().and_then(|line| line.strip_prefix("tree "));
            *root = tree.filter(|id| scratch.is_id(id)).map(str::to_owned);
        }
        let work_tree = scratch.files.path().join("work");
        std::fs::create_dir(&work_tree)?;
        let checkout = CheckoutReader::new(&scratch, &work_tree)?;
        Ok(Self { objects, checkout, scratch, files, roots, trees: HashMap::new(), attributes: HashSet::new() })
    }

    /// `path` is relative to the top of the checkout.
    pub fn versions(&mut self, path: &Path) -> io::Result<Versions> {
        let mut results = Vec::<(Found, Option<Version>)>::new();
        for root in self.roots.clone() {
            let found = root.map_or(Ok(Found::Unknown), |root| self.find(root, path))?;
            let version = match results.iter().find(|(earlier, _)| *earlier == found) {
                Some((_, version)) => version.clone(),
                None => self.read(&found, path)?,
            };
            results.push((found, version));
        }
        let mut versions = results.into_iter().map(|(_, version)| version);
        let mut next = || versions.next().flatten();
        Ok(Versions { at_start: next(), in_snapshot: next(), on_host: next() })
    }

    fn find(&mut self, root: String, path: &Path) -> io::Result<Found> {
        const FOLDER: u32 = 0o040_000;
        const SYMLINK: u32 = 0o120_000;
        const SUBMODULE: u32 = 0o160_000;
        let (mut mode, mut id) = (FOLDER, root);
        for name in path {
            if mode != FOLDER {
                return Ok(if mode == SUBMODULE { Found::Unknown } else { Found::Absent });
            }
            let tree = match self.trees.entry(id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let content = self.objects.read(new.key(), "tree", MAX_LIST_SIZE)?;
                    let id_size = new.key().len() / 2;
                    new.insert(content.and_then(|content| parse_tree(&content, id_size)))
                }
            };
            let Some(tree) = tree else { return Ok(Found::Unknown) };
            let Some(entry) = tree.get(name) else { return Ok(Found::Absent) };
            (mode, id) = entry.clone();
        }
        Ok(match mode {
            FOLDER | SUBMODULE => Found::Absent,
            SYMLINK => Found::Symlink(id),
            _ => Found::File(id),
        })
    }

    fn read(&mut self, found: &Found, path: &Path) -> io::Result<Option<Version>> {
        let id = match found {
            Found::Unknown => return Ok(None),
            Found::Absent => return Ok(Some(Version::Absent)),
            Found::File(id) | Found::Symlink(id) => id,
        };
        Ok(match self.objects.stream(id, "blob", read_or_hash)? {
            Some(Version::Content(stored)) if matches!(found, Found::File(_)) => {
                Some(match lfs::pointer_target(&stored) {
                    Some(target) => Version::Sha256(target.to_owned()),
                    None => {
                        self.copy_attributes(path)?;
                        Version::Content(self.checkout.convert(id, stored, path)?)
                    }
                })
            }
            version => version,
        })
    }

    /// Gives git the attributes that apply to `path`, as the host's checkout has them.
    fn copy_attributes(&mut self, path: &Path) -> io::Result<()> {
        for folder in path.ancestors().skip(1) {
            if !self.attributes.insert(folder.to_owned()) {
                break;
            }
            if let Some(content) = self.files.read(folder.join(ATTRIBUTES), MAX_LIST_SIZE)? {
                self.scratch.files.write(&Path::new("work").join(folder).join(ATTRIBUTES), &content[..])?;
            }
        }
        Ok(())
    }
}

fn read_or_hash(size: u64, content: &mut dyn Read) -> io::Result<Version> {
    let mut bytes = Vec::new();
    if size <= MAX_CONTENT_SIZE {
        content.read_to_end(&mut bytes)?;
        return Ok(Version::Content(bytes));
    }
    let mut hash = Context::new(&SHA256);
    while content.take(1 << 20).read_to_end(&mut bytes)? > 0 {
        hash.update(&bytes);
        bytes.clear();
    }
    Ok(Version::Sha256(text::hex(hash.finish())))
}
