//! The transport to a pod. Each message of an `exec` WebSocket starts with a byte that names its stream.
//!
//! The client library's own reader is not used, because it stops sending while nobody reads the output. The remote end
//! would then miss our keepalives.

use futures_util::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::tungstenite::Message;
use tokio_util::task::AbortOnDropHandle;
use vmtool_settings::config::ObjectName;

use super::cluster::{ApiError, Cluster};
use super::manifest::{CONTAINER, LINK_COMMAND};
use crate::remote::{self, ErrorPrinter, Transport};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
/// The stream on which the command's result arrives, when it has exited.
const RESULT: u8 = 3;
/// The message that closes the stream which its next byte names.
const CLOSE: u8 = 255;
const BUFFER_SIZE: usize = 64 << 10;

/// Starts the remote end of a link in `pod`.
pub async fn connect(cluster: &Cluster, pod: &ObjectName) -> Result<Transport, ApiError> {
    let connection = cluster.exec(pod, CONTAINER, &LINK_COMMAND).await?;
    let can_close_input = connection.supports_stream_close();
    let (mut outgoing, mut incoming) = connection.into_stream().split();
    let (writer, mut input) = tokio::io::duplex(BUFFER_SIZE);
    let (mut output, reader) = tokio::io::duplex(BUFFER_SIZE);
    let send = async move {
        while let chunk @ [_, ..] = &remote::next_chunk(&mut input).await[..] {
            outgoing.send(Message::binary([&[STDIN], chunk].concat())).await?;
        }
        outgoing.send(if can_close_input { Message::binary(vec![CLOSE, STDIN]) } else { Message::Close(None) }).await
    };
    let receive = async move {
        let mut errors = ErrorPrinter::default();
        while let Some(Ok(message)) = incoming.next().await {
            let Message::Binary(message) = message else { continue };
            match &message[..] {
                // When the link has been closed, the rest of the output is dropped.
                [STDOUT, bytes @ ..] => drop(output.write_all(bytes).await),
                [STDERR, bytes @ ..] => errors.print(bytes),
                [RESULT, result @ ..] if !result.is_empty() => return exit_code(result),
                _ => {}
            }
        }
        None
    };
    let pump = AbortOnDropHandle::new(tokio::spawn(async move {
        let send = async {
            // If sending fails, so will receiving.
            send.await.ok();
            std::future::pending().await
        };
        tokio::select! {
            code = receive => code,
            never = send => never,
        }
    }));
    let exit = Box::pin(async move { pump.await.ok().flatten() });
    Ok(Transport { name: format!("to the pod {pod}"), reader: Box::new(reader), writer: Box::new(writer), exit })
}

/// Reads the exit code from the `Status` with which the command has ended.
fn exit_code(result: &[u8]) -> Option<i32> {
    let status: serde_json::Value = serde_json::from_slice(result).ok()?;
    tracing::debug!(%status, "the command in the pod has ended");
    if status["status"] == "Success" {
        Some(0)
    } else {
        status["details"]["causes"][0]["message"].as_str()?.parse().ok()
    }
}
