//! All that is specific to x86-64.

mod acpi;
mod boot;
mod command_line;
mod layout;
mod ports;
mod processor;

pub use boot::load;
pub use command_line::emulated_command_line;
pub use layout::{DeviceSlot, ram_ranges};
pub use ports::{Ports, create_platform};
pub use processor::create_processors;

/// The QEMU program that emulates this processor.
pub const QEMU_PROGRAM: &str = "qemu-system-x86_64";
/// The Debian package that holds [`QEMU_PROGRAM`].
pub const QEMU_PACKAGE: &str = "qemu-system-x86";
/// QEMU's machine type, with its options.
pub const QEMU_MACHINE: &str = "microvm,acpi=on";
/// QEMU's processor model. It has everything, as the user's compilers may expect it, but for what only makes it slower:
/// five-level paging, string instructions that it runs a byte at a time, and guards on memory.
pub const QEMU_CPU: &str = "max,la57=off,erms=off,fsrm=off,smap=off,smep=off,mpx=off,pku=off";
