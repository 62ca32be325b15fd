//! Reads the start of a connection until its protocol is known, without stalling protocols that are not HTTP or TLS.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::detect::{DetectedProtocol, detect_protocol, is_http2_server_preface};

/// How long to wait for the rest of the guest's first line. A client that stalls longer in the middle of it is waiting
/// for an answer, so it is not an HTTP client.
const FIRST_LINE_TIMEOUT: Duration = Duration::from_millis(250);
const READ_SIZE: usize = 4096;

/// Whether bytes may pass between the guest and the server before the protocol is known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EarlyRelay {
    /// They may. Protocols need this if the server speaks first, or if the client waits in the middle of a line.
    Allowed,
    /// They may not, because the connection may carry only requests that the proxy has checked.
    Forbidden,
}

/// What happened at the start of a connection.
pub struct Opening {
    pub protocol: DetectedProtocol,
    /// The bytes from the guest that have not been sent to the server.
    pub unsent: Bytes,
    /// Whether bytes, or the end of the server's stream, have been relayed already. If so, it is too late to terminate
    /// TLS or to proxy HTTP.
    pub has_relayed: bool,
}

/// Reads from `guest` until its protocol is known, or it closes its end.
pub async fn read_opening(
    guest: &mut (impl AsyncRead + AsyncWrite + Unpin),
    upstream: &mut TcpStream,
    early_relay: EarlyRelay,
) -> io::Result<Opening> {
    let may_relay = early_relay == EarlyRelay::Allowed;
    let mut from_guest = Vec::new();
    // How much of `from_guest` has been sent to the server.
    let mut sent = 0;
    let mut from_upstream = vec![0; READ_SIZE];
    let mut watches_upstream = true;
    let mut has_relayed = false;
    let protocol = loop {
        let protocol = detect_protocol(&from_guest);
        if !protocol.needs_more_bytes() {
            break protocol;
        }
        let may_send = may_relay && protocol == DetectedProtocol::Undecided && sent < from_guest.len();
        let send_delay = if has_relayed { Duration::ZERO } else { FIRST_LINE_TIMEOUT };
        from_guest.reserve(READ_SIZE);
        tokio::select! {
            biased;
            count = guest.read_buf(&mut from_guest) => {
                if count? == 0 {
                    break protocol;
                }
            }
            () = tokio::time::sleep(send_delay), if may_send => {
                upstream.write_all(&from_guest[sent..]).await?;
                sent = from_guest.len();
                has_relayed = true;
            }
            count = upstream.peek(&mut from_upstream), if watches_upstream => {
                let bytes = &mut from_upstream[..count?];
                if bytes.is_empty() {
                    // The server has closed its sending half. It can still read, so the guest's bytes must
                    // still be checked.
                    guest.shutdown().await?;
                    watches_upstream = false;
                    has_relayed = true;
                } else if !may_relay || (!has_relayed && is_http2_server_preface(bytes)) {
                    // The bytes stay in the socket, for whatever handles the connection once the protocol is known.
                    watches_upstream = false;
                } else {
                    upstream.read_exact(bytes).await?;
                    guest.write_all(bytes).await?;
                    has_relayed = true;
                }
            }
        }
    };
    Ok(Opening { protocol, unsent: from_guest.split_off(sent).into(), has_relayed })
}
