//! The value of `--image`.
//!
//! Its syntax alone decides whether it names a registry's image or a local file. That must not depend on which files
//! exist, because the guest can create files.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use oci_client::Reference;

/// The prefix that marks a registry's image, as in skopeo and Podman.
const REGISTRY_PREFIX: &str = "docker://";
/// The prefixes that mark a local image, as in skopeo and Podman.
const FILE_PREFIXES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
const ARCHIVE_ENDINGS: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

/// The name of an OCI image.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ImageName {
    /// An image in a registry.
    Registry(Reference),
    /// The path of an OCI layout or an archive, optionally followed by a colon and the tag of one of its images.
    Local(PathBuf),
}

impl ImageName {
    /// Parses a command-line argument, and makes a relative path absolute. A registry's name that is also the path of a
    /// layout is refused as ambiguous.
    pub fn parse_argument(text: &str) -> Result<Self, String> {
        let as_path = Path::new(text.split(':').next().unwrap_or(text));
        match text.parse()? {
            Self::Local(path) => std::path::absolute(path).map(Self::Local).map_err(|error| error.to_string()),
            Self::Registry(_) if !text.starts_with(REGISTRY_PREFIX) && as_path.join("oci-layout").exists() => {
                Err(format!("write ./{text} for the layout here, or {REGISTRY_PREFIX}{text} for a registry's image"))
            }
            in_registry => Ok(in_registry),
        }
    }

    /// Returns an argument that names this image from any current folder.
    pub fn to_argument(&self) -> String {
        match self {
            Self::Registry(reference) => format!("{REGISTRY_PREFIX}{}", reference.whole()),
            Self::Local(path) => path.display().to_string(),
        }
    }
}

impl FromStr for ImageName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(path) = local_path(text) {
            if path.is_empty() {
                return Err("a path must follow the colon".to_owned());
            }
            return Ok(Self::Local(path.into()));
        }
        text.strip_prefix(REGISTRY_PREFIX).unwrap_or(text).parse().map(Self::Registry).map_err(|why| {
            format!("{why}; write [REGISTRY/]NAME[:TAG][@DIGEST], or the path of a layout or an archive, starting with / or ./")
        })
    }
}

/// Returns the path in `text`, if `text` is written as a local image.
fn local_path(text: &str) -> Option<&str> {
    if let Some(path) = FILE_PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix)) {
        return Some(path);
    }
    let before_tag = text.split(':').next().unwrap_or(text);
    let is_archive = ARCHIVE_ENDINGS.iter().any(|ending| before_tag.ends_with(ending));
    let is_path = text.starts_with(['/', '.', '~']) || (is_archive && !text.starts_with(REGISTRY_PREFIX));
    is_path.then_some(text)
}

impl fmt::Display for ImageName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registry(reference) => formatter.write_str(&reference.whole()),
            Self::Local(path) => path.display().fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_archives_are_local_images() {
        for (text, path) in
            [("./a", "./a"), ("/a:1", "/a:1"), ("oci:a:1", "a:1"), ("a.tar", "a.tar"), ("d/a.tar.gz:x", "d/a.tar.gz:x")]
        {
            assert_eq!(text.parse(), Ok(ImageName::Local(path.into())));
        }
    }

    #[test]
    fn a_registry_name_is_completed_and_parses_back() {
        for text in ["reg.test:5000/a/b", "docker://reg.test:5000/a/b:latest"] {
            let name: ImageName = text.parse().unwrap();
            assert_eq!(name.to_string(), "reg.test:5000/a/b:latest");
            assert_eq!(name.to_argument().parse(), Ok(name));
        }
    }

    #[test]
    fn malformed_names_are_refused() {
        for text in ["", "oci:", "UPPER", "a b", "a@sha256:12", "https://reg.test/a"] {
            assert!(text.parse::<ImageName>().is_err(), "{text}");
        }
    }
}
