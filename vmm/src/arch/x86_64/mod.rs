//! The x86-64 parts of both machines: the memory layout, the boot protocol, ACPI, vCPU setup and QEMU's options.

mod acpi;
mod boot;
mod command_line;
mod cpuid;
mod host;
mod layout;
mod platform;
mod qemu;
mod regs;
mod vcpu;

pub use boot::load_kernel;
pub use command_line::qemu_kernel_command_line;
pub use host::{
    HARDWARE_KVM_MODULES, REQUIRED_KVM_CAPABILITIES, SOFTWARE_KVM_MODULE, VIRTUALISATION_FLAGS,
    has_hardware_virtualisation,
};
pub use layout::{HUGE_PAGE_SIZE, MmioSlot, PAGE_SIZE, ram_ranges};
pub use platform::Platform;
pub use qemu::{QEMU_CPU, QEMU_MACHINE, QEMU_PACKAGE, QEMU_PROGRAM, qemu_boot_ranges};
pub use vcpu::{create_vcpus, describe_position};
