//! Resolves the mounts that the user has asked for, and refuses those that cannot work or are not safe.

use std::path::Path;

use vmtool_base::user::{User, canonical_so_far};
use vmtool_protocol::setup::WORKSPACE;

use crate::base::BaseSettings;
use crate::config::Mount;
use crate::error::SettingsError;
use crate::git_layout::{self, GitLayout};
use crate::workspace::require_utf8;

/// The guest paths that the guest's own system needs.
const RESERVED_GUEST_PATHS: [&str; 4] = ["/proc", "/sys", "/dev", "/run/vmtool"];

/// Makes the host path canonical, and fills in the guest path.
pub fn resolve(mount: &Mount) -> Result<Mount, SettingsError> {
    let host = mount.host.canonicalize().map_err(|error| SettingsError::NoMount(mount.host.clone(), error))?;
    require_utf8(&host)?;
    if !host.is_dir() && !host.is_file() {
        let problem = "it is neither a folder nor a regular file; a socket or device cannot be shared";
        return Err(SettingsError::BadMount(host, problem.to_owned()));
    }
    let is_plain_absolute = mount.host.is_absolute() && !mount.host.iter().any(|part| part == "..");
    let guest = match &mount.guest {
        Some(guest) => guest.clone(),
        None if is_plain_absolute => mount.host.components().collect(),
        None => host.clone(),
    };
    Ok(Mount { host, guest: Some(guest), writable: mount.writable })
}

/// Checks the `resolved` mounts, each of which comes from the mount at the same index in `given`.
/// `writes_workspace` says whether the guest's changes reach the workspace itself.
pub fn check_all(
    given: &[Mount],
    resolved: &[Mount],
    workspace: &Path,
    writes_workspace: bool,
    settings: &BaseSettings,
) -> Result<(), SettingsError> {
    for (given, mount) in given.iter().zip(resolved) {
        check_host_path(&given.host, mount, resolved, writes_workspace.then_some(workspace), settings)
            .and_then(|()| check_guest_path(mount, resolved, workspace))
            .map_err(|problem| SettingsError::BadMount(given.host.clone(), problem))?;
    }
    Ok(())
}

/// Refuses a writable mount through which a guest in a fork could change the real workspace or its repository.
pub fn check_for_fork(resolved: &[Mount], workspace: &Path, user: &User) -> Result<(), SettingsError> {
    let repository = match git_layout::detect(workspace, &canonical_so_far(&user.home)) {
        GitLayout::SelfContained => None,
        GitLayout::Linked { git_folder, .. } | GitLayout::Subfolder { git_folder, .. } => Some(git_folder),
        GitLayout::Unconfirmed { target, .. } => Some(git_layout::common_folder(&target).to_owned()),
    };
    for Mount { host, .. } in resolved.iter().filter(|mount| mount.writable) {
        for (what, folder) in [("the workspace", Some(workspace)), ("the repository", repository.as_deref())] {
            if folder.is_some_and(|folder| host.starts_with(folder) || folder.starts_with(host)) {
                let problem = format!(
                    "it is writable and overlaps {what}, which --fork must leave unchanged; make it read-only, or leave it out"
                );
                return Err(SettingsError::BadMount(host.clone(), problem));
            }
        }
    }
    Ok(())
}

fn check_host_path(
    given: &Path,
    mount: &Mount,
    all: &[Mount],
    writable_workspace: Option<&Path>,
    settings: &BaseSettings,
) -> Result<(), String> {
    if settings.leads_through_guest_link(given) {
        return Err(format!(
            "it leads through a symlink that the VM can change; use its real path, {}",
            mount.host.display()
        ));
    }
    let writable_mounts = all.iter().filter(|other| other.writable).map(|other| other.host.as_path());
    let mut writable = writable_workspace.into_iter().chain(writable_mounts);
    match writable.find(|outer| mount.host.starts_with(outer)) {
        Some(outer) if !mount.writable => Err(format!(
            "it cannot be read-only, as the VM can write all of {}; add :rw, or move it out",
            outer.display()
        )),
        _ => Ok(()),
    }
}

fn check_guest_path(mount: &Mount, all: &[Mount], workspace: &Path) -> Result<(), String> {
    let guest = mount.guest.as_deref().unwrap_or(&mount.host);
    let overlaps = |reserved: &str| guest.starts_with(reserved) || Path::new(reserved).starts_with(guest);
    let is_repeated = all.iter().filter(|other| other.guest == mount.guest).count() > 1;
    if is_repeated || RESERVED_GUEST_PATHS.into_iter().any(overlaps) || guest == WORKSPACE || guest == workspace {
        return Err(format!("the guest path {} is taken; choose another", guest.display()));
    }
    // A mount point inside another share is a host folder, which vmtool will not create.
    let other_mounts =
        all.iter().filter(|other| *other != mount).filter_map(|other| Some((other.guest.as_deref()?, &*other.host)));
    let shares = other_mounts.chain([(Path::new(WORKSPACE), workspace), (workspace, workspace)]);
    let innermost = shares.filter_map(|(at, host)| Some((at, host.join(guest.strip_prefix(at).ok()?)))).max();
    match innermost {
        Some((_, point)) if !mount.host.is_dir() || !point.is_dir() => Err(format!(
            "a mount inside the workspace or another mount must be a folder, and its mount point must exist; create {}, or choose another guest path",
            point.display()
        )),
        _ => Ok(()),
    }
}
