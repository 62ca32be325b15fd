//! Moves the links between a git repository and its worktrees from one of the workspace's paths to the other.
//!
//! A worktree's record, `worktrees/NAME/gitdir`, holds the absolute path of its `.git` file, and that file holds the
//! absolute path of the record's folder.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Replaces the prefix `from` with `to` in both links of each worktree that has a record in `folder`.
pub fn repoint(folder: &Path, from: &str, to: &str) -> io::Result<()> {
    // Git removes the folder with the last worktree.
    let Ok(records) = fs::read_dir(folder) else { return Ok(()) };
    for record in records {
        let Some(git_file) = repoint_file(&record?.path().join("gitdir"), "", from, to)? else { continue };
        repoint_file(&git_file, "gitdir: ", from, to)?;
    }
    Ok(())
}

/// Rewrites a file that holds `label` and a path, and returns the new path. Returns `None` for any other file.
fn repoint_file(file: &Path, label: &str, from: &str, to: &str) -> io::Result<Option<PathBuf>> {
    let text = fs::read_to_string(file).unwrap_or_default();
    let Some(path) = text.strip_prefix(label).map(|rest| Path::new(rest.trim_end_matches('\n'))) else {
        return Ok(None);
    };
    let Ok(rest) = path.strip_prefix(from) else { return Ok(path.is_absolute().then(|| path.to_owned())) };
    let new_path = Path::new(to).join(rest);
    fs::write(file, format!("{label}{}\n", new_path.display()))?;
    Ok(Some(new_path))
}
