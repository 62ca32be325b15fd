//! The keys that choose the guest's root and what is kept of it, and the `[projects]` table that sets them for one workspace.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use super::document::{Entry, Mistake};
use super::{Config, Transport};
use crate::image_name::ImageName;

const PROJECT_KEYS: &str = "keep, image, guest-dirs, remote, remote-workspace";
const MAX_NAME: usize = 64;

/// It is safe as a file's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskName(String);

impl FromStr for DiskName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if is_plain && text.len() <= MAX_NAME && text.starts_with(|first: char| first.is_ascii_alphanumeric()) {
            return Ok(Self(text.to_owned()));
        }
        Err(format!(
            "a disk's name has up to {MAX_NAME} letters, digits, `-`, `_` and `.`, and starts with a letter or digit"
        ))
    }
}

impl fmt::Display for DiskName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ForProject {
    workspace: PathBuf,
    keep: Option<DiskName>,
    image: Option<ImageName>,
    guest_dirs: Vec<PathBuf>,
    remote: Option<Transport>,
    remote_workspace: Option<PathBuf>,
}

impl Config {
    /// With what `[projects]` says of that very folder laid over it.
    pub fn for_project(mut self, workspace: &Path) -> Self {
        let is_meant = |project: &ForProject| project.workspace.canonicalize().is_ok_and(|real| real == workspace);
        for ForProject { keep, image, guest_dirs, remote, remote_workspace, .. } in
            std::mem::take(&mut self.projects).into_iter().filter(is_meant)
        {
            (self.keep, self.image) = (keep.or(self.keep), image.or(self.image));
            (self.remote, self.remote_workspace) = (remote.or(self.remote), remote_workspace.or(self.remote_workspace));
            self.guest_dirs.extend(guest_dirs);
        }
        self
    }
}

pub fn parse_guest_dir(text: &str) -> Result<PathBuf, String> {
    let path: PathBuf = Path::new(text).components().filter(|part| *part != Component::CurDir).collect();
    let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
    if is_inside && path.file_name().is_some() && !text.contains('\0') {
        return Ok(path);
    }
    Err(format!("{text:?} is not a folder inside the workspace; write it from there, as in node_modules or web/.next"))
}

pub(super) fn parse_guest_dirs(entry: &Entry) -> Result<Vec<PathBuf>, Mistake> {
    entry.list(|item| item.like_flag(parse_guest_dir))
}

pub(super) fn parse_image(entry: &Entry, home: &Path) -> Result<ImageName, Mistake> {
    match entry.like_flag(str::parse)? {
        ImageName::Local(path) => entry.expand(&path, home).map(ImageName::Local),
        in_registry => Ok(in_registry),
    }
}

pub(super) fn parse_projects(table: &Entry, home: &Path) -> Result<Vec<ForProject>, Mistake> {
    let parse = |table: &Entry| {
        let entries = table.table("projects.\"PATH\"")?;
        let mut project = ForProject { workspace: table.expand(table.key.as_ref(), home)?, ..ForProject::default() };
        for entry in entries {
            match entry.key {
                "keep" => project.keep = Some(entry.like_flag(str::parse)?),
                "image" => project.image = Some(parse_image(&entry, home)?),
                "guest-dirs" => project.guest_dirs = parse_guest_dirs(&entry)?,
                "remote" => project.remote = Some(entry.like_flag(str::parse)?),
                "remote-workspace" => project.remote_workspace = Some(entry.like_flag(|text| Ok(text.into()))?),
                key => {
                    return Err(
                        entry.mistake(format!("unknown key `{key}` in [projects]; the valid keys are {PROJECT_KEYS}"))
                    );
                }
            }
        }
        Ok(project)
    };
    table.table("projects.\"PATH\"")?.iter().map(parse).collect()
}
