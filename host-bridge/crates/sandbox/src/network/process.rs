//! Starts and serves one VM's egress process. The guest may have taken it over, so it is trusted no more than the
//! guest.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;

use tokio::process::Child;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use vmtool_base::{helper, text};
use vmtool_egress::channel::{Channel, channel_pair, link_pair};
use vmtool_egress::control::{FromEgress, MAX_QUESTIONS, ToEgress};
use vmtool_trace::OrTrace;

use super::Network;
use crate::helper_output::OutputTail;

const STOPPED: &str = "the egress process, which carries the VM's network traffic, has stopped";

/// The handle of the egress process. Dropping it ends the process.
pub struct EgressProcess {
    serving: AbortOnDropHandle<()>,
    /// Cancelled to end the process.
    stop: CancellationToken,
    /// Cancelled when the process has gone.
    exited: CancellationToken,
    /// The certificate of its authority, in DER, if it terminates TLS and the guest must trust it.
    pub authority: Option<Vec<u8>>,
}

impl EgressProcess {
    /// Starts the process, and also returns the socket on which the VMM exchanges Ethernet frames with it.
    pub async fn start(network: Arc<Network>) -> io::Result<(Self, OwnedFd)> {
        let (channel, childs_channel) = channel_pair()?;
        let (frames, childs_frames) = link_pair()?;
        let mut command = tokio::process::Command::from(helper::self_command(helper::EGRESS_ROLE));
        let mut child =
            command.stdin(childs_channel).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        // Closes our copy of the child's end, so that we notice if it exits.
        drop(command);
        let stderr = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let output = tokio::spawn(async move {
            let tail = OutputTail::default();
            tail.read("egress", stderr).await;
            tail.lines()
        });
        let channel = Channel::new(channel)?;
        let Ok(authority) = initialise(&channel, &network, childs_frames).await else {
            return Err(io::Error::other(kill(child, output).await.unwrap_or_else(|| STOPPED.to_owned())));
        };
        let authority = network.terminates_tls.then_some(authority);
        let stop = CancellationToken::new();
        let exited = CancellationToken::new();
        let stopped = stop.clone();
        let exit_guard = exited.clone().drop_guard();
        let serving = tokio::spawn(async move {
            let _exit_guard = exit_guard;
            stopped.run_until_cancelled(serve(Arc::new(channel), &network)).await;
            if let Some(report) = kill(child, output).await {
                (network.notify)(&report);
            }
        });
        Ok((Self { serving: AbortOnDropHandle::new(serving), stop, exited, authority }, frames))
    }

    /// Ends the process, and returns when it has gone, together with the secrets that it holds.
    pub async fn end(&self) {
        self.stop.cancel();
        self.exited.cancelled().await;
    }

    pub fn is_alive(&self) -> bool {
        !self.serving.is_finished()
    }
}

/// Ends the process, and returns a report if it had printed an error. It prints none if it ends with the VM.
async fn kill(mut child: Child, output: JoinHandle<Vec<String>>) -> Option<String> {
    child.kill().await.ok_or_trace("kill the egress process");
    let lines = output.await.ok().filter(|lines| !lines.is_empty())?;
    Some(format!("{STOPPED}: {}", text::excerpt(&lines.join("\n"))))
}

/// Sends the process the root certificates, the secrets and its frame socket. Returns its authority's certificate.
async fn initialise(channel: &Channel, network: &Network, frames: OwnedFd) -> io::Result<Vec<u8>> {
    let roots = network.trust.roots.iter().cloned().map(ToEgress::TrustedRoot);
    let secrets = network.secrets.iter().cloned().map(ToEgress::Secret);
    let messages: Vec<_> = roots.chain(secrets).collect();
    for message in messages {
        channel.send(&message, None).await?;
    }
    channel.send(&ToEgress::Start, Some(frames.as_fd())).await?;
    let (FromEgress::Started(authority), _) = channel.receive().await? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    Ok(authority)
}

/// Answers the process's requests concurrently, until it closes the channel or sends anything else.
async fn serve(channel: Arc<Channel>, network: &Arc<Network>) {
    let mut answering = JoinSet::new();
    while let Ok((FromEgress::Question(number, question), _)) = channel.receive().await {
        let (channel, network) = (channel.clone(), network.clone());
        answering.spawn(async move {
            let (answer, socket) = network.answer(question).await;
            channel.send(&ToEgress::Answer(number, answer), socket.as_ref().map(AsFd::as_fd)).await
        });
        while answering.try_join_next().is_some() {}
        if answering.len() > MAX_QUESTIONS {
            answering.join_next().await;
        }
    }
}
