//! Joins a command's standard streams to the host's.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::Streams;

use super::{Output, Pipes, Processes, Terminal};
use crate::sys::connect_to_host;

impl Processes {
    /// Starts the tasks that carry a command's bytes, which end on their own after `ended`.
    pub fn connect(&self, streams: Streams, ended: &CancellationToken) -> io::Result<Pipes> {
        let piped_output = |port| {
            let (reader, writer) = self.pipe()?;
            let sent = Output::new(reader, ended.clone())?.send_to(connect_to_host(port)?);
            tokio::spawn(async {
                if let Some(rest) = sent.await {
                    rest.discard_rest().await;
                }
            });
            io::Result::Ok(writer)
        };
        let stderr = streams.stderr.map(piped_output).transpose()?;
        let Some(size) = streams.terminal else {
            let piped_input =
                |port| self.pipe().and_then(|(reader, writer)| feed(port, writer, ended).map(|()| reader));
            let stdin = streams.stdin.map(piped_input).transpose()?;
            return Ok(Pipes { stdin, stdout: piped_output(streams.stdout)?, stderr, terminal: None });
        };
        let (terminal, inner_end) = Terminal::open(size, &self.account, ended.clone())?;
        streams.stdin.map(|port| feed(port, terminal.outer_end()?, ended)).transpose()?;
        // Nothing holds it open afterwards, so it hangs up on the jobs that are left.
        tokio::spawn(Output::new(terminal.outer_end()?, ended.clone())?.send_to(connect_to_host(streams.stdout)?));
        Ok(Pipes { stdin: Some(inner_end.try_clone()?), stdout: inner_end, stderr, terminal: Some(Arc::new(terminal)) })
    }
}

fn feed(port: u32, input: OwnedFd, ended: &CancellationToken) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&input, true)?;
    let (mut host, mut input) = (connect_to_host(port)?, pipe::Sender::from_owned_fd_unchecked(input)?);
    tokio::spawn(ended.clone().run_until_cancelled_owned(async move { tokio::io::copy(&mut host, &mut input).await }));
    Ok(())
}
