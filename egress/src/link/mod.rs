//! The link to the guest. It reads and writes Ethernet frames, and starts a task for each connection and
//! each DNS query.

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

use crate::control::{GATEWAY_ADDRESS, MAX_CONNECTIONS, MAX_QUESTIONS, RefusalReason};
use crate::lock;
use crate::proxy::{Proxy, trace_verdict};
use crate::rules::Target;
use dns::{AddressTable, DnsAnswer, DnsQuery, Resolution};
use frames::{Flow, MAX_FRAME_SIZE, Packet};
use stack::{SynKind, TcpStack};
use stream::GuestTcpStream;

/// The most frames to read before yielding to the connections' tasks.
const FRAMES_PER_POLL: usize = 16;
/// No frame is read while this many are waiting to be sent, so a guest that does not read its replies has to wait.
const MAX_OUTBOX_FRAMES: usize = 1024;

/// The state that the link's task shares with the tasks that it starts.
struct Link {
    stack: Arc<Mutex<TcpStack>>,
    addresses: Mutex<AddressTable>,
    proxy: Arc<Proxy>,
    /// Limits the tasks that do not belong to a connection: those that answer a DNS query or report a refusal.
    task_permits: Arc<Semaphore>,
}

/// Serves the guest's frames on `socket`. Returns only if that socket fails.
pub async fn run(socket: OwnedFd, proxy: Arc<Proxy>) -> io::Result<()> {
    let link = Arc::new(Link {
        stack: Arc::new(Mutex::new(TcpStack::new())),
        addresses: Mutex::default(),
        proxy,
        task_permits: Arc::new(Semaphore::new(MAX_QUESTIONS - MAX_CONNECTIONS)),
    });
    let socket = UnixDatagram::from_std(socket.into())?;
    let mut buffer = vec![0; MAX_FRAME_SIZE];
    let mut timer = std::pin::pin!(tokio::time::sleep_until(Instant::now()));
    poll_fn(|context| {
        lock(&link.stack).link_waker.clone_from(context.waker());
        link.read_frames(&socket, &mut buffer, context)?;
        let mut stack = lock(&link.stack);
        let delay = stack.poll();
        let frames_sent = write_frames(&socket, &mut stack, context)?;
        let should_poll_again = match delay {
            Some(delay) => {
                timer.as_mut().reset(Instant::now() + delay);
                timer.as_mut().poll(context).is_ready()
            }
            // Sending has made room in the outbox, which may let the stack send more and this task read more.
            None => frames_sent > 0,
        };
        if should_poll_again {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}

/// Sends frames from the outbox until it is empty or the socket is full, and returns how many it sent.
fn write_frames(socket: &UnixDatagram, stack: &mut TcpStack, context: &mut Context<'_>) -> io::Result<usize> {
    let mut count = 0;
    while let Some(frame) = stack.outbox.front()
        && socket.poll_send(context, frame)?.is_ready()
    {
        stack.outbox.pop_front();
        count += 1;
    }
    Ok(count)
}

impl Link {
    /// Handles up to [`FRAMES_PER_POLL`] frames from the guest.
    fn read_frames(
        self: &Arc<Self>,
        socket: &UnixDatagram,
        buffer: &mut [u8],
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        for _ in 0..FRAMES_PER_POLL {
            if lock(&self.stack).outbox.len() >= MAX_OUTBOX_FRAMES {
                return Ok(());
            }
            let mut frame = ReadBuf::new(buffer);
            match socket.poll_recv(context, &mut frame)? {
                Poll::Pending => return Ok(()),
                Poll::Ready(()) => self.handle_frame(frame.filled()),
            }
        }
        // More frames may be waiting.
        context.waker().wake_by_ref();
        Ok(())
    }

    fn handle_frame(self: &Arc<Self>, frame: &[u8]) {
        match frames::classify(frame) {
            Some(Packet::Segment(packet)) => lock(&self.stack).receive(packet),
            Some(Packet::Syn(flow, syn)) => self.handle_syn(flow, syn),
            Some(Packet::Dns(flow, payload)) => {
                if let Some(query) = DnsQuery::parse(payload) {
                    self.try_spawn(self.clone().answer_dns_query(flow, query));
                }
            }
            Some(Packet::Unsupported { destination, icmp_error }) => {
                let link = self.clone();
                self.try_spawn(async move {
                    link.proxy.bridge.report(&link.target_at(destination), RefusalReason::NotTcp).await;
                    link.update_stack(|stack| stack.outbox.push_back(icmp_error));
                });
            }
            None => {}
        }
    }

    fn handle_syn(self: &Arc<Self>, flow: Flow, syn: &[u8]) {
        let mut stack = lock(&self.stack);
        if stack.register_syn(flow, syn) == SynKind::Duplicate {
            return;
        }
        let link = self.clone();
        let target = self.target_at(flow.remote);
        if *flow.remote.ip() == GATEWAY_ADDRESS {
            trace_verdict(&target, "refused: the gateway takes no connections");
            stack.refuse(flow, syn);
        } else if stack.connection_count() > MAX_CONNECTIONS {
            trace_verdict(&target, "refused: too many connections");
            stack.refuse(flow, syn);
            self.try_spawn(async move { link.proxy.bridge.report(&target, RefusalReason::TooManyConnections).await });
        } else {
            tokio::spawn(link.serve_connection(flow, target, syn.to_vec()));
        }
    }

    /// Has the bridge connect to `target`, and then proxies the connection.
    ///
    /// The guest's SYN is answered only once the bridge has connected, so that a refusal looks as it would
    /// on any network.
    async fn serve_connection(self: Arc<Self>, flow: Flow, target: Target, syn: Vec<u8>) {
        let Some((upstream, terms)) = self.proxy.bridge.connect(target.clone()).await else {
            trace_verdict(&target, "refused by the bridge, or unreachable");
            self.update_stack(|stack| stack.refuse(flow, &syn));
            return;
        };
        let guest = GuestTcpStream::accept(self.stack.clone(), flow, &syn);
        self.proxy.clone().serve_connection(guest, upstream, target, terms).await;
    }

    async fn answer_dns_query(self: Arc<Self>, flow: Flow, query: DnsQuery) {
        let answer = match query.resolution() {
            Resolution::Immediate(answer) => answer,
            Resolution::AskBridge(name) => {
                let is_allowed = self.proxy.bridge.may_resolve(name.clone()).await;
                tracing::trace!(%name, is_allowed, "DNS query");
                if is_allowed {
                    DnsAnswer::Address(lock(&self.addresses).address_of(&name))
                } else {
                    DnsAnswer::NxDomain
                }
            }
        };
        let frame = query.into_response(&answer).and_then(|response| frames::udp_frame(flow, &response));
        self.update_stack(|stack| stack.outbox.extend(frame));
    }

    /// Returns the target that the guest means by `remote`, whose address may be a synthetic one.
    fn target_at(&self, remote: SocketAddrV4) -> Target {
        Target { host: lock(&self.addresses).host_at(*remote.ip()), port: remote.port() }
    }

    /// Spawns `task` if a permit is free. Otherwise the packet that caused it is dropped, and the guest sends it again.
    fn try_spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Ok(permit) = self.task_permits.clone().try_acquire_owned() {
            tokio::spawn(async move {
                task.await;
                drop(permit);
            });
        }
    }

    /// Changes the stack from another task, and wakes the link's task to send the frames that result.
    fn update_stack(&self, update: impl FnOnce(&mut TcpStack)) {
        let mut stack = lock(&self.stack);
        update(&mut stack);
        stack.link_waker.wake_by_ref();
    }
}
