//! Explains which folders of the host's `PATH` hold programs that will not run in the guest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use vmtool_base::user::User;

use super::host::path_entries;

const SNAP_FOLDERS: [&str; 2] = ["/snap/bin", "/var/lib/snapd/snap/bin"];

/// Returns a notice for each such folder. `visible` holds the host paths that the guest sees.
pub fn unseen_on_path(user: &User, visible: &[PathBuf]) -> Vec<String> {
    let private = user.canonical_private_paths();
    let describe = |folder: PathBuf| {
        let mut names: Vec<_> = folder.read_dir().ok()?.flatten().map(|entry| entry.path()).collect();
        names.retain(|name| name.is_file() && access(name, Access::EXEC_OK).is_ok());
        names.sort();
        let leads_to_private = |program: &&PathBuf| {
            program.canonicalize().is_ok_and(|real| private.iter().any(|hidden| real.starts_with(hidden)))
        };
        let (example, why) = if SNAP_FOLDERS.iter().any(|snaps| folder == Path::new(snaps)) {
            (names.first()?, "snaps need snapd, which does not run in the VM; install such a program another way")
        } else if let Some(program) = names.iter().find(leads_to_private) {
            (
                program,
                "it is inside Pi's or vmtool's own folder, which is never shared; install it elsewhere too, as with npm install -g",
            )
        } else if !visible.iter().any(|path| folder.starts_with(path)) {
            (names.first()?, "its folder is not a toolchain that vmtool knows; add that to `toolchains` in the config")
        } else {
            return None;
        };
        Some(format!("{} is on PATH, but will not run in the VM: {why}", example.display()))
    };
    let folders: BTreeSet<_> = path_entries(&user.env).filter_map(|entry| entry.canonicalize().ok()).collect();
    folders.into_iter().filter_map(describe).collect()
}
