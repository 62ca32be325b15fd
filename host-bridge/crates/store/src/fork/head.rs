//! Reads which commit a checkout is at, without running git. A guest may have written every file that this reads.

use std::path::{Component, Path};

use vmtool_base::untrusted;
use vmtool_settings::git_layout;

/// How many symbolic refs git follows.
const MAX_SYMBOLIC_DEPTH: usize = 5;
const MAX_REF_BYTES: u64 = 4096;
const MAX_PACKED_BYTES: u64 = 256 << 20;

/// Returns the object id that `HEAD` in `git_folder` leads to. There is none on a branch without commits, or if the
/// refs are not stored as files.
pub fn commit_in(git_folder: &Path) -> Option<String> {
    let common = git_layout::common_folder(git_folder);
    let mut value = read_text(&git_folder.join("HEAD"), MAX_REF_BYTES)?;
    for _ in 0..MAX_SYMBOLIC_DEPTH {
        let Some(name) = value.strip_prefix("ref:").map(str::trim) else { break };
        if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
            return None;
        }
        value = read_text(&common.join(name), MAX_REF_BYTES).or_else(|| packed_value(common, name))?;
    }
    let is_object_id = matches!(value.len(), 40 | 64) && value.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_object_id.then_some(value)
}

fn packed_value(common: &Path, name: &str) -> Option<String> {
    let packed = read_text(&common.join("packed-refs"), MAX_PACKED_BYTES)?;
    let (id, _) = packed.lines().filter_map(|line| line.split_once(' ')).find(|(_, listed)| *listed == name)?;
    Some(id.to_owned())
}

fn read_text(file: &Path, limit: u64) -> Option<String> {
    Some(String::from_utf8_lossy(&untrusted::read_start(file, limit)?).trim().to_owned())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const ID: &str = "0123456789abcdef0123456789abcdef01234567";

    fn commit_with(git_folder: &str, files: &[(&str, &str)]) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        for (name, content) in files {
            fs::create_dir_all(top.join(name).parent().unwrap()).unwrap();
            fs::write(top.join(name), content.replace("ID", ID)).unwrap();
        }
        commit_in(&top.join(git_folder))
    }

    #[test]
    fn a_detached_a_loose_and_a_packed_head_are_read() {
        let on_main = ("g/HEAD", "ref: refs/heads/main\n");
        for files in [
            &[("g/HEAD", "ID\n")][..],
            &[on_main, ("g/refs/heads/main", "ID\n")],
            &[on_main, ("g/packed-refs", "# pack-refs with: peeled\nID refs/heads/main\n")],
        ] {
            assert_eq!(commit_with("g", files).as_deref(), Some(ID), "{files:?}");
        }
    }

    #[test]
    fn a_linked_worktrees_branch_is_read_from_the_main_folder() {
        let files = [("g/worktrees/w/HEAD", "ref: refs/heads/w\n"), ("g/refs/heads/w", "ID\n")];
        assert_eq!(commit_with("g/worktrees/w", &files).as_deref(), Some(ID));
    }

    #[test]
    fn an_unborn_branch_a_loop_and_a_name_that_leads_outside_give_no_commit() {
        for head in ["ref: refs/heads/main", "ref: HEAD", "ref: ../outside", "text"] {
            assert_eq!(commit_with("g", &[("g/HEAD", head), ("outside", "ID")]), None, "{head}");
        }
    }
}
