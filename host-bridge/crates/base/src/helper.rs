//! Runs other programs on the host: this binary in one of its helper roles, and the system's programs.
#![allow(unsafe_code, reason = "one system call between fork and exec")]

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;

/// The first argument that makes this binary run as the VMM.
pub const VMM_ROLE: &str = "__vmm";
/// The first argument that makes this binary run as the egress process.
pub const EGRESS_ROLE: &str = "__egress";
/// The first argument that makes this binary make a snapshot.
pub const SNAPSHOT_ROLE: &str = "__snapshot";
/// The first argument that makes this binary remove a session's socket when the session dies.
pub const JANITOR_ROLE: &str = "__janitor";
/// The first argument that makes this binary remove a temporary workspace when its session dies.
pub const WORKSPACE_JANITOR_ROLE: &str = "__workspace";
/// The first argument that makes this binary download a pod's changes and delete the pod when its client dies.
pub const POD_JANITOR_ROLE: &str = "__pod";
/// The first argument that makes this binary restore the terminal when its parent dies.
pub const TERMINAL_JANITOR_ROLE: &str = "__terminal";
/// The first argument that makes this binary run as the remote end of `--remote`. Other releases pass it, so it must
/// never change.
pub const REMOTE_ROLE: &str = "__far";

/// Prepares to run this binary in `role`, which works even if its file has been replaced since it started. The child's
/// environment is empty, except for the trace level if tracing is on.
pub fn self_command(role: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("vmtool").arg(role).env_clear().current_dir("/");
    vmtool_trace::request_relay(&mut command);
    command
}

/// Prepares to run `program` with no standard input. The child is killed when the thread that starts it ends, so it
/// cannot outlive a vmtool that is killed.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null());
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

/// Runs `command`, and returns its standard output. If the command fails, the error holds its standard error.
pub fn checked_output(command: &mut Command) -> io::Result<Vec<u8>> {
    let output = command.output()?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("{} failed ({}): {}", command.get_program().display(), output.status, stderr.trim())))
}

/// Runs `command`, and returns its standard output whatever its exit code. If it writes nothing for `timeout`, it is
/// killed and the result is an error.
pub fn output_with_timeout(command: &mut Command, timeout: Duration) -> io::Result<Vec<u8>> {
    // A socket is used instead of a pipe, because only a socket has a read timeout.
    let (mut reader, writer) = UnixStream::pair()?;
    reader.set_read_timeout(Some(timeout))?;
    let mut child = command.stdout(OwnedFd::from(writer)).stderr(Stdio::null()).spawn()?;
    // This closes our copy of the writing end. Otherwise the reader would never see the end of the output.
    command.stdout(Stdio::null());
    let mut output = Vec::new();
    let read_result = reader.read_to_end(&mut output);
    child.kill()?;
    child.wait()?;
    read_result.map(|_| output)
}
