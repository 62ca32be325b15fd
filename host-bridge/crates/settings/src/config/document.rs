//! Parses the text of a config file into a [`Config`]. The top-level keys are handled here, and each table in its own
//! module.

use std::path::Path;

use toml::de::DeTable;

use super::entry::{ParseError, TomlEntry};
use super::env::parse_env;
use super::guest_root::{parse_guest_dirs, parse_image};
use super::kubernetes::parse_kubernetes;
use super::mount::parse_mount;
use super::network::{parse_network, parse_secrets};
use super::projects::parse_projects;
use super::rules::{parse_guard, parse_policy};
use super::ssh::parse_ssh;
use super::undo::parse_undo;
use super::{Backend, Config, Workdir, parse_cpus, parse_disk, parse_memory, parse_timeout};

/// The version of the file format that this release reads.
const VERSION: u64 = 1;
const KEYS: &str = "version, workspace, force-workspace, backend, cpus, memory, disk, timeout, root, read-only, \
    strict-sync, workdir, caches, snapshot, sudo, mounts, toolchains, image, guest-dirs, docker, docker-images, remote, \
    kubernetes, projects, env, guard, policy, network, secrets, ssh, undo";
const BACKENDS: [(&str, Backend); 3] = [("auto", Backend::Auto), ("kvm", Backend::Kvm), ("qemu", Backend::Qemu)];
const WORKDIRS: [(&str, Workdir); 3] =
    [("auto", Workdir::Auto), ("workspace", Workdir::Workspace), ("host", Workdir::Host)];

pub(super) fn parse(text: &str, home: &Path) -> Result<Config, ParseError> {
    let document = DeTable::parse(text).map_err(|error| ParseError {
        offset: error.span().map_or(0, |span| span.start),
        problem: format!("{}; write TOML, such as memory = \"2G\", with text in quotes", error.message()),
    })?;
    let entries = TomlEntry::all_in(document.get_ref());
    // The version is checked first, because a newer file's keys would otherwise be reported as typing mistakes.
    if let Some(version) = entries.iter().find(|entry| entry.key == "version") {
        check_version(version)?;
    }
    let mut config = Config::default();
    for entry in entries {
        match entry.key {
            "version" => {}
            "workspace" => config.workspace = Some(entry.path(home)?),
            "force-workspace" => config.force_workspace = Some(entry.boolean()?),
            "backend" => config.backend = Some(entry.one_of(&BACKENDS)?),
            "cpus" => config.cpus = Some(entry.parse_like_flag(parse_cpus)?),
            "memory" => config.memory = Some(entry.parse_like_flag(parse_memory)?),
            "disk" => config.disk = Some(entry.parse_like_flag(parse_disk)?),
            "timeout" => config.timeout = Some(entry.parse_like_flag(parse_timeout)?),
            "root" => config.root = Some(entry.boolean()?),
            "read-only" => config.read_only = Some(entry.boolean()?),
            "strict-sync" => config.strict_sync = Some(entry.boolean()?),
            "workdir" => config.workdir = Some(entry.one_of(&WORKDIRS)?),
            "caches" => config.caches = Some(entry.boolean()?),
            "snapshot" => config.snapshot = Some(entry.boolean()?),
            "sudo" => config.sudo = Some(entry.boolean()?),
            "mounts" => config.mounts = entry.list(|item| parse_mount(item, home))?,
            "toolchains" => config.toolchains = entry.list(|item| item.path(home))?,
            "image" => config.image = Some(parse_image(&entry, home)?),
            "guest-dirs" => config.guest_dirs = parse_guest_dirs(&entry)?,
            "docker" => config.docker = Some(entry.boolean()?),
            "docker-images" => config.docker_images = entry.list(|item| item.parse_like_flag(str::parse))?,
            "projects" => config.projects = parse_projects(&entry, home)?,
            "remote" => config.remote = Some(entry.parse_like_flag(str::parse)?),
            key @ ("keep" | "remote-workspace") => {
                let fix = "put it under [projects.\"PATH\"] in your own config";
                return Err(entry.error(format!("`{key}` is set for each project; {fix}")));
            }
            "kubernetes" => config.kubernetes = parse_kubernetes(&entry, home)?,
            "env" => config.env = parse_env(&entry)?,
            "guard" => config.guard = parse_guard(&entry)?,
            "policy" => config.policy = parse_policy(&entry)?,
            "network" => parse_network(&entry, &mut config.network)?,
            "ssh" => config.ssh = parse_ssh(&entry)?,
            "undo" => config.undo = parse_undo(&entry)?,
            "secrets" => config.network.secrets = parse_secrets(&entry, home)?,
            key => return Err(entry.error(format!("unknown key `{key}`; the valid keys are {KEYS}"))),
        }
    }
    Ok(config)
}

fn check_version(entry: &TomlEntry) -> Result<(), ParseError> {
    match entry.unsigned() {
        Some(VERSION) => Ok(()),
        Some(newer) if newer > VERSION => {
            Err(entry.error(format!("the file is version {newer}, and this vmtool reads {VERSION}; upgrade vmtool")))
        }
        _ => Err(entry.must_be(&format!("{VERSION}, or be left out"))),
    }
}
