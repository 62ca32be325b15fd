//! Connects a command's standard streams to vsock streams of the host.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::pipe::{PipeFlags, pipe_with};
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::Streams;

use super::output::OutputReader;
use super::terminal::Terminal;
use crate::account::Account;
use crate::sys::connect_to_host;

/// The descriptors that a command gets as its standard streams.
pub struct ChildStdio {
    /// If this is `None`, the command reads `/dev/null`.
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    /// If this is `None`, errors go to `stdout`.
    pub stderr: Option<OwnedFd>,
    /// The pseudo-terminal, if `stdin` is the slave of one.
    pub terminal: Option<Arc<Terminal>>,
}

/// Returns the reading and the writing end of a new pipe. The user owns it, so that a command can open `/dev/stdout`.
pub fn user_pipe(account: &Account) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fchown(&reader, Some(account.uid), Some(account.gid))?;
    Ok((reader, writer))
}

/// Creates a command's pipes or terminal, and starts the tasks that copy its bytes to and from the host.
///
/// The tasks end by themselves after `command_ended` is cancelled.
pub fn connect_streams(
    streams: Streams,
    account: &Account,
    command_ended: &CancellationToken,
) -> io::Result<ChildStdio> {
    let stderr = match streams.stderr {
        Some(port) => Some(output_pipe(port, account, command_ended)?),
        None => None,
    };
    let Some(size) = streams.terminal else {
        let stdin = match streams.stdin {
            Some(port) => Some(input_pipe(port, account, command_ended)?),
            None => None,
        };
        let stdout = output_pipe(streams.stdout, account, command_ended)?;
        return Ok(ChildStdio { stdin, stdout, stderr, terminal: None });
    };
    let (terminal, slave) = Terminal::open(size, account, command_ended.clone())?;
    if let Some(port) = streams.stdin {
        copy_from_host(port, terminal.clone_master()?, command_ended)?;
    }
    // Unlike a pipe, the master is closed after the command, which hangs up on any jobs that are left.
    let output = OutputReader::new(terminal.clone_master()?, command_ended.clone())?;
    tokio::spawn(output.send_to(connect_to_host(streams.stdout)?));
    Ok(ChildStdio { stdin: Some(slave.try_clone()?), stdout: slave, stderr, terminal: Some(Arc::new(terminal)) })
}

/// Returns the writing end of a pipe whose bytes are sent to the host's `port`.
fn output_pipe(port: u32, account: &Account, command_ended: &CancellationToken) -> io::Result<OwnedFd> {
    let (reader, writer) = user_pipe(account)?;
    let output = OutputReader::new(reader, command_ended.clone())?;
    let host = connect_to_host(port)?;
    tokio::spawn(async {
        if let Some(output) = output.send_to(host).await {
            output.discard_rest().await;
        }
    });
    Ok(writer)
}

/// Returns the reading end of a pipe that is fed from the host's `port`.
fn input_pipe(port: u32, account: &Account, command_ended: &CancellationToken) -> io::Result<OwnedFd> {
    let (reader, writer) = user_pipe(account)?;
    copy_from_host(port, writer, command_ended)?;
    Ok(reader)
}

/// Starts a task that copies from the host's `port` to `destination`, until the stream or the command ends.
fn copy_from_host(port: u32, destination: OwnedFd, command_ended: &CancellationToken) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&destination, true)?;
    let mut host = connect_to_host(port)?;
    let mut destination = pipe::Sender::from_owned_fd_unchecked(destination)?;
    let copy = async move { tokio::io::copy(&mut host, &mut destination).await };
    tokio::spawn(command_ended.clone().run_until_cancelled_owned(copy));
    Ok(())
}
