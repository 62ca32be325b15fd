//! The life of the VMM process. Its standard output is the guest's console.

mod pinned_folder;
mod shares;

use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::mpsc;

use crate::confine;
use crate::control::{DiskSpec, Files, Machine, ShareSpec, Spec};
use crate::kvm::KvmMachine;
use crate::qemu::Qemu;
use crate::virtio::fs::Fs;
use crate::virtio::vsock::Vsock;
pub(crate) use pinned_folder::PinnedFolder;
use shares::Shares;

/// What either machine is built from.
pub(crate) struct Parts {
    pub kernel: File,
    pub initrd: File,
    pub disks: Vec<(DiskSpec, File)>,
    pub file_systems: [Fs; 2],
    pub vsock: Vsock,
    pub frames: OwnedFd,
}

/// Starts the threads of which the first to return ends the VM.
#[derive(Clone)]
pub(crate) struct Ending(mpsc::Sender<io::Result<()>>);

impl Ending {
    /// The receiver gets the VM's outcome.
    pub fn new() -> (Self, mpsc::Receiver<io::Result<()>>) {
        let (sender, outcomes) = mpsc::channel();
        (Self(sender), outcomes)
    }

    /// Ends the VM from a thread that was started elsewhere.
    pub fn fail(&self, error: io::Error) {
        self.0.send(Err(error)).ok();
    }

    pub fn spawn(&self, name: &str, work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let sender = self.0.clone();
        std::thread::Builder::new().name(name.to_owned()).spawn(move || sender.send(work())).map(drop)
    }
}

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
    confine::close_inherited_descriptors()?;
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
    let (ending, ended) = Ending::new();
    let (mut qemu, kvm) = match &spec.machine {
        Machine::Qemu(program) => (Some(Qemu::start(program, &spec, parts)?), None),
        Machine::Kvm => (None, Some(KvmMachine::new(&spec, parts, &ending).map_err(io::Error::other)?)),
    };
    let journal = spec.journal.as_ref().map(|journal| ShareSpec {
        path: journal.folder.clone(),
        writable: true,
        ..ShareSpec::default()
    });
    let all_shares: Vec<_> = spec.root.shares.iter().chain(&spec.mounts.shares).chain(&journal).collect();
    confine::confine_vmm(&all_shares, qemu.as_ref().map(|qemu| &qemu.child))?;

    qemu.as_mut().map(|qemu| qemu.serve(&ending)).transpose()?;
    kvm.map(|machine| machine.run(&ending)).transpose()?;
    // A large workspace takes a while, during which the end of the bridge must still be noticed.
    let (mounts, to_retire) = (shares.mounts.clone(), shares.mounts.clone());
    std::thread::Builder::new().name("guard".to_owned()).spawn(move || mounts.server().prepare_guard())?;
    ending.spawn("control", move || {
        for line in lines {
            for part in shares.answer(serde_json::from_str(&line?)?).into_parts() {
                (&socket).write_all((serde_json::to_string(&part)? + "\n").as_bytes())?;
            }
        }
        Ok(())
    })?;

    let outcome = ended.recv().map_err(io::Error::other)?;
    if let Some(mut qemu) = qemu {
        qemu.child.kill().and_then(|()| qemu.child.wait())?;
    }
    to_retire.retire();
    outcome
}
