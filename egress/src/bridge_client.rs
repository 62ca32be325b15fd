//! Sends the egress process's questions to the bridge, and matches the answers to them. Many can be pending at once.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::net::TcpStream;
use tokio::sync::oneshot;
use vmtool_trace::OrTrace;

use crate::channel::Channel;
use crate::control::{Answer, ConnectionTerms, FromEgress, Question, RefusalReason, ToEgress};
use crate::lock;
use crate::rules::{Host, Target};

/// An answer, and the descriptor that came with it.
type Reply = (Answer, Option<OwnedFd>);

/// The egress process's end of the channel to the bridge.
pub struct BridgeClient {
    channel: Channel,
    next_id: AtomicU64,
    /// The tasks that are waiting for an answer, by the id of their question.
    pending: Mutex<HashMap<u64, oneshot::Sender<Reply>>>,
}

impl BridgeClient {
    pub fn new(channel: Channel) -> Self {
        Self { channel, next_id: 0.into(), pending: Mutex::default() }
    }

    /// Passes each answer to the task that is waiting for it. Returns only with an error, as when the bridge has gone.
    pub async fn deliver_answers(&self) -> io::Result<()> {
        while let (ToEgress::Answer(id, answer), file) = self.channel.receive().await? {
            if let Some(waiter) = lock(&self.pending).remove(&id) {
                // The task may have been dropped, as when the guest cancels a request.
                waiter.send((answer, file)).ok();
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    /// Sends a question and waits for its answer. Returns `None` if the question cannot be sent.
    async fn ask(&self, question: Question) -> Option<Reply> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (waiter, reply) = oneshot::channel();
        lock(&self.pending).insert(id, waiter);
        if let Err(error) = self.channel.send(&FromEgress::Question(id, question), None).await {
            tracing::debug!(%error, "cannot send a question to the bridge");
            lock(&self.pending).remove(&id);
            return None;
        }
        reply.await.ok()
    }

    /// Asks whether the guest may have an address for `name`.
    pub async fn may_resolve(&self, name: Host) -> bool {
        matches!(self.ask(Question::Resolve(name)).await, Some((Answer::Yes, _)))
    }

    /// Asks the bridge to connect to `target`. Returns `None` if that is refused or fails.
    pub async fn connect(&self, target: Target) -> Option<(TcpStream, ConnectionTerms)> {
        let (Answer::Connected(terms), Some(socket)) = self.ask(Question::Connect(target)).await? else { return None };
        let upstream = TcpStream::from_std(socket.into()).ok_or_trace("register an upstream socket")?;
        Some((upstream, terms))
    }

    /// Reports a refusal, and waits until the bridge has recorded it.
    pub async fn report(&self, target: &Target, reason: RefusalReason) {
        self.ask(Question::Report(target.clone(), reason)).await;
    }
}
