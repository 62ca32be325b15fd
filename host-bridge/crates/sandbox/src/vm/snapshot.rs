//! Names the snapshot that a VM can start from, and has a helper process make it.
//!
//! The helper boots a guest of its own, which never gets a device, a share or a secret. It is detached from the session,
//! so that even a command that ends at once leaves a snapshot for the next.

use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use serde::{Deserialize, Serialize};
use vmtool_base::{helper, text};
use vmtool_protocol::setup::{SNAPSHOT_READY_LINE, Startup};
use vmtool_settings::BaseSettings;
use vmtool_store::kernel::Kernel;
use vmtool_store::snapshot::{SnapshotEntry, SnapshotStore};
use vmtool_trace::OrTrace;
use vmtool_vmm::control::{KernelFiles, MachineKind, MachineSpec};

use super::initrd;

/// The niceness of a helper that runs in the background.
const BACKGROUND_NICENESS: i32 = 10;

/// All that it takes to make one snapshot.
#[derive(Clone, Serialize, Deserialize)]
pub struct SnapshotRecipe {
    pub entry: SnapshotEntry,
    machine: MachineSpec,
    kernel: Kernel,
    /// The kernel's folder, which is not serialised with it.
    kernel_folder: PathBuf,
}

/// What a helper process does.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Mode {
    /// It makes the snapshot, and prints why if it cannot.
    Foreground,
    /// It starts another helper in the background and exits, so that the other is no child of the session.
    Detach,
    /// It makes the snapshot, unless another helper is at work.
    Background,
}

impl SnapshotRecipe {
    /// Returns the recipe for VMs with this machine and kernel, or `None` if snapshots are turned off.
    pub fn new(settings: &BaseSettings, machine: &MachineSpec, kernel: &Kernel) -> Option<Self> {
        if !settings.uses_snapshots() {
            return None;
        }
        let entry = SnapshotStore::of(settings.user()).entry(&key(machine, kernel).ok_or_trace("name the snapshot")?);
        Some(Self { entry, machine: machine.clone(), kernel: kernel.clone(), kernel_folder: kernel.folder.clone() })
    }

    /// Makes the snapshot unless it exists, even if earlier attempts have failed. It blocks.
    pub fn make(&self) -> io::Result<()> {
        let output = self.helper(Mode::Foreground)?.stderr(Stdio::piped()).output()?;
        if output.status.success() {
            return Ok(());
        }
        Err(io::Error::other(text::excerpt(&String::from_utf8_lossy(&output.stderr))))
    }

    /// Has the snapshot made in the background, unless it has failed too often. It blocks only to start the helper.
    pub fn make_in_background(&self) {
        if !self.entry.is_given_up() {
            self.helper(Mode::Detach).and_then(|mut helper| helper.status()).ok_or_trace("start making a snapshot");
        }
    }

    fn helper(&self, mode: Mode) -> io::Result<Command> {
        let mut command = helper::self_command(helper::SNAPSHOT_ROLE);
        command.arg(serde_json::to_string(&(self, mode))?).env_clear();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(command)
    }

    /// Does the helper's work.
    fn run(&self, mode: Mode) -> io::Result<()> {
        vmtool_confine::close_inherited_descriptors()?;
        if mode == Mode::Detach {
            rustix::process::setsid()?;
            rustix::process::nice(BACKGROUND_NICENESS).ok_or_trace("lower the priority");
            // Most desktop kernels share the processors out by session, and a niceness then counts only within one.
            let niceness = BACKGROUND_NICENESS.to_string();
            std::fs::write("/proc/self/autogroup", niceness).ok_or_trace("lower the session's priority");
            return self.helper(Mode::Background)?.spawn().map(drop);
        }
        let Some(writer) = self.entry.lock(mode == Mode::Foreground)? else { return Ok(()) };
        if self.entry.exists() {
            return Ok(());
        }
        let outcome = writer.create(|output| {
            vmtool_vmm::make_snapshot(&self.machine, self.kernel_files()?, SNAPSHOT_READY_LINE, output)
        });
        outcome.inspect_err(|error| self.entry.record_failure(&text::describe(error)))
    }

    fn kernel_files(&self) -> io::Result<KernelFiles> {
        let mut kernel = self.kernel.clone();
        kernel.folder.clone_from(&self.kernel_folder);
        let balloon_modules = kernel.balloon_modules.clone();
        let startup = Startup { modules: kernel.all_boot_modules(), balloon_modules, is_for_snapshot: true };
        initrd::kernel_files(&kernel, &startup, &self.machine.kind)
    }
}

/// Describes all that a snapshot depends on. The build decides the agent, the kernel's command line and the file's format.
/// The VMM compares the processor's features and the rate of its time-stamp counter, which only it can find out.
fn key(machine: &MachineSpec, kernel: &Kernel) -> io::Result<String> {
    let stamp = |path: &Path| path.metadata().map(|stat| (stat.len(), stat.mtime(), stat.mtime_nsec()));
    // On some systems every installed program has the same modification time, but a path of its own.
    let build = (std::env::current_exe()?, stamp("/proc/self/exe".as_ref())?);
    let qemu = match &machine.kind {
        MachineKind::Qemu(program) => Some((program.canonicalize()?, stamp(program)?)),
        MachineKind::Kvm => None,
    };
    let host = rustix::system::uname();
    let host = (host.release(), host.version(), vmtool_vmm::host_processor_model());
    Ok(format!("{:?}", (build, qemu, host, kernel.fingerprint(), machine.cpus, machine.memory_mib)))
}

/// Runs the helper process. `request` is the argument that [`SnapshotRecipe`] has given it.
pub fn helper_main(request: &OsStr) -> ExitCode {
    let request = serde_json::from_slice(request.as_encoded_bytes()).map_err(io::Error::from);
    match request.and_then(|(recipe, mode): (SnapshotRecipe, _)| recipe.run(mode)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}", text::describe(&error));
            ExitCode::FAILURE
        }
    }
}
