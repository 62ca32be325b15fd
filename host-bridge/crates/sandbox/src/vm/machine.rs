//! Chooses between the kvm and the qemu machine.

use vmtool_settings::BaseSettings;
use vmtool_settings::config::Backend;
use vmtool_vmm::control::MachineKind;
use vmtool_vmm::{QEMU_PACKAGE, QEMU_PROGRAM};

/// Why the machine that the settings ask for cannot run.
#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error("the kvm machine cannot run: {0}; or use --backend qemu")]
    NoKvm(vmtool_vmm::KvmUnavailable),
    #[error(
        "the qemu machine cannot run: {QEMU_PROGRAM} is not on PATH; install QEMU (on Debian or Ubuntu: sudo apt-get install {QEMU_PACKAGE})"
    )]
    NoQemu,
    #[error(
        "no machine can run: {QEMU_PROGRAM} is not on PATH, and {0}; or install QEMU (on Debian or Ubuntu: sudo apt-get install {QEMU_PACKAGE})"
    )]
    Neither(vmtool_vmm::KvmUnavailable),
}

/// Returns the machine that the settings ask for. `auto` prefers kvm, and falls back to qemu. It blocks.
pub fn choose(settings: &BaseSettings) -> Result<MachineKind, MachineError> {
    let qemu = || settings.find_program(QEMU_PROGRAM).map(MachineKind::Qemu);
    let kvm = || vmtool_vmm::check_kvm().map(|()| MachineKind::Kvm);
    match settings.backend() {
        Backend::Kvm => kvm().map_err(MachineError::NoKvm),
        Backend::Qemu => qemu().ok_or(MachineError::NoQemu),
        Backend::Auto => kvm().or_else(|why_not| qemu().ok_or(MachineError::Neither(why_not))),
    }
}

/// Returns the machine's name, as `--backend` takes it.
pub fn name(machine: &MachineKind) -> &'static str {
    match machine {
        MachineKind::Kvm => "kvm",
        MachineKind::Qemu(_) => "qemu",
    }
}

/// Returns the number of vCPUs that a VM gets without `--cpus`.
pub fn default_cpus(machine: &MachineKind) -> u8 {
    let cores = std::thread::available_parallelism().map_or(1, |count| u8::try_from(count.get()).unwrap_or(u8::MAX));
    match machine {
        MachineKind::Kvm => cores.min(8),
        // Emulated processors spend much of their time keeping in step, and the devices need a core as well.
        MachineKind::Qemu(_) => (cores - 1).clamp(1, 2),
    }
}
