//! Tells when overwriting someone else's file loses nothing, so that it need not be a conflict.

use std::path::Path;

/// Of an entry of git's index: two times, device and inode; the mode; owner, group and size; the object; flags.
const MODE: std::ops::Range<usize> = 24..28;
const OBJECT: usize = 40;
const FLAGS: usize = 60;
const NAME: usize = 62;
const HAS_MORE_FLAGS: usize = 0x4000;
const NAME_LENGTH: usize = 0xfff;

/// `git status` rewrites the index at every turn, so there only what is staged counts.
pub fn says_the_same(path: &Path, one: &[u8], other: &[u8]) -> bool {
    let is_index = path.ends_with("index") && path.iter().any(|part| part == ".git");
    one == other || (is_index && staged(one).is_some_and(|entries| Some(entries) == staged(other)))
}

/// The entries without what they cache of the files. `None` for any but the usual form: version 2 or 3, with SHA-1.
fn staged(index: &[u8]) -> Option<Vec<u8>> {
    let (count, mut rest) =
        index.strip_prefix(b"DIRC\0\0\0\x02").or(index.strip_prefix(b"DIRC\0\0\0\x03"))?.split_first_chunk()?;
    let mut entries = Vec::new();
    for _ in 0..u32::from_be_bytes(*count) {
        let flags = usize::from(u16::from_be_bytes(*rest.get(FLAGS..)?.first_chunk()?));
        let name = NAME + if flags & HAS_MORE_FLAGS == 0 { 0 } else { 2 };
        let end = name + memchr::memchr(0, rest.get(name..)?).filter(|length| *length == flags & NAME_LENGTH)?;
        entries.extend(rest[MODE].iter().chain(&rest[OBJECT..=end]));
        rest = rest.get((end + 1).next_multiple_of(8)..)?;
    }
    // A split index has more entries in another file.
    (!rest.starts_with(b"link")).then_some(entries)
}
