//! Chooses between the kvm and the qemu machine.

use std::path::PathBuf;

use vmtool_settings::BaseSettings;
use vmtool_settings::config::Backend;
use vmtool_vmm::control::MachineKind;
use vmtool_vmm::{KvmUnavailable, QEMU_PACKAGE, QEMU_PROGRAM};

/// Why the machine that the settings ask for cannot run.
#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error("the kvm machine cannot run: {0}; or use --backend qemu")]
    NoKvm(KvmUnavailable),
    #[error(
        "the qemu machine cannot run: {QEMU_PROGRAM} is not on PATH; install QEMU (on Debian or Ubuntu: sudo apt-get install {QEMU_PACKAGE})"
    )]
    NoQemu,
    #[error(
        "no machine can run: {QEMU_PROGRAM} is not on PATH, and {0}; or install QEMU (on Debian or Ubuntu: sudo apt-get install {QEMU_PACKAGE})"
    )]
    Neither(KvmUnavailable),
}

/// Returns the machine that the settings ask for. `auto` prefers kvm, and falls back to qemu. It blocks.
///
/// `notify` is told if a host that has KVM cannot use it at the moment.
pub fn choose(settings: &BaseSettings, notify: &dyn Fn(&str)) -> Result<MachineKind, MachineError> {
    decide(settings.backend(), vmtool_vmm::check_kvm, || settings.find_program(QEMU_PROGRAM), notify)
}

fn decide(
    backend: Backend,
    check_kvm: impl Fn() -> Result<(), KvmUnavailable>,
    find_qemu: impl Fn() -> Option<PathBuf>,
    notify: &dyn Fn(&str),
) -> Result<MachineKind, MachineError> {
    let qemu = || find_qemu().map(MachineKind::Qemu);
    let kvm = || check_kvm().map(|()| MachineKind::Kvm);
    match backend {
        Backend::Kvm => kvm().map_err(MachineError::NoKvm),
        Backend::Qemu => qemu().ok_or(MachineError::NoQemu),
        Backend::Auto => kvm().or_else(|why_not| {
            let Some(qemu) = qemu() else { return Err(MachineError::Neither(why_not)) };
            if matches!(why_not, KvmUnavailable::Refused(_)) {
                notify(&format!("using the much slower qemu machine, because {why_not}"));
            }
            Ok(qemu)
        }),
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

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::io;

    use super::*;

    #[test]
    fn auto_takes_qemu_with_a_notice_while_another_hypervisor_holds_the_processor() {
        let busy = || Err(KvmUnavailable::Refused(io::Error::from(rustix::io::Errno::BUSY).into()));
        let notices = RefCell::new(String::new());
        let chosen = |backend| decide(backend, busy, || Some("qemu".into()), &|text| *notices.borrow_mut() += text);
        assert!(chosen(Backend::Kvm).unwrap_err().to_string().contains("other hypervisor"));
        assert_eq!(name(&chosen(Backend::Auto).unwrap()), "qemu");
        assert!(notices.borrow().contains("other hypervisor"));
    }
}
