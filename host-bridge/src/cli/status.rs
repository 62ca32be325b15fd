//! `vmtool status`.

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use vmtool_protocol::session::Info;
use vmtool_vmm::control::Machine;

use super::options::Options;
use super::{Exit, print};
use crate::env::Dropped;
use crate::host_tools::Toolchain;
use crate::kernel::Kernel;
use crate::plan::Plan;
use crate::serve::control::Attached;
use crate::serve::registry::Registry;
use crate::settings::Settings;
use crate::text;
use crate::user::User;
use crate::vm::{disk, machine};

/// A session that is stopped, as by Ctrl+Z, is left out and does not hold us up.
const SESSION_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "The exit code is 0 if this host can run a VM, and 1 if not.")]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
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
    /// Null until it has been fetched.
    kernel: Option<String>,
    config_file: PathBuf,
    /// Null if the folder would be refused; `notices` says why.
    workspace: Option<PathBuf>,
    shared: Vec<Shared>,
    system: Vec<PathBuf>,
    toolchains: Vec<Toolchain>,
    hidden: Vec<PathBuf>,
    dropped_env: Vec<Dropped>,
    notices: Vec<String>,
    sessions: Vec<Info>,
}

#[derive(Serialize)]
struct Shared {
    host: PathBuf,
    guest: String,
    writable: bool,
}

pub async fn run(Arguments { json, options }: Arguments, user: User) -> Exit {
    let (settings, refusal) = match options.clone().resolve(user.clone()) {
        Ok(settings) => (settings, None),
        Err(error) if matches!(error.downcast_ref(), Some(crate::settings::SettingsError::WorkspaceTooWide(_))) => {
            (options.resolve_without_workspace(user)?, Some(error.to_string()))
        }
        Err(error) => return Err(error),
    };
    let mut status = gather(&settings, refusal);
    for socket in Registry::open(&settings.user)?.live_sessions() {
        if let Ok((session, _)) = Attached::new(socket) {
            status
                .sessions
                .extend(tokio::time::timeout(SESSION_PATIENCE, session.info()).await.ok().and_then(Result::ok));
        }
    }
    print(&if json { serde_json::to_string_pretty(&status)? } else { text::printable(&render(&status)) })?;
    Ok((!status.can_run).into())
}

fn gather(settings: &Settings, workspace_refusal: Option<String>) -> Status {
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
    let no_landlock = (!vmtool_vmm::landlock_is_available())
        .then(|| "this host's kernel has no Landlock, so only seccomp confines the VMM".to_owned());
    Status {
        version: env!("CARGO_PKG_VERSION"),
        can_run: problems.is_empty(),
        problems,
        machine: machine.as_ref().ok().map(machine::name),
        kvm_unavailable: match machine {
            Ok(Machine::Kvm) => None,
            _ => vmtool_vmm::kvm::check().err().map(|why| why.to_string()),
        },
        kernel: Kernel::cached(settings).map(|kernel| kernel.name),
        config_file: settings.user.config_file(),
        workspace: workspace_refusal.is_none().then(|| settings.workspace.clone()),
        shared: shared.collect(),
        system: plan.tools.system,
        toolchains: plan.tools.toolchains,
        hidden: plan.hidden,
        dropped_env: settings.env.apply(&settings.user.env).dropped,
        notices: workspace_refusal.into_iter().chain(plan.notices).chain(no_landlock).collect(),
        sessions: Vec::new(),
    }
}

fn render(status: &Status) -> String {
    let mut lines = Vec::new();
    let mut section = |title: &str, rows: Vec<String>| {
        lines.extend(
            rows.into_iter()
                .enumerate()
                .map(|(index, row)| format!("{:<12}{row}", if index == 0 { title } else { "" })),
        );
    };
    let paths = |paths: &[PathBuf]| paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>();
    let machine = match status.machine {
        Some("kvm") => "kvm (hardware virtualisation)",
        Some(_) => "qemu (software emulation: slower, and a weaker boundary than kvm)",
        None => "none",
    };
    section(
        "Machine",
        [machine.to_owned()]
            .into_iter()
            .chain(status.kvm_unavailable.iter().map(|why| format!("no kvm: {why}")))
            .collect(),
    );
    section("Problems", status.problems.clone());
    section(
        "Kernel",
        vec![
            status
                .kernel
                .clone()
                .unwrap_or_else(|| "not fetched yet; 'vmtool setup' or the first command does that".to_owned()),
        ],
    );
    section("Config", vec![status.config_file.display().to_string()]);
    let access = |writable| if writable { "read-write" } else { "read-only" };
    section(
        "Shared",
        status
            .shared
            .iter()
            .map(|one| format!("{} at {} ({})", one.host.display(), one.guest, access(one.writable)))
            .collect(),
    );
    let (of_etc, trees): (Vec<_>, Vec<_>) = status.system.iter().cloned().partition(|path| path.starts_with("/etc"));
    section(
        "System",
        vec![format!(
            "{}, and {} parts of /etc (read-only; only what is world-readable)",
            paths(&trees).join(" "),
            of_etc.len()
        )],
    );
    section(
        "Toolchains",
        status
            .toolchains
            .iter()
            .map(|toolchain| format!("{}: {}", toolchain.name, paths(&toolchain.paths).join(" ")))
            .collect(),
    );
    section("Hidden", paths(&status.hidden).into_iter().chain(["and all else of the host".to_owned()]).collect());
    section("Network", vec!["none".to_owned()]);
    section(
        "Env dropped",
        status.dropped_env.iter().map(|dropped| format!("{} ({})", dropped.name, dropped.reason)).collect(),
    );
    section("Notices", status.notices.clone());
    let session = |info: &Info| {
        let degraded = if info.degraded.is_empty() {
            String::new()
        } else {
            format!(", degraded to comparing files: {}", info.degraded.join(", "))
        };
        format!("{} on {} in {} (pid {}){degraded}", info.id, info.machine, info.host_workspace, info.pid)
    };
    section(
        "Sessions",
        if status.sessions.is_empty() {
            vec!["none".to_owned()]
        } else {
            status.sessions.iter().map(session).collect()
        },
    );
    lines.join("\n")
}
