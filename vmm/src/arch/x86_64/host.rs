//! What the kvm machine needs from an x86-64 host.

use kvm_ioctls::Cap;

/// The flags in `/proc/cpuinfo` for Intel VT-x and AMD-V.
pub const VIRTUALISATION_FLAGS: [&str; 2] = ["vmx", "svm"];
/// The kernel modules that provide KVM on hardware virtualisation.
pub const HARDWARE_KVM_MODULES: [&str; 2] = ["kvm_intel", "kvm_amd"];
/// The kernel module that provides KVM in software. It needs a patched guest kernel, and a stock one can
/// crash the host.
pub const SOFTWARE_KVM_MODULE: &str = "kvm_pvm";
/// The KVM capabilities that the kvm machine uses.
pub const REQUIRED_KVM_CAPABILITIES: [Cap; 5] =
    [Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd, Cap::UserMemory, Cap::ExtCpuid];

/// Whether `cpuinfo`, the text of `/proc/cpuinfo`, shows one of the [`VIRTUALISATION_FLAGS`].
pub fn has_hardware_virtualisation(cpuinfo: &str) -> bool {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    flags.split_whitespace().any(|flag| VIRTUALISATION_FLAGS.contains(&flag))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_vendors_flag_shows_hardware_virtualisation() {
        assert!(has_hardware_virtualisation("model name: x\nflags\t: fpu vmx sse\n"));
        assert!(has_hardware_virtualisation("flags\t: svm\n"));
    }

    #[test]
    fn a_flag_with_a_similar_name_does_not_count() {
        assert!(!has_hardware_virtualisation("flags\t: fpu svm_lock\n"));
    }
}
