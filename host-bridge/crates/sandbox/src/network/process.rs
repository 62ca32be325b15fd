//! One VM's egress process. The guest may have taken it over, so it is believed no more than the guest.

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

const STOPPED: &str = "the network's process has stopped";

/// Dropping it ends the process.
pub struct Egress {
    serving: AbortOnDropHandle<()>,
    stop: CancellationToken,
    gone: CancellationToken,
    /// Its certificate, if the guest is to trust it.
    pub authority: Option<Vec<u8>>,
}

impl Egress {
    /// Also returns the VMM's end of the link.
    pub async fn start(network: Arc<Network>) -> io::Result<(Self, OwnedFd)> {
        let ((channel, far_channel), (frames, far_frames)) = (channel_pair()?, link_pair()?);
        let mut command = tokio::process::Command::from(helper::ourselves(helper::EGRESS_ROLE));
        let mut child =
            command.stdin(far_channel).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        drop(command);
        let stderr = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let output = tokio::spawn(async move {
            let tail = OutputTail::default();
            tail.read("egress", stderr).await;
            tail.lines()
        });
        let channel = Channel::new(channel)?;
        let Ok(authority) = brief(&channel, &network, far_frames).await else {
            return Err(io::Error::other(kill(child, output).await.unwrap_or_else(|| STOPPED.to_owned())));
        };
        let authority = network.terminates_tls.then_some(authority);
        let (stop, gone) = (CancellationToken::new(), CancellationToken::new());
        let (stopped, when_gone) = (stop.clone(), gone.clone().drop_guard());
        let serving = tokio::spawn(async move {
            let _when_gone = when_gone;
            stopped.run_until_cancelled(serve(Arc::new(channel), &network)).await;
            if let Some(report) = kill(child, output).await {
                (network.notify)(&report);
            }
        });
        Ok((Self { serving: AbortOnDropHandle::new(serving), stop, gone, authority }, frames))
    }

    /// Returns when the process, and with it the secrets that it holds, has gone.
    pub async fn end(&self) {
        self.stop.cancel();
        self.gone.cancelled().await;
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

async fn brief(channel: &Channel, network: &Network, frames: OwnedFd) -> io::Result<Vec<u8>> {
    let roots = network.trust.roots.iter().cloned().map(ToEgress::Root);
    let messages: Vec<_> =
        roots.chain(network.secrets.0.iter().map(|(_, secret)| ToEgress::Secret(secret.clone()))).collect();
    for message in messages {
        channel.send(&message, None).await?;
    }
    channel.send(&ToEgress::Start, Some(frames.as_fd())).await?;
    let (FromEgress::Started(authority), _) = channel.receive().await? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    Ok(authority)
}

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
