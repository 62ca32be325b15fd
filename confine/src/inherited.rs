//! Closes the descriptors that a helper process has inherited by accident.
#![allow(unsafe_code, reason = "closing descriptors that nothing owns")]

use std::io;
use std::os::fd::RawFd;

/// The first descriptor above standard error.
const FIRST_INHERITED: RawFd = 3;

/// Closes every descriptor above standard error. Must run before this process opens anything or starts a thread.
pub fn close_inherited_descriptors() -> io::Result<()> {
    // SAFETY: nothing in the process owns a descriptor above standard error yet.
    if unsafe { libc::syscall(libc::SYS_close_range, FIRST_INHERITED, u32::MAX, 0) } == 0 {
        return Ok(());
    }
    // Some containers' seccomp profiles refuse `close_range`, so fall back to closing them one by one.
    let open = list_open_descriptors().map_err(|error| {
        io::Error::other(format!("cannot close inherited descriptors: {error}; allow close_range, or mount /proc"))
    })?;
    for descriptor in open.into_iter().filter(|descriptor| *descriptor >= FIRST_INHERITED) {
        // SAFETY: as above. The descriptor that read the list is closed already, and nothing has reused its number, so
        // closing it again fails harmlessly.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}

/// Lists this process's descriptors. The list includes the one used to read it, which is closed again on return.
fn list_open_descriptors() -> io::Result<Vec<RawFd>> {
    let mut open = Vec::new();
    for entry in std::fs::read_dir("/proc/self/fd")? {
        if let Ok(descriptor) = entry?.file_name().to_string_lossy().parse() {
            open.push(descriptor);
        }
    }
    Ok(open)
}
