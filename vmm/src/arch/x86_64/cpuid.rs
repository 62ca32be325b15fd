//! Builds each vCPU's CPUID: the features that KVM supports, without those that a guest cannot use safely, and with the
//! guest's topology in place of the host's.
//!
//! The guest sees one package, with one single-threaded core for each vCPU.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm};

const LEAF_FEATURES: u32 = 0x1;
const LEAF_CACHE_PARAMETERS: u32 = 0x4;
const LEAF_STRUCTURED_FEATURES: u32 = 0x7;
const LEAF_PERFORMANCE_MONITORING: u32 = 0xa;
const LEAF_EXTENDED_TOPOLOGY: u32 = 0xb;
const LEAF_XSAVE: u32 = 0xd;
const LEAF_HYBRID_CORE_TYPE: u32 = 0x1a;
const LEAF_TILES: u32 = 0x1d;
const LEAF_TILE_MULTIPLIER: u32 = 0x1e;
const LEAF_EXTENDED_TOPOLOGY_V2: u32 = 0x1f;
const LEAF_KVM_FEATURES: u32 = 0x4000_0001;
const LEAF_EXTENDED_FEATURES: u32 = 0x8000_0001;
const LEAF_POWER_MANAGEMENT: u32 = 0x8000_0007;
const LEAF_SIZE_IDENTIFIERS: u32 = 0x8000_0008;
const LEAF_AMD_CACHE_PROPERTIES: u32 = 0x8000_001d;
const LEAF_AMD_EXTENDED_APIC_ID: u32 = 0x8000_001e;
const LEAF_AMD_PERFORMANCE_MONITORING: u32 = 0x8000_0022;
const LEAF_AMD_EXTENDED_TOPOLOGY: u32 = 0x8000_0026;
/// The leaves that describe nothing but the topology. They are dropped, and only leaf 0xB is rebuilt.
const TOPOLOGY_LEAVES: [u32; 3] = [LEAF_EXTENDED_TOPOLOGY, LEAF_EXTENDED_TOPOLOGY_V2, LEAF_AMD_EXTENDED_TOPOLOGY];

const FEATURES_ECX_VMX: u32 = 1 << 5;
/// Says that there is an MSR for the performance counters' capabilities.
const FEATURES_ECX_PDCM: u32 = 1 << 15;
const FEATURES_ECX_TSC_DEADLINE: u32 = 1 << 24;
const FEATURES_ECX_HYPERVISOR: u32 = 1 << 31;
/// Says that the count of logical processors in EBX is valid.
const FEATURES_EDX_HTT: u32 = 1 << 28;
const EXTENDED_FEATURES_ECX_SVM: u32 = 1 << 2;
const EXTENDED_FEATURES_ECX_PERFCTR_CORE: u32 = 1 << 23;
const STRUCTURED_0_ECX_WAITPKG: u32 = 1 << 5;
const STRUCTURED_0_ECX_CET_SS: u32 = 1 << 7;
const STRUCTURED_0_EDX_CET_IBT: u32 = 1 << 20;
const STRUCTURED_0_EDX_HYBRID: u32 = 1 << 15;
/// AMX-BF16, AMX-TILE and AMX-INT8.
const STRUCTURED_0_EDX_AMX: u32 = 1 << 22 | 1 << 24 | 1 << 25;
const STRUCTURED_1_EAX_AMX_FP16: u32 = 1 << 21;
const STRUCTURED_1_EDX_AMX_COMPLEX: u32 = 1 << 8;
// The numbers of AMX's two XSAVE components. Each is a bit in sub-leaf 0 of leaf 0xD, and has a sub-leaf of its own.
const XSAVE_TILECFG: u32 = 17;
const XSAVE_TILEDATA: u32 = 18;
/// The bits of CET's two XSAVE components, in sub-leaf 1 of leaf 0xD.
const XSAVE_1_ECX_CET: u32 = 1 << 11 | 1 << 12;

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
            hide_features(entry);
            self.patch(entry, apic_id);
        }
        Ok(cpuid)
    }

    /// Lists the words that say which features KVM supports. They are the same on every core of a host, unlike those that
    /// describe the topology and the caches.
    pub fn feature_words(&self) -> Vec<u32> {
        let words = |entry: &kvm_cpuid_entry2| match entry.function {
            LEAF_FEATURES | LEAF_EXTENDED_FEATURES | LEAF_XSAVE => vec![entry.eax, entry.ecx, entry.edx],
            LEAF_STRUCTURED_FEATURES => vec![entry.eax, entry.ebx, entry.ecx, entry.edx],
            LEAF_KVM_FEATURES | LEAF_SIZE_IDENTIFIERS => vec![entry.eax, entry.ebx],
            LEAF_POWER_MANAGEMENT => vec![entry.edx],
            _ => Vec::new(),
        };
        self.supported.as_slice().iter().flat_map(words).collect()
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

    /// Replaces the host's topology in `entry` with the guest's.
    fn patch(&self, entry: &mut kvm_cpuid_entry2, apic_id: u32) {
        match entry.function {
            LEAF_FEATURES => {
                // EBX holds the number of addressable ids in bits 23:16, and the initial APIC id in bits 31:24.
                entry.ebx = (entry.ebx & 0xffff) | self.vcpu_count.next_power_of_two() << 16 | apic_id << 24;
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

/// Clears the features in `entry` that the guest does not get.
///
/// - Nested virtualisation and the performance counters would only give it more to attack.
/// - AMX needs a permission that we do not ask for. Without it, Linux 5.17 to 6.3 offer TILECFG but not TILEDATA, and a
///   guest that enables just one of them faults.
/// - Control-flow enforcement (CET) has state that a snapshot does not hold.
/// - WAITPKG would let an idle vCPU keep its host core busy.
/// - A vCPU moves between the host's cores, so it has no fixed core type on a hybrid processor.
fn hide_features(entry: &mut kvm_cpuid_entry2) {
    match (entry.function, entry.index) {
        (LEAF_FEATURES, _) => entry.ecx &= !(FEATURES_ECX_VMX | FEATURES_ECX_PDCM),
        (LEAF_EXTENDED_FEATURES, _) => entry.ecx &= !(EXTENDED_FEATURES_ECX_SVM | EXTENDED_FEATURES_ECX_PERFCTR_CORE),
        (LEAF_STRUCTURED_FEATURES, 0) => {
            entry.ecx &= !(STRUCTURED_0_ECX_WAITPKG | STRUCTURED_0_ECX_CET_SS);
            entry.edx &= !(STRUCTURED_0_EDX_AMX | STRUCTURED_0_EDX_HYBRID | STRUCTURED_0_EDX_CET_IBT);
        }
        (LEAF_STRUCTURED_FEATURES, 1) => {
            entry.eax &= !STRUCTURED_1_EAX_AMX_FP16;
            entry.edx &= !STRUCTURED_1_EDX_AMX_COMPLEX;
        }
        (LEAF_XSAVE, 0) => entry.eax &= !(1 << XSAVE_TILECFG | 1 << XSAVE_TILEDATA),
        (LEAF_XSAVE, 1) => entry.ecx &= !XSAVE_1_ECX_CET,
        (LEAF_XSAVE, XSAVE_TILECFG | XSAVE_TILEDATA)
        | (LEAF_TILES | LEAF_TILE_MULTIPLIER | LEAF_HYBRID_CORE_TYPE, _)
        | (LEAF_PERFORMANCE_MONITORING | LEAF_AMD_PERFORMANCE_MONITORING, _) => {
            (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, 0, 0);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A leaf, a sub-leaf, and the values of EAX, EBX, ECX and EDX.
    type Row = (u32, u32, [u32; 4]);

    /// Returns the template for three vCPUs, on a host whose KVM supports `rows`.
    fn template(rows: &[Row]) -> CpuidTemplate {
        let entry = |&(function, index, [eax, ebx, ecx, edx]): &Row| kvm_cpuid_entry2 {
            function,
            index,
            eax,
            ebx,
            ecx,
            edx,
            ..Default::default()
        };
        let supported = CpuId::from_entries(&rows.iter().map(entry).collect::<Vec<_>>()).unwrap();
        CpuidTemplate { supported, has_tsc_deadline_timer: true, vcpu_count: 3 }
    }

    /// Returns a function that reads the CPUID of the last of those vCPUs.
    fn guest_of(rows: &[Row]) -> impl Fn(u32, u32) -> [u32; 4] + use<> {
        let cpuid = template(rows).for_vcpu(2).unwrap();
        move |function, index| {
            let entry = cpuid.as_slice().iter().find(|entry| (entry.function, entry.index) == (function, index));
            entry.map_or([0; 4], |entry| [entry.eax, entry.ebx, entry.ecx, entry.edx])
        }
    }

    #[test]
    fn a_processor_with_amx_shows_none_of_it_but_keeps_avx_512() {
        // TILECFG comes without TILEDATA, as on Linux 5.17 to 6.3.
        let guest = guest_of(&[
            (0x7, 0, [2, 0xf1bf_07ab, 0x1b41_5f6e, 0xafc1_4410]),
            (0x7, 1, [0x0020_1c30, 0, 0, 0x100]),
            (0xd, 0, [0x0002_02e7, 0xb00, 0xb00, 0]),
            (0xd, 7, [0x400, 0x680, 0, 0]),
            (0xd, 17, [0x40, 0xac0, 2, 0]),
            (0x1d, 1, [0x0400_2000, 0x0008_0040, 0x10, 0]),
            (0x1e, 0, [0, 0x4010, 0, 0]),
        ]);
        assert_eq!(guest(0x7, 0), [2, 0xf1bf_07ab, 0x1b41_5f4e, 0xac81_4410]);
        assert_eq!(guest(0x7, 1), [0x1c30, 0, 0, 0]);
        assert_eq!(guest(0xd, 0)[0], 0x2e7);
        assert_eq!(guest(0xd, 7), [0x400, 0x680, 0, 0]);
        assert_eq!([guest(0xd, 17), guest(0x1d, 1), guest(0x1e, 0)], [[0; 4]; 3]);
    }

    #[test]
    fn a_hybrid_processor_shows_equal_cores_and_no_performance_counters() {
        let guest = guest_of(&[
            (0x1, 0, [0x0009_0672, 0x1880_0800, 0x76fa_b223, 0x0f8b_fbff]),
            (0x4, 3, [0xfc1f_c163, 0x02c0_003f, 0x9fff, 4]),
            (0x7, 0, [2, 0x219c_07ab, 0x1840_07ac, 0xac00_c410]),
            (0xa, 0, [0x0730_0602, 0, 0, 0x8603]),
            (0x1a, 0, [0x4000_0001, 0, 0, 0]),
            (0x1f, 1, [7, 24, 0x201, 0x18]),
        ]);
        assert_eq!(guest(0x1, 0), [0x0009_0672, 0x0204_0800, 0xf7fa_3203, 0x1f8b_fbff]);
        assert_eq!(guest(0x4, 3)[0], 0x0800_8163);
        assert_eq!(guest(0x7, 0), [2, 0x219c_07ab, 0x1840_070c, 0xac00_4410]);
        assert_eq!([guest(0xa, 0), guest(0x1a, 0), guest(0x1f, 1)], [[0; 4]; 3]);
        assert_eq!(guest(0xb, 1), [2, 3, 0x201, 2]);
    }

    #[test]
    fn a_processor_with_cet_shows_none_of_it() {
        let guest = guest_of(&[(0x7, 0, [0, 0, 0x84, 0x0010_0010]), (0xd, 1, [0xf, 0, 0x1800, 0])]);
        assert_eq!([guest(0x7, 0), guest(0xd, 1)], [[0, 0, 0x4, 0x10], [0xf, 0, 0, 0]]);
    }

    #[test]
    fn the_feature_words_change_with_a_feature_but_not_with_the_core_that_is_asked() {
        let words = |apic_id: u32, cache, features| {
            let rows = [(0x1, 0, [1, apic_id << 24, 2, 3]), (0x4, 0, [cache; 4]), (0x7, 0, [0, features, 0, 0])];
            template(&rows).feature_words()
        };
        assert_eq!(words(0, 0x121, 0x20), words(16, 0x122, 0x20));
        assert_ne!(words(0, 0x121, 0x20), words(0, 0x121, 0));
    }

    #[test]
    fn an_amd_processor_shows_no_nested_virtualisation_and_no_performance_counters() {
        let guest = guest_of(&[(0x8000_0001, 0, [0, 0, 0x00c0_03f7, 0]), (0x8000_0022, 0, [1, 6, 0, 0])]);
        assert_eq!([guest(0x8000_0001, 0), guest(0x8000_0022, 0)], [[0, 0, 0x0040_03f3, 0], [0; 4]]);
    }
}
