//! Compares paths as a case-insensitive file system does.
//!
//! On a case-sensitive one, the only effect is that a few more spellings are guarded.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A path that has been folded to lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FoldedPath(Vec<u8>);

impl FoldedPath {
    pub fn new(path: impl AsRef<OsStr>) -> Self {
        let bytes = path.as_ref().as_bytes();
        if bytes.is_ascii() {
            return Self(bytes.to_ascii_lowercase());
        }
        // Going through upper case turns letters such as the long s into plain ones.
        let fold = |text: &str| text.to_uppercase().to_lowercase().into_bytes();
        Self(bytes.utf8_chunks().flat_map(|chunk| [fold(chunk.valid()), chunk.invalid().to_vec()]).flatten().collect())
    }

    /// Returns whether the last component of `path` is one of `names`, which must be in lower case.
    pub fn is_named(path: &Path, names: &[&str]) -> bool {
        path.file_name().map(Self::new).is_some_and(|name| names.iter().any(|wanted| name.0 == wanted.as_bytes()))
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// Returns `other` relative to this path, if it is this path or lies below it.
    pub fn strip_from<'a>(&self, other: &'a Self) -> Option<&'a Path> {
        let rest = match other.0.strip_prefix(self.0.strip_suffix(b"/").unwrap_or(&self.0))? {
            [] => &[],
            [b'/', rest @ ..] => rest,
            _ => return None,
        };
        Some(Path::new(OsStr::from_bytes(rest)))
    }

    /// Returns whether `other` is this path or lies below it.
    pub fn contains(&self, other: &Self) -> bool {
        self.strip_from(other).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ignores_case_also_outside_ascii() {
        assert_eq!(FoldedPath::new("/a/.GIT/hoo\u{212a}\u{17f}"), FoldedPath::new("/a/.git/hooks"));
    }

    #[test]
    fn strips_a_prefix_in_any_case() {
        assert_eq!(FoldedPath::new("/a").strip_from(&FoldedPath::new("/A/b/c")), Some(Path::new("b/c")));
    }

    #[test]
    fn compares_whole_components() {
        assert!(FoldedPath::new("/").contains(&FoldedPath::new("/a")));
        assert!(!FoldedPath::new("/a").contains(&FoldedPath::new("/ab")));
    }
}
