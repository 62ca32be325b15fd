//! What the kvm machine needs from an x86-64 host.

use kvm_ioctls::Cap;
use serde::{Deserialize, Serialize};

/// The flags in `/proc/cpuinfo` for Intel VT-x and AMD-V.
pub const VIRTUALISATION_FLAGS: [&str; 2] = ["vmx", "svm"];
/// The kernel modules that provide KVM on hardware virtualisation.
pub const HARDWARE_KVM_MODULES: [&str; 2] = ["kvm_intel", "kvm_amd"];
/// The kernel module that provides KVM in software. It needs a patched guest kernel, and a stock one can
/// crash the host.
pub const SOFTWARE_KVM_MODULE: &str = "kvm_pvm";
/// The KVM capabilities that the kvm machine uses.
pub const REQUIRED_KVM_CAPABILITIES: [Cap; 6] =
    [Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd, Cap::UserMemory, Cap::ReadonlyMem, Cap::ExtCpuid];

/// What a guest has learnt about its host during the boot, and relies on from then on.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostTraits {
    /// The CPUID words that list the guest's features. It is empty if they do not depend on the host.
    pub features: Vec<u32>,
    /// The rate of the time-stamp counter (TSC).
    pub tsc_khz: u32,
}

/// Returns the family, model and stepping of the host's processor, as CPUID encodes them.
pub fn host_processor_model() -> u32 {
    std::arch::x86_64::__cpuid(1).eax
}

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
