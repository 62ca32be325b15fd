//! Chooses between the kvm and the qemu machine.

use vmtool_vmm::control::Machine;
use vmtool_vmm::kvm;

use crate::config::Backend;
use crate::settings::Settings;

const QEMU: &str = "qemu-system-x86_64";
const INSTALL_QEMU: &str = "install QEMU (on Debian or Ubuntu: sudo apt-get install qemu-system-x86)";

#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error("the kvm machine cannot run: {0}; or use --backend qemu")]
    NoKvm(kvm::Unavailable),
    #[error("the qemu machine cannot run: {QEMU} is not on PATH; {INSTALL_QEMU}")]
    NoQemu,
    #[error("no machine can run: {QEMU} is not on PATH, and {0}; or {INSTALL_QEMU}")]
    Neither(kvm::Unavailable),
}

pub fn choose(settings: &Settings) -> Result<Machine, MachineError> {
    let qemu = || settings.find_program(QEMU).map(Machine::Qemu);
    let kvm = || kvm::check().map(|()| Machine::Kvm);
    match settings.backend {
        Backend::Kvm => kvm().map_err(MachineError::NoKvm),
        Backend::Qemu => qemu().ok_or(MachineError::NoQemu),
        Backend::Auto => kvm().or_else(|why_not| qemu().ok_or(MachineError::Neither(why_not))),
    }
}

pub fn name(machine: &Machine) -> &'static str {
    match machine {
        Machine::Kvm => "kvm",
        Machine::Qemu(_) => "qemu",
    }
}

pub fn default_cpus(machine: &Machine) -> u8 {
    let cores = std::thread::available_parallelism().map_or(1, |count| u8::try_from(count.get()).unwrap_or(u8::MAX));
    match machine {
        Machine::Kvm => cores.min(8),
        // Emulated processors spend much of their time keeping in step, and the devices need a core as well.
        Machine::Qemu(_) => (cores - 1).clamp(1, 2),
    }
}
