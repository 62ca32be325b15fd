//! The guest's end of the network: takes its frames, and starts a task for each connection and each name.

pub mod dns;
pub mod frames;
pub mod stack;
mod stream;

use std::future::poll_fn;
use std::io;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tokio::io::ReadBuf;
use tokio::net::UnixDatagram;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use stream::TcpConnection;

use crate::control::{GATEWAY, MAX_CONNECTIONS, MAX_QUESTIONS, Objection};
use crate::lock;
use crate::proxy::Proxy;
use crate::rules::Target;
use dns::{Finding, Names};
use frames::{Flow, MAX_FRAME, Packet};
use stack::Stack;

/// After so many frames the connections get their turn.
const FRAMES_PER_TURN: usize = 16;
/// A guest that sends without reading our replies is made to wait.
const MAX_OUTBOX: usize = 1024;

struct Link {
    stack: Arc<Mutex<Stack>>,
    names: Mutex<Names>,
    proxy: Arc<Proxy>,
    /// One for each task that has no connection. Without one a packet is dropped, and the guest sends it again.
    errands: Arc<Semaphore>,
}

/// Returns only if the link breaks.
pub async fn run(socket: OwnedFd, proxy: Arc<Proxy>) -> io::Result<()> {
    let errands = Arc::new(Semaphore::new(MAX_QUESTIONS - MAX_CONNECTIONS));
    let link = Arc::new(Link { stack: Arc::new(Stack::new().into()), names: Mutex::default(), proxy, errands });
    let (socket, mut frame) = (UnixDatagram::from_std(socket.into())?, vec![0; MAX_FRAME]);
    let mut alarm = std::pin::pin!(tokio::time::sleep_until(Instant::now()));
    poll_fn(|context| {
        lock(&link.stack).driver.clone_from(context.waker());
        link.read_frames(&socket, &mut frame, context)?;
        let mut stack = lock(&link.stack);
        let delay = stack.advance();
        // Room in the outbox lets the stack send more, and us read more.
        let mut has_more = write_frames(&socket, &mut stack, context)? && delay.is_none();
        if let Some(delay) = delay {
            alarm.as_mut().reset(Instant::now() + delay);
            has_more |= alarm.as_mut().poll(context).is_ready();
        }
        if has_more {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}

/// Says whether any went out.
fn write_frames(socket: &UnixDatagram, stack: &mut Stack, context: &mut Context<'_>) -> io::Result<bool> {
    let before = stack.outbox.len();
    while let Some(frame) = stack.outbox.front()
        && socket.poll_send(context, frame)?.is_ready()
    {
        stack.outbox.pop_front();
    }
    Ok(stack.outbox.len() < before)
}

impl Link {
    fn read_frames(
        self: &Arc<Self>,
        socket: &UnixDatagram,
        frame: &mut [u8],
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        for _ in 0..FRAMES_PER_TURN {
            if lock(&self.stack).outbox.len() >= MAX_OUTBOX {
                return Ok(());
            }
            let mut frame = ReadBuf::new(frame);
            match socket.poll_recv(context, &mut frame)? {
                Poll::Pending => return Ok(()),
                Poll::Ready(()) => self.take(frame.filled()),
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }

    fn take(self: &Arc<Self>, frame: &[u8]) {
        let link = self.clone();
        match frames::sort(frame) {
            Some(Packet::Segment(packet)) => lock(&self.stack).receive(packet),
            Some(Packet::Syn(flow, syn)) => self.take_syn(flow, syn),
            Some(Packet::Dns(flow, question)) => {
                if let Some(question) = dns::Question::parse(question) {
                    self.run_errand(async move { link.answer(flow, question).await });
                }
            }
            Some(Packet::NotCarried(remote, refusal)) => self.run_errand(async move {
                link.proxy.bridge.report(&link.target_at(remote), Objection::NotTcp).await;
                link.with_stack(|stack| stack.outbox.push_back(refusal));
            }),
            None => {}
        }
    }

    fn take_syn(self: &Arc<Self>, flow: Flow, syn: &[u8]) {
        let mut stack = lock(&self.stack);
        if !stack.hold(flow, syn) {
            return;
        }
        let (link, target) = (self.clone(), self.target_at(flow.remote));
        if *flow.remote.ip() == GATEWAY {
            stack.refuse(flow, syn);
        } else if stack.connection_count() > MAX_CONNECTIONS {
            stack.refuse(flow, syn);
            self.run_errand(async move { link.proxy.bridge.report(&target, Objection::TooManyConnections).await });
        } else {
            tokio::spawn(link.connect(flow, target, syn.to_vec()));
        }
    }

    /// The handshake waits for the real connection, so that a refusal looks as it would on any network.
    async fn connect(self: Arc<Self>, flow: Flow, target: Target, syn: Vec<u8>) {
        let Some((upstream, terms)) = self.proxy.bridge.connect(target.clone()).await else {
            return self.with_stack(|stack| stack.refuse(flow, &syn));
        };
        let guest = TcpConnection::accept(self.stack.clone(), flow, &syn);
        self.proxy.clone().carry(guest, upstream, target, terms).await;
    }

    async fn answer(&self, flow: Flow, question: dns::Question) {
        let finding = match question.subject() {
            Ok(name) if self.proxy.bridge.resolves(name.clone()).await => {
                Finding::At(lock(&self.names).address_of(&name))
            }
            Ok(_) => Finding::NoSuchName,
            Err(finding) => finding,
        };
        let reply = question.reply(&finding).and_then(|reply| frames::datagram(flow, &reply));
        self.with_stack(|stack| stack.outbox.extend(reply));
    }

    fn target_at(&self, remote: SocketAddrV4) -> Target {
        Target { host: lock(&self.names).host_at(*remote.ip()), port: remote.port() }
    }

    fn run_errand(&self, errand: impl Future<Output = ()> + Send + 'static) {
        if let Ok(permit) = self.errands.clone().try_acquire_owned() {
            tokio::spawn(async move { (errand.await, permit) });
        }
    }

    fn with_stack(&self, work: impl FnOnce(&mut Stack)) {
        let mut stack = lock(&self.stack);
        work(&mut stack);
        stack.driver.wake_by_ref();
    }
}
