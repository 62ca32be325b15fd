//! Builds each vCPU's CPUID: the features that KVM supports, with the guest's topology in place of the host's.
//!
//! The guest sees one package, with one single-threaded core for each vCPU.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm};

const LEAF_FEATURES: u32 = 0x1;
const LEAF_CACHE_PARAMETERS: u32 = 0x4;
const LEAF_EXTENDED_TOPOLOGY: u32 = 0xb;
const LEAF_EXTENDED_TOPOLOGY_V2: u32 = 0x1f;
const LEAF_EXTENDED_FEATURES: u32 = 0x8000_0001;
const LEAF_SIZE_IDENTIFIERS: u32 = 0x8000_0008;
const LEAF_AMD_CACHE_PROPERTIES: u32 = 0x8000_001d;
const LEAF_AMD_EXTENDED_APIC_ID: u32 = 0x8000_001e;
const LEAF_AMD_EXTENDED_TOPOLOGY: u32 = 0x8000_0026;
/// The leaves that describe nothing but the topology. They are dropped, and only leaf 0xB is rebuilt.
const TOPOLOGY_LEAVES: [u32; 3] = [LEAF_EXTENDED_TOPOLOGY, LEAF_EXTENDED_TOPOLOGY_V2, LEAF_AMD_EXTENDED_TOPOLOGY];

const FEATURES_ECX_VMX: u32 = 1 << 5;
const FEATURES_ECX_TSC_DEADLINE: u32 = 1 << 24;
const FEATURES_ECX_HYPERVISOR: u32 = 1 << 31;
/// Says that the count of logical processors in EBX is valid.
const FEATURES_EDX_HTT: u32 = 1 << 28;
const EXTENDED_FEATURES_ECX_SVM: u32 = 1 << 2;

// The level types of leaf 0xB.
const LEVEL_TYPE_INVALID: u32 = 0;
const LEVEL_TYPE_SMT: u32 = 1;
const LEVEL_TYPE_CORE: u32 = 2;

/// What the CPUID of every vCPU in a VM is made from.
pub struct CpuidTemplate {
    supported: CpuId,
    has_tsc_deadline_timer: bool,
    vcpu_count: u32,
}

impl CpuidTemplate {
    pub fn new(kvm: &Kvm, vcpu_count: u8) -> Result<Self, kvm_ioctls::Error> {
        Ok(Self {
            supported: kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?,
            has_tsc_deadline_timer: kvm.check_extension(Cap::TscDeadlineTimer),
            vcpu_count: vcpu_count.into(),
        })
    }

    /// Builds the CPUID of the vCPU with this APIC id.
    pub fn for_vcpu(&self, apic_id: u32) -> Result<CpuId, kvm_ioctls::Error> {
        let mut cpuid = self.supported.clone();
        cpuid.retain(|entry| !TOPOLOGY_LEAVES.contains(&entry.function));
        for entry in self.extended_topology(apic_id) {
            cpuid.push(entry).map_err(|_| kvm_ioctls::Error::new(libc::E2BIG))?;
        }
        for entry in cpuid.as_mut_slice() {
            self.patch(entry, apic_id);
        }
        Ok(cpuid)
    }

    /// Returns how many bits of an APIC id number the cores.
    fn core_id_bits(&self) -> u32 {
        self.vcpu_count.next_power_of_two().trailing_zeros()
    }

    /// Builds the sub-leaves of leaf 0xB: the thread level, the core level, and the one that ends the list.
    fn extended_topology(&self, apic_id: u32) -> [kvm_cpuid_entry2; 3] {
        let level = |index: u32, level_type: u32, apic_id_shift, processor_count| kvm_cpuid_entry2 {
            function: LEAF_EXTENDED_TOPOLOGY,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: apic_id_shift,
            ebx: processor_count,
            ecx: level_type << 8 | index,
            edx: apic_id,
            ..Default::default()
        };
        [
            level(0, LEVEL_TYPE_SMT, 0, 1),
            level(1, LEVEL_TYPE_CORE, self.core_id_bits(), self.vcpu_count),
            level(2, LEVEL_TYPE_INVALID, 0, 0),
        ]
    }

    /// Replaces the host's topology in `entry` with the guest's. Also hides nested virtualisation, which would only
    /// give the guest more to attack.
    fn patch(&self, entry: &mut kvm_cpuid_entry2, apic_id: u32) {
        match entry.function {
            LEAF_FEATURES => {
                // EBX holds the number of addressable ids in bits 23:16, and the initial APIC id in bits 31:24.
                entry.ebx = (entry.ebx & 0xffff) | self.vcpu_count.next_power_of_two() << 16 | apic_id << 24;
                entry.ecx &= !FEATURES_ECX_VMX;
                entry.ecx |= FEATURES_ECX_HYPERVISOR;
                if self.has_tsc_deadline_timer {
                    entry.ecx |= FEATURES_ECX_TSC_DEADLINE;
                }
                entry.edx |= FEATURES_EDX_HTT;
            }
            // A zero EAX ends the list of caches.
            LEAF_CACHE_PARAMETERS | LEAF_AMD_CACHE_PROPERTIES if entry.eax != 0 => {
                // All cores share the L3 cache, and each has its own L1 and L2.
                let cache_level = (entry.eax >> 5) & 0b111;
                let other_sharers = if cache_level >= 3 { self.vcpu_count - 1 } else { 0 };
                // Only Intel's leaf has a field for the number of cores.
                let other_cores = if entry.function == LEAF_CACHE_PARAMETERS { self.vcpu_count - 1 } else { 0 };
                entry.eax = (entry.eax & 0x3fff) | other_sharers << 14 | other_cores << 26;
            }
            LEAF_EXTENDED_FEATURES => entry.ecx &= !EXTENDED_FEATURES_ECX_SVM,
            // ECX holds the width of the APIC id in bits 15:12, and the number of threads less one in bits 7:0.
            LEAF_SIZE_IDENTIFIERS => entry.ecx = self.core_id_bits() << 12 | (self.vcpu_count - 1),
            LEAF_AMD_EXTENDED_APIC_ID => {
                // These are the extended APIC id, the core id and the node id.
                entry.eax = apic_id;
                entry.ebx = apic_id;
                entry.ecx = 0;
            }
            _ => {}
        }
    }
}
