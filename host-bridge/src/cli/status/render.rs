//! The status as text for people.

use std::path::PathBuf;
use std::time::Duration;

use vmtool_base::text;
use vmtool_protocol::session::Info;
use vmtool_sandbox::probes::Finding;
use vmtool_settings::config::Size;

use super::model::{Confinement, Guarded, Limits, Status, Undo};

pub(super) fn render(status: &Status) -> String {
    let mut lines = Vec::new();
    let mut section = |title: &str, rows: Vec<String>| {
        lines.extend(
            rows.iter()
                .flat_map(|row| if title == "Problems" { row.lines().collect() } else { vec![row.as_str()] })
                .enumerate()
                .map(|(index, row)| format!("{:<12}{}", if index == 0 { title } else { "" }, text::one_line(row))),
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
    let system = match &status.image {
        Some(image) => format!("the image {image}, and none of the host's tools"),
        None => format!(
            "{}, and {} parts of /etc (read-only; only what is world-readable)",
            paths(&trees).join(" "),
            of_etc.len()
        ),
    };
    section("System", vec![system]);
    section(
        "Kept",
        status
            .keep
            .iter()
            .map(|name| format!("the home folder and changes to the system, on the disk {name}"))
            .collect(),
    );
    section("Guest's own", paths(&status.guest_dirs));
    section(
        "Toolchains",
        status
            .toolchains
            .iter()
            .map(|toolchain| format!("{}: {}", toolchain.name, paths(&toolchain.paths).join(" ")))
            .collect(),
    );
    section("Hidden", paths(&status.hidden).into_iter().chain(["and all else of the host".to_owned()]).collect());
    section("Guarded", guarded_rows(&status.guarded));
    section("Policy", status.policy.clone());
    let layer = |one: &Confinement| format!("{}{}", one.layer, if one.active { "" } else { " (NOT active)" });
    section("Confinement", vec![status.confinement.iter().map(layer).collect::<Vec<_>>().join(", ")]);
    let Limits { cpus, memory_bytes, disk_bytes, processes } = status.limits;
    let (cpus, size) =
        (cpus.map(|cpus| format!("{cpus} vCPU, ")).unwrap_or_default(), |bytes: u64| Size::from_mib(bytes >> 20));
    section(
        "Limits",
        vec![format!(
            "{cpus}{} of memory, {} of scratch disk, under {processes} processes",
            size(memory_bytes),
            size(disk_bytes)
        )],
    );
    let finding = |one: &Finding| format!("{}: {}", if one.leaked { "LEAKED " } else { "stopped" }, one.attempt);
    section("Probes", status.probes.iter().flatten().map(finding).collect());
    section("On the host", status.warnings.iter().map(|warning| warning.message.clone()).collect());
    let undo = |Undo { journal, max_bytes, max_age_seconds }: &Undo| {
        let age = humantime::format_duration(Duration::from_secs(*max_age_seconds));
        format!("up to {} and {age}, in {}", size(*max_bytes), journal.display())
    };
    section("Undo", vec![status.undo.as_ref().map_or("off".to_owned(), undo)]);
    section("Network", status.network.rows());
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

fn guarded_rows(guarded: &Guarded) -> Vec<String> {
    let host_files: Vec<_> = guarded.host_files.iter().map(|path| path.display().to_string()).collect();
    let lists = [
        ("host files", &host_files),
        ("deny-write", &guarded.deny_write),
        ("allow-write", &guarded.allow_write),
        ("deny-read", &guarded.deny_read),
        ("allow-read", &guarded.allow_read),
        ("allow-git-config", &guarded.allow_git_config),
    ];
    let built_in = [
        format!("read-only: {}", guarded.agent_files.join(" ")),
        "git: hooks, pointers out of the shares, and settings that run programs".to_owned(),
        "unreadable: .env files, private keys and the like".to_owned(),
    ];
    let configured = lists
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
        .map(|(name, list)| format!("{name}: {}", list.join(" ")));
    built_in.into_iter().chain(configured).collect()
}
