//! Creates the processors: one package of single-threaded cores, the first ready to enter a 64-bit kernel.

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};

use super::layout;

/// Flat code at selector 0x10 and flat data at 0x18, as the boot protocol asks.
pub const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

pub fn create_processors(kvm: &Kvm, vm: &VmFd, count: u8, entry: u64) -> Result<Vec<VcpuFd>, kvm_ioctls::Error> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let has_deadline_timer = kvm.check_extension(Cap::TscDeadlineTimer);
    let too_many = |_| kvm_ioctls::Error::new(libc::E2BIG);
    let create = |id: u8| {
        let processor = vm.create_vcpu(id.into())?;
        let mut cpuid = supported.clone();
        cpuid.retain(|leaf| !TOPOLOGY_LEAVES.contains(&leaf.function));
        for leaf in topology(id.into(), count.into()) {
            cpuid.push(leaf).map_err(too_many)?;
        }
        cpuid.as_mut_slice().iter_mut().for_each(|leaf| adjust(leaf, id.into(), count.into(), has_deadline_timer));
        processor.set_cpuid2(&cpuid)?;
        processor.set_msrs(&Msrs::from_entries(&firmware_settings()).map_err(too_many)?)?;
        if id == 0 {
            enter_long_mode(&processor, entry)?;
        }
        Ok(processor)
    };
    (0..count).map(create).collect()
}

const TOPOLOGY_LEAVES: [u32; 3] = [0xb, 0x1f, 0x8000_0026];

fn core_bits(count: u32) -> u32 {
    count.next_power_of_two().trailing_zeros()
}

fn topology(id: u32, count: u32) -> impl Iterator<Item = kvm_cpuid_entry2> {
    // Per level: the bits of the APIC id that it uses, its processors, and its type (thread, core, end).
    let levels = [(0, 1, 1), (core_bits(count), count, 2), (0, 0, 0)];
    (0..).zip(levels).map(move |(index, (eax, ebx, kind))| kvm_cpuid_entry2 {
        function: 0xb,
        index,
        flags: kvm_bindings::KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        eax,
        ebx,
        ecx: kind << 8 | index,
        edx: id,
        ..Default::default()
    })
}

/// Replaces what KVM reports of the host's own topology.
fn adjust(leaf: &mut kvm_cpuid_entry2, id: u32, count: u32, has_deadline_timer: bool) {
    const HYPERVISOR: u32 = 1 << 31;
    const SEVERAL_CORES: u32 = 1 << 28;
    const VMX: u32 = 1 << 5;
    const SVM: u32 = 1 << 2;
    match leaf.function {
        1 => {
            leaf.ebx = leaf.ebx & 0xffff | count.next_power_of_two() << 16 | id << 24;
            // Nested virtualisation would only widen what the guest can attack.
            leaf.ecx = leaf.ecx & !VMX | HYPERVISOR | u32::from(has_deadline_timer) << 24;
            leaf.edx |= SEVERAL_CORES;
        }
        // Caches: the third level is shared, the others are each core's own.
        4 | 0x8000_001d if leaf.eax != 0 => {
            let sharers = if leaf.eax >> 5 & 7 >= 3 { count - 1 } else { 0 };
            let cores = if leaf.function == 4 { count - 1 } else { 0 };
            leaf.eax = leaf.eax & 0x3fff | sharers << 14 | cores << 26;
        }
        0x8000_0001 => leaf.ecx &= !SVM,
        0x8000_0008 => leaf.ecx = core_bits(count) << 12 | (count - 1),
        0x8000_001e => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
        _ => {}
    }
}

/// What firmware would have set: memory cached by default, and fast string instructions.
fn firmware_settings() -> [kvm_msr_entry; 2] {
    const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
    const ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;
    const MISC_ENABLE: u32 = 0x1a0;
    [(MTRR_DEFAULT_TYPE, ENABLED_WRITE_BACK), (MISC_ENABLE, 1)].map(|(index, data)| kvm_msr_entry {
        index,
        data,
        reserved: 0,
    })
}

fn enter_long_mode(processor: &VcpuFd, entry: u64) -> Result<(), kvm_ioctls::Error> {
    const PROTECTED_AND_PAGED: u64 = 1 | 1 << 4 | 1 << 31;
    const WIDE_PAGE_TABLES: u64 = 1 << 5;
    const LONG_MODE_ON_AND_ACTIVE: u64 = 1 << 8 | 1 << 10;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };

    let mut special = processor.get_sregs()?;
    special.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    (special.ds, special.es, special.fs, special.gs, special.ss) = (data, data, data, data, data);
    special.tr = kvm_segment { type_: 0xb, limit: 0xffff, present: 1, ..Default::default() };
    (special.gdt.base, special.gdt.limit) = (layout::GDT, 4 * 8 - 1);
    (special.cr0, special.cr3, special.cr4) = (PROTECTED_AND_PAGED, layout::PAGE_TABLES, WIDE_PAGE_TABLES);
    special.efer = LONG_MODE_ON_AND_ACTIVE;
    processor.set_sregs(&special)?;
    processor.set_regs(&kvm_regs {
        rip: entry,
        rsi: layout::BOOT_PARAMETERS,
        rsp: layout::BOOT_STACK_TOP,
        rflags: 2,
        ..Default::default()
    })
}
