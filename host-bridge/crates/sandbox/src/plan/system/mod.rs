//! What makes the host's tools a whole system in the guest: the packages' own files in `/etc`, their folders under `/var`
//! and `/run`, the package database, and the accounts and rules that `sudo` and `su` need.

mod accounts;
mod apt;
mod dpkg;
mod tmpfiles;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use vmtool_protocol::setup::{SystemAccounts, SystemFile};
use vmtool_settings::BaseSettings;
use vmtool_share_fs::{FolderRule, Original};

/// The folders and symlinks that every system has, if the host has them.
const STANDARD_FOLDERS: [&str; 9] = [
    "/run/lock",
    "/var/cache",
    "/var/empty",
    "/var/lib",
    "/var/local",
    "/var/log",
    "/var/mail",
    "/var/opt",
    "/var/spool",
];
const STANDARD_SYMLINKS: [&str; 2] = ["/var/lock", "/var/run"];
/// D-Bus refuses to start without a machine id in this folder. The host's id is private, so the guest gets a fixed one.
const DBUS_FOLDER: &str = "/var/lib/dbus";
const MACHINE_ID: &str = "766d746f6f6c00000000000000000001\n";

/// The part of a plan that concerns the operating system.
#[derive(Default)]
pub struct SystemPlan {
    /// The files that are shown while they are as their package installed them.
    pub originals: BTreeMap<PathBuf, Original>,
    /// The folders that are shown without their content.
    pub folders: BTreeSet<PathBuf>,
    /// The package manager's databases.
    pub databases: Vec<FolderRule>,
    pub accounts: SystemAccounts,
    /// The files that the guest gets in place of the host's.
    pub files: Vec<SystemFile>,
}

impl SystemPlan {
    /// Makes the plan. `listed` holds the system paths that are shared whatever their content. It blocks.
    pub fn new(settings: &BaseSettings, listed: &[PathBuf]) -> Self {
        let mut plan = Self { files: accounts::rules(settings), ..Self::default() };
        if settings.image().is_some() {
            return plan;
        }
        plan.accounts = accounts::of_host();
        if let Some(installed) = dpkg::Installed::of_host(settings.user()) {
            plan.originals = installed.originals;
            plan.folders = installed.folders;
            let sources = apt::Sources::read(Path::new("/etc/apt"));
            plan.databases = dpkg::databases(sources.list_globs());
            plan.files.extend(sources.files);
        }
        plan.folders.extend(STANDARD_FOLDERS.map(PathBuf::from).into_iter().chain(tmpfiles::folders()));
        plan.originals.extend(STANDARD_SYMLINKS.map(|link| (link.into(), Original::Symlink)));
        if plan.folders.contains(Path::new(DBUS_FOLDER)) {
            plan.files.push(SystemFile {
                path: format!("{DBUS_FOLDER}/machine-id"),
                content: MACHINE_ID.to_owned(),
                mode: 0o644,
            });
        }
        let listed: BTreeSet<_> = listed.iter().map(PathBuf::as_path).collect();
        let is_listed = |path: &Path| path.ancestors().any(|ancestor| listed.contains(ancestor));
        plan.originals.retain(|path, _| !is_listed(path));
        // Inside a shared tree, a private folder must stay hidden, or the world-readable files in it would show.
        let databases = &plan.databases;
        plan.folders.retain(|path| !is_listed(path) && !databases.iter().any(|rule| path.starts_with(&rule.folder)));
        plan
    }
}
