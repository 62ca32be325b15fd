//! Creates a VM in KVM, with its memory, interrupt controllers and vCPUs.
#![allow(unsafe_code, reason = "handing memory to KVM")]

use std::fs::File;
use std::io;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::retries::retry_if_interrupted;
use crate::GuestRam;
use crate::arch::{self, HostTraits, MmioSlot, Platform, SetupError};
use crate::control::{KernelFiles, MachineSpec};
use crate::machine::interface::DEVICE_SLOTS;
use crate::ram::RamMapping;

/// A VM without virtio devices.
pub struct KvmVm {
    pub fd: Arc<VmFd>,
    pub memory: GuestRam,
    /// The registers of every virtio-mmio slot. The guest reads them like RAM, with no exit, and only its writes trap.
    pub register_pages: GuestRam,
    pub platform: Platform,
    pub vcpus: Vec<VcpuFd>,
    pub host: HostTraits,
}

impl KvmVm {
    /// Creates the VM. Its console writes to `console`.
    pub fn new(kvm: &Kvm, spec: &MachineSpec, ram: RamMapping, console: File) -> Result<Self, SetupError> {
        let fd = retry_if_interrupted(|| kvm.create_vm())?;
        let memory = ram.into_guest_ram(&arch::ram_ranges(spec.memory_mib))?;
        let registers = (GuestAddress(arch::MMIO_GAP_START.into()), DEVICE_SLOTS * MmioSlot::SIZE as usize);
        let register_pages = GuestRam::from_ranges(&[registers]).map_err(io::Error::other)?;

        // Memory goes first. Once the interrupt controller exists, KVM waits out a grace period for each memory slot.
        let writable = memory.iter().map(|region| (region, 0));
        let read_only = register_pages.iter().map(|region| (region, KVM_MEM_READONLY));
        for (slot, (region, flags)) in (0..).zip(writable.chain(read_only)) {
            let region = kvm_userspace_memory_region {
                slot,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
                flags,
            };
            // SAFETY: the regions do not overlap. The RAM is never unmapped, and `Bus` keeps the register pages mapped
            // while any vCPU runs.
            unsafe { fd.set_user_memory_region(region) }?;
        }
        let platform = Platform::new(&fd, console)?;
        let (vcpus, host) = arch::create_vcpus(kvm, &fd, spec.cpus)?;
        Ok(Self { fd: Arc::new(fd), memory, register_pages, platform, vcpus, host })
    }

    /// Loads a kernel, and makes the vCPUs ready to boot it.
    pub fn load_kernel(&self, KernelFiles { mut kernel, mut initrd }: KernelFiles) -> Result<(), SetupError> {
        let slots: Vec<_> = MmioSlot::all().take(DEVICE_SLOTS).collect();
        let vcpu_count = u8::try_from(self.vcpus.len()).map_err(io::Error::other)?;
        let entry_point = arch::load_kernel(&self.memory, &mut kernel, &mut initrd, vcpu_count, &slots)?;
        arch::prepare_to_boot(&self.vcpus, entry_point)
    }
}
