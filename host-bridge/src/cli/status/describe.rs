//! Works out the part of the status that follows from the settings and the host, without starting a VM.

use std::path::Path;

use vmtool_protocol::setup::MEMORY_PER_PROCESS;
use vmtool_sandbox::network::NetworkError;
use vmtool_sandbox::plan::{SharePlan, host_view};
use vmtool_sandbox::ssh::SshAccess;
use vmtool_sandbox::vm::machine;
use vmtool_settings::host_tools::{self, HostTools};
use vmtool_settings::{BaseSettings, Settings, pi_on_host};
use vmtool_store::disk;
use vmtool_store::fork::{self, ForkStore};
use vmtool_store::journal::JournalStore;
use vmtool_vmm::control::MachineKind;

use super::model::{Confinement, Guarded, Limits, Packages, Shared, Status, Undo};
use super::network::NetworkStatus;
use super::snapshot::SnapshotStatus;

/// Describes what a VM in the settings' workspace would get.
pub fn with_workspace(settings: &Settings) -> Result<Status, NetworkError> {
    let plan = SharePlan::new(settings);
    let shared = plan.mounts.iter().map(|mount| Shared {
        host: plan.shares[mount.share].path.iter().chain(mount.file.as_ref().map(AsRef::as_ref)).collect(),
        guest: mount.at.clone(),
        writable: mount.writable,
    });
    let mut status = describe(settings, settings.workspace(), plan.tools.clone(), plan.notices.clone())?;
    status.workspace = Some(settings.workspace().to_owned());
    status.fork = settings.fork().map(ToString::to_string);
    match ForkStore::of(settings.user(), settings.workspace()).names() {
        Ok(names) => status.forks = names.iter().map(ToString::to_string).collect(),
        Err(error) => status.notices.push(vmtool_base::text::describe(&error)),
    }
    if let Some(undo) = &mut status.undo {
        undo.journal = fork::journal_for(settings).steps_folder();
    }
    status.shared = shared.collect();
    status.settings_files = plan.user_settings(settings, &Default::default());
    status.settings_files.retain(|file| file.host.exists());
    status.caches = plan.caches.clone();
    status.packages = (!plan.system.databases.is_empty()).then(|| Packages {
        files: plan.system.originals.keys().cloned().collect(),
        databases: plan.system.databases.iter().map(|rule| rule.folder.clone()).collect(),
    });
    if settings.image().is_none() {
        status.notices.extend(host_tools::unseen_on_path(settings.user(), &plan.visible_in_place()));
    }
    match SshAccess::load(settings) {
        Ok(ssh) => status.notices.extend(ssh.notice()),
        Err(error) => status.notices.push(error.to_string()),
    }
    status.guarded.host_files = plan.guard_rules(settings).host_files;
    status.warnings = pi_on_host::warnings(settings.user(), Some(settings.workspace()));
    Ok(status)
}

/// Describes what any VM would get, when `folder` cannot be shared with one.
pub fn without_workspace(settings: &BaseSettings, folder: &Path) -> Result<Status, NetworkError> {
    let tools = host_view::tools(settings);
    let notices = [settings.notices(), &host_view::toolchain_notices(settings, &tools)].concat();
    let mut status = describe(settings, folder, tools, notices)?;
    status.warnings = pi_on_host::warnings(settings.user(), None);
    Ok(status)
}

/// `folder` only names the files in which its journal and its allowed hosts are kept.
fn describe(
    settings: &BaseSettings,
    folder: &Path,
    tools: HostTools,
    mut notices: Vec<String>,
) -> Result<Status, NetworkError> {
    let user = settings.user();
    let chosen = machine::choose(settings, &|_| ());
    let machine = chosen.as_ref().ok();
    let mut problems = Vec::new();
    problems.extend(chosen.as_ref().err().map(ToString::to_string));
    problems.extend(disk::find_mke2fs(settings).err().map(|error| error.to_string()));
    let has_seccomp = vmtool_confine::seccomp_is_available();
    if !has_seccomp {
        problems.push("seccomp filters cannot be installed, and no VM starts without them; use a kernel that has them, or allow the seccomp call in the container's profile".to_owned());
    }
    if !vmtool_confine::landlock_is_available() {
        notices.push("this host's kernel has no Landlock, or the container's profile refuses it, so only seccomp confines the VMM".to_owned());
    }
    let guard = settings.guard().clone();
    let undo_limits = settings.undo().limits();
    let size = settings.vm_size(matches!(machine, Some(MachineKind::Qemu(_))));
    Ok(Status {
        version: env!("CARGO_PKG_VERSION"),
        can_run: problems.is_empty(),
        problems,
        machine: machine.map(machine::name),
        kvm_unavailable: match machine {
            Some(MachineKind::Kvm) => None,
            _ => vmtool_vmm::check_kvm().err().map(|why| why.to_string()),
        },
        kernel: None,
        snapshot: SnapshotStatus::of(settings, machine),
        config_file: user.config_file(),
        workspace: None,
        fork: None,
        forks: Vec::new(),
        shared: Vec::new(),
        image: settings.image().map(ToString::to_string),
        system: tools.system,
        toolchains: tools.toolchains,
        settings_files: Vec::new(),
        caches: Vec::new(),
        packages: None,
        workdir: None,
        sudo: settings.allows_sudo(),
        keep: settings.keep().map(ToString::to_string),
        guest_dirs: settings.guest_dirs().to_vec(),
        docker: settings.has_docker(),
        docker_images: settings.docker_images().to_vec(),
        ssh_sign: settings.ssh().may_sign(),
        ssh_hosts: settings.ssh().hosts.clone(),
        hidden: host_view::hidden_paths(settings),
        dropped_env: settings.env().apply(&user.env).dropped,
        guarded: Guarded {
            agent_files: &vmtool_share_fs::AGENT_FILES,
            host_files: Vec::new(),
            deny_write: guard.deny_write,
            allow_write: guard.allow_write,
            deny_read: guard.deny_read,
            allow_read: guard.allow_read,
            mask: guard.mask,
            allow_git_config: guard.allow_git_config,
        },
        policy: settings.policy().describe(),
        network: NetworkStatus::of(settings, folder)?,
        undo: settings.undo().is_enabled().then(|| Undo {
            journal: JournalStore::of(user, folder).steps_folder(),
            max_bytes: undo_limits.max_bytes,
            max_age_seconds: undo_limits.max_age.as_secs(),
        }),
        confinement: confinement(machine, has_seccomp),
        limits: Limits {
            cpus: settings.cpus().or(machine.map(|_| size.cpus)),
            memory_bytes: size.memory.bytes(),
            disk_bytes: settings.disk().bytes(),
            processes: size.memory.bytes() / MEMORY_PER_PROCESS,
        },
        warnings: Vec::new(),
        probes: None,
        notices,
        sessions: Vec::new(),
    })
}

/// Lists the layers that confine the VMM. No VM starts without each of them, except Landlock, which old kernels lack.
fn confinement(machine: Option<&MachineKind>, has_seccomp: bool) -> Vec<Confinement> {
    let always = ["empty-environment", "no-inherited-descriptors", "no-new-privs"].map(|layer| (layer, true));
    let probed = [("seccomp", has_seccomp), ("landlock", vmtool_confine::landlock_is_available())];
    let emulator = matches!(machine, Some(MachineKind::Qemu(_))).then_some(("qemu-sandbox", true));
    always.into_iter().chain(probed).chain(emulator).map(|(layer, active)| Confinement { layer, active }).collect()
}
