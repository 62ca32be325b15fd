//! The streams on which the agent serves the file tools. Each carries one call at a time, and is kept for the next.
//!
//! A reply comes from the guest, so it has the same limits as a JSON-RPC response.

use std::error::Error;
use std::sync::Mutex;

use jsonrpsee::core::ClientError;
use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use vmtool_base::sync::lock;
use vmtool_protocol::client::Client;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::guest::{AgentClient, ToolReply, ToolRequest};
use vmtool_protocol::tool::ToolResult;
use vmtool_protocol::{frame, shape};

/// The most file tools that run at once. Each takes a thread in the guest, and two descriptors on the host.
const MAX_RUNNING: usize = 64;
/// The most streams that are kept while no call uses them.
const MAX_IDLE: usize = 8;

/// One VM's tool streams.
pub struct ToolStreams {
    idle: Mutex<Vec<BufReader<UnixStream>>>,
    slots: Semaphore,
}

impl Default for ToolStreams {
    fn default() -> Self {
        Self { idle: Mutex::default(), slots: Semaphore::new(MAX_RUNNING) }
    }
}

/// The right to use one stream for one call.
pub struct ToolSlot<'s> {
    idle: &'s Mutex<Vec<BufReader<UnixStream>>>,
    _permit: SemaphorePermit<'s>,
}

impl ToolStreams {
    /// Waits until fewer than [`MAX_RUNNING`] calls are running.
    pub async fn reserve(&self) -> ToolSlot<'_> {
        ToolSlot { idle: &self.idle, _permit: self.slots.acquire().await.expect("the semaphore is never closed") }
    }
}

impl ToolSlot<'_> {
    /// Sends a request, and returns its result. Its errors mean what those of a JSON-RPC call to `agent` mean.
    ///
    /// `offer` is awaited only if no stream is idle. If this future is dropped, its stream is closed, so that a late reply
    /// cannot pass for another call's.
    pub async fn call(
        self,
        agent: &Client,
        offer: impl Future<Output = std::io::Result<(u32, UnixStream)>>,
        request: ToolRequest,
    ) -> Result<ToolResult, ClientError> {
        let refused = |cause: String| ClientError::Call(failure(ErrorKind::Other, cause));
        let idle = lock(self.idle).pop();
        let mut stream = match idle {
            Some(stream) => stream,
            None => {
                let (port, stream) = offer.await.map_err(|error| refused(format!("cannot open a stream: {error}")))?;
                agent.serve_tools(port).await?;
                BufReader::with_capacity(1 << 16, stream)
            }
        };
        let reply = exchange(&mut stream, request).await.map_err(ClientError::Transport)?;
        let mut idle = lock(self.idle);
        if idle.len() < MAX_IDLE {
            idle.push(stream);
        }
        reply.map_err(refused)
    }
}

async fn exchange(
    stream: &mut BufReader<UnixStream>,
    request: ToolRequest,
) -> Result<ToolReply, Box<dyn Error + Send + Sync>> {
    frame::write(stream, serde_json::to_string(&request)?).await?;
    let line = frame::read(stream).await?;
    shape::check(&line, shape::RESPONSE)?;
    Ok(serde_json::from_slice(&line)?)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    async fn exchange_with_guest_that_sends(reply: String) -> Result<ToolReply, Box<dyn Error + Send + Sync>> {
        let (ours, mut guests) = UnixStream::pair().unwrap();
        let mut ours = BufReader::new(ours);
        let guest = async {
            guests.write_all(reply.as_bytes()).await.unwrap();
            guests.shutdown().await.unwrap();
        };
        tokio::join!(exchange(&mut ours, ToolRequest::Ping), guest).0
    }

    #[tokio::test]
    async fn a_reply_has_the_limits_of_a_response() {
        let with_details =
            |count| format!(r#"{{"Ok":{{"content":[],"isError":false,"details":[{}0]}}}}"#, "0,".repeat(count));
        assert!(exchange_with_guest_that_sends(with_details(10)).await.unwrap().is_ok());
        for reply in [with_details(shape::RESPONSE.values), "{}\n".to_owned(), String::new()] {
            assert!(exchange_with_guest_that_sends(reply).await.is_err());
        }
    }
}
