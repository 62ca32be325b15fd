//! What `--image` takes. The spelling alone decides between a registry and a file, since the guest can make files.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use oci_client::Reference;

/// As skopeo and Podman write them.
const REGISTRY_PREFIX: &str = "docker://";
const FILE_PREFIXES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
const ARCHIVE_ENDINGS: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ImageName {
    Registry(Reference),
    /// A layout or an archive, perhaps followed by a colon and the tag of one of its images.
    Local(PathBuf),
}

impl ImageName {
    /// For the command line, where a path may be relative.
    pub fn parse_argument(text: &str) -> Result<Self, String> {
        let here = Path::new(text.split(':').next().unwrap_or(text));
        match text.parse()? {
            Self::Local(path) => std::path::absolute(path).map(Self::Local).map_err(|error| error.to_string()),
            Self::Registry(_) if !text.starts_with(REGISTRY_PREFIX) && here.join("oci-layout").exists() => {
                Err(format!("write ./{text} for the layout here, or {REGISTRY_PREFIX}{text} for a registry's image"))
            }
            in_registry => Ok(in_registry),
        }
    }

    /// A spelling that means the same in any folder.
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
        let is_archive = |text: &str| {
            text.split(':').next().is_some_and(|file| ARCHIVE_ENDINGS.iter().any(|ending| file.ends_with(ending)))
        };
        let is_path = text.starts_with(['/', '.', '~']) || (is_archive(text) && !text.starts_with(REGISTRY_PREFIX));
        if let Some(path) =
            FILE_PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix)).or(is_path.then_some(text))
        {
            return if path.is_empty() {
                Err("a path must follow the colon".to_owned())
            } else {
                Ok(Self::Local(path.into()))
            };
        }
        text.strip_prefix(REGISTRY_PREFIX).unwrap_or(text).parse().map(Self::Registry).map_err(|why| {
            format!("{why}; write [REGISTRY/]NAME[:TAG][@DIGEST], or the path of a layout or an archive, starting with / or ./")
        })
    }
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
    fn the_spelling_decides() {
        for (text, path) in
            [("./a", "./a"), ("/a:1", "/a:1"), ("oci:a:1", "a:1"), ("a.tar", "a.tar"), ("d/a.tar.gz:x", "d/a.tar.gz:x")]
        {
            assert_eq!(text.parse(), Ok(ImageName::Local(path.into())));
        }
        for text in ["reg.test:5000/a/b", "docker://reg.test:5000/a/b:latest"] {
            let name: ImageName = text.parse().unwrap();
            assert_eq!(name.to_string(), "reg.test:5000/a/b:latest");
            assert_eq!(name.to_argument().parse(), Ok(name));
        }
        for text in ["", "oci:", "UPPER", "a b", "a@sha256:12", "https://reg.test/a"] {
            assert!(text.parse::<ImageName>().is_err(), "{text}");
        }
    }
}
