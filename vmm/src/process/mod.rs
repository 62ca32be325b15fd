//! The VMM process, from start to exit. Its standard input is the control socket, and its standard output is
//! the guest's console.

mod commands;
mod file_servers;
mod root_parts;

use std::error::Error;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use vmtool_confine::AllowedFile;
use vmtool_share_fs::overlay::OverlayKind;
use vmtool_trace::Stopwatch;

use crate::control::{MachineSpec, VmFiles, VmSpec};
use crate::machine::{self, MachineParts};
use crate::supervisor::Supervisor;
use crate::virtio::vsock::Vsock;
use file_servers::FileServers;
use root_parts::RootParts;

/// Runs a VM until the guest powers off or the bridge goes away.
pub fn main() -> ExitCode {
    // A panic on any thread ends the process, because a VM with one dead device would hang its calls for ever.
    std::panic::set_hook(Box::new(|panic| {
        print_error(&panic.to_string());
        std::process::abort();
    }));
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    print_error(&causes.map(ToString::to_string).collect::<Vec<_>>().join(": "));
    ExitCode::FAILURE
}

fn print_error(message: &str) {
    // This fails if the bridge has gone, and then there is nobody to tell.
    writeln!(io::stderr(), "{message}").ok();
}

fn run() -> io::Result<()> {
    let mut stopwatch = Stopwatch::start("start");
    vmtool_confine::close_inherited_descriptors()?;
    leave_signals_to_bridge()?;

    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (machine_spec, source) = MachineSpec::receive(&socket)?;
    stopwatch.lap("receive the machine's spec");
    let loaded = machine::load(&machine_spec, source)?;
    stopwatch.lap("load the guest");

    let VmFiles { disks, stream_offers, frames } = VmFiles::receive(&socket)?;
    let mut lines = BufReader::new(socket.try_clone()?).lines();
    let spec_line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let spec: VmSpec = serde_json::from_str(&spec_line)?;
    stopwatch.lap("receive the devices' spec");

    let servers = FileServers::open(&spec, &machine_spec)?;
    let mounts = servers.mounts.server.clone();
    stopwatch.lap("open the shares");

    let parts = MachineParts {
        disks: spec.disks.iter().cloned().zip(disks).collect(),
        file_systems: [servers.root.clone(), servers.mounts.clone()],
        vsock: Vsock::new(stream_offers)?,
        net: spec.net,
        frames,
    };
    let (supervisor, outcomes) = Supervisor::new();
    let mut machine = loaded.attach(parts, &supervisor)?;
    stopwatch.lap("attach the devices");

    let allowed = allowed_paths(&spec, &servers.root_parts);
    let allowed = allowed.iter().map(|file| AllowedFile { target: &*file.target, is_writable: file.is_writable });
    vmtool_confine::confine_vmm(&allowed.collect::<Vec<_>>(), machine.qemu_pid())?;
    stopwatch.lap("confine the process");

    machine.start(&supervisor)?;
    // The guard takes a while to scan a large workspace. It has its own thread, so that the control thread can notice
    // meanwhile if the bridge goes away.
    let guarded = mounts.clone();
    std::thread::Builder::new()
        .name("guard".to_owned())
        .spawn(move || guarded.run_unlocked(vmtool_share_fs::Server::guard_scan))?;
    let exits = machine.exit_counts();
    supervisor.spawn("control", move || commands::serve(&servers, exits.as_deref(), lines, &socket))?;
    stopwatch.lap("start the threads");

    let outcome = outcomes.recv().map_err(io::Error::other)?;
    machine.stop()?;
    mounts.shut_down();
    outcome
}

/// Shields this process from the signals that a terminal or a service manager sends to a whole group of processes.
///
/// The bridge handles them, because it must flush the guest's disk before the VM ends. QEMU inherits the signal mask.
fn leave_signals_to_bridge() -> io::Result<()> {
    rustix::process::setsid()?;
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // It fails only if the signal is blocked already.
        vmm_sys_util::signal::block_signal(signal).ok();
    }
    Ok(())
}

/// Lists the host paths that this process may open: its shares and their overlays, and the folder that holds the
/// journal's steps. It can only read the share of a fork.
fn allowed_paths(spec: &VmSpec, root_parts: &RootParts) -> Vec<AllowedFile<PathBuf>> {
    let mut allowed = Vec::new();
    let mut allow = |target: &Path, is_writable| allowed.push(AllowedFile { target: target.to_owned(), is_writable });
    for part in root_parts.paths() {
        allow(part, false);
    }
    for share in &spec.mounts.shares {
        let fork = share.overlay.as_ref().filter(|overlay| overlay.is_fork());
        allow(&share.path, share.writable && fork.is_none());
        if let Some(overlay) = &share.overlay {
            allow(&overlay.folder, true);
        }
        // A fork makes hard links to git's objects, and Landlock allows no link that would give a file more rights.
        if let Some(fork) = fork.filter(|_| share.writable) {
            let git_folder = share.path.join(if fork.kind == OverlayKind::Fork { ".git" } else { "" });
            for store in object_stores(&git_folder) {
                allow(&store, true);
            }
        }
    }
    if let Some(journal) = &spec.journal {
        allow(&journal.folder, true);
    }
    allowed
}

/// Returns the folders in which a git folder and its submodules keep objects, unless a symlink leads to them.
fn object_stores(git_folder: &Path) -> Vec<PathBuf> {
    const MAX_FOLDERS: usize = 4096;
    let is_real = |path: &PathBuf| path.is_dir() && path.canonicalize().is_ok_and(|real| real == *path);
    let mut stores = Vec::new();
    let mut pending = vec![git_folder.to_owned()];
    for _ in 0..MAX_FOLDERS {
        let Some(folder) = pending.pop() else { break };
        // A submodule's name can contain slashes, so any folder that is not a git folder leads to more of them.
        let parent_of_modules = if folder.join("HEAD").exists() {
            stores.extend(["objects", "lfs/objects"].map(|name| folder.join(name)).into_iter().filter(is_real));
            folder.join("modules")
        } else {
            folder
        };
        let entries = parent_of_modules.read_dir().into_iter().flatten().flatten();
        pending.extend(entries.map(|entry| entry.path()).filter(is_real));
    }
    stores
}
