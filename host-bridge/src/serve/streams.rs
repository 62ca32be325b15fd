//! Carries the bytes of a process or a transfer over JSON-RPC: `input` requests one way, and `output` notifications the
//! other. Each direction is flow-controlled, so a stream of any size takes bounded memory.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use jsonrpsee::core::RpcResult;
use serde_json::Value;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use vmtool_base::sync::lock;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::process::{Acknowledge, Chunk, Input, OutputStream};
use vmtool_protocol::server::{Outbox, request_id};
use vmtool_sandbox::session::{OutputSink, SignalChannel, TerminalChannel};

/// How much input is accepted before the guest has read it.
const INPUT_BUFFER_SIZE: usize = 512 << 10;
/// The smallest window. One piece of output must fit in it.
const MIN_WINDOW: u32 = 64 << 10;

/// The streams of one client's running requests, by the requests' ids.
#[derive(Clone)]
pub struct Streams {
    outbox: Outbox,
    open: Arc<Mutex<HashMap<Value, Arc<Endpoints>>>>,
}

/// What a client can reach of one running request.
#[derive(Default)]
pub struct Endpoints {
    /// The lock is fair, so the pieces of the input keep their order.
    input: tokio::sync::Mutex<Option<DuplexStream>>,
    /// The bytes of output that may still be sent, if the request has a window.
    credit: Option<Semaphore>,
    window: usize,
    pub signals: Option<Arc<SignalChannel>>,
    pub terminal: Option<Arc<TerminalChannel>>,
}

impl Endpoints {
    /// Returns endpoints whose output is limited to `window` unacknowledged bytes, if that is given.
    pub fn new(
        window: Option<u32>,
        signals: Option<Arc<SignalChannel>>,
        terminal: Option<Arc<TerminalChannel>>,
    ) -> Self {
        let window = window.map(|bytes| bytes.max(MIN_WINDOW) as usize);
        Self { credit: window.map(Semaphore::new), window: window.unwrap_or(0), signals, terminal, ..Self::default() }
    }

    /// Lets the client send input, and returns the reading end.
    pub fn open_input(&mut self) -> DuplexStream {
        let (writer, reader) = tokio::io::duplex(INPUT_BUFFER_SIZE);
        *self.input.get_mut() = Some(writer);
        reader
    }
}

/// Keeps a request's endpoints within the client's reach until it is dropped.
pub struct OpenRequest {
    streams: Streams,
    id: Value,
    endpoints: Arc<Endpoints>,
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        lock(&self.streams.open).remove(&self.id);
    }
}

impl Streams {
    pub fn new(outbox: Outbox) -> Self {
        Self { outbox, open: Arc::default() }
    }

    /// Registers the current request's endpoints. Nothing may be awaited before this, or its first input could be lost.
    pub fn open(&self, endpoints: Endpoints) -> RpcResult<OpenRequest> {
        let (id, endpoints) = (request_id(), Arc::new(endpoints));
        let mut open = lock(&self.open);
        if id.is_null() || open.contains_key(&id) {
            return Err(failure(ErrorKind::InvalidRequest, "this method needs an id that no running request has"));
        }
        open.insert(id.clone(), endpoints.clone());
        Ok(OpenRequest { streams: self.clone(), id, endpoints })
    }

    /// Returns the endpoints of the request `id`, unless it has ended.
    pub fn get(&self, id: &Value) -> Option<Arc<Endpoints>> {
        lock(&self.open).get(id).cloned()
    }

    /// Passes input on, and returns once there is room for more. The result is whether its reader still takes any.
    pub async fn input(&self, Input { id, data, end }: Input) -> bool {
        let Some(endpoints) = self.get(&id) else { return false };
        let mut input = endpoints.input.lock().await;
        let Some(writer) = input.as_mut() else { return false };
        let is_open = writer.write_all(&data.0).await.is_ok();
        if end {
            *input = None;
        }
        is_open
    }

    pub fn acknowledge(&self, Acknowledge { id, bytes }: &Acknowledge) {
        if let Some(Endpoints { credit: Some(credit), window, .. }) = self.get(id).as_deref() {
            credit.add_permits((*bytes as usize).min(window.saturating_sub(credit.available_permits())));
        }
    }
}

impl OpenRequest {
    /// Returns a sink that sends `output` notifications. Once `cancel` is triggered, it waits for no acknowledgement.
    pub fn sink(&self, stream: OutputStream, cancel: &CancellationToken) -> ChunkSender {
        let Self { streams, id, endpoints } = self;
        ChunkSender {
            outbox: streams.outbox.clone(),
            id: id.clone(),
            stream,
            endpoints: endpoints.clone(),
            cancel: cancel.clone(),
        }
    }
}

/// Sends one stream of a request's output to the client.
pub struct ChunkSender {
    outbox: Outbox,
    id: Value,
    stream: OutputStream,
    endpoints: Arc<Endpoints>,
    cancel: CancellationToken,
}

impl OutputSink for ChunkSender {
    async fn accept(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some(credit) = &self.endpoints.credit {
            let count = u32::try_from(bytes.len()).map_err(io::Error::other)?;
            let granted = self.cancel.run_until_cancelled(credit.acquire_many(count)).await;
            granted.and_then(Result::ok).ok_or(io::ErrorKind::BrokenPipe)?.forget();
        }
        self.outbox
            .notify("output", Chunk { id: self.id.clone(), stream: self.stream, data: Bytes(bytes.to_vec()) })
            .await
    }
}
