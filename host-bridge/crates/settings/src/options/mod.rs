//! The flags that describe a VM, which several commands share.

mod arguments;
mod fork_name;

use std::path::{Path, PathBuf};

use clap::Args;
use serde::Serialize;
use vmtool_egress::rules::{Mapping, Rule};

use crate::config::{
    self, Backend, Config, DiskName, DockerImage, Mount, NetworkConfig, ObjectName, PolicyConfig, Publication, Size,
    SshConfig, SshHost, Transport, UndoConfig, Workdir,
};
use crate::image_name::ImageName;
use crate::pod::PodSettings;
use arguments::{comma_separated, variables};
pub use fork_name::ForkName;

const FILES: &str = "Workspace options";
const COMMANDS: &str = "Command options";
const NETWORK: &str = "Network options";
const SYSTEM: &str = "Guest system options";
const MACHINE: &str = "Machine options";
const REMOTE: &str = "Remote options";

// The flags, as the user gave them. Each field is serialised under the name of its flag, which is how the options reach
// another process: see `to_arguments`. This is not a doc comment, as clap would show that as a command's help.
#[derive(Debug, Clone, Default, PartialEq, Args, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Options {
    /// The project's folder, which the VM sees at /workspace and at its own path [default: the current folder]
    #[arg(long, value_name = "DIR", help_heading = FILES)]
    workspace: Option<PathBuf>,
    /// Allow / or your home folder to be the workspace
    #[arg(long, help_heading = FILES)]
    force_workspace: bool,
    /// Work in the fork of this name, which takes all changes until you merge it. It is created on first use
    #[arg(long, value_name = "NAME", help_heading = FILES)]
    fork: Option<ForkName>,
    /// Do not let the VM change the workspace
    #[arg(long, help_heading = FILES)]
    read_only: bool,
    /// Share another folder or file with the VM, read-only unless you add :rw
    #[arg(long = "mount", value_name = "HOST[:GUEST][:ro|rw]", help_heading = FILES)]
    #[serde(rename = "mount")]
    mounts: Vec<Mount>,
    /// Give the VM its own copy of this subfolder of the workspace, such as node_modules. The copy starts empty
    #[arg(long = "guest-dir", value_name = "DIR", value_parser = config::parse_guest_dir, help_heading = FILES)]
    #[serde(rename = "guest-dir")]
    guest_dirs: Vec<PathBuf>,
    /// Before each call, compare every file that the VM has seen with the host, to find changes that raise no event
    #[arg(long, help_heading = FILES)]
    strict_sync: bool,
    /// Keep no journal, so that these calls cannot be undone
    #[arg(long, help_heading = FILES)]
    no_undo: bool,

    /// Kill a command, and everything that it started, after this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = config::parse_timeout, help_heading = COMMANDS)]
    timeout: Option<f64>,
    /// Pass an environment variable to commands, even one that would be dropped as a secret
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = parse_variable, help_heading = COMMANDS)]
    #[serde(serialize_with = "variables")]
    env: Vec<(String, Option<String>)>,
    /// The workspace's path at which commands start [default: auto for pi, mcp, run and shell, else workspace]
    #[arg(long, help_heading = COMMANDS)]
    workdir: Option<Workdir>,
    /// Run commands as root inside the VM
    #[arg(long, help_heading = COMMANDS)]
    root: bool,
    /// Allow only these tools. Every command counts as bash [default: all seven]
    #[arg(long, value_name = "TOOL,...", value_delimiter = ',', value_parser = config::parse_tool, help_heading = COMMANDS)]
    #[serde(serialize_with = "comma_separated")]
    allow_tools: Option<Vec<String>>,

    /// Let the VM connect to a host: NAME, *.NAME, an address, or * for any public host. 'GET NAME/PATH' allows only such requests
    #[arg(long = "allow-host", value_name = "HOST[:PORT]", help_heading = NETWORK)]
    #[serde(rename = "allow-host")]
    allow_hosts: Vec<Rule>,
    /// Allow a name, and send its connections to another address, such as a local database
    #[arg(long = "map-host", value_name = "NAME:PORT=ADDR:PORT", help_heading = NETWORK)]
    #[serde(rename = "map-host")]
    map_hosts: Vec<Mapping>,
    /// Let the VM use the variable NAME without seeing it: the VM gets a placeholder, which is replaced in requests to these hosts
    // It is parsed later, because clap's error would quote a secret that was put here by mistake.
    #[arg(long = "secret", value_name = "NAME=HOST[,HOST]", help_heading = NETWORK)]
    #[serde(rename = "secret")]
    secrets: Vec<String>,
    /// Make a server in the VM reachable on the host's loopback. A host port of 0 takes any free port
    #[arg(long, value_name = "[HOST_PORT:]GUEST_PORT", help_heading = NETWORK)]
    publish: Vec<Publication>,
    /// Let ssh and git log in to this server with your keys, which stay outside the VM. It must be in your known_hosts
    #[arg(long = "ssh-host", value_name = "[USER@]HOST[:PORT]", help_heading = NETWORK)]
    #[serde(rename = "ssh-host")]
    ssh_hosts: Vec<SshHost>,
    /// Let git sign commits and tags with your ssh signing key, which stays outside the VM
    #[arg(long, help_heading = NETWORK)]
    ssh_sign: bool,

    /// Use an OCI image instead of the host's tools: a name in a registry, or the path of a layout or a `docker save` archive
    #[arg(long, value_name = "REF", value_parser = ImageName::parse_argument, help_heading = SYSTEM)]
    image: Option<ImageName>,
    /// Keep the VM's home folder and system changes on the disk of this name, including anything that a command plants there
    #[arg(long, value_name = "NAME", help_heading = SYSTEM)]
    keep: Option<DiskName>,
    /// Give the VM a Docker daemon of its own, which starts on first use
    #[arg(long, help_heading = SYSTEM)]
    docker: bool,
    /// Hand that daemon an image from vmtool's cache, which the host pulls if needed. It implies --docker
    #[arg(long = "docker-image", value_name = "REF", help_heading = SYSTEM)]
    #[serde(rename = "docker-image")]
    docker_images: Vec<DockerImage>,

    /// The machine that runs the VM [default: auto]
    #[arg(long, help_heading = MACHINE)]
    backend: Option<Backend>,
    /// The number of virtual CPUs
    #[arg(long, value_name = "N", value_parser = config::parse_cpus, help_heading = MACHINE)]
    cpus: Option<u8>,
    /// The VM's memory, such as 2G [default: 1G for each CPU and at least 4G, within half of the host's]
    #[arg(long, value_name = "SIZE", value_parser = config::parse_memory, help_heading = MACHINE)]
    memory: Option<Size>,
    /// The size of the scratch disk and of a new kept disk. Both take only the space that is used [default: 32G]
    #[arg(long, value_name = "SIZE", value_parser = config::parse_disk, help_heading = MACHINE)]
    disk: Option<Size>,

    /// Run the VM on the machine that this command reaches, such as 'ssh HOST'. Use '' for this machine
    #[arg(long, value_name = "COMMAND", help_heading = REMOTE)]
    remote: Option<Transport>,
    /// The workspace on that machine [default: the same path, relative to the home folder]
    #[arg(long, value_name = "DIR", help_heading = REMOTE)]
    remote_workspace: Option<PathBuf>,
    /// Run the VM in a new pod in this namespace, on a copy of the workspace, and download its changes
    #[arg(long, value_name = "NAMESPACE", conflicts_with_all = ["remote", "remote_workspace", "keep"], help_heading = REMOTE)]
    kubernetes: Option<ObjectName>,
}

fn parse_variable(text: &str) -> Result<(String, Option<String>), &'static str> {
    let (name, value) = match text.split_once('=') {
        Some((name, value)) => (name, Some(value.to_owned())),
        None => (text, None),
    };
    if vmtool_base::names::is_valid_variable_name(name) {
        Ok((name.to_owned(), value))
    } else {
        Err("write NAME or NAME=VALUE")
    }
}

impl Options {
    /// The options of a command that starts no VM, such as a download.
    pub fn without_vm(workspace: Option<PathBuf>, fork: Option<ForkName>) -> Self {
        Self { workspace, fork, ..Self::default() }
    }

    /// The options that say how changes from a pod are written to `workspace`.
    pub fn for_downloads(&self, workspace: Option<&Path>) -> Self {
        let Self { force_workspace, no_undo, .. } = *self;
        Self { force_workspace, no_undo, ..Self::without_vm(workspace.map(Path::to_owned), self.fork.clone()) }
    }

    /// The ids of the flags that cannot go with `--session`, because they take effect when a VM starts.
    pub fn fixed_at_start() -> Vec<clap::Id> {
        let command = Self::augment_args(clap::Command::new(""));
        let ids = command.get_arguments().map(|argument| argument.get_id().clone());
        ids.filter(|id| id != "timeout" && id != "env").collect()
    }

    /// The value of `--workspace`.
    pub fn workspace(&self) -> Option<&Path> {
        self.workspace.as_deref()
    }

    /// The value of `--fork`.
    pub fn fork(&self) -> Option<&ForkName> {
        self.fork.as_ref()
    }

    /// The value of `--timeout`.
    pub fn timeout(&self) -> Option<f64> {
        self.timeout
    }

    /// The name and any value of each `--env`.
    pub fn env(&self) -> &[(String, Option<String>)] {
        &self.env
    }

    pub fn with_workspace(self, workspace: Option<PathBuf>) -> Self {
        Self { workspace, ..self }
    }

    pub fn with_remote(self, remote: Option<Transport>) -> Self {
        Self { remote, ..self }
    }

    pub fn with_remote_workspace(self, remote_workspace: Option<PathBuf>) -> Self {
        Self { remote_workspace, ..self }
    }

    pub fn with_kubernetes(self, kubernetes: Option<ObjectName>) -> Self {
        Self { kubernetes, ..self }
    }

    /// The value of `--kubernetes`.
    pub fn kubernetes(&self) -> Option<&ObjectName> {
        self.kubernetes.as_ref()
    }

    /// Whether a flag, and not just the config, names another machine.
    pub fn names_remote_machine(&self) -> bool {
        let has_command = self.remote.as_ref().is_some_and(|transport| !transport.is_empty());
        has_command || self.remote_workspace.is_some() || self.kubernetes.is_some()
    }

    /// Whether `--backend qemu` was given.
    pub(crate) fn asks_for_emulation(&self) -> bool {
        self.backend == Some(Backend::Qemu)
    }

    /// Whether `--keep` was given.
    pub(crate) fn keeps_disk(&self) -> bool {
        self.keep.is_some()
    }

    pub(crate) fn secrets(&self) -> &[String] {
        &self.secrets
    }

    /// Whether `--remote-workspace` was given without `--remote`.
    pub(crate) fn lacks_transport(&self) -> bool {
        self.remote_workspace.is_some() && self.remote.is_none()
    }

    /// Lays the flags over a config. Lists add up, and any other flag replaces its key.
    pub(crate) fn lay_over(&self, file: Config) -> Result<Config, String> {
        // Every field is named, so that a new flag does not compile until it has an effect.
        let Self {
            workspace,
            force_workspace,
            fork: _,
            read_only,
            mounts,
            guest_dirs,
            strict_sync,
            no_undo,
            timeout,
            env: _,
            workdir,
            root,
            allow_tools,
            allow_hosts,
            map_hosts,
            secrets,
            publish,
            ssh_hosts,
            ssh_sign,
            image,
            keep,
            docker,
            docker_images,
            backend,
            cpus,
            memory,
            disk,
            remote,
            remote_workspace,
            kubernetes,
        } = self.clone();
        let mut network =
            file.network.merged_with(NetworkConfig { allow_hosts, map_hosts, publish, ..NetworkConfig::default() });
        for flag in &secrets {
            let (name, hosts) = config::parse_secret_flag(flag)?;
            let secret = network.secrets.entry(name).or_default();
            secret.hosts.extend(hosts);
            secret.is_required = true;
        }
        let switch = |flag: bool, key: Option<bool>| if flag { Some(true) } else { key };
        Ok(Config {
            workspace: workspace.or(file.workspace),
            force_workspace: switch(force_workspace, file.force_workspace),
            backend: backend.or(file.backend),
            cpus: cpus.or(file.cpus),
            memory: memory.or(file.memory),
            disk: disk.or(file.disk),
            timeout: timeout.or(file.timeout),
            workdir: workdir.or(file.workdir),
            root: switch(root, file.root),
            read_only: switch(read_only, file.read_only),
            strict_sync: switch(strict_sync, file.strict_sync),
            mounts: [file.mounts, mounts].concat(),
            image: image.or(file.image),
            keep: keep.or(file.keep),
            docker: switch(docker || !docker_images.is_empty(), file.docker),
            docker_images: [file.docker_images, docker_images].concat(),
            namespace: kubernetes.or(file.namespace.filter(|_| remote.is_none())),
            remote: remote.or(file.remote),
            remote_workspace: remote_workspace.or(file.remote_workspace),
            guest_dirs: [file.guest_dirs, guest_dirs].concat(),
            policy: PolicyConfig { allow_tools: allow_tools.or(file.policy.allow_tools), ..file.policy },
            network,
            ssh: file.ssh.merged_with(SshConfig { sign: ssh_sign.then_some(true), hosts: ssh_hosts }),
            undo: UndoConfig { enabled: if no_undo { Some(false) } else { file.undo.enabled }, ..file.undo },
            ..file
        })
    }

    /// Returns the flags for the remote end of `--remote`: the user's own, and those keys of the merged `config` that do
    /// not describe this machine.
    pub(crate) fn for_remote_machine(&self, config: &Config) -> Self {
        Self {
            backend: self.backend.or(config.backend.filter(|backend| *backend == Backend::Kvm)),
            timeout: config.timeout,
            workdir: config.workdir,
            root: config.root == Some(true),
            read_only: config.read_only == Some(true),
            strict_sync: config.strict_sync == Some(true),
            no_undo: !config.undo.is_enabled(),
            allow_hosts: config.network.allow_hosts.clone(),
            image: config.image.clone(),
            keep: config.keep.clone(),
            guest_dirs: config.guest_dirs.clone(),
            docker: config.has_docker(),
            docker_images: if config.has_docker() { config.docker_images.clone() } else { Vec::new() },
            // These travel in other fields of the request, or concern only this machine.
            workspace: None,
            env: Vec::new(),
            allow_tools: None,
            remote: None,
            remote_workspace: None,
            kubernetes: None,
            ..self.clone()
        }
    }

    /// Like [`Self::for_remote_machine`], for a pod. Its VM has the size that the pod was made for, and the fork stays on
    /// this machine, where it takes the downloads.
    pub(crate) fn for_pod(&self, config: &Config, pod: &PodSettings) -> Self {
        Self {
            backend: Some(if pod.is_emulated { Backend::Qemu } else { Backend::Kvm }),
            cpus: Some(pod.cpus),
            memory: Some(pod.memory),
            disk: Some(pod.disk),
            fork: None,
            keep: None,
            ..self.for_remote_machine(config)
        }
    }
}
