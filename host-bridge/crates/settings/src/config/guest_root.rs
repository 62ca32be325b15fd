//! The `image` and `guest-dirs` keys, which shape the guest's file system. They occur both at the top level and in
//! `[projects]`.

use std::path::{Component, Path, PathBuf};

use super::entry::{ParseError, TomlEntry};
use crate::image_name::ImageName;

/// Parses the path of a guest folder, which must be relative to the workspace and stay inside it.
pub fn parse_guest_dir(text: &str) -> Result<PathBuf, String> {
    let path: PathBuf = Path::new(text).components().filter(|part| *part != Component::CurDir).collect();
    let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
    if is_inside && path.file_name().is_some() && !text.contains('\0') {
        return Ok(path);
    }
    Err(format!(
        "{text:?} is not a folder inside the workspace; write a relative path, such as node_modules or web/.next"
    ))
}

pub(super) fn parse_guest_dirs(entry: &TomlEntry) -> Result<Vec<PathBuf>, ParseError> {
    entry.list(|item| item.parse_like_flag(parse_guest_dir))
}

/// Parses the `image` key. Unlike in the flag, the path of a local image must not be relative.
pub(super) fn parse_image(entry: &TomlEntry, home: &Path) -> Result<ImageName, ParseError> {
    match entry.parse_like_flag(str::parse)? {
        ImageName::Local(path) => entry.expand_path(&path, home).map(ImageName::Local),
        in_registry => Ok(in_registry),
    }
}
