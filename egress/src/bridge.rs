//! The egress process's questions to the bridge, any number at once.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::net::TcpStream;
use tokio::sync::oneshot;

use crate::channel::Channel;
use crate::control::{Answer, FromEgress, Objection, Question, Terms, ToEgress};
use crate::lock;
use crate::rules::{Host, Target};

type Reply = (Answer, Option<OwnedFd>);

pub struct Bridge {
    channel: Channel,
    asked: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Reply>>>,
}

impl Bridge {
    pub fn new(channel: Channel) -> Self {
        Self { channel, asked: 0.into(), waiting: Mutex::default() }
    }

    /// Returns when the bridge has gone.
    pub async fn deliver_answers(&self) -> io::Result<()> {
        while let (ToEgress::Answer(number, answer), file) = self.channel.receive().await? {
            lock(&self.waiting).remove(&number).map(|asker| asker.send((answer, file)));
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    async fn ask(&self, question: Question) -> Option<Reply> {
        let (number, (sender, reply)) = (self.asked.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        lock(&self.waiting).insert(number, sender);
        if self.channel.send(&FromEgress::Question(number, question), None).await.is_err() {
            lock(&self.waiting).remove(&number);
        }
        reply.await.ok()
    }

    pub async fn resolves(&self, name: Host) -> bool {
        matches!(self.ask(Question::Resolve(name)).await, Some((Answer::Yes, _)))
    }

    pub async fn connect(&self, target: Target) -> Option<(TcpStream, Terms)> {
        let (Answer::Connected(terms), Some(socket)) = self.ask(Question::Connect(target)).await? else { return None };
        Some((TcpStream::from_std(socket.into()).ok()?, terms))
    }

    pub async fn report(&self, target: &Target, objection: Objection) {
        self.ask(Question::Report(target.clone(), objection)).await;
    }
}
