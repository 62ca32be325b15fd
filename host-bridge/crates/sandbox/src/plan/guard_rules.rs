//! Builds the guard's rules. They add what the guard cannot see from inside the shares: which of their files the host
//! runs or reads for vmtool, Pi or git.

use std::path::{Path, PathBuf};

use vmtool_base::user::canonical_so_far;
use vmtool_protocol::setup::WORKSPACE;
use vmtool_settings::Settings;
use vmtool_share_fs::Rules;

use super::git_settings::GitSettings;

/// The programs that vmtool, or the user on its behalf, starts through `PATH`.
const PROGRAMS: [&str; 6] = ["vmtool", "pi", "node", "git", "mke2fs", vmtool_vmm::QEMU_PROGRAM];
/// The variable in which the extension passes the folder that it was loaded from.
const EXTENSION_VARIABLE: &str = "VMTOOL_EXTENSION";
const EXTENSION_PARTS: [&str; 3] = ["package.json", "src", "vmtool-path"];

/// Returns the guard's rules. `writable` holds the folders of the writable shares.
pub fn gather(settings: &Settings, git: &GitSettings, writable: &[&Path]) -> Rules {
    let user = settings.user();
    let guard = settings.guard();
    let path_in_variable = |variable| user.env.get(variable).and_then(|path| std::path::absolute(path).ok());
    let on_path = std::env::split_paths(user.env.get("PATH").map_or("", String::as_str))
        .filter(|folder| folder.is_absolute())
        .flat_map(|folder| PROGRAMS.map(|name| folder.join(name)));
    let extension = path_in_variable(EXTENSION_VARIABLE)
        .into_iter()
        .flat_map(|folder| EXTENSION_PARTS.map(|part| folder.join(part)));
    let (shared_hooks, hooks_paths): (Vec<_>, _) =
        git.paths("core.hookspath", &user.home).partition(|path| path.is_absolute());
    let git_configs = [user.home.join(".gitconfig"), user.config_home().join("git/config")].into_iter();
    let linked_from_pi = [user.pi_folder(), user.pi_folder().join("extensions")]
        .into_iter()
        .flat_map(|folder| folder.read_dir().into_iter().flatten().flatten())
        .map(|entry| entry.path())
        .filter(|path| path.is_symlink());

    let mut host_files: Vec<PathBuf> = (std::env::current_exe().ok().into_iter().chain(path_in_variable("VMTOOL_BIN")))
        .chain(vmtool_store::kernel::shipped_kernel_path())
        .chain(on_path)
        .chain(extension)
        .chain(user.private_paths())
        .chain(linked_from_pi)
        .chain(shared_hooks)
        .chain(git_configs.chain(git.files.iter().cloned()))
        .collect();
    let guest_could_change = |path: &PathBuf| {
        let real = canonical_so_far(path);
        // A path that contains a share is left out, because guarding it would make that whole share read-only.
        writable.iter().all(|folder| !folder.starts_with(&real))
            && (writable.iter().any(|folder| real.starts_with(folder)) || settings.leads_through_guest_link(path))
    };
    host_files.retain(|path| path.to_str().is_some() && guest_could_change(path));
    host_files.sort();
    host_files.dedup();
    Rules {
        deny_write: guard.deny_write.clone(),
        allow_write: guard.allow_write.clone(),
        deny_read: guard.deny_read.clone(),
        allow_read: guard.allow_read.clone(),
        mask: guard.mask.clone(),
        // The boot adds these, since they belong to the session's network.
        placeholders: Default::default(),
        allow_git_config: guard.allow_git_config.clone(),
        host_files,
        hooks_paths,
        home: user.home.clone(),
        guest_workspace: settings.has_workspace_path().then(|| WORKSPACE.into()),
        hold: guard.holds_changes(),
    }
}
