//! The x86-64 parts of both machines: the memory layout, the boot protocol, ACPI, vCPU state and QEMU's options.

mod acpi;
mod boot;
mod command_line;
mod cpuid;
mod host;
mod layout;
mod msrs;
mod platform;
mod qemu;
mod regs;
mod state;
mod tsc;
mod vcpu;

pub use boot::load_kernel;
pub use command_line::qemu_kernel_command_line;
pub use host::{
    HARDWARE_KVM_MODULES, HostTraits, REQUIRED_KVM_CAPABILITIES, SOFTWARE_KVM_MODULE, VIRTUALISATION_FLAGS,
    has_hardware_virtualisation, host_processor_model,
};
pub use layout::{HUGE_PAGE_SIZE, MMIO_GAP_START, MmioSlot, PAGE_SIZE, ram_ranges};
pub use msrs::ResetMsrs;
pub use platform::Platform;
pub use qemu::{QEMU_CPU, QEMU_MACHINE, QEMU_PACKAGE, QEMU_PROGRAM, qemu_boot_ranges};
pub use state::MachineState;
pub use tsc::TscMeasurement;
pub use vcpu::{create_vcpus, describe_position, prepare_to_boot};
