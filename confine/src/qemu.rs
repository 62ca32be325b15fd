//! Starts QEMU as a confined child process.
#![allow(unsafe_code, reason = "code that runs between fork and exec")]

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use rustix::io::FdFlags;
use rustix::process::Signal;

use crate::landlock_rules::{AllowedFile, landlock_is_available, qemu_ruleset};
use crate::seccomp::qemu_filter;

/// Starts QEMU with no network, and with access to no files but its own installation and the `allowed` ones.
///
/// QEMU inherits the `inherited` descriptors, and is killed when the calling thread ends. This process must have only
/// one thread.
pub fn spawn_qemu(
    mut command: Command,
    inherited: &[BorrowedFd<'_>],
    allowed: &[AllowedFile<&File>],
) -> io::Result<Child> {
    let program = Path::new(command.get_program()).canonicalize()?;
    let mut ruleset = if landlock_is_available() { Some(qemu_ruleset(&program, allowed)?) } else { None };
    let filter = qemu_filter()?;

    for descriptor in inherited {
        // Clears close-on-exec.
        rustix::io::fcntl_setfd(descriptor, FdFlags::empty())?;
    }
    let parent = rustix::process::getpid();
    let confine_child = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // If the parent died before that call, the signal will never come.
        if rustix::process::getppid() != Some(parent) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if let Some(ruleset) = ruleset.take() {
            ruleset.restrict_self().map_err(io::Error::other)?;
        }
        seccompiler::apply_filter(&filter).map_err(io::Error::other)
    };
    // SAFETY: the process has one thread, so no lock is held in the child and it may allocate.
    unsafe { command.pre_exec(confine_child) };
    command.spawn()
}
