//! The settings that have a meaning without a workspace.

use std::path::{Path, PathBuf};
use std::process::Command;

use vmtool_base::user::{User, canonical_so_far, expand_home};

use crate::config::{
    Backend, Config, DiskName, DockerImage, GuardConfig, Mount, NetworkConfig, Size, SshConfig, UndoConfig,
};
use crate::env::EnvPolicy;
use crate::error::SettingsError;
use crate::host_tools;
use crate::image_name::ImageName;
use crate::layers::Layered;
use crate::options::Options;
use crate::pod::PodSettings;
use crate::policy::Policy;
use crate::vm_size::{HostResources, VmSize};

const DEFAULT_DISK: Size = Size::from_mib(32 << 10);

/// The part of the settings that does not need a workspace. It is enough to fetch a kernel or an image, to run the host's
/// programs safely, and to act as the local end of `--remote`, but not to start a VM.
pub struct BaseSettings {
    user: User,
    config: Config,
    env: EnvPolicy,
    policy: Policy,
    host: HostResources,
    guest_dirs: Vec<PathBuf>,
    guest_controlled: Vec<PathBuf>,
    notices: Vec<String>,
}

impl BaseSettings {
    /// `mounts` are resolved, and `workspace` is canonical.
    pub(crate) fn new(
        user: User,
        Layered { config, explicit_env, notices }: Layered,
        workspace: Option<&Path>,
        mounts: &[Mount],
    ) -> Result<Self, SettingsError> {
        let writable_mounts = mounts.iter().filter(|mount| mount.writable).map(|mount| mount.host.as_path());
        Ok(Self {
            env: EnvPolicy::new(&config.env, &explicit_env, &user.env),
            policy: Policy::new(config.policy.clone())?,
            host: HostResources::detect(),
            guest_dirs: host_tools::outermost(config.guest_dirs.iter().cloned().collect()),
            guest_controlled: workspace.into_iter().chain(writable_mounts).map(Path::to_owned).collect(),
            notices,
            config,
            user,
        })
    }

    /// The user who runs vmtool.
    pub fn user(&self) -> &User {
        &self.user
    }

    /// The machine that the user has asked for.
    pub fn backend(&self) -> Backend {
        self.config.backend.unwrap_or_default()
    }

    /// The VM's processors and memory. Their defaults depend on whether its processors are emulated.
    pub fn vm_size(&self, is_emulated: bool) -> VmSize {
        self.host.size_vm(self.config.cpus, self.config.memory, is_emulated)
    }

    /// The number of vCPUs, if the user has chosen one.
    pub fn cpus(&self) -> Option<u8> {
        self.config.cpus
    }

    /// The size of the scratch disk and of a new kept disk.
    pub fn disk(&self) -> Size {
        self.config.disk.unwrap_or(DEFAULT_DISK)
    }

    /// The time limit in seconds for a command that brings none of its own.
    pub fn timeout(&self) -> Option<f64> {
        self.config.timeout
    }

    /// Whether commands run as the guest's root.
    pub fn as_root(&self) -> bool {
        self.config.root == Some(true)
    }

    /// Whether the guest's user may become root with `sudo` and `su`.
    pub fn allows_sudo(&self) -> bool {
        self.config.sudo != Some(false)
    }

    /// Whether the guest sees the host's package caches.
    pub fn shares_caches(&self) -> bool {
        self.config.caches != Some(false)
    }

    /// Whether a VM starts from a snapshot when there is one.
    pub fn uses_snapshots(&self) -> bool {
        self.config.snapshot != Some(false)
    }

    /// Whether the guest may only read the workspace.
    pub fn read_only(&self) -> bool {
        self.config.read_only == Some(true)
    }

    /// Whether every file that the guest knows is compared with the host before each call.
    pub fn strict_sync(&self) -> bool {
        self.config.strict_sync == Some(true)
    }

    /// The extra host folders that the user wants in the guest's root.
    pub fn toolchains(&self) -> &[PathBuf] {
        &self.config.toolchains
    }

    /// The image that replaces the host's tools as the guest's root.
    pub fn image(&self) -> Option<&ImageName> {
        self.config.image.as_ref()
    }

    /// The name of the kept disk.
    pub fn keep(&self) -> Option<&DiskName> {
        self.config.keep.as_ref()
    }

    /// The subfolders of the workspace of which the guest has its own copy. None lies inside another.
    pub fn guest_dirs(&self) -> &[PathBuf] {
        &self.guest_dirs
    }

    /// Whether the guest has a Docker daemon.
    pub fn has_docker(&self) -> bool {
        self.config.has_docker()
    }

    /// Whether the user has said that the guest is to have no Docker daemon.
    pub fn refuses_docker(&self) -> bool {
        self.config.docker == Some(false)
    }

    /// The images that the host hands to the guest's Docker daemon.
    pub fn docker_images(&self) -> &[DockerImage] {
        if self.has_docker() { &self.config.docker_images } else { &[] }
    }

    /// What the user's ssh keys may do for the guest.
    pub fn ssh(&self) -> &SshConfig {
        &self.config.ssh
    }

    /// The rules for which environment variables reach the guest.
    pub fn env(&self) -> &EnvPolicy {
        &self.env
    }

    /// The user's changes to the guard's rules.
    pub fn guard(&self) -> &GuardConfig {
        &self.config.guard
    }

    /// The rules for which calls are not run.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The allowed hosts, secrets and published ports.
    pub fn network(&self) -> &NetworkConfig {
        &self.config.network
    }

    /// Whether calls are journalled, and the limits of the journal.
    pub fn undo(&self) -> &UndoConfig {
        &self.config.undo
    }

    /// How a pod is made, given the `options` that these settings were resolved from.
    pub fn pod(&self, options: &Options) -> PodSettings {
        PodSettings::new(&self.config, options.asks_for_emulation())
    }

    /// What the user should be told about their config.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// The host folders whose content a guest controls. A read-only workspace counts, because another session may write it.
    pub fn guest_controlled(&self) -> &[PathBuf] {
        &self.guest_controlled
    }

    /// Finds a program on the host's `PATH`, skipping any that a guest could have planted.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        host_tools::find_program(name, &self.user.env, &self.guest_controlled)
    }

    /// Finds a program that the user has given by its name or by its path, unless a guest could have planted it.
    pub fn find_named_program(&self, program: &str) -> Option<PathBuf> {
        let by_path =
            || std::path::absolute(expand_home(program, &self.user.home)).ok().filter(|_| program.contains('/'));
        let is_safe = |path: &PathBuf| host_tools::is_outside_guest_control(path, &self.guest_controlled);
        self.find_program(program).or_else(|| by_path().filter(is_safe))
    }

    /// Prepares to run a program that the user has chosen, with a `PATH` and a current folder that no guest controls.
    pub fn host_command(&self, program: &Path) -> Command {
        host_tools::safe_command(program, &self.user.env, &self.guest_controlled)
    }

    /// Whether no guest could have written the file at `path`, or chosen where the path leads.
    pub fn is_out_of_guests_reach(&self, path: &Path) -> bool {
        let real = canonical_so_far(path);
        path.is_absolute()
            && !self.guest_controlled.iter().any(|folder| real.starts_with(folder))
            && !self.leads_through_guest_link(path)
    }

    /// Whether `path` passes through a symlink that a guest could have made.
    pub fn leads_through_guest_link(&self, path: &Path) -> bool {
        let path = std::path::absolute(path).unwrap_or_default();
        let links = path.ancestors().filter(|step| step.is_symlink());
        let mut folders_of_links = links.filter_map(|link| link.parent()?.canonicalize().ok());
        folders_of_links.any(|folder| self.guest_controlled.iter().any(|root| folder.starts_with(root)))
    }
}
