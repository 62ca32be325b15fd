//! The kvm machine's devices other than virtio: the interrupt controllers, the serial console and
//! ACPI's sleep register.
//!
//! KVM emulates the interrupt controllers. The other two are on I/O ports, where the guest may make any access.

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};

use kvm_ioctls::{VcpuExit, VmFd};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;
use vmtool_trace::OrTrace;

use super::layout;
use crate::arch::SetupError;

// The fields of ACPI's sleep control register.
const SLP_TYP_SHIFT: u8 = 2;
const SLP_EN: u8 = 1 << 5;
/// The value that the guest writes to that register to power off.
const POWER_OFF: u8 = layout::SLP_TYP_S5 << SLP_TYP_SHIFT | SLP_EN;

/// The irqfd that raises the serial port's interrupt.
struct SerialInterrupt(EventFd);

impl Trigger for SerialInterrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

/// A 16550 UART that writes to this process's standard output.
type Console = Serial<SerialInterrupt, NoEvents, File>;

/// The platform devices, which all vCPUs share.
pub struct Platform {
    console: Mutex<Console>,
}

impl Platform {
    /// Creates the interrupt controllers in KVM, and connects the serial console to them.
    pub fn new(vm: &VmFd) -> Result<Self, SetupError> {
        vm.set_tss_address(layout::KVM_TSS_START)?;
        vm.create_irq_chip()?;
        let irqfd = EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)?;
        vm.register_irqfd(&irqfd, layout::COM1_IRQ)?;
        let output = io::stdout().as_fd().try_clone_to_owned()?.into();
        Ok(Self { console: Mutex::new(Serial::new(SerialInterrupt(irqfd), output)) })
    }

    /// Handles a vCPU exit that is not an MMIO access. Returns `Break` if the guest has powered off.
    pub fn handle_exit(&self, exit: VcpuExit<'_>) -> io::Result<ControlFlow<()>> {
        match exit {
            VcpuExit::IoOut(layout::ACPI_SLEEP_PORT, [POWER_OFF]) => return Ok(ControlFlow::Break(())),
            VcpuExit::SystemEvent(..) => return Ok(ControlFlow::Break(())),
            // A kernel that panics or reboots causes one on purpose.
            VcpuExit::Shutdown => return Err(io::Error::other("the guest crashed or rebooted, with a triple fault")),
            VcpuExit::IoIn(port, data) => self.read_port(port, data)?,
            VcpuExit::IoOut(port, data) => self.write_port(port, data)?,
            other => return Err(io::Error::other(format!("a processor stopped with {other:?}"))),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn read_port(&self, port: u16, data: &mut [u8]) -> io::Result<()> {
        match (serial_register(port), data) {
            (Some(register), [byte]) => *byte = self.lock_console()?.read(register),
            // A port with no device reads as all ones, as on a real bus.
            (_, data) => data.fill(0xff),
        }
        Ok(())
    }

    fn write_port(&self, port: u16, data: &[u8]) -> io::Result<()> {
        if let (Some(register), [byte]) = (serial_register(port), data) {
            // The VM keeps running even if nothing reads its console.
            self.lock_console()?.write(register, *byte).ok_or_trace("write to the console");
        }
        Ok(())
    }

    fn lock_console(&self) -> io::Result<MutexGuard<'_, Console>> {
        self.console.lock().map_err(|_| io::Error::other("another processor failed"))
    }
}

/// Returns the index of the UART register at `port`, if there is one.
fn serial_register(port: u16) -> Option<u8> {
    let register = u8::try_from(port.checked_sub(layout::COM1_PORT)?).ok()?;
    (register < layout::COM1_PORT_COUNT).then_some(register)
}
