//! All that is specific to x86-64.

mod acpi;
mod boot;
mod command_line;
mod layout;
mod ports;
mod processor;
mod system_calls;

pub(super) use boot::load;
pub(crate) use command_line::emulated_command_line;
pub(super) use layout::{DeviceSlot, ram_ranges};
pub(super) use ports::{Ports, create_platform};
pub(super) use processor::create_processors;
pub(crate) use system_calls::{DESCRIPTOR_SYSTEM_CALLS, VMM_SYSTEM_CALLS};
