//! Reads git's refs as they are stored in files: one to a loose file, or many in `packed-refs`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

pub const PACKED: &str = "packed-refs";
/// In bytes, of a loose ref.
pub const MAX_SIZE: u64 = 4096;
const SYMBOLIC: &str = "ref: ";

/// Values by name, such as `refs/heads/main`. A value is an object id, or `ref: ` and another name.
pub type Refs = BTreeMap<PathBuf, String>;

/// In SHA-1 or SHA-256.
pub fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether it can be a ref's name, and so also a path that stays in the git directory.
pub fn is_name(name: &Path) -> bool {
    name.starts_with("refs")
        && name.iter().count() > 1
        && name.components().all(|part| matches!(part, Component::Normal(_)))
        && name.extension().is_none_or(|extension| extension != "lock")
}

/// The name that a symbolic ref's value points to.
pub fn target_of(value: &str) -> Option<&Path> {
    value.strip_prefix(SYMBOLIC).map(Path::new)
}

pub fn parse_loose(bytes: &[u8]) -> Option<String> {
    let value = str::from_utf8(bytes).ok()?.trim_end();
    (is_object_id(value) || value.starts_with(SYMBOLIC)).then(|| value.to_owned())
}

fn parse_packed_line(line: &[u8]) -> Option<(&Path, &str)> {
    let (id, name) = line.strip_suffix(b"\n")?.split_at(memchr::memchr(b' ', line)?);
    let (id, name) = (str::from_utf8(id).ok()?, Path::new(OsStr::from_bytes(&name[1..])));
    (is_object_id(id) && is_name(name)).then_some((name, id))
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == b'\n')
}

pub fn parse_packed(bytes: &[u8]) -> Refs {
    lines(bytes).filter_map(parse_packed_line).map(|(name, id)| (name.to_owned(), id.to_owned())).collect()
}

/// The same `packed-refs`, with only the refs that `stays` accepts.
pub fn filter_packed(bytes: &[u8], stays: impl Fn(&Path) -> bool) -> Vec<u8> {
    let mut is_kept = true;
    let keep = |line: &&[u8]| {
        // A line with a caret gives the object behind the tag on the line before.
        if !line.starts_with(b"^") {
            is_kept = parse_packed_line(line).is_none_or(|(name, _)| stays(name));
        }
        is_kept
    };
    lines(bytes).filter(keep).flatten().copied().collect()
}

/// Each way to read `path` as a git directory and a part of its refs: `packed-refs`, `refs`, or something below that.
pub fn splits(path: &Path) -> impl Iterator<Item = (&Path, &Path)> {
    let starts =
        path.ancestors().filter(move |start| start.ends_with("refs") || (*start == path && path.ends_with(PACKED)));
    starts.filter_map(move |start| start.parent().and_then(|git_dir| Some((git_dir, path.strip_prefix(git_dir).ok()?))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_tag_goes_with_its_peeled_line_and_no_name_leads_outside() {
        let id = "a".repeat(40);
        let packed = format!(
            "# pack-refs with: peeled\n{id} refs/tags/v1\n^{id}\n{id} refs/tags/v2\n^{id}\n{id} refs/../../x\n"
        );
        let rest = filter_packed(packed.as_bytes(), |name| name != "refs/tags/v1");
        assert_eq!(String::from_utf8_lossy(&rest), packed.replace(&format!("{id} refs/tags/v1\n^{id}\n"), ""));
        assert_eq!(parse_packed(&rest), [("refs/tags/v2".into(), id)].into());
    }
}
