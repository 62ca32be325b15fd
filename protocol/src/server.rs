//! Serves jsonrpsee methods over a byte stream, adding what it leaves to its transports: notifications, batches and
//! the errors for malformed requests.

use std::io;

use jsonrpsee::Methods;
use jsonrpsee::types::{ErrorCode, ErrorObjectOwned};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::frame::{self, FrameError, MAX_FRAME};

/// The code of every error that is ours and not JSON-RPC's own.
pub const FAILURE: i32 = -32000;
/// With so many messages unwritten, their senders wait: a slow reader slows the commands that it watches.
const OUTBOX_SIZE: usize = 8;

tokio::task_local! {
    static REQUEST_ID: Value;
}

/// The id of the request that the calling method serves.
pub fn request_id() -> Value {
    REQUEST_ID.try_with(Value::clone).unwrap_or_default()
}

/// An error of ours.
pub fn failure(message: impl Into<String>) -> ErrorObjectOwned {
    ErrorObjectOwned::owned(FAILURE, message, None::<()>)
}

/// Where messages for the peer go.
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

/// Serves requests concurrently, started in the order of their arrival, until the peer stops sending or reading.
/// Returns those still running; dropping them abandons them.
pub async fn serve(methods: impl Into<Methods>, reader: impl AsyncRead + Unpin, outbox: Outbox) -> JoinSet<()> {
    let methods = methods.into();
    let mut reader = BufReader::with_capacity(1 << 16, reader);
    let mut running = JoinSet::new();
    let mut is_skipping = false;
    loop {
        let frame = tokio::select! {
            frame = frame::read(&mut reader) => frame,
            () = outbox.0.closed() => return running,
        };
        while running.try_join_next().is_some() {}
        let (methods, outbox) = (methods.clone(), outbox.clone());
        match frame {
            Err(FrameError::Closed | FrameError::Io(_)) => return running,
            Err(FrameError::TooLong) if is_skipping => {}
            Err(error @ FrameError::TooLong) => {
                is_skipping = true;
                outbox.send(error_response(&Value::Null, failure(error.to_string()))).await.ok();
            }
            Ok(line) if std::mem::take(&mut is_skipping) || line.trim_ascii().is_empty() => {}
            Ok(line) => {
                running.spawn(async move {
                    if let Some(response) = answer_frame(&methods, &line).await {
                        outbox.send(response).await.ok();
                    }
                });
            }
        }
    }
}

async fn answer_frame(methods: &Methods, frame: &[u8]) -> Option<String> {
    let refuse = |code: ErrorCode| Some(error_response(&Value::Null, code.into()));
    let Ok(message) = serde_json::from_slice::<&RawValue>(frame) else { return refuse(ErrorCode::ParseError) };
    let Ok(batch) = serde_json::from_str::<Vec<&RawValue>>(message.get()) else {
        return answer(methods, message).await;
    };
    if batch.is_empty() {
        return refuse(ErrorCode::InvalidRequest);
    }
    let mut responses = Vec::new();
    for request in batch {
        responses.extend(answer(methods, request).await);
    }
    (!responses.is_empty()).then(|| format!("[{}]", responses.join(",")))
}

#[derive(Deserialize)]
struct Envelope<'a> {
    jsonrpc: String,
    method: String,
    #[serde(default, deserialize_with = "present")]
    id: Option<Value>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

/// Tells `"id": null` from no id, which marks a notification.
fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

async fn answer(methods: &Methods, request: &RawValue) -> Option<String> {
    let invalid = |id: &Value| error_response(id, ErrorCode::InvalidRequest.into());
    let envelope = serde_json::from_str::<Envelope<'_>>(request.get());
    let Some(Envelope { method, id, params, .. }) = envelope.ok().filter(|envelope| envelope.jsonrpc == "2.0") else {
        return Some(invalid(&Value::Null));
    };
    let Some(id) = id else {
        let as_request = json!({"jsonrpc": "2.0", "id": null, "method": method, "params": params});
        methods.raw_json_request(&as_request.to_string(), 1).await.ok();
        return None;
    };
    Some(match REQUEST_ID.scope(id.clone(), methods.raw_json_request(request.get(), 1)).await {
        Ok((response, _)) if response.get().len() < MAX_FRAME => Box::<str>::from(response).into(),
        Ok(_) => error_response(&id, failure(FrameError::TooLong.to_string())),
        Err(_) => invalid(&id),
    })
}

fn error_response(id: &Value, error: ErrorObjectOwned) -> String {
    json!({"jsonrpc": "2.0", "id": id, "error": error}).to_string()
}
