//! The one place that opens `/dev/kvm`.

use std::path::Path;

use kvm_ioctls::{Cap, Kvm};

/// Why this host has no KVM that we will use.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    /// Software KVM is loaded.
    #[error(
        "this host's KVM is the software kind (kvm_pvm), which needs a patched guest kernel and can crash the host; use a host with hardware virtualisation"
    )]
    SoftwareKvm,
    /// The processor does not offer virtualisation.
    #[error(
        "the processor shows neither vmx nor svm; turn on virtualisation in the firmware, or nested virtualisation if this host is itself a VM"
    )]
    NoHardware,
    /// The driver is not loaded.
    #[error("/dev/kvm does not exist; load the kvm_intel or kvm_amd module, or pass the device into this container")]
    NoDevice,
    /// The user may not use it.
    #[error("you may not open /dev/kvm; run 'sudo usermod -aG kvm $USER' and log in again")]
    NoPermission,
    /// It failed in another way.
    #[error("/dev/kvm cannot be opened ({0}); stop any other hypervisor that holds it")]
    Failed(kvm_ioctls::Error),
    /// It lacks something that we need.
    #[error("this host's KVM lacks {0:?}; use a newer kernel")]
    Lacks(Cap),
}

/// Opens `/dev/kvm`, but only if hardware stands behind it.
pub fn open() -> Result<Kvm, Unavailable> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    judge(&read("/proc/cpuinfo"), &read("/proc/modules"), Path::new("/sys/module/kvm_pvm").exists())?;
    let kvm = Kvm::new().map_err(|error| match error.errno() {
        libc::ENOENT | libc::ENODEV => Unavailable::NoDevice,
        libc::EACCES | libc::EPERM => Unavailable::NoPermission,
        _ => Unavailable::Failed(error),
    })?;
    let needed = [Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd, Cap::UserMemory, Cap::ExtCpuid];
    needed
        .into_iter()
        .find(|needed| !kvm.check_extension(*needed))
        .map_or(Ok(kvm), |lacking| Err(Unavailable::Lacks(lacking)))
}

/// Whether the kvm machine can run here.
pub fn check() -> Result<(), Unavailable> {
    open().map(drop)
}

fn judge(cpuinfo: &str, modules: &str, pvm_in_sysfs: bool) -> Result<(), Unavailable> {
    if pvm_in_sysfs || modules.lines().any(|line| line.split(' ').next() == Some("kvm_pvm")) {
        return Err(Unavailable::SoftwareKvm);
    }
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    if flags.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm")) {
        Ok(())
    } else {
        Err(Unavailable::NoHardware)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hardware_without_software_kvm_passes() {
        assert!(judge("model name: x\nflags\t: fpu vmx sse\n", "kvm_intel 1 0\n", false).is_ok());
        assert!(judge("flags\t: svm\n", "", false).is_ok());
        assert!(matches!(judge("flags\t: fpu svm_lock\n", "", false), Err(Unavailable::NoHardware)));
        assert!(matches!(judge("", "", false), Err(Unavailable::NoHardware)));
        assert!(matches!(judge("flags\t: svm\n", "kvm 2 1\nkvm_pvm 1 0\n", false), Err(Unavailable::SoftwareKvm)));
        assert!(matches!(judge("flags\t: vmx\n", "", true), Err(Unavailable::SoftwareKvm)));
    }
}
