//! Decides whether this host's KVM is safe to use. This is the only place that opens `/dev/kvm`.

use std::path::Path;

use kvm_ioctls::{Cap, Kvm};

use super::retries::retry_if_interrupted;
use crate::arch::{self, HARDWARE_KVM_MODULES, SOFTWARE_KVM_MODULE, VIRTUALISATION_FLAGS};

/// Why the kvm machine cannot run on this host.
#[derive(Debug, thiserror::Error)]
pub enum KvmUnavailable {
    /// Software KVM is loaded.
    #[error(
        "this host's KVM is the software kind ({SOFTWARE_KVM_MODULE}), which needs a patched guest kernel and can crash the host; use a host with hardware virtualisation"
    )]
    SoftwareKvm,
    /// The processor does not offer virtualisation.
    #[error(
        "the processor shows neither {}; turn on virtualisation in the firmware, or nested virtualisation if this host is itself a VM",
        VIRTUALISATION_FLAGS.join(" nor ")
    )]
    NoHardware,
    /// The driver is not loaded.
    #[error(
        "/dev/kvm does not exist; load the {} module, or pass the device into this container",
        HARDWARE_KVM_MODULES.join(" or ")
    )]
    NoDevice,
    /// The user may not open the device.
    #[error("you may not open /dev/kvm; run 'sudo usermod -aG kvm $USER' and log in again")]
    NoPermission,
    /// Opening the device failed for another reason.
    #[error("/dev/kvm cannot be opened ({0}); stop any other hypervisor that holds it")]
    OpenFailed(kvm_ioctls::Error),
    /// The device opens, but gives no VM.
    #[error("KVM cannot create a VM ({0}); stop any other hypervisor, such as VirtualBox or VMware")]
    Refused(kvm_ioctls::Error),
    /// KVM lacks a capability that the machine needs.
    #[error("this host's KVM lacks {0:?}; use a newer kernel")]
    MissingCapability(Cap),
}

/// Opens `/dev/kvm`, but only after checking that it is backed by hardware virtualisation.
pub fn open_kvm() -> Result<Kvm, KvmUnavailable> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    require_hardware_kvm(&HostFacts {
        has_hardware_virtualisation: arch::has_hardware_virtualisation(&read("/proc/cpuinfo")),
        proc_modules: &read("/proc/modules"),
        has_software_kvm_in_sysfs: Path::new("/sys/module").join(SOFTWARE_KVM_MODULE).exists(),
    })?;
    let kvm = Kvm::new().map_err(|error| match error.errno() {
        libc::ENOENT | libc::ENODEV => KvmUnavailable::NoDevice,
        libc::EACCES | libc::EPERM => KvmUnavailable::NoPermission,
        _ => KvmUnavailable::OpenFailed(error),
    })?;
    for capability in arch::REQUIRED_KVM_CAPABILITIES {
        if !kvm.check_extension(capability) {
            return Err(KvmUnavailable::MissingCapability(capability));
        }
    }
    Ok(kvm)
}

/// Checks whether the kvm machine can run on this host.
///
/// It creates an empty VM, since KVM finds out only then that another hypervisor holds the processor.
pub fn check_kvm() -> Result<(), KvmUnavailable> {
    let kvm = open_kvm()?;
    retry_if_interrupted(|| kvm.create_vm()).map(drop).map_err(KvmUnavailable::Refused)
}

/// What can be learnt about the host's KVM without opening it.
struct HostFacts<'a> {
    has_hardware_virtualisation: bool,
    /// The text of `/proc/modules`.
    proc_modules: &'a str,
    /// Whether `/sys/module` lists software KVM. Unlike `/proc/modules`, it also lists built-in modules.
    has_software_kvm_in_sysfs: bool,
}

fn require_hardware_kvm(host: &HostFacts<'_>) -> Result<(), KvmUnavailable> {
    let is_software_kvm = |line: &str| line.split(' ').next() == Some(SOFTWARE_KVM_MODULE);
    if host.has_software_kvm_in_sysfs || host.proc_modules.lines().any(is_software_kvm) {
        return Err(KvmUnavailable::SoftwareKvm);
    }
    if !host.has_hardware_virtualisation {
        return Err(KvmUnavailable::NoHardware);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const USABLE: HostFacts<'_> =
        HostFacts { has_hardware_virtualisation: true, proc_modules: "", has_software_kvm_in_sysfs: false };

    #[test]
    fn hardware_virtualisation_is_accepted_with_or_without_a_module() {
        assert!(require_hardware_kvm(&HostFacts { proc_modules: "kvm_intel 1 0\n", ..USABLE }).is_ok());
        assert!(require_hardware_kvm(&USABLE).is_ok());
    }

    #[test]
    fn a_host_whose_cpuinfo_is_unreadable_is_refused() {
        let host = HostFacts { has_hardware_virtualisation: arch::has_hardware_virtualisation(""), ..USABLE };
        assert!(matches!(require_hardware_kvm(&host), Err(KvmUnavailable::NoHardware)));
    }

    #[test]
    fn software_kvm_in_proc_modules_is_refused() {
        let host = HostFacts { proc_modules: "kvm 2 1\nkvm_pvm 1 0\n", ..USABLE };
        assert!(matches!(require_hardware_kvm(&host), Err(KvmUnavailable::SoftwareKvm)));
    }

    #[test]
    fn software_kvm_in_sysfs_is_refused() {
        let host = HostFacts { has_software_kvm_in_sysfs: true, ..USABLE };
        assert!(matches!(require_hardware_kvm(&host), Err(KvmUnavailable::SoftwareKvm)));
    }
}
