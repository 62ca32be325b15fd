//! The devices on I/O ports: the serial console and ACPI's sleep register.

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsFd;

use kvm_ioctls::VmFd;
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use super::layout;
use crate::arch::SetupError;

const SLEEP_NOW: u8 = 1 << 5;

struct SerialInterrupt(EventFd);

impl Trigger for SerialInterrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

pub struct Ports {
    serial: Serial<SerialInterrupt, NoEvents, File>,
}

/// Creates the interrupt controllers in KVM, and the port devices wired to them.
pub fn create_platform(vm: &VmFd) -> Result<Ports, SetupError> {
    vm.set_tss_address(layout::TSS)?;
    vm.create_irq_chip()?;
    let irqfd = EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)?;
    vm.register_irqfd(&irqfd, layout::SERIAL_INTERRUPT)?;
    let console = io::stdout().as_fd().try_clone_to_owned()?.into();
    Ok(Ports { serial: Serial::new(SerialInterrupt(irqfd), console) })
}

impl Ports {
    pub fn read(&mut self, port: u16, data: &mut [u8]) {
        match (serial_register(port), data) {
            (Some(register), [byte]) => *byte = self.serial.read(register),
            // As on a real bus, where nothing answers.
            (_, data) => data.fill(0xff),
        }
    }

    /// Breaks when the guest powers off.
    pub fn write(&mut self, port: u16, data: &[u8]) -> ControlFlow<()> {
        match (serial_register(port), data) {
            // A console that nobody reads any more is no reason to stop.
            (Some(register), [byte]) => drop(self.serial.write(register, *byte)),
            (None, [byte]) if port == layout::SLEEP_PORT && *byte == layout::SLEEP_STATE_OFF << 2 | SLEEP_NOW => {
                return ControlFlow::Break(());
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

fn serial_register(port: u16) -> Option<u8> {
    u8::try_from(port.checked_sub(layout::SERIAL_PORT)?).ok().filter(|register| *register < 8)
}
