//! `vmtool status --report`: what a bug report needs, in a form that can be posted in public.
//!
//! It lists only facts that are known to be harmless, such as versions and counts. The one free text is that of errors, from
//! which secrets and the paths that identify the user or the project are removed.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use vmtool_base::user::{User, canonical_so_far};
use vmtool_base::{helper, text};
use vmtool_settings::config::{EnvConfig, Size};
use vmtool_settings::env::EnvPolicy;
use vmtool_settings::{Options, host_tools};

use super::model::Status;

/// How long a program gets to print its version.
const VERSION_TIMEOUT: Duration = Duration::from_secs(10);
const PROGRAMS: [&str; 4] = [vmtool_vmm::QEMU_PROGRAM, "pi", "node", "git"];

/// Returns the report. If there is no status, as with a broken config, it holds the error in its place.
pub fn render(status: Result<&Status, &dyn Error>, options: &Options, user: &User) -> String {
    let named = status.ok().and_then(|status| status.workspace.as_deref()).or(options.workspace());
    let workspace = canonical_so_far(&std::path::absolute(named.unwrap_or(Path::new("."))).unwrap_or_default());
    let redact = |message: &str| redact(message, &workspace, options, user);

    let mut rows = host_rows(&workspace, user);
    match status {
        Ok(status) => {
            rows.extend(status_rows(status));
            rows.extend(status.kvm_unavailable.iter().map(|why| ("no kvm", redact(why))));
            let problems = status.problems.iter().flat_map(|problem| problem.lines());
            rows.extend(problems.map(|line| ("problem", redact(line))));
        }
        Err(error) => rows.push(("error", redact(&text::describe(error)))),
    }
    text::table(&rows.into_iter().map(|(title, value)| [title.to_owned(), value]).collect::<Vec<_>>())
}

fn host_rows(workspace: &Path, user: &User) -> Vec<(&'static str, String)> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let field = |path, name: &str| {
        let value = read(path).lines().find_map(|line| Some(line.strip_prefix(name)?.to_owned()));
        value.unwrap_or_default().trim_matches(['\t', ' ', ':', '"']).to_owned()
    };
    let kernel = rustix::system::uname();
    let memory = rustix::system::sysinfo();
    let memory_mib = (memory.totalram * u64::from(memory.mem_unit)) >> 20;
    let cores = std::thread::available_parallelism().map_or(0, usize::from);
    let mut rows = vec![
        ("vmtool", env!("CARGO_PKG_VERSION").to_owned()),
        ("system", field("/etc/os-release", "PRETTY_NAME=")),
        ("host kernel", format!("{} on {}", kernel.release().to_string_lossy(), kernel.machine().to_string_lossy())),
        ("hardware", format!("{}, {cores} CPUs, {memory_mib} MiB", field("/proc/cpuinfo", "model name"))),
        ("file system", file_system_of(workspace, &read("/proc/self/mounts"))),
        ("inotify", format!("{} watches", read("/proc/sys/fs/inotify/max_user_watches").trim())),
    ];
    // In the home folder, which no VM gets unless it is forced, the user's own programs are still found.
    let untrusted = if canonical_so_far(&user.home).starts_with(workspace) { vec![] } else { vec![workspace.into()] };
    for name in PROGRAMS {
        let version =
            host_tools::find_program(name, &user.env, &untrusted).map(|path| version_of(&path, &untrusted, user));
        rows.push((name, version.unwrap_or_else(|| "not found".to_owned())));
    }
    rows
}

/// Returns the type of the file system that holds `path`, given the text of `/proc/self/mounts`.
fn file_system_of(path: &Path, mounts: &str) -> String {
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        Some((fields.next()?.replace("\\040", " "), fields.next()?))
    });
    let innermost = mounts.filter(|(point, _)| path.starts_with(point)).max_by_key(|(point, _)| point.len());
    innermost.map_or("unknown", |(_, kind)| kind).to_owned()
}

fn version_of(program: &Path, untrusted: &[std::path::PathBuf], user: &User) -> String {
    let mut command = host_tools::safe_command(program, &user.env, untrusted);
    match helper::output_with_timeout(command.arg("--version"), VERSION_TIMEOUT) {
        Ok(output) => text::excerpt(String::from_utf8_lossy(&output).lines().next().unwrap_or("no version")),
        Err(error) => format!("cannot be run ({})", error.kind()),
    }
}

fn status_rows(status: &Status) -> Vec<(&'static str, String)> {
    let list = |items: Vec<&str>| if items.is_empty() { "none".to_owned() } else { items.join(", ") };
    let limits = &status.limits;
    let guard = &status.guarded;
    let guard_rules = [
        &guard.deny_write,
        &guard.allow_write,
        &guard.deny_read,
        &guard.allow_read,
        &guard.mask,
        &guard.allow_git_config,
    ];
    let features = [
        ("image", status.image.is_some()),
        ("fork", status.fork.is_some()),
        ("kept disk", status.keep.is_some()),
        ("guest-dirs", !status.guest_dirs.is_empty()),
        ("undo", status.undo.is_some()),
        ("guard rules", guard_rules.iter().any(|rules| !rules.is_empty())),
        ("policy", !status.policy.is_empty()),
    ];
    let size = |bytes: u64| Size::from_mib(bytes >> 20);
    let writable = status.shared.iter().filter(|share| share.writable).count();
    let degraded = status.sessions.iter().flat_map(|session| &session.degraded).map(String::as_str).collect();
    let probes = status.probes.as_ref().map(|findings| findings.iter().filter(|one| one.leaked).map(|one| one.name));
    vec![
        ("machine", status.machine.unwrap_or("none").to_owned()),
        ("guest kernel", status.kernel.clone().unwrap_or_else(|| "not cached".to_owned())),
        ("confinement", list(status.confinement.iter().filter(|one| one.active).map(|one| one.layer).collect())),
        (
            "vm",
            format!(
                "{} vCPU, {} of memory, {} of disk",
                limits.cpus.unwrap_or(0),
                size(limits.memory_bytes),
                size(limits.disk_bytes)
            ),
        ),
        ("workspace", if status.workspace.is_some() { "usable" } else { "refused" }.to_owned()),
        ("mount points", format!("{}, of which {writable} writable", status.shared.len())),
        ("caches", list(status.caches.iter().map(|cache| cache.name).collect())),
        ("toolchains", list(status.toolchains.iter().map(|toolchain| toolchain.name.as_str()).collect())),
        ("in use", list(features.iter().filter(|(_, is_on)| *is_on).map(|(name, _)| *name).collect())),
        ("network", status.network.counts()),
        ("sessions", format!("{} live; degraded: {}", status.sessions.len(), list(degraded))),
        ("leaks", probes.map_or("not probed; add --check".to_owned(), |leaks| list(leaks.collect()))),
        ("can run", if status.can_run { "yes" } else { "no" }.to_owned()),
    ]
}

/// Removes secrets, the workspace's path, the home folder and the user's name from a message.
fn redact(message: &str, workspace: &Path, options: &Options, user: &User) -> String {
    let policy = EnvPolicy::new(&EnvConfig::default(), options.env(), &user.env);
    let mut message = policy.redactor(&user.env, &[]).redact(message);
    let home = canonical_so_far(&user.home);
    let workspace = Some(workspace).filter(|workspace| !home.starts_with(workspace));
    let places = workspace.map(|path| (path, "<workspace>")).into_iter().chain([(&*home, "~"), (&user.home, "~")]);
    for (path, label) in places.filter(|(path, _)| path.parent().is_some()) {
        message = message.replace(&*path.to_string_lossy(), label);
    }
    message.replace(&format!("/{}/", user.name), "/<user>/")
}
