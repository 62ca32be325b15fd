//! The status as text for people.

use std::path::PathBuf;
use std::time::Duration;

use vmtool_base::text;
use vmtool_protocol::session::Info;
use vmtool_sandbox::probes::Finding;
use vmtool_settings::config::Size;
use vmtool_settings::host_tools::Cache;
use vmtool_settings::tool_settings::CarriedFile;

use super::model::{Confinement, Guarded, Limits, Packages, Shared, Status, Undo};

/// The width of the column of section titles.
const TITLE_WIDTH: usize = 12;

/// Returns the status in sections, each with its title beside its first row. A section without rows is left out.
pub(super) fn render(status: &Status) -> String {
    let kernel = status.kernel.as_deref().unwrap_or("not fetched yet; 'vmtool setup' or the first command does that");
    let kept = status.keep.iter().map(|name| format!("the home folder and changes to the system, on the disk {name}"));
    let toolchains =
        status.toolchains.iter().map(|toolchain| format!("{}: {}", toolchain.name, paths(&toolchain.paths).join(" ")));
    let mut hidden = paths(&status.hidden);
    hidden.push("and everything else on the host that is not listed above".to_owned());
    let dropped_env = status.dropped_env.iter().map(|dropped| format!("{} ({})", dropped.name, dropped.reason));
    let sections = [
        ("Machine", machine_rows(status)),
        ("Problems", status.problems.iter().flat_map(|problem| problem.lines()).map(str::to_owned).collect()),
        ("Kernel", vec![kernel.to_owned()]),
        ("Snapshot", status.snapshot.rows()),
        ("Config", vec![status.config_file.display().to_string()]),
        ("Shared", status.shared.iter().map(shared_row).collect()),
        ("Fork", fork_rows(status)),
        ("Workdir", status.workdir.iter().map(|path| format!("{path}, for pi, mcp, run and shell")).collect()),
        ("System", system_rows(status)),
        ("Kept", kept.collect()),
        ("Guest dirs", paths(&status.guest_dirs)),
        ("Docker", docker_rows(status)),
        ("Toolchains", toolchains.collect()),
        ("Settings", status.settings_files.iter().map(settings_row).collect()),
        ("Caches", status.caches.iter().map(cache_row).collect()),
        ("Hidden", hidden),
        ("Guarded", guarded_rows(&status.guarded)),
        ("Policy", status.policy.clone()),
        ("Confinement", vec![confinement_row(&status.confinement)]),
        ("Limits", vec![limits_row(&status.limits)]),
        ("Probes", status.probes.iter().flatten().map(probe_row).collect()),
        ("On the host", status.warnings.iter().map(|warning| warning.message.clone()).collect()),
        ("Undo", vec![status.undo.as_ref().map_or("off".to_owned(), undo_row)]),
        ("Network", status.network.rows()),
        ("Ssh keys", ssh_rows(status)),
        ("Env dropped", dropped_env.collect()),
        ("Notices", status.notices.clone()),
        ("Sessions", session_rows(&status.sessions)),
    ];
    let mut lines = Vec::new();
    for (title, rows) in sections {
        for (index, row) in rows.iter().enumerate() {
            let title = if index == 0 { title } else { "" };
            lines.push(format!("{title:<TITLE_WIDTH$}{}", text::one_line(row)));
        }
    }
    lines.join("\n")
}

fn paths(paths: &[PathBuf]) -> Vec<String> {
    paths.iter().map(|path| path.display().to_string()).collect()
}

fn size(bytes: u64) -> Size {
    Size::from_mib(bytes >> 20)
}

fn machine_rows(status: &Status) -> Vec<String> {
    let machine = match status.machine {
        Some("kvm") => "kvm (hardware virtualisation)",
        Some(_) => "qemu (software emulation: slower, and a weaker boundary than kvm)",
        None => "none",
    };
    let mut rows = vec![machine.to_owned()];
    if let Some(why) = &status.kvm_unavailable {
        rows.push(format!("no kvm: {why}"));
    }
    rows
}

fn shared_row(Shared { host, guest, writable }: &Shared) -> String {
    format!("{} at {guest} ({})", host.display(), if *writable { "read-write" } else { "read-only" })
}

fn fork_rows(status: &Status) -> Vec<String> {
    let chosen = status.fork.iter().map(|name| {
        let state = if status.forks.contains(name) { "" } else { " (not created yet)" };
        format!("{name}{state}, which takes all changes to the workspace and its repository")
    });
    let existing = (!status.forks.is_empty()).then(|| format!("this workspace has: {}", status.forks.join(" ")));
    chosen.chain(existing).collect()
}

fn docker_rows(status: &Status) -> Vec<String> {
    let daemon = status.docker.then(|| "a daemon in the VM, which starts on first use".to_owned());
    daemon.into_iter().chain(status.docker_images.iter().map(|image| format!("the image {image}"))).collect()
}

fn ssh_rows(status: &Status) -> Vec<String> {
    let signing = status.ssh_sign.then(|| "sign for git".to_owned());
    signing.into_iter().chain(status.ssh_hosts.iter().map(|host| format!("log in to {host}"))).collect()
}

fn settings_row(CarriedFile { host, guest, left_out, .. }: &CarriedFile) -> String {
    let place = if host == guest { String::new() } else { format!(" at {}", guest.display()) };
    let left_out = if left_out.is_empty() { String::new() } else { format!("; left out: {}", left_out.join(", ")) };
    format!("{}{place} (a copy without credentials{left_out})", host.display())
}

fn cache_row(Cache { name, folder, parts, .. }: &Cache) -> String {
    format!("{name}: {} ({})", folder.display(), parts.join(" "))
}

fn system_rows(status: &Status) -> Vec<String> {
    let packages = status.packages.iter().map(|Packages { files, databases }| {
        format!("up to {} files that packages installed, if unchanged, and {}", files.len(), paths(databases).join(" "))
    });
    let sudo = if status.sudo { "sudo needs no password" } else { "sudo is turned off" };
    [system_row(status)].into_iter().chain(packages).chain([sudo.to_owned()]).collect()
}

fn system_row(status: &Status) -> String {
    if let Some(image) = &status.image {
        return format!("the image {image}, and none of the host's tools");
    }
    let (in_etc, others): (Vec<_>, Vec<_>) = status.system.iter().cloned().partition(|path| path.starts_with("/etc"));
    format!("{}, and {} parts of /etc (read-only; only what is world-readable)", paths(&others).join(" "), in_etc.len())
}

fn confinement_row(layers: &[Confinement]) -> String {
    let describe = |one: &Confinement| format!("{}{}", one.layer, if one.active { "" } else { " (NOT active)" });
    layers.iter().map(describe).collect::<Vec<_>>().join(", ")
}

fn limits_row(&Limits { cpus, memory_bytes, disk_bytes, processes }: &Limits) -> String {
    let cpus = cpus.map(|cpus| format!("{cpus} vCPU, ")).unwrap_or_default();
    format!("{cpus}{} of memory, {} of scratch disk, under {processes} processes", size(memory_bytes), size(disk_bytes))
}

fn probe_row(finding: &Finding) -> String {
    format!("{}: {}", if finding.leaked { "LEAKED " } else { "stopped" }, finding.attempt)
}

fn undo_row(Undo { journal, max_bytes, max_age_seconds }: &Undo) -> String {
    let age = humantime::format_duration(Duration::from_secs(*max_age_seconds));
    format!("up to {} and {age}, in {}", size(*max_bytes), journal.display())
}

fn session_rows(sessions: &[Info]) -> Vec<String> {
    if sessions.is_empty() {
        return vec!["none".to_owned()];
    }
    let row = |info: &Info| {
        let fork = info.fork.as_ref().map(|name| format!("the fork {name} of ")).unwrap_or_default();
        let mut row = format!("{} on {} in {fork}{} (pid {})", info.id, info.machine, info.host_workspace, info.pid);
        if !info.degraded.is_empty() {
            row += &format!(", polling for the host's changes: {}", info.degraded.join(", "));
        }
        row
    };
    sessions.iter().map(row).collect()
}

fn guarded_rows(guarded: &Guarded) -> Vec<String> {
    let host_files = paths(&guarded.host_files);
    let lists = [
        ("host files", &host_files),
        ("deny-write", &guarded.deny_write),
        ("allow-write", &guarded.allow_write),
        ("deny-read", &guarded.deny_read),
        ("allow-read", &guarded.allow_read),
        ("mask", &guarded.mask),
        ("allow-git-config", &guarded.allow_git_config),
    ];
    let built_in = [
        format!("read-only: {}", guarded.agent_files.join(" ")),
        "git: hooks, pointers to repositories outside the shared folders, and settings that run programs".to_owned(),
        "unreadable: .env files, private keys and the like".to_owned(),
    ];
    let configured = lists
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
        .map(|(name, list)| format!("{name}: {}", list.join(" ")));
    built_in.into_iter().chain(configured).collect()
}
