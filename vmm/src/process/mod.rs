//! The life of the VMM process. Its standard output is the guest's console.

mod shares;

use std::error::Error;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;

use vmtool_confine::Grant;

use crate::control::{Files, Spec};
use crate::machine::{self, Parts};
use crate::supervisor::Supervisor;
use crate::virtio::vsock::Vsock;
use shares::Shares;

/// Runs a VM until the guest powers off or the bridge goes away.
pub fn main() -> ExitCode {
    // A VM with one dead device would hang its calls for ever.
    std::panic::set_hook(Box::new(|panic| {
        writeln!(io::stderr(), "{panic}").ok();
        std::process::abort();
    }));
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    writeln!(io::stderr(), "{}", causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")).ok();
    ExitCode::FAILURE
}

fn run() -> io::Result<()> {
    vmtool_confine::close_inherited_descriptors()?;
    // Signals are the bridge's to handle, since it flushes the guest's disk first. That holds for those of a terminal, and
    // for those that a service manager sends to every process. QEMU inherits the mask.
    rustix::process::setsid()?;
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // It fails only if the signal is blocked already.
        vmm_sys_util::signal::block_signal(signal).ok();
    }
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Files { kernel, initrd, disks, stream_offers, frames } = Files::receive(&socket)?;
    let mut lines = BufReader::new(socket.try_clone()?).lines();
    let spec: Spec = serde_json::from_str(&lines.next().ok_or(io::ErrorKind::UnexpectedEof)??)?;

    let shares = Shares::open(&spec)?;
    let file_systems = [shares.root.clone(), shares.mounts.clone()];
    let disks = spec.disks.iter().cloned().zip(disks).collect();
    let parts = Parts { kernel, initrd, disks, file_systems, vsock: Vsock::new(stream_offers)?, frames };
    let (supervisor, ended) = Supervisor::new();
    let mut machine = machine::create(&spec, parts, &supervisor)?;
    vmtool_confine::confine_vmm(&grants(&spec), machine.helper_process())?;

    machine.run(&supervisor)?;
    // A large workspace takes a while, during which the end of the bridge must still be noticed.
    let (mounts, to_retire) = (shares.mounts.clone(), shares.mounts.clone());
    std::thread::Builder::new().name("guard".to_owned()).spawn(move || mounts.server().prepare_guard())?;
    supervisor.spawn("control", move || {
        for line in lines {
            for reply in shares.answer(serde_json::from_str(&line?)?)? {
                (&socket).write_all((reply + "\n").as_bytes())?;
            }
        }
        Ok(())
    })?;

    let outcome = ended.recv().map_err(io::Error::other)?;
    machine.stop()?;
    to_retire.retire();
    outcome
}

/// The host paths that this process may open: its shares, and the steps of their journal.
fn grants(spec: &Spec) -> Vec<Grant<&Path>> {
    let mut grants = Vec::new();
    for share in spec.root.shares.iter().chain(&spec.mounts.shares) {
        // A Landlock rule sticks to an inode, and the host may replace a part of a share. So only `/` is narrowed to its
        // parts, where such a change restarts the VM anyway.
        let parts: Vec<_> = match share.path.parent() {
            Some(_) => vec![&share.path],
            None => {
                share.shown.iter().chain(&share.shown_if_world_readable).filter(|part| !part.is_symlink()).collect()
            }
        };
        grants.extend(parts.into_iter().map(|part| Grant { target: part.as_path(), is_writable: share.writable }));
    }
    grants.extend(spec.journal.iter().map(|journal| Grant { target: journal.folder.as_path(), is_writable: true }));
    grants
}
