//! Reads git's index to find out what it stages: versions 2 to 4, with SHA-1 or SHA-256, whole or split.
//!
//! Indexes are compared by what they stage, because every `git status` can rewrite their bytes. The guest can write
//! an index, so all of it is untrusted.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};
use sha2::{Digest, Sha256};

use crate::git_objects::{ObjectId, hex, read_offset};
use crate::host::{self, ProcFds, Timestamp};

/// The largest index that is read, and the most bytes in all of its names.
pub(crate) const MAX_SIZE: usize = 64 << 20;
/// The start of the name of a shared index, which holds most entries of a split index.
const SHARED_PREFIX: &str = "sharedindex.";
/// Marks an entry that has two more bytes of flags.
const FLAG_EXTENDED: u16 = 0x4000;
/// The bit of the extended flags that `git add -N` sets.
const FLAG_INTENT_TO_ADD: u16 = 0x2000;
/// The bits of the flags that tell the sides of a merge conflict apart.
const STAGE_MASK: u16 = 0x3000;
const NAME_LENGTH_MASK: u16 = 0xfff;

/// Returns whether `path` is a place where git keeps an index.
pub fn is_at(path: &Path) -> bool {
    let is_of_worktree = || path.ancestors().nth(2).is_some_and(|folder| folder.ends_with("worktrees"));
    path.ends_with("index") && (path.iter().any(|part| part == ".git") || is_of_worktree())
}

/// Returns whether `path` has the name of a shared index.
pub fn is_shared(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(SHARED_PREFIX.as_bytes()))
}

/// Reads as much of a file as an index can have.
pub fn read_bytes(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_SIZE as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads the shared index `name` beside the index at the absolute path `index`, following no symlink.
pub(crate) fn read_beside(index: &Path, name: &str, proc_fds: &ProcFds) -> Option<Vec<u8>> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let named = fs::openat2(CWD, index.with_file_name(name), flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok()?;
    if host::stat(&named).ok()?.identity.kind() != FileType::RegularFile {
        return None;
    }
    read_bytes(&proc_fds.reopen(named, OFlags::RDONLY).ok()?.into()).ok()
}

/// What an index stages.
#[derive(Default)]
pub struct Index {
    /// Sorted by name and then by stage, if git wrote them.
    entries: Vec<IndexEntry>,
    /// Whether it is split or uses SHA-256.
    is_unusual: bool,
}

/// One tracked file, or one side of its merge conflict.
pub(crate) struct IndexEntry {
    name: Vec<u8>,
    pub mode: u32,
    pub id: ObjectId,
    /// The flags, without the length of the name.
    flags: u16,
    extended_flags: Option<u16>,
    /// The file's times and size when git last saw it match `id`. Git sets the size to 0 if it cannot rely on them.
    pub ctime: Timestamp,
    pub mtime: Timestamp,
    pub size: u32,
}

impl Index {
    /// Parses an index, or returns `None` for any other file.
    ///
    /// If it is split, `read_shared` is called with the name of the file beside it that holds the other entries.
    pub fn parse(bytes: &[u8], read_shared: impl FnOnce(&str) -> Option<Vec<u8>>) -> Option<Self> {
        // An index does not name its hash function, but its parts add up to its size with only one of them.
        let (id_size, file) =
            ObjectId::SIZES.into_iter().find_map(|size| Some((size, IndexFile::parse(bytes, size)?)))?;
        let is_unusual = id_size != ObjectId::SHA1_SIZE || file.link.is_some();
        let entries = match file.link {
            Some(link) => merge_split(file.entries, link, id_size, read_shared)?,
            None => file.entries,
        };
        Some(Self { entries, is_unusual })
    }

    /// Returns the tracked files.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.entries.iter().map(|entry| Path::new(OsStr::from_bytes(&entry.name)))
    }

    /// Returns the entry of the file `name`, unless that has a merge conflict or is only intended to be added.
    pub(crate) fn staged(&self, name: &Path) -> Option<&IndexEntry> {
        let key = (name.as_os_str().as_bytes(), 0);
        let entry = &self.entries[self.entries.binary_search_by(|entry| entry.sort_key().cmp(&key)).ok()?];
        entry.extended_flags.is_none_or(|flags| flags & FLAG_INTENT_TO_ADD == 0).then_some(entry)
    }

    /// Returns whether the index is split or uses SHA-256. Earlier releases could not read such an index.
    pub fn is_unusual(&self) -> bool {
        self.is_unusual
    }

    /// Returns a hash of what is staged. Journals and transfers store it, so its definition must not change.
    pub fn digest(&self) -> String {
        let mut hasher = Sha256::new();
        for entry in &self.entries {
            hasher.update(entry.mode.to_be_bytes());
            hasher.update(entry.id.as_bytes());
            hasher.update((entry.flags | stored_length(&entry.name)).to_be_bytes());
            if let Some(flags) = entry.extended_flags {
                hasher.update(flags.to_be_bytes());
            }
            hasher.update(&entry.name);
        }
        hex(&hasher.finalize())
    }
}

/// Returns a name's length as an entry's flags hold it.
fn stored_length(name: &[u8]) -> u16 {
    u16::try_from(name.len()).map_or(NAME_LENGTH_MASK, |length| length.min(NAME_LENGTH_MASK))
}

/// Removes `N` bytes from the start of `bytes`, and returns them.
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_be_bytes)
}

/// The content of one index file.
struct IndexFile<'b> {
    entries: Vec<IndexEntry>,
    /// The `link` extension, which marks a split index.
    link: Option<&'b [u8]>,
}

impl<'b> IndexFile<'b> {
    /// Parses a file whose object ids and checksum have `id_size` bytes.
    fn parse(bytes: &'b [u8], id_size: usize) -> Option<Self> {
        let mut rest = bytes.get(..bytes.len().checked_sub(id_size)?)?.strip_prefix(b"DIRC")?;
        let version = take_u32(&mut rest).filter(|version| (2..=4).contains(version))?;
        let mut entries = Vec::<IndexEntry>::new();
        let mut room = MAX_SIZE;
        for _ in 0..take_u32(&mut rest)? {
            let previous_name = (version == 4).then(|| entries.last().map_or(&[][..], |entry| &entry.name));
            let entry = IndexEntry::parse(&mut rest, id_size, previous_name)?;
            // Compressed names could expand to far more memory than the file's size.
            room = room.checked_sub(entry.name.len())?;
            entries.push(entry);
        }
        let mut link = None;
        while !rest.is_empty() {
            let signature = take(&mut rest)?;
            let size = take_u32(&mut rest)? as usize;
            let content = rest.split_off(..size)?;
            if signature == *b"link" {
                link = Some(content);
            }
        }
        Some(Self { entries, link })
    }
}

impl IndexEntry {
    /// Removes one entry from the start of `bytes`. `previous_name` is given if names are compressed, as in version 4.
    fn parse(bytes: &mut &[u8], id_size: usize, previous_name: Option<&[u8]>) -> Option<Self> {
        let size_before = bytes.len();
        let ctime = (take_u32(bytes)?.into(), take_u32(bytes)?);
        let mtime = (take_u32(bytes)?.into(), take_u32(bytes)?);
        let _device_and_inode: [u8; 8] = take(bytes)?;
        let mode = take_u32(bytes)?;
        let _owner: [u8; 8] = take(bytes)?;
        let size = take_u32(bytes)?;
        let id = ObjectId::new(bytes.split_off(..id_size)?)?;
        let flags = u16::from_be_bytes(take(bytes)?);
        let extended_flags = if flags & FLAG_EXTENDED == 0 { None } else { Some(u16::from_be_bytes(take(bytes)?)) };
        // A compressed name says how many bytes to drop from the end of the previous one.
        let kept = match previous_name {
            Some(name) => &name[..name.len().checked_sub(read_offset(bytes)?)?],
            None => &[],
        };
        let name = [kept, bytes.split_off(..memchr::memchr(0, bytes)?)?].concat();
        let used = size_before - bytes.len();
        let padding = if previous_name.is_some() { 1 } else { (used + 1).next_multiple_of(8) - used };
        bytes.split_off(..padding)?;
        if stored_length(&name) != flags & NAME_LENGTH_MASK {
            return None;
        }
        Some(Self { name, mode, id, flags: flags & !NAME_LENGTH_MASK, extended_flags, ctime, mtime, size })
    }

    fn sort_key(&self) -> (&[u8], u16) {
        (&self.name, self.flags & STAGE_MASK)
    }
}

/// Returns all entries of a split index, given its `own` entries and its `link` extension.
///
/// The extension names the shared index, and marks which of its entries are deleted and which are replaced. The
/// replacements come first among `own` and have no names. The rest are additions.
fn merge_split(
    own: Vec<IndexEntry>,
    mut link: &[u8],
    id_size: usize,
    read_shared: impl FnOnce(&str) -> Option<Vec<u8>>,
) -> Option<Vec<IndexEntry>> {
    let shared_id = link.split_off(..id_size)?;
    if shared_id.iter().all(|byte| *byte == 0) {
        return Some(own);
    }
    let shared = IndexFile::parse(&read_shared(&format!("{SHARED_PREFIX}{}", hex(shared_id)))?, id_size)?.entries;
    let (deleted, replaced) = if link.is_empty() {
        (vec![false; shared.len()], vec![false; shared.len()])
    } else {
        (read_bitmap(&mut link, shared.len())?, read_bitmap(&mut link, shared.len())?)
    };
    let mut own = own.into_iter();
    let mut entries = Vec::new();
    for (entry, (is_deleted, is_replaced)) in shared.into_iter().zip(deleted.into_iter().zip(replaced)) {
        let entry = if is_replaced { IndexEntry { name: entry.name, ..own.next()? } } else { entry };
        if !is_deleted {
            entries.push(entry);
        }
    }
    // The sort is stable, so an addition comes before a shared entry of the same name, and takes its place.
    entries.splice(..0, own);
    entries.sort_by(|a, b| a.sort_key().cmp(&b.sort_key()));
    entries.dedup_by(|a, b| a.sort_key() == b.sort_key());
    Some(entries)
}

/// Removes a bitmap in the EWAH compression from the start of `bytes`, and returns its first `count` bits.
fn read_bitmap(bytes: &mut &[u8], count: usize) -> Option<Vec<bool>> {
    let _bit_count = take_u32(bytes)?;
    let size = (take_u32(bytes)? as usize).checked_mul(8)?;
    let mut words = bytes.split_off(..size)?;
    let _position_of_last_marker = take_u32(bytes)?;
    let mut bits = Vec::new();
    while !words.is_empty() && bits.len() < count {
        // A marker holds a bit, the number of words that are filled with it, and the number of literal words after them.
        let marker = u64::from_be_bytes(take(&mut words)?);
        let run = usize::try_from((marker >> 1 & 0xffff_ffff) * 64).ok()?;
        bits.resize(count.min(bits.len() + run), marker & 1 == 1);
        for _ in 0..marker >> 33 {
            let word = u64::from_be_bytes(take(&mut words)?);
            bits.extend((0..64).map(|bit| word >> bit & 1 == 1).take(count - bits.len()));
        }
    }
    bits.resize(count, false);
    Some(bits)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use tempfile::TempDir;

    use super::*;

    /// Runs `script` in `folder`, and returns the bytes of the index afterwards.
    fn bytes_after(folder: &TempDir, script: &str) -> Vec<u8> {
        assert!(Command::new("sh").args(["-ec", script]).current_dir(folder).status().unwrap().success());
        std::fs::read(folder.path().join(".git/index")).unwrap()
    }

    fn parse_in(folder: &TempDir, bytes: &[u8]) -> Option<Index> {
        Index::parse(bytes, |name| std::fs::read(folder.path().join(".git").join(name)).ok())
    }

    fn index_after(folder: &TempDir, script: &str) -> Index {
        parse_in(folder, &bytes_after(folder, script)).unwrap()
    }

    fn long_name() -> String {
        "l".repeat(200)
    }

    /// Creates a repository with two added files and one that is only intended to be added.
    fn repository(format: &str) -> (TempDir, Index) {
        let folder = tempfile::tempdir().unwrap();
        let long = long_name();
        let script = format!("git init -q --object-format={format}; touch {long} m n; git add {long} m; git add -N n");
        let index = index_after(&folder, &script);
        (folder, index)
    }

    /// Splits the index of 300 files, and then removes, changes and adds some, in runs and singly.
    const SPLIT_AND_CHANGE: &str = "git config splitIndex.maxPercentChange 100; touch $(seq 100 399); git add .
        git update-index --split-index; git rm -qf $(seq 100 250) 300; echo new | tee 299 301 0 350a > m; git add .";

    #[test]
    fn lists_the_tracked_files() {
        for format in ["sha1", "sha256"] {
            let (_folder, index) = repository(format);
            assert_eq!(index.paths().collect::<Vec<_>>(), [&long_name(), "m", "n"].map(Path::new));
        }
    }

    #[test]
    fn the_digest_is_the_one_that_stored_journals_hold() {
        assert_eq!(repository("sha1").1.digest(), "b2b54ba9622f7dd84662c3e216ed92a994ce7da8e572ceda461254fa9a8670ff");
    }

    #[test]
    fn a_refresh_and_another_version_stage_the_same() {
        for format in ["sha1", "sha256"] {
            let (folder, first) = repository(format);
            let script = "touch -d @1000 m; git status >/dev/null; git update-index --index-version 4";
            assert_eq!(index_after(&folder, script).digest(), first.digest());
        }
    }

    #[test]
    fn a_truncated_index_is_rejected() {
        let (folder, _) = repository("sha1");
        let bytes = bytes_after(&folder, "git update-index --index-version 4");
        assert!((0..bytes.len()).all(|length| parse_in(&folder, &bytes[..length]).is_none()));
    }

    #[test]
    fn adding_new_content_changes_what_is_staged() {
        let (folder, first) = repository("sha1");
        let script = "git update-index --index-version 4; echo new > m; git add m";
        assert_ne!(index_after(&folder, script).digest(), first.digest());
    }

    #[test]
    fn a_split_index_stages_the_same_as_a_whole_one() {
        for (format, version) in [("sha1", 3), ("sha1", 4), ("sha256", 3)] {
            let (folder, _) = repository(format);
            let bytes =
                bytes_after(&folder, &format!("git update-index --index-version {version}; {SPLIT_AND_CHANGE}"));
            assert!(Index::parse(&bytes, |_| None).is_none(), "it must need its shared index");
            let split = parse_in(&folder, &bytes).unwrap();
            assert_eq!(split.digest(), index_after(&folder, "git update-index --no-split-index").digest());
        }
    }

    #[test]
    fn a_damaged_split_index_causes_no_panic() {
        let (folder, _) = repository("sha1");
        let intact = bytes_after(&folder, SPLIT_AND_CHANGE);
        let link = memchr::memmem::rfind(&intact, b"link").unwrap();
        proptest!(|(at in prop_oneof![0..intact.len(), link..intact.len()], byte: u8)| {
            let mut bytes = intact.clone();
            bytes[at] = byte;
            prop_assert!(parse_in(&folder, &bytes).is_none_or(|index| index.paths().count() < 1000));
        });
    }
}
