//! The loop of a vCPU's thread.

use std::io;
use std::ops::ControlFlow;

use kvm_ioctls::VcpuFd;

use super::bus::Bus;
use super::retries::RunRetries;
use crate::arch;

/// Runs a vCPU until the guest powers off, or until a signal interrupts it and `should_pause` returns true.
///
/// KVM completes a pending I/O instruction before it looks for signals, so a paused vCPU's state is whole.
pub fn run(vcpu: &mut VcpuFd, bus: &Bus, should_pause: impl Fn() -> bool) -> io::Result<()> {
    let mut retries = RunRetries::default();
    loop {
        let outcome = match vcpu.run() {
            Ok(exit) => bus.handle_exit(exit),
            Err(error) if error.errno() == libc::EINTR && should_pause() => return Ok(()),
            Err(error) => {
                retries.allow(error)?;
                continue;
            }
        };
        retries = RunRetries::default();
        match outcome {
            Ok(ControlFlow::Continue(())) => {}
            Ok(ControlFlow::Break(())) => return Ok(()),
            Err(error) => return Err(io::Error::other(format!("{error} at {}", arch::describe_position(vcpu)))),
        }
    }
}
