//! Keeps debuggers from using hardware watchpoints on an emulated processor.
//!
//! Under QEMU's emulator the guest spins for ever if an instruction is single-stepped and also hits a watchpoint, which
//! are two causes of one debug exception. Debuggers step all the time, as to leave a breakpoint.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use vmtool_trace::OrTrace;

use crate::sys;

/// The number of x86's debug address registers.
const DEBUG_REGISTERS: usize = 4;
const USE_SOFTWARE_WATCHPOINTS: &str = "set can-use-hw-watchpoints 0";
/// The folder whose modules gdb imports at every start, even with `-nx`.
const GDB_PYTHON_COMMANDS: &str = "/usr/share/gdb/python/gdb/command";
/// The distributions' names for gdb's start-up file, which a gdb without Python reads too.
const GDB_INIT_FILES: [&str; 2] = ["/etc/gdb/gdbinit", "/etc/gdbinit"];

/// Turns hardware watchpoints off if the processor is emulated. It must run inside the new root.
pub fn disable_if_emulated() {
    if is_emulated() {
        configure_gdb().ok_or_trace("make gdb use software watchpoints");
        reserve_debug_registers().ok_or_trace("reserve the debug registers");
    }
}

/// Whether the hypervisor's signature is that of QEMU's emulator, TCG.
fn is_emulated() -> bool {
    const HYPERVISOR_LEAF: u32 = 0x4000_0000;
    let leaf = std::arch::x86_64::__cpuid(HYPERVISOR_LEAF);
    [leaf.ebx, leaf.ecx, leaf.edx].map(u32::to_le_bytes).as_flattened() == b"TCGTCGTCGTCG"
}

fn configure_gdb() -> io::Result<()> {
    fs::create_dir_all(GDB_PYTHON_COMMANDS)?;
    let module = format!("import gdb\n\ngdb.execute(\"{USE_SOFTWARE_WATCHPOINTS}\")\n");
    fs::write(Path::new(GDB_PYTHON_COMMANDS).join("vmtool_watchpoints.py"), module)?;
    // A missing file is not created, because it would conflict with a later installation of gdb.
    for path in GDB_INIT_FILES.into_iter().filter(|path| Path::new(path).is_file()) {
        write!(File::options().append(true).open(path)?, "\n{USE_SOFTWARE_WATCHPOINTS}\n")?;
    }
    Ok(())
}

/// Takes every debug register for good, so that any other debugger gets an error instead of hanging the guest.
fn reserve_debug_registers() -> io::Result<()> {
    for _ in 0..DEBUG_REGISTERS {
        std::mem::forget(sys::reserve_debug_register()?);
    }
    Ok(())
}
