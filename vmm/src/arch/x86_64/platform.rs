//! The kvm machine's devices other than virtio: the interrupt controllers, the serial console and
//! ACPI's sleep register.
//!
//! KVM emulates the interrupt controllers. The other two are on I/O ports, where the guest may make any access.

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard};

use kvm_ioctls::{VcpuExit, VmFd};
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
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

/// A 16550 UART.
type Console = Serial<SerialInterrupt, NoEvents, File>;

/// The registers of the console's UART.
#[derive(Serialize, Deserialize)]
pub struct ConsoleState(#[serde(with = "SerialStateFields")] SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct SerialStateFields {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

/// The platform devices, which all vCPUs share.
pub struct Platform {
    console: Mutex<Console>,
}

impl Platform {
    /// Creates the interrupt controllers in KVM, and connects a serial console to them that writes to `output`.
    pub fn new(vm: &VmFd, output: File) -> Result<Self, SetupError> {
        vm.set_tss_address(layout::KVM_TSS_START)?;
        vm.create_irq_chip()?;
        let irqfd = EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)?;
        vm.register_irqfd(&irqfd, layout::COM1_IRQ)?;
        Ok(Self { console: Mutex::new(Serial::new(SerialInterrupt(irqfd), output)) })
    }

    pub(super) fn save_console(&self) -> io::Result<ConsoleState> {
        Ok(ConsoleState(self.lock_console()?.state()))
    }

    pub(super) fn restore_console(&self, ConsoleState(state): &ConsoleState) -> io::Result<()> {
        let mut console = self.lock_console()?;
        let interrupt = SerialInterrupt(console.interrupt_evt().0.try_clone()?);
        let output = console.writer().try_clone()?;
        *console = Serial::from_state(state, interrupt, NoEvents, output).map_err(io::Error::other)?;
        Ok(())
    }

    /// Gives the guest `input` on its console.
    pub fn type_on_console(&self, input: &[u8]) -> io::Result<()> {
        self.lock_console()?.enqueue_raw_bytes(input).map(drop).map_err(io::Error::other)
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
