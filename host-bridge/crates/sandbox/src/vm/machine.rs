//! Chooses between the kvm and the qemu machine.

use std::path::PathBuf;

use vmtool_settings::config::Backend;
use vmtool_settings::{BaseSettings, VmSize};
use vmtool_vmm::control::{MachineKind, MachineSpec};
use vmtool_vmm::{KvmUnavailable, QEMU_PACKAGE, QEMU_PROGRAM};

/// Why the machine that the settings ask for cannot run.
#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error("the kvm machine cannot run: {0}; or use --backend qemu")]
    NoKvm(KvmUnavailable),
    #[error(
        "the pod cannot use /dev/kvm; check that `kvm-resource` in [kubernetes] names a device plugin that lets the pod's user open it, or ask for the much slower emulation with --backend qemu. On an ordinary machine the cause would be: {0}"
    )]
    NoKvmInPod(KvmUnavailable),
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
    match decide(settings.backend(), vmtool_vmm::check_kvm, || settings.find_program(QEMU_PROGRAM), notify) {
        Err(MachineError::NoKvm(why)) if settings.user().pod_name().is_some() => Err(MachineError::NoKvmInPod(why)),
        chosen => chosen,
    }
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

/// Describes the machine of a VM with these settings.
pub fn spec(settings: &BaseSettings, kind: MachineKind) -> std::io::Result<MachineSpec> {
    let size = size(settings, &kind);
    let memory_mib = u32::try_from(size.memory.bytes() >> 20).map_err(std::io::Error::other)?;
    Ok(MachineSpec { cpus: size.cpus, memory_mib, kind })
}

/// Returns the machine's name, as `--backend` takes it.
pub fn name(machine: &MachineKind) -> &'static str {
    match machine {
        MachineKind::Kvm => "kvm",
        MachineKind::Qemu(_) => "qemu",
    }
}

/// Returns the processors and the memory that a VM gets on `machine`.
pub fn size(settings: &BaseSettings, machine: &MachineKind) -> VmSize {
    settings.vm_size(matches!(machine, MachineKind::Qemu(_)))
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
