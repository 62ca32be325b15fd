//! The value of `--mount` and of each item in the `mounts` key: `HOST[:GUEST][:ro|rw]`.

use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use super::entry::{ParseError, TomlEntry};

/// A host folder or file that the user wants in the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub host: PathBuf,
    /// The mount point in the guest. By default it is the same as the host path.
    pub guest: Option<PathBuf>,
    pub writable: bool,
}

impl FromStr for Mount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let error = |what: &str| format!("{text:?} {what}; write HOST[:GUEST][:ro|rw], such as ~/data:/data:rw");
        let mut parts: Vec<_> = text.split(':').collect();
        let access = if parts.len() > 1 { parts.pop_if(|last| matches!(*last, "ro" | "rw")) } else { None };
        let (host, guest) = match parts[..] {
            ["", ..] => return Err(error("names no host path")),
            [host] => (host, None),
            [host, guest] => (host, Some(PathBuf::from(guest))),
            _ => return Err(error("has too many parts, or an access other than ro or rw")),
        };
        if let Some(guest) = &guest
            && (!guest.is_absolute() || guest.components().any(|part| part == Component::ParentDir))
        {
            return Err(error("has a guest path that is not absolute or holds .."));
        }
        Ok(Self {
            host: host.into(),
            guest: guest.map(|guest| guest.components().collect()),
            writable: access == Some("rw"),
        })
    }
}

/// Parses an item of the `mounts` key. Unlike in the flag, the host path must not be relative.
pub(super) fn parse_mount(item: &TomlEntry, home: &Path) -> Result<Mount, ParseError> {
    let mount = item.parse_like_flag(str::parse::<Mount>)?;
    Ok(Mount { host: item.expand_path(&mount.host, home)?, ..mount })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_parses_and_is_read_only_by_default() {
        for (text, host, guest, writable) in [
            ("/a", "/a", None, false),
            ("rw", "rw", None, false),
            ("/a:rw", "/a", None, true),
            ("a:/b/", "a", Some("/b"), false),
            ("/a:/b:ro", "/a", Some("/b"), false),
            ("/a:/b:rw", "/a", Some("/b"), true),
        ] {
            assert_eq!(text.parse(), Ok(Mount { host: host.into(), guest: guest.map(Into::into), writable }));
        }
    }

    #[test]
    fn malformed_mounts_are_refused() {
        for text in ["", ":/b", "/a:b", "/a:/b:rx", "/a:/b/../c", "/a:"] {
            assert!(text.parse::<Mount>().is_err(), "{text}");
        }
    }
}
