//! Finds the workspace, and the other paths by which the user knows it.

use std::path::{Path, PathBuf};

use vmtool_base::user::User;

use crate::error::SettingsError;

/// Returns the canonical path of `given`, or of the current folder. It must be a readable folder with a UTF-8 path.
pub fn find_workspace(given: Option<&Path>) -> Result<PathBuf, SettingsError> {
    let given = given.unwrap_or(Path::new("."));
    let workspace = given.canonicalize().and_then(|path| path.read_dir().map(|_| path));
    let workspace = workspace.map_err(|error| SettingsError::NoWorkspace(given.to_owned(), error))?;
    require_utf8(&workspace)?;
    Ok(workspace)
}

/// Returns the absolute paths that lead to `workspace`, with the canonical one first.
///
/// The shell's `PWD` keeps the symlinks that the user went through, and so may the paths that they paste.
pub fn spellings(workspace: &Path, given: Option<&Path>, user: &User) -> Vec<PathBuf> {
    let given = given.unwrap_or(Path::new("."));
    let logical = user.env.get("PWD").map(|here| Path::new(here).join(given));
    let candidates =
        logical.into_iter().chain(std::path::absolute(given)).map(|path| path.components().collect::<PathBuf>());
    let leads_to_workspace = |path: &PathBuf| {
        path.is_absolute()
            && !path.iter().any(|part| part == "..")
            && path.canonicalize().is_ok_and(|real| real == workspace)
    };
    let mut spellings = vec![workspace.to_owned()];
    spellings.extend(candidates.filter(leads_to_workspace));
    spellings.dedup();
    spellings
}

/// Fails unless `path` is UTF-8.
pub fn require_utf8(path: &Path) -> Result<(), SettingsError> {
    if path.to_str().is_some() { Ok(()) } else { Err(SettingsError::NotUtf8(path.to_owned())) }
}
