//! Serves jsonrpsee methods over a byte stream, adding what it leaves to its transports: notifications, batches and
//! the errors for malformed requests.

#[cfg(test)]
mod tests;

use std::io;

use jsonrpsee::Methods;
use jsonrpsee::types::{ErrorCode, ErrorObjectOwned};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::error::{ErrorKind, failure};
use crate::frame::{self, FrameError, MAX_FRAME};
use crate::shape;

/// How many messages can wait to be written. Further senders wait, so a slow reader slows the commands whose output it
/// reads.
const OUTBOX_SIZE: usize = 8;
/// How many frames can be unanswered at once. The next one stays unread until there is room.
const MAX_RUNNING: usize = 4096;
/// The most requests in one batch. Two bytes of a batch can cause a response that is forty times as long.
const MAX_BATCH: usize = 1024;

tokio::task_local! {
    static REQUEST_ID: Value;
}

/// Returns the id of the request that the calling method is serving, or null outside a method.
pub fn request_id() -> Value {
    REQUEST_ID.try_with(Value::clone).unwrap_or_default()
}

/// The queue of messages for the peer.
#[derive(Clone)]
pub struct Outbox(mpsc::Sender<String>);

impl Outbox {
    /// Starts a task that writes messages to `writer`. It ends when every clone of the outbox is gone.
    pub fn start(
        mut writer: impl AsyncWrite + Unpin + Send + 'static,
    ) -> (Self, tokio::task::JoinHandle<io::Result<()>>) {
        let (sender, mut messages) = mpsc::channel(OUTBOX_SIZE);
        let writing = tokio::spawn(async move {
            while let Some(message) = messages.recv().await {
                frame::write(&mut writer, message).await?;
            }
            Ok(())
        });
        (Self(sender), writing)
    }

    /// Sends a notification.
    pub async fn notify(&self, method: &str, params: impl Serialize) -> io::Result<()> {
        self.send(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string()).await
    }

    async fn send(&self, message: String) -> io::Result<()> {
        self.0.send(message).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Serves requests concurrently, starting them in the order of their arrival, until the peer stops sending or reading.
///
/// Returns the requests that are still running. Dropping the set abandons them.
pub async fn serve(methods: impl Into<Methods>, reader: impl AsyncRead + Unpin, outbox: Outbox) -> JoinSet<()> {
    serve_until(methods, reader, outbox, std::future::pending()).await
}

/// Like [`serve`], but also reads no further request once `stop` has completed.
pub async fn serve_until(
    methods: impl Into<Methods>,
    reader: impl AsyncRead + Unpin,
    outbox: Outbox,
    stop: impl Future<Output = ()>,
) -> JoinSet<()> {
    let mut stop = std::pin::pin!(stop);
    let methods = methods.into();
    let mut reader = BufReader::with_capacity(1 << 16, reader);
    let mut running = JoinSet::new();
    // Set while the rest of an over-long line is being discarded.
    let mut is_skipping = false;
    loop {
        let frame = tokio::select! {
            frame = frame::read(&mut reader), if running.len() < MAX_RUNNING => frame,
            _ = running.join_next(), if running.len() >= MAX_RUNNING => continue,
            () = outbox.0.closed() => return running,
            () = &mut stop => return running,
        };
        while running.try_join_next().is_some() {}
        let methods = methods.clone();
        let outbox = outbox.clone();
        // A send fails only if the peer has stopped reading, which ends this loop.
        match frame {
            Err(FrameError::Closed | FrameError::Io(_)) => return running,
            Err(FrameError::TooLong) if is_skipping => {}
            Err(FrameError::TooLong) => {
                is_skipping = true;
                outbox.send(too_long(&Value::Null)).await.ok();
            }
            Ok(line) if std::mem::take(&mut is_skipping) || line.trim_ascii().is_empty() => {}
            Ok(line) => {
                running.spawn(async move {
                    if let Some(response) = answer_frame(&methods, &line).await {
                        // Only ids that fill a frame by themselves can still make it too long.
                        let fits = response.len() < MAX_FRAME;
                        outbox.send(if fits { response } else { too_long(&Value::Null) }).await.ok();
                    }
                });
            }
        }
    }
}

/// Serves a request or a batch, and returns the response. There is none if the frame holds only notifications.
async fn answer_frame(methods: &Methods, frame: &[u8]) -> Option<String> {
    if let Err(error) = shape::check(frame, shape::REQUEST) {
        return Some(error_response(
            &scalar_id(frame).unwrap_or_default(),
            failure(ErrorKind::InvalidRequest, error.to_string()),
        ));
    }
    let refuse = |code: ErrorCode| Some(error_response(&Value::Null, code.into()));
    let Ok(message) = serde_json::from_slice::<&RawValue>(frame) else { return refuse(ErrorCode::ParseError) };
    let Ok(batch) = serde_json::from_str::<Vec<&RawValue>>(message.get()) else {
        return answer(methods, message, MAX_FRAME).await;
    };
    if batch.is_empty() {
        return refuse(ErrorCode::InvalidRequest);
    }
    if batch.len() > MAX_BATCH {
        let error = failure(ErrorKind::InvalidRequest, format!("a batch holds more than {MAX_BATCH} calls"));
        return Some(error_response(&Value::Null, error));
    }
    let mut responses = Vec::new();
    let mut room = MAX_FRAME;
    for request in batch {
        if let Some(response) = answer(methods, request, room).await {
            room = room.saturating_sub(response.len() + 1);
            responses.push(response);
        }
    }
    if responses.is_empty() { None } else { Some(format!("[{}]", responses.join(","))) }
}

/// Extracts the id of a refused request, so that its caller gets an answer. The rest of the frame is only skipped over,
/// because it is too large or too deep to build.
fn scalar_id(frame: &[u8]) -> Option<Value> {
    #[derive(Deserialize)]
    struct Identified<'a> {
        #[serde(borrow)]
        id: &'a RawValue,
    }
    if !frame.trim_ascii_start().starts_with(b"{") {
        return None;
    }
    let id = serde_json::from_slice::<Identified<'_>>(frame).ok()?.id.get();
    if id.starts_with(['[', '{']) { None } else { serde_json::from_str(id).ok() }
}

/// A request. Its parameters stay as text, because not all JSON fits in a `Value`.
#[derive(Serialize, Deserialize)]
struct Request<'a> {
    jsonrpc: String,
    method: String,
    #[serde(default, deserialize_with = "present")]
    id: Option<Value>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

/// A response, which has either a result or an error.
#[derive(Serialize, Deserialize)]
struct Response<'a> {
    jsonrpc: &'a str,
    id: Value,
    #[serde(borrow, default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    result: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    error: Option<&'a RawValue>,
}

/// Deserialises a field in which `null` is a value. A null id marks a request, while a missing id marks a notification.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// Serves one request, and returns its response unless it is a notification. A response that does not fit in `room` bytes
/// is replaced by an error.
async fn answer(methods: &Methods, request: &RawValue, room: usize) -> Option<String> {
    let invalid = |id: &Value| error_response(id, ErrorCode::InvalidRequest.into());
    let parsed = serde_json::from_str::<Request<'_>>(request.get()).ok().filter(|parsed| {
        let has_scalar_id = !matches!(parsed.id, Some(Value::Bool(_) | Value::Array(_) | Value::Object(_)));
        // serde would also take an array that holds the fields in order.
        parsed.jsonrpc == "2.0" && has_scalar_id && request.get().starts_with('{')
    });
    let Some(mut request) = parsed else { return Some(invalid(&Value::Null)) };
    // jsonrpsee takes no notification, and no id that is negative or has a fraction, so it always gets a null id.
    let id = request.id.take();
    let response = REQUEST_ID.scope(id.clone().unwrap_or_default(), call_method(methods, &request)).await;
    let id = id?;
    Some(match response.and_then(|response| with_id(&response, id.clone())) {
        Ok(response) if response.len() < room => response,
        Ok(_) => too_long(&id),
        Err(_) => invalid(&id),
    })
}

async fn call_method(methods: &Methods, request: &Request<'_>) -> serde_json::Result<Box<RawValue>> {
    let (response, _subscription) = methods.raw_json_request(&serde_json::to_string(request)?, 1).await?;
    Ok(response)
}

/// Puts the client's own id back into a response from jsonrpsee.
fn with_id(response: &RawValue, id: Value) -> serde_json::Result<String> {
    serde_json::to_string(&Response { id, ..serde_json::from_str(response.get())? })
}

fn too_long(id: &Value) -> String {
    error_response(id, failure(ErrorKind::InvalidRequest, FrameError::TooLong.to_string()))
}

fn error_response(id: &Value, error: ErrorObjectOwned) -> String {
    json!({"jsonrpc": "2.0", "id": id, "error": error}).to_string()
}
