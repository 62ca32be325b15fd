//! Makes a snapshot on the kvm machine.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use vmm_sys_util::signal::{self, Killable};
use vmtool_trace::OrTrace;

use super::access::open_kvm;
use super::bus::Bus;
use super::vcpu_loop;
use super::vm::KvmVm;
use crate::arch::{MachineState, ResetMsrs, SetupError};
use crate::control::{KernelFiles, MachineSpec};
use crate::machine::console;
use crate::ram::{self, RamMapping};
use crate::snapshot;

/// How often a vCPU is signalled until it has paused. A signal that arrives while it is outside KVM has no effect.
const PAUSE_INTERVAL: Duration = Duration::from_millis(1);

/// See [`crate::make_snapshot`].
pub fn make_snapshot(
    spec: &MachineSpec,
    files: KernelFiles,
    ready_line: &str,
    output: &File,
) -> Result<(), SetupError> {
    let kvm = open_kvm().map_err(io::Error::other)?;
    // Unlike anonymous memory, a file says which of its pages have ever been touched.
    let ram = ram::create_file(spec.memory_size())?;
    let (console, guests_end) = UnixStream::pair()?;
    let vm = KvmVm::new(&kvm, spec, RamMapping::shared(&ram)?, OwnedFd::from(guests_end).into())?;
    let reset_msrs = ResetMsrs::read(&kvm, &vm.vcpus)?;
    let host = vm.host.clone();
    vm.load_kernel(files)?;
    let (bus, vcpus) = Bus::new(vm, Vec::new())?;
    let bus = Arc::new(bus);

    extern "C" fn ignore(_: i32, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
    signal::register_signal_handler(signal::SIGRTMIN(), ignore)?;
    let should_pause = Arc::new(AtomicBool::new(false));
    let mut threads = Vec::new();
    for mut vcpu in vcpus {
        let (bus, should_pause, console) = (bus.clone(), should_pause.clone(), console.try_clone()?);
        threads.push(thread::Builder::new().spawn(move || {
            let outcome = vcpu_loop::run(&mut vcpu, &bus, || should_pause.load(Ordering::SeqCst));
            // If the guest has crashed or powered off, this ends the wait for it.
            console.shutdown(Shutdown::Read).ok_or_trace("close the console");
            outcome.map(|()| vcpu)
        })?);
    }
    console::wait_until_ready(&console, ready_line)?;

    should_pause.store(true, Ordering::SeqCst);
    let vcpus = threads.into_iter().map(wait_for_pause).collect::<io::Result<Vec<_>>>()?;
    let state = MachineState::save(&bus.vm, &vcpus, &bus.platform, &reset_msrs)?;
    Ok(snapshot::write(output, &ram, host, state)?)
}

fn wait_for_pause(thread: JoinHandle<io::Result<VcpuFd>>) -> io::Result<VcpuFd> {
    while !thread.is_finished() {
        // It fails if the thread has just ended.
        thread.kill(signal::SIGRTMIN()).ok();
        thread::sleep(PAUSE_INTERVAL);
    }
    thread.join().map_err(|_| io::Error::other("a vCPU's thread has panicked"))?
}
