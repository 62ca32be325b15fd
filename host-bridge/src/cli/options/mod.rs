//! The options that describe a VM, which several commands share.

mod remote;

use std::error::Error;
use std::path::PathBuf;

use clap::ValueEnum;
use vmtool_base::user::User;
use vmtool_egress::rules::{Mapping, Rule};
use vmtool_settings::config::{
    self, Backend, Config, DiskName, Mount, NetworkConfig, PolicyConfig, ProjectFile, Publication, Size, Transport,
    UndoConfig,
};
use vmtool_settings::image_name::ImageName;
use vmtool_settings::near::Near;
use vmtool_settings::{Settings, find_workspace};
use vmtool_store::kernel::KernelError;

/// The flags that are settled when a VM starts, and so cannot go with `--session`.
pub const FIXED_AT_START: [&str; 21] = [
    "workspace",
    "force_workspace",
    "backend",
    "cpus",
    "memory",
    "disk",
    "root",
    "read_only",
    "mounts",
    "strict_sync",
    "allow_tools",
    "allow_hosts",
    "map_hosts",
    "secrets",
    "publish",
    "no_undo",
    "image",
    "keep",
    "guest_dirs",
    "remote",
    "remote_workspace",
];

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "VM options (each also has a key in the config file)")]
pub struct Options {
    /// The project's folder, which the VM has at /workspace [default: here]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// Allow / or the home folder as the workspace
    #[arg(long)]
    force_workspace: bool,
    /// The machine that runs the guest [default: auto]
    #[arg(long)]
    backend: Option<Backend>,
    /// The number of processors
    #[arg(long, value_name = "N", value_parser = config::parse_cpus)]
    cpus: Option<u8>,
    /// The VM's memory, such as 2G [default: half of the host's, up to 4G]
    #[arg(long, value_name = "SIZE", value_parser = config::parse_memory)]
    memory: Option<Size>,
    /// The size of the scratch disk and of a new kept one, which are sparse [default: 32G]
    #[arg(long, value_name = "SIZE", value_parser = config::parse_disk)]
    disk: Option<Size>,
    /// Kill a command, with all that it started, after this long
    #[arg(long, value_name = "SECONDS", value_parser = config::parse_timeout)]
    pub timeout: Option<f64>,
    /// Pass a variable, even one that the denylist would drop
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = parse_variable)]
    pub env: Vec<(String, Option<String>)>,
    /// Run commands as the guest's root
    #[arg(long)]
    root: bool,
    /// Let the VM only read the workspace
    #[arg(long)]
    read_only: bool,
    /// Share another folder or file, read-only by default
    #[arg(long = "mount", value_name = "HOST[:GUEST][:ro|rw]")]
    mounts: Vec<Mount>,
    /// Before each call, also compare every file that the VM has seen with the host
    #[arg(long)]
    strict_sync: bool,
    /// Block every tool but these; commands count as bash [default: all seven]
    #[arg(long, value_name = "TOOL,...", value_delimiter = ',', value_parser = config::parse_tool)]
    allow_tools: Option<Vec<String>>,
    /// Let the VM connect there: NAME, *.NAME, an address, or * for any public one. 'GET NAME/PATH' narrows it
    #[arg(long = "allow-host", value_name = "HOST[:PORT]")]
    allow_hosts: Vec<Rule>,
    /// Allow a name, and lead it to a service such as a local database
    #[arg(long = "map-host", value_name = "NAME:PORT=ADDR:PORT")]
    map_hosts: Vec<Mapping>,
    /// Give the VM a placeholder for the variable NAME, which becomes its value in requests to these hosts
    // Checked later, as clap's error would quote a value that was put there by mistake.
    #[arg(long = "secret", value_name = "NAME=HOST[,HOST]")]
    secrets: Vec<String>,
    /// Reach a server in the VM from the host's loopback; the host's port 0 takes any free one
    #[arg(long, value_name = "[HOST_PORT:]GUEST_PORT")]
    publish: Vec<Publication>,
    /// Keep no journal, so that these calls cannot be undone
    #[arg(long)]
    no_undo: bool,
    /// Use this OCI image in place of the host's tools: a registry's, or the path of a layout or a `docker save` archive
    #[arg(long, value_name = "REF", value_parser = ImageName::parse_argument)]
    image: Option<ImageName>,
    /// Keep the VM's home and root on the disk of this name, with whatever a command plants there
    #[arg(long, value_name = "NAME")]
    keep: Option<DiskName>,
    /// Give the VM its own copy of this subfolder of the workspace, empty at first, on its disk
    #[arg(long = "guest-dir", value_name = "DIR", value_parser = config::parse_guest_dir)]
    guest_dirs: Vec<PathBuf>,
    /// Run the VM on the machine that this command reaches, such as 'ssh HOST'; '' stands for this one
    #[arg(long, value_name = "COMMAND")]
    remote: Option<Transport>,
    /// The workspace on that machine [default: the same as here, from the home folder]
    #[arg(long, value_name = "DIR")]
    remote_workspace: Option<PathBuf>,
    /// Only at the far end of a link.
    #[arg(skip)]
    near: Option<Near>,
}

fn parse_variable(text: &str) -> Result<(String, Option<String>), &'static str> {
    let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.to_owned())));
    if vmtool_base::names::is_valid_name(name) { Ok((name.to_owned(), value)) } else { Err("write NAME or NAME=VALUE") }
}

impl Options {
    /// For a command that starts no VM, and so may be run from anywhere: our cache stands in for a workspace
    /// that would be refused.
    pub fn resolve_without_workspace(self, user: User) -> Result<Settings, Box<dyn Error>> {
        let cache = user.cache();
        std::fs::create_dir_all(&cache).map_err(|error| KernelError::Cache(cache.clone(), error))?;
        self.clone().resolve(user.clone()).or_else(|_| Self { workspace: Some(cache), ..self }.lay_over_config(user))
    }

    pub fn resolve(self, user: User) -> Result<Settings, Box<dyn Error>> {
        let settings = self.lay_over_config(user)?;
        settings.check_nothing_private_is_shared()?;
        Ok(settings)
    }

    /// For a VM that nobody can be asked about: a host that a `--secret` flag names is allowed, unless a rule or a
    /// mapping has its say on it already.
    pub fn resolve_allowing_secrets_hosts(self, user: User) -> Result<Settings, Box<dyn Error>> {
        let flags = self.secrets.clone();
        let mut settings = self.resolve(user)?;
        for flag in &flags {
            settings.network.allow_unless_ruled(config::parse_secret_flag(flag)?.1);
        }
        Ok(settings)
    }

    pub fn for_workspace(workspace: PathBuf) -> Self {
        Self { workspace: Some(workspace), ..Self::default() }
    }

    /// The project's file laid over the user's, and what the user should know about that.
    pub fn layered_config(&self, user: &User) -> Result<(Config, Vec<String>), Box<dyn Error>> {
        let (mut file, mut notices) = (Config::load(&user.config_file(), &user.home)?, Vec::new());
        let workspace = find_workspace(self.workspace.as_deref().or(file.workspace.as_deref()))?;
        if let Some(project) = ProjectFile::load(&workspace, &user.home)? {
            let (is_approved, keys) = (project.is_approved(&user.state()), project.loosening_keys());
            if !is_approved && !keys.is_empty() {
                notices.push(format!(
                    "{} is not approved as it is now, so these keys are ignored: {}; review it with 'vmtool approve'",
                    project.path.display(),
                    keys.join(", ")
                ));
            }
            file = project.lay_over(file, is_approved);
        }
        Ok((file.for_project(&workspace), notices))
    }

    fn lay_over_config(self, user: User) -> Result<Settings, Box<dyn Error>> {
        let (explicit_env, near) = (self.env.clone(), self.near.clone());
        let (config, notices) = self.lay_over_files(&user)?;
        let mut settings = Settings { notices, ..Settings::resolve(user, config, &explicit_env)? };
        if let Some(near) = near {
            settings.paths.add_spelling(&near.workspace);
            // Ours would be about the copy of a project's file that the user approves there.
            settings.notices.clone_from(&near.notices);
            settings.near = Some(near);
        }
        Ok(settings)
    }

    /// Lays the flags over the config files.
    fn lay_over_files(self, user: &User) -> Result<(Config, Vec<String>), Box<dyn Error>> {
        let (mut file, notices) = self.layered_config(user)?;
        if let Some(near) = &self.near {
            file = near.to_config().laid_over(file);
        }
        let mut network = file.network.with(NetworkConfig {
            allow_hosts: self.allow_hosts,
            map_hosts: self.map_hosts,
            publish: self.publish,
            ..NetworkConfig::default()
        });
        for flag in &self.secrets {
            let (name, hosts) = config::parse_secret_flag(flag)?;
            network.secrets.entry(name).or_default().hosts.extend(hosts);
        }
        let switch = |flag: bool, key: Option<bool>| flag.then_some(true).or(key);
        let config = Config {
            workspace: self.workspace.or(file.workspace),
            force_workspace: switch(self.force_workspace, file.force_workspace),
            backend: self.backend.or(file.backend),
            cpus: self.cpus.or(file.cpus),
            memory: self.memory.or(file.memory),
            disk: self.disk.or(file.disk),
            timeout: self.timeout.or(file.timeout),
            root: switch(self.root, file.root),
            read_only: switch(self.read_only, file.read_only),
            strict_sync: switch(self.strict_sync, file.strict_sync),
            mounts: [file.mounts, self.mounts].concat(),
            image: self.image.or(file.image),
            keep: self.keep.or(file.keep),
            remote: self.remote.or(file.remote),
            remote_workspace: self.remote_workspace.or(file.remote_workspace),
            guest_dirs: [file.guest_dirs, self.guest_dirs].concat(),
            policy: PolicyConfig { allow_tools: self.allow_tools.or(file.policy.allow_tools), ..file.policy },
            network,
            undo: UndoConfig { enabled: self.no_undo.then_some(false).or(file.undo.enabled), ..file.undo },
            ..file
        };
        Ok((config, notices))
    }

    /// The same options for `vmtool serve`, which may run in another folder and is told its workspace by Pi.
    pub fn to_flags(&self) -> std::io::Result<Vec<String>> {
        let switches = [
            ("force-workspace", self.force_workspace),
            ("root", self.root),
            ("read-only", self.read_only),
            ("strict-sync", self.strict_sync),
            ("no-undo", self.no_undo),
        ];
        let mut values = vec![
            ("backend", self.backend.and_then(|backend| Some(backend.to_possible_value()?.get_name().to_owned()))),
            ("cpus", self.cpus.map(|cpus| cpus.to_string())),
            ("memory", self.memory.map(|size| size.to_string())),
            ("disk", self.disk.map(|size| size.to_string())),
            ("timeout", self.timeout.map(|seconds| seconds.to_string())),
            ("allow-tools", self.allow_tools.as_ref().map(|tools| tools.join(","))),
            ("image", self.image.as_ref().map(ImageName::to_argument)),
            ("remote", self.remote.as_ref().map(ToString::to_string)),
            ("remote-workspace", self.remote_workspace.as_ref().map(|folder| folder.display().to_string())),
            ("keep", self.keep.as_ref().map(ToString::to_string)),
        ];
        values.extend(self.guest_dirs.iter().map(|folder| ("guest-dir", Some(folder.display().to_string()))));
        values.extend(self.env.iter().map(|(name, value)| {
            ("env", Some(value.as_ref().map_or(name.clone(), |value| format!("{name}={value}"))))
        }));
        values.extend(self.allow_hosts.iter().map(|rule| ("allow-host", Some(rule.to_string()))));
        values.extend(self.map_hosts.iter().map(|mapping| ("map-host", Some(mapping.to_string()))));
        values.extend(self.secrets.iter().map(|secret| ("secret", Some(secret.clone()))));
        values.extend(self.publish.iter().map(|port| ("publish", Some(port.to_string()))));
        for Mount { host, guest, writable } in &self.mounts {
            let guest = guest.as_ref().map(|guest| format!(":{}", guest.display())).unwrap_or_default();
            values.push((
                "mount",
                Some(format!(
                    "{}{guest}:{}",
                    std::path::absolute(host)?.display(),
                    if *writable { "rw" } else { "ro" }
                )),
            ));
        }
        let switches = switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| format!("--{name}"));
        Ok(switches
            .chain(values.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?))))
            .collect())
    }
}
