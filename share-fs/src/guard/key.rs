//! Paths as a file system that ignores case compares them. Elsewhere that only guards a few more spellings.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A path in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(Vec<u8>);

impl Key {
    pub fn of(path: impl AsRef<OsStr>) -> Self {
        let bytes = path.as_ref().as_bytes();
        if bytes.is_ascii() {
            return Self(bytes.to_ascii_lowercase());
        }
        // By way of upper case, which turns letters such as the long s into plain ones.
        let fold = |text: &str| text.to_uppercase().to_lowercase().into_bytes();
        Self(bytes.utf8_chunks().flat_map(|chunk| [fold(chunk.valid()), chunk.invalid().to_vec()]).flatten().collect())
    }

    /// Whether the last component of `path` is one of `names`, which are in lower case.
    pub fn is_named(path: &Path, names: &[&str]) -> bool {
        path.file_name().map(Self::of).is_some_and(|name| names.iter().any(|wanted| name.0 == wanted.as_bytes()))
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// The rest of `other`, if that is this path or lies below it.
    pub fn rest_of<'a>(&self, other: &'a Self) -> Option<&'a Path> {
        let rest = match other.0.strip_prefix(self.0.strip_suffix(b"/").unwrap_or(&self.0))? {
            [] => &[],
            [b'/', rest @ ..] => rest,
            _ => return None,
        };
        Some(Path::new(OsStr::from_bytes(rest)))
    }

    pub fn holds(&self, other: &Self) -> bool {
        self.rest_of(other).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compares_whole_components_in_any_case() {
        assert_eq!(Key::of("/a/.GIT/hoo\u{212a}\u{17f}"), Key::of("/a/.git/hooks"));
        assert_eq!(Key::of("/a").rest_of(&Key::of("/A/b/c")), Some(Path::new("b/c")));
        assert!(Key::of("/").holds(&Key::of("/a")) && !Key::of("/a").holds(&Key::of("/ab")));
    }
}
