//! `vmtool status`.

mod network;
mod render;

use std::path::PathBuf;

use serde::Serialize;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_protocol::session::Info;
use vmtool_protocol::setup::MEMORY_PER_PROCESS;
use vmtool_sandbox::network::NetworkError;
use vmtool_sandbox::plan::Plan;
use vmtool_sandbox::probes::Finding;
use vmtool_sandbox::session::Session;
use vmtool_sandbox::vm::machine;
use vmtool_settings::config::NetworkConfig;
use vmtool_settings::env::Dropped;
use vmtool_settings::host_side::{self, Warning};
use vmtool_settings::host_tools::Toolchain;
use vmtool_settings::{Settings, SettingsError};
use vmtool_store::disk;
use vmtool_store::journal::Store;
use vmtool_store::kernel::{CacheMiss, Kernel};
use vmtool_vmm::control::MachineKind;

use super::options::Options;
use super::{Exit, print};
use crate::serve::attached;
use crate::serve::registry::Registry;
use network::NetworkStatus;
use render::render;

#[derive(clap::Args)]
#[command(after_help = "The exit code is 0 if this host can run a VM, and 1 if not or if a probe gets through.")]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also start a VM, and show what the probes of its boundary find
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    options: Options,
}

/// Programs read this: fields may only be added.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    version: &'static str,
    can_run: bool,
    /// Why not, each with its cure.
    problems: Vec<String>,
    machine: Option<&'static str>,
    kvm_unavailable: Option<String>,
    /// Null until it has been fetched, and while it is damaged.
    kernel: Option<String>,
    config_file: PathBuf,
    /// Null if the folder would be refused; `notices` says why.
    workspace: Option<PathBuf>,
    shared: Vec<Shared>,
    /// If there is one, the next two are empty.
    image: Option<String>,
    system: Vec<PathBuf>,
    toolchains: Vec<Toolchain>,
    keep: Option<String>,
    guest_dirs: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    dropped_env: Vec<Dropped>,
    guarded: Guarded,
    policy: Vec<String>,
    network: NetworkStatus,
    /// Null if calls are not journalled.
    undo: Option<Undo>,
    confinement: Vec<Confinement>,
    limits: Limits,
    /// What still runs on the host.
    warnings: Vec<Warning>,
    /// Null without `--check`.
    probes: Option<Vec<Finding>>,
    notices: Vec<String>,
    sessions: Vec<Info>,
}

#[derive(Serialize)]
struct Shared {
    host: PathBuf,
    guest: String,
    writable: bool,
}

/// Besides the built-in rules for git and for secrets.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Guarded {
    agent_files: &'static [&'static str],
    host_files: Vec<PathBuf>,
    deny_write: Vec<String>,
    allow_write: Vec<String>,
    deny_read: Vec<String>,
    allow_read: Vec<String>,
    allow_git_config: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Undo {
    journal: PathBuf,
    max_bytes: u64,
    max_age_seconds: u64,
}

#[derive(Serialize)]
struct Confinement {
    layer: &'static str,
    active: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Limits {
    cpus: Option<u8>,
    memory_bytes: u64,
    disk_bytes: u64,
    /// Roughly: the guest works it out from the memory that its kernel leaves.
    processes: u64,
}

pub async fn run(Arguments { json, check, options }: Arguments, user: User) -> Exit {
    let remote = options.to_remote(&user).ok().flatten();
    let (mut settings, refusal) = match options.clone().resolve(user.clone()) {
        Ok(settings) => (settings, None),
        Err(error)
            if matches!(
                error.downcast_ref(),
                Some(SettingsError::WorkspaceTooWide(_) | SettingsError::Private(..))
            ) && !check =>
        {
            (options.resolve_without_workspace(user)?, Some(error.to_string()))
        }
        Err(error) => return Err(error),
    };
    settings.notices.extend(remote.map(|remote| {
        format!(
            "sessions run through '{}', and this describes only this machine; run 'vmtool status' there",
            remote.transport
        )
    }));
    let mut status = gather(&settings, refusal, NetworkStatus::of(&settings)?);
    if check && status.can_run {
        probe(&settings, &mut status).await?;
    }
    match Kernel::cached(&settings) {
        Ok(kernel) => status.kernel = Some(kernel.name),
        Err(CacheMiss::Absent) => {}
        Err(CacheMiss::Damaged(damage)) => {
            status.problems.push(format!("{damage}; run 'vmtool setup' to mend it, or let the next start do so"));
            status.can_run = false;
        }
    }
    status.sessions = attached::describe_all(&Registry::open(&settings.user)?).await;
    print(&if json { serde_json::to_string_pretty(&status)? } else { render(&status) })?;
    Ok((!status.can_run).into())
}

async fn probe(settings: &Settings, status: &mut Status) -> Result<(), NetworkError> {
    // The probes need no secret, and a live session may hold the ports and want the disk.
    let network = NetworkConfig { publish: Vec::new(), secrets: Default::default(), ..settings.network.clone() };
    let session = Session::new(Settings { network, keep: None, ..settings.clone() }, std::sync::Arc::new(|_| {}))?;
    if let Err(CacheMiss::Damaged(damage)) = Kernel::cached(settings) {
        status.notices.push(format!("{damage}, so the check has made it again"));
    }
    match session.findings().await {
        Ok(findings) => {
            let leaks = findings.iter().filter(|finding| finding.leaked);
            status.problems.extend(
                leaks.map(|leak| format!("the sandbox leaks: the VM could {}; report this as a bug", leak.attempt)),
            );
            status.probes = Some(findings);
        }
        Err(error) => status.problems.push(text::describe(&error)),
    }
    session.end().await;
    status.can_run = status.problems.is_empty();
    Ok(())
}

/// No VM starts without each layer, but for Landlock, which old kernels lack.
fn confinement(machine: Option<&MachineKind>) -> Vec<Confinement> {
    let always =
        ["empty-environment", "no-inherited-descriptors", "no-new-privs", "seccomp"].map(|layer| (layer, true));
    let landlock = ("landlock", vmtool_confine::landlock_is_available());
    let emulator = matches!(machine, Some(MachineKind::Qemu(_))).then_some(("qemu-sandbox", true));
    always.into_iter().chain([landlock]).chain(emulator).map(|(layer, active)| Confinement { layer, active }).collect()
}

fn gather(settings: &Settings, workspace_refusal: Option<String>, network: NetworkStatus) -> Status {
    let machine = machine::choose(settings);
    let problems: Vec<_> = machine
        .as_ref()
        .err()
        .map(ToString::to_string)
        .into_iter()
        .chain(disk::formatter(settings).err().map(|error| error.to_string()))
        .collect();
    let plan = Plan::new(settings);
    let shared = plan.mounts.iter().filter(|_| workspace_refusal.is_none()).map(|mount| {
        let share = &plan.shares[mount.share];
        Shared {
            host: share.path.iter().chain(mount.file.as_ref().map(AsRef::as_ref)).collect(),
            guest: mount.at.clone(),
            writable: mount.writable,
        }
    });
    let rules = plan.guard_rules(settings);
    let no_landlock = (!vmtool_confine::landlock_is_available())
        .then(|| "this host's kernel has no Landlock, so only seccomp confines the VMM".to_owned());
    Status {
        version: env!("CARGO_PKG_VERSION"),
        can_run: problems.is_empty(),
        problems,
        machine: machine.as_ref().ok().map(machine::name),
        confinement: confinement(machine.as_ref().ok()),
        limits: Limits {
            cpus: settings.cpus.or(machine.as_ref().ok().map(machine::default_cpus)),
            memory_bytes: settings.memory.bytes(),
            disk_bytes: settings.disk.bytes(),
            processes: settings.memory.bytes() / MEMORY_PER_PROCESS,
        },
        guarded: Guarded {
            agent_files: &vmtool_share_fs::AGENT_FILES,
            host_files: rules.host_files.into_iter().filter(|_| workspace_refusal.is_none()).collect(),
            deny_write: rules.deny_write,
            allow_write: rules.allow_write,
            deny_read: rules.deny_read,
            allow_read: rules.allow_read,
            allow_git_config: rules.allow_git_config,
        },
        policy: settings.policy.describe(),
        warnings: host_side::warnings(settings),
        network,
        undo: settings.undo.is_enabled().then(|| settings.undo.limits()).map(|limits| Undo {
            journal: Store::of(&settings.user, &settings.workspace).steps(),
            max_bytes: limits.max_bytes,
            max_age_seconds: limits.max_age.as_secs(),
        }),
        probes: None,
        kvm_unavailable: match machine {
            Ok(MachineKind::Kvm) => None,
            _ => vmtool_vmm::check_kvm().err().map(|why| why.to_string()),
        },
        kernel: None,
        config_file: settings.user.config_file(),
        workspace: workspace_refusal.is_none().then(|| settings.workspace.clone()),
        shared: shared.collect(),
        image: settings.image.as_ref().map(ToString::to_string),
        keep: settings.keep.as_ref().map(ToString::to_string),
        guest_dirs: settings.guest_dirs.clone(),
        system: plan.tools.system,
        toolchains: plan.tools.toolchains,
        hidden: plan.hidden,
        dropped_env: settings.env.apply(&settings.user.env).dropped,
        notices: workspace_refusal.into_iter().chain(plan.notices).chain(no_landlock).collect(),
        sessions: Vec::new(),
    }
}
