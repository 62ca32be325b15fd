//! The `[projects]` table, in which the user's config has settings for particular workspaces.

use std::path::{Path, PathBuf};

use super::entry::{ParseError, TomlEntry};
use super::guest_root::{parse_guest_dirs, parse_image};
use super::{Config, DiskName, ObjectName, Transport};
use crate::image_name::ImageName;

const HEADER: &str = "projects.\"PATH\"";
const KEYS: &str = "keep, image, guest-dirs, remote, remote-workspace, kubernetes";

/// One `[projects."PATH"]` table. Its keys mean the same as in [`Config`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProjectOverrides {
    workspace: PathBuf,
    keep: Option<DiskName>,
    image: Option<ImageName>,
    guest_dirs: Vec<PathBuf>,
    remote: Option<Transport>,
    remote_workspace: Option<PathBuf>,
    namespace: Option<ObjectName>,
}

impl Config {
    /// Applies the `[projects]` tables for the canonical path `workspace`. A table for a folder above it does not
    /// apply.
    pub fn with_project_overrides(mut self, workspace: &Path) -> Self {
        for project in std::mem::take(&mut self.projects) {
            if project.workspace.canonicalize().is_ok_and(|real| real == workspace) {
                self.keep = project.keep.or(self.keep);
                self.image = project.image.or(self.image);
                self.remote = project.remote.or(self.remote);
                self.remote_workspace = project.remote_workspace.or(self.remote_workspace);
                self.namespace = project.namespace.or(self.namespace);
                self.guest_dirs.extend(project.guest_dirs);
            }
        }
        self
    }
}

pub(super) fn parse_projects(table: &TomlEntry, home: &Path) -> Result<Vec<ProjectOverrides>, ParseError> {
    table.table(HEADER)?.iter().map(|project| parse_project(project, home)).collect()
}

fn parse_project(table: &TomlEntry, home: &Path) -> Result<ProjectOverrides, ParseError> {
    let entries = table.table(HEADER)?;
    let workspace = table.expand_path(table.key.as_ref(), home)?;
    let mut project = ProjectOverrides { workspace, ..ProjectOverrides::default() };
    for entry in entries {
        match entry.key {
            "keep" => project.keep = Some(entry.parse_like_flag(str::parse)?),
            "image" => project.image = Some(parse_image(&entry, home)?),
            "guest-dirs" => project.guest_dirs = parse_guest_dirs(&entry)?,
            "remote" => project.remote = Some(entry.parse_like_flag(str::parse)?),
            "remote-workspace" => project.remote_workspace = Some(entry.parse_like_flag(|text| Ok(text.into()))?),
            "kubernetes" => project.namespace = Some(entry.parse_like_flag(str::parse)?),
            _ => return Err(entry.unknown_key("[projects]", KEYS)),
        }
    }
    if project.remote.is_some() && project.namespace.is_some() {
        return Err(table.error("a project cannot have both `remote` and `kubernetes`; remove one".to_owned()));
    }
    Ok(project)
}
