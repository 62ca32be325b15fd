//! Flags and the config file, resolved once into checked settings.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use vmtool_base::helper;
use vmtool_base::user::{User, canonical_so_far};
use vmtool_protocol::setup::WORKSPACE;

use crate::config::{Backend, Config, DiskName, GuardConfig, Mount, NetworkConfig, Size, UndoConfig};
use crate::env::EnvPolicy;
use crate::host_tools;
use crate::image_name::ImageName;
use crate::near::Near;
use crate::paths::PathMap;
use crate::policy::Policy;

const MAX_DEFAULT_MEMORY_MIB: u64 = 4096;
const DEFAULT_DISK: Size = Size::from_mib(32 << 10);
/// The guest needs these for itself.
const RESERVED_GUEST_PATHS: [&str; 4] = ["/proc", "/sys", "/dev", "/run/vmtool"];

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("cannot use {} as the workspace; name an existing folder with --workspace", .0.display())]
    NoWorkspace(PathBuf, #[source] io::Error),
    #[error("{} holds your whole home folder, so it is refused as the workspace; start in a project's folder, or pass --force-workspace", .0.display())]
    WorkspaceTooWide(PathBuf),
    #[error("{} lies in {}, which decides what later sessions run and allow, so no VM may have it; choose another folder", .0.display(), .1.display())]
    Private(PathBuf, PathBuf),
    #[error("a regular expression in [policy] cannot be used")]
    Policy(#[from] regex::Error),
    #[error("the path {} is not UTF-8; rename it", .0.display())]
    NotText(PathBuf),
    #[error("cannot mount {}; check the path", .0.display())]
    NoMount(PathBuf, #[source] io::Error),
    #[error("cannot mount {}: {}", .0.display(), .1)]
    BadMount(PathBuf, String),
}

#[derive(Clone)]
pub struct Settings {
    pub user: User,
    /// Canonical.
    pub workspace: PathBuf,
    pub paths: PathMap,
    pub backend: Backend,
    /// The default depends on the machine.
    pub cpus: Option<u8>,
    pub memory: Size,
    pub disk: Size,
    pub timeout: Option<f64>,
    pub as_root: bool,
    pub read_only: bool,
    pub strict_sync: bool,
    /// With canonical host paths, and each with its guest path.
    pub mounts: Vec<Mount>,
    pub toolchains: Vec<PathBuf>,
    pub image: Option<ImageName>,
    pub keep: Option<DiskName>,
    /// Relative to the workspace, and none inside another.
    pub guest_dirs: Vec<PathBuf>,
    pub env: EnvPolicy,
    /// Only at the far end of a link.
    pub near: Option<Near>,
    pub guard: GuardConfig,
    pub policy: Policy,
    pub network: NetworkConfig,
    pub undo: UndoConfig,
    /// What the user should know about their config.
    pub notices: Vec<String>,
}

impl Settings {
    /// `config` has the flags laid over it already; `explicit_env` is `--env`.
    pub fn resolve(
        user: User,
        config: Config,
        explicit_env: &[(String, Option<String>)],
    ) -> Result<Self, SettingsError> {
        let workspace = find_workspace(config.workspace.as_deref())?;
        let given = config.workspace.unwrap_or_else(|| ".".into());
        if canonical_so_far(&user.home).starts_with(&workspace) && config.force_workspace != Some(true) {
            return Err(SettingsError::WorkspaceTooWide(workspace));
        }

        // The shell's PWD keeps the symlinks that the user went through, and so may the paths that they paste.
        let logical = user.env.get("PWD").map(|here| Path::new(here).join(&given));
        let others =
            logical.into_iter().chain(std::path::absolute(&given)).map(|path| path.components().collect::<PathBuf>());
        let is_spelling = |path: &PathBuf| {
            path.is_absolute()
                && !path.iter().any(|part| part == "..")
                && path.canonicalize().is_ok_and(|real| real == workspace)
        };
        let mut spellings: Vec<_> = [workspace.clone()].into_iter().chain(others.filter(is_spelling)).collect();
        spellings.dedup();

        let host_memory = rustix::system::sysinfo();
        let half_of_host = (host_memory.totalram * u64::from(host_memory.mem_unit)) >> 21;
        let mut settings = Self {
            paths: PathMap::new(spellings, user.home.clone()),
            backend: config.backend.unwrap_or_default(),
            cpus: config.cpus,
            memory: config.memory.unwrap_or(Size::from_mib(half_of_host.min(MAX_DEFAULT_MEMORY_MIB))),
            disk: config.disk.unwrap_or(DEFAULT_DISK),
            timeout: config.timeout,
            as_root: config.root == Some(true),
            read_only: config.read_only == Some(true),
            strict_sync: config.strict_sync == Some(true),
            mounts: config.mounts.iter().map(locate_mount).collect::<Result<_, _>>()?,
            toolchains: config.toolchains,
            image: config.image,
            keep: config.keep,
            guest_dirs: host_tools::outermost(config.guest_dirs.into_iter().collect()),
            env: EnvPolicy::new(&config.env, explicit_env, &user.env),
            near: None,
            guard: config.guard,
            policy: Policy::new(config.policy)?,
            network: config.network,
            undo: config.undo,
            notices: Vec::new(),
            workspace,
            user,
        };
        for (given, mount) in config.mounts.iter().zip(&settings.mounts) {
            settings
                .check_mount(&given.host, mount)
                .map_err(|problem| SettingsError::BadMount(given.host.clone(), problem))?;
        }
        settings.mounts.sort_by(|a, b| a.guest.cmp(&b.guest));
        Ok(settings)
    }

    /// For settings that a VM is to be started with.
    pub fn check_nothing_private_is_shared(&self) -> Result<(), SettingsError> {
        let private = self.user.private_folders();
        let mut shared = [&self.workspace].into_iter().chain(self.mounts.iter().map(|mount| &mount.host));
        let clash = shared.find_map(|path| Some((path, private.iter().find(|folder| path.starts_with(folder))?)));
        clash.map_or(Ok(()), |(path, folder)| Err(SettingsError::Private(path.clone(), folder.clone())))
    }

    /// The host folders whose content the guest controls, in this session or in one with other flags.
    pub fn guest_controlled(&self) -> Vec<PathBuf> {
        let mounts = self.mounts.iter().filter(|mount| mount.writable).map(|mount| mount.host.clone());
        [self.workspace.clone()].into_iter().chain(mounts).collect()
    }

    /// A program of the host's that the guest cannot have planted.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        host_tools::find_program(name, &self.user.env, &self.guest_controlled())
    }

    /// A program of the user's choosing, run so that nothing that the guest can write decides what it does.
    pub fn host_command(&self, program: &Path) -> Command {
        let (controlled, folders) =
            (self.guest_controlled(), self.user.env.get("PATH").into_iter().flat_map(|path| path.split(':')));
        let safe_path: Vec<_> =
            folders.filter(|folder| host_tools::is_beyond_reach(folder.as_ref(), &controlled)).collect();
        let mut command = helper::tool(program);
        command.env("PATH", safe_path.join(":")).current_dir("/");
        command
    }

    /// Whether a symlink that the guest could have made lies on the way to `path`.
    pub fn leads_through_guest_link(&self, path: &Path) -> bool {
        let controlled = self.guest_controlled();
        let path = std::path::absolute(path).unwrap_or_default();
        let folders =
            path.ancestors().filter(|step| step.is_symlink()).filter_map(|link| link.parent()?.canonicalize().ok());
        folders.into_iter().any(|folder| controlled.iter().any(|root| folder.starts_with(root)))
    }

    fn check_mount(&self, given: &Path, mount: &Mount) -> Result<(), String> {
        let guest = mount.guest.as_deref().unwrap_or(&mount.host);
        if self.leads_through_guest_link(given) {
            return Err(format!(
                "it leads through a symlink that the VM can change; name {} itself",
                mount.host.display()
            ));
        }
        let mut writable = self.guest_controlled().into_iter().skip(self.read_only.into());
        if let Some(outer) = writable.find(|outer| !mount.writable && mount.host.starts_with(outer)) {
            return Err(format!(
                "it cannot be read-only, as the VM can write all of {}; add :rw, or move it out",
                outer.display()
            ));
        }
        let is_reserved = |reserved: &str| guest.starts_with(reserved) || Path::new(reserved).starts_with(guest);
        let is_taken = self.mounts.iter().filter(|other| other.guest == mount.guest).count() > 1;
        if is_taken
            || RESERVED_GUEST_PATHS.into_iter().any(is_reserved)
            || guest == Path::new(WORKSPACE)
            || guest == self.workspace
        {
            return Err(format!("the guest path {} is taken; choose another", guest.display()));
        }
        // Inside another share, a mount point would have to be made on the host.
        let outer_shares = self
            .mounts
            .iter()
            .filter(|other| *other != mount)
            .filter_map(|other| Some((other.guest.as_deref()?, &other.host)));
        let outer_shares = outer_shares.chain([Path::new(WORKSPACE), &self.workspace].map(|at| (at, &self.workspace)));
        let point = outer_shares.filter_map(|(at, host)| Some((at, host.join(guest.strip_prefix(at).ok()?)))).max();
        match point {
            Some((_, point)) if !mount.host.is_dir() || !point.is_dir() => Err(format!(
                "inside another share only a folder can be mounted, on an existing one; make {}, or choose another guest path",
                point.display()
            )),
            _ => Ok(()),
        }
    }
}

/// The canonical path of `given`, or of the current folder.
pub fn find_workspace(given: Option<&Path>) -> Result<PathBuf, SettingsError> {
    let given = given.unwrap_or(Path::new("."));
    let workspace = given.canonicalize().and_then(|path| path.read_dir().map(|_| path));
    let workspace = workspace.map_err(|error| SettingsError::NoWorkspace(given.to_owned(), error))?;
    require_text(&workspace).map(|()| workspace)
}

fn locate_mount(mount: &Mount) -> Result<Mount, SettingsError> {
    let host = mount.host.canonicalize().map_err(|error| SettingsError::NoMount(mount.host.clone(), error))?;
    require_text(&host)?;
    if !host.is_dir() && !host.is_file() {
        return Err(SettingsError::BadMount(
            host,
            "it is neither a folder nor a regular file; a socket or device cannot be shared".into(),
        ));
    }
    let as_given = mount.host.is_absolute() && !mount.host.iter().any(|part| part == "..");
    let guest =
        mount.guest.clone().unwrap_or_else(|| if as_given { mount.host.components().collect() } else { host.clone() });
    Ok(Mount { host, guest: Some(guest), writable: mount.writable })
}

fn require_text(path: &Path) -> Result<(), SettingsError> {
    path.to_str().map(drop).ok_or_else(|| SettingsError::NotText(path.to_owned()))
}
