//! Parses git's refs as they are stored in files: loose refs, and `packed-refs`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// The name of the file that holds the packed refs.
pub const PACKED: &str = "packed-refs";
/// The largest loose ref that is read, in bytes.
pub const MAX_SIZE: u64 = 4096;
const SYMBOLIC: &str = "ref: ";

/// Ref values by name, such as `refs/heads/main`. A value is an object id, or `ref: ` and another name.
pub type Refs = BTreeMap<PathBuf, String>;

/// Returns whether `text` is a SHA-1 or SHA-256 object id.
pub fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns whether `name` can be a ref's name. If so, it is also a path that stays inside the git folder.
pub fn is_ref_name(name: &Path) -> bool {
    name.starts_with("refs")
        && name.iter().count() > 1
        && name.components().all(|part| matches!(part, Component::Normal(_)))
        && name.extension().is_none_or(|extension| extension != "lock")
}

/// Returns the name that a symbolic ref's value points to.
pub fn target_of(value: &str) -> Option<&Path> {
    value.strip_prefix(SYMBOLIC).map(Path::new)
}

/// Returns the value in a loose ref's file, if it is well-formed.
pub fn parse_loose(bytes: &[u8]) -> Option<String> {
    let value = str::from_utf8(bytes).ok()?.trim_end();
    (is_object_id(value) || value.starts_with(SYMBOLIC)).then(|| value.to_owned())
}

fn parse_packed_line(line: &[u8]) -> Option<(&Path, &str)> {
    let (id, name) = line.strip_suffix(b"\n")?.split_at(memchr::memchr(b' ', line)?);
    let id = str::from_utf8(id).ok()?;
    let name = Path::new(OsStr::from_bytes(&name[1..]));
    (is_object_id(id) && is_ref_name(name)).then_some((name, id))
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == b'\n')
}

/// Parses `packed-refs`, skipping comments, peeled values and malformed lines.
pub fn parse_packed(bytes: &[u8]) -> Refs {
    lines(bytes).filter_map(parse_packed_line).map(|(name, id)| (name.to_owned(), id.to_owned())).collect()
}

/// Returns the content of `packed-refs` with only the refs that `keep_ref` accepts.
pub fn filter_packed(bytes: &[u8], keep_ref: impl Fn(&Path) -> bool) -> Vec<u8> {
    let mut filtered = Vec::new();
    let mut is_kept = true;
    for line in lines(bytes) {
        // A line that starts with a caret is the peeled value of the tag on the line before, and goes with it.
        if !line.starts_with(b"^") {
            is_kept = parse_packed_line(line).is_none_or(|(name, _)| keep_ref(name));
        }
        if is_kept {
            filtered.extend(line);
        }
    }
    filtered
}

/// Returns each way to split `path` into a git folder and `packed-refs`, `refs` or a path below `refs`.
///
/// There can be several, since any folder may be called `refs`.
pub fn splits(path: &Path) -> impl Iterator<Item = (&Path, &Path)> {
    let starts =
        path.ancestors().filter(move |start| start.ends_with("refs") || (*start == path && path.ends_with(PACKED)));
    starts.filter_map(move |start| {
        let git_dir = start.parent()?;
        Some((git_dir, path.strip_prefix(git_dir).ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_tag_is_removed_with_its_peeled_line() {
        let id = "a".repeat(40);
        let removed = format!("{id} refs/tags/v1\n^{id}\n");
        let packed = format!("# pack-refs with: peeled\n{removed}{id} refs/tags/v2\n^{id}\n{id} refs/../../x\n");
        let rest = filter_packed(packed.as_bytes(), |name| name != "refs/tags/v1");
        assert_eq!(String::from_utf8_lossy(&rest), packed.replace(&removed, ""));
    }

    #[test]
    fn a_packed_name_that_leads_outside_is_ignored() {
        let id = "a".repeat(40);
        let packed = format!("# pack-refs with: peeled\n{id} refs/tags/v2\n^{id}\n{id} refs/../../x\n");
        assert_eq!(parse_packed(packed.as_bytes()), [("refs/tags/v2".into(), id)].into());
    }
}
