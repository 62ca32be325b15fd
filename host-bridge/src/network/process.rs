//! One VM's egress process. The guest may have taken it over, so it is believed no more than the guest.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;

use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use vmtool_egress::channel::{Channel, channel_pair, link_pair};
use vmtool_egress::control::{FromEgress, MAX_QUESTIONS, ToEgress};

use super::Network;
use crate::{helper, text};

const MAX_LAST_WORDS: u64 = 1024;

/// Dropping it ends the process.
pub struct Egress {
    serving: AbortOnDropHandle<()>,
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
        let mut errors = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?.take(MAX_LAST_WORDS);
        let mut last_words = async move || {
            let mut said = Vec::new();
            child.start_kill().ok();
            errors.read_to_end(&mut said).await.ok();
            let status = child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
            format!(
                "the network's process has stopped ({status}) {}",
                text::excerpt(String::from_utf8_lossy(&said).trim())
            )
        };
        let channel = Channel::new(channel)?;
        let Ok(authority) = brief(&channel, &network, far_frames).await else {
            return Err(io::Error::other(last_words().await));
        };
        let authority = network.terminates_tls.then_some(authority);
        let serving = tokio::spawn(async move {
            serve(Arc::new(channel), &network).await;
            let words = last_words().await;
            // It also ends, without a word, when the VM does.
            if !words.ends_with(' ') {
                (network.notify)(&words);
            }
        });
        Ok((Self { serving: AbortOnDropHandle::new(serving), authority }, frames))
    }

    pub fn is_alive(&self) -> bool {
        !self.serving.is_finished()
    }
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
