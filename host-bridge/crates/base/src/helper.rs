//! Running other programs on the host: ourselves in another role, and the system's tools.
#![allow(unsafe_code, reason = "one system call between fork and exec")]

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;

/// The first argument that makes this binary the VMM.
pub const VMM_ROLE: &str = "__vmm";
/// The one that makes it the egress process.
pub const EGRESS_ROLE: &str = "__egress";
/// The one that makes it remove a session's socket when the session dies.
pub const JANITOR_ROLE: &str = "__janitor";
/// The one that makes it restore the terminal when its parent dies.
pub const TERMINAL_JANITOR_ROLE: &str = "__terminal";
/// The one that makes it the far end of `--remote`. Other releases run it, so it never changes.
pub const FAR_ROLE: &str = "__far";

/// Prepares to run this very binary, even if its file has been replaced since. Its environment is empty but for the
/// level of tracing, if that is on.
pub fn ourselves(role: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("vmtool").arg(role).env_clear().current_dir("/");
    vmtool_trace::request_relay(&mut command);
    command
}

/// A program that is killed if the thread that starts it ends first, so that none outlives a killed vmtool.
pub fn tool(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null());
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

/// The output of a command that must succeed. Its error holds what the command said.
pub fn output_of(command: &mut Command) -> io::Result<Vec<u8>> {
    let output = command.output()?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("{} failed ({}): {}", command.get_program().display(), output.status, said.trim())))
}

/// The output of a command, whatever its exit code, unless it stays silent for `patience`.
pub fn output_within(command: &mut Command, patience: Duration) -> io::Result<Vec<u8>> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(patience))?;
    let mut child = command.stdout(OwnedFd::from(theirs)).stderr(Stdio::null()).spawn()?;
    // Drops our copy of the far end, without which the output would never end.
    command.stdout(Stdio::null());
    let mut output = Vec::new();
    let read = ours.read_to_end(&mut output);
    child.kill().and_then(|()| child.wait())?;
    read.map(|_| output)
}
