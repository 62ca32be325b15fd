//! Decides how an allowed connection is carried: untouched, or request by request.

mod body;
mod http;
mod relay;
pub mod request;
pub mod sniff;
pub mod tls;
pub mod websocket;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

pub use tls::Tls;

use crate::bridge::Bridge;
use crate::control::{Objection, Secret, Terms};
use crate::rules::{Host, Target};
use http::Version;
use relay::{Replayed, relay};
use request::Checks;
use sniff::{Hello, Speech};

/// A client that stops in the middle of its first line for this long is waiting for an answer, so it is not HTTP's.
const PAUSE: Duration = Duration::from_millis(250);
const GREETING_CHUNK: usize = 4096;
/// A fatal TLS alert, which a client reports in its own words.
const ACCESS_DENIED: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

/// The guest's end of a connection.
pub trait GuestStream: AsyncRead + AsyncWrite + Send + Unpin + 'static {
    /// Ends the connection with a TCP reset, so that the guest cannot take what it got for the whole.
    fn reset(self);
}

pub struct Proxy {
    pub bridge: Bridge,
    pub tls: Tls,
    pub secrets: Vec<Secret>,
}

/// The start of a connection.
struct Opening {
    speech: Speech,
    /// What the guest has sent and the host has not had.
    unsent: Bytes,
    /// Bytes have passed already, so we can no longer stand in between.
    has_begun: bool,
}

impl Proxy {
    pub async fn carry(
        self: Arc<Self>,
        mut guest: impl GuestStream,
        mut host: TcpStream,
        target: Target,
        terms: Terms,
    ) {
        let is_narrow = !terms.requests.is_empty();
        let Ok(Opening { speech, unsent, has_begun }) = open(&mut guest, &mut host, is_narrow).await else {
            return guest.reset();
        };
        let mut guest = Replayed { first: unsent, stream: guest };
        let secrets = self.secrets.iter().filter(|secret| secret.hosts.iter().any(|hosts| hosts.matches(&target)));
        let checks = Checks {
            secrets: secrets.cloned().collect(),
            may_send_secrets: terms.is_mapped_to_loopback || matches!(speech, Speech::Tls(_)),
            requests: terms.requests,
            target,
        };
        let objection = match speech {
            Speech::Tls(hello) if !agrees(&hello, &checks.target.host) => {
                self.bridge.report(&checks.target, Objection::ServerName(hello.server_name)).await;
                return drop(guest.write_all(&ACCESS_DENIED).await);
            }
            Speech::Tls(hello) if !has_begun && (is_narrow || !checks.secrets.is_empty()) && may_be_http(&hello) => {
                return self.terminate(guest, host, hello, checks).await;
            }
            Speech::Http1 if !has_begun => return http::serve(self, guest, host, Version::One, checks).await,
            Speech::Http2 if !has_begun => return http::serve(self, guest, host, Version::Two, checks).await,
            Speech::Tls(_) | Speech::Other | Speech::Undecided if !is_narrow => {
                return if !relay(&mut guest, host, |_| None).await {
                    guest.stream.reset();
                };
            }
            // One side closed before there was anything to object to.
            Speech::Undecided | Speech::PartOfTls => return,
            _ => Objection::Unreadable,
        };
        self.bridge.report(&checks.target, objection).await;
        guest.stream.reset();
    }

    /// The host goes first, so that the guest is offered exactly the protocol that the host chose.
    async fn terminate(
        self: Arc<Self>,
        mut guest: Replayed<impl GuestStream>,
        host: TcpStream,
        hello: Hello,
        checks: Checks,
    ) {
        let protocols = hello.protocols.into_iter().filter(|protocol| Version::named(protocol).is_some()).collect();
        let host = match self.tls.connect(host, &checks.target.host, protocols).await {
            Ok(host) => host,
            Err(error) => {
                self.bridge.report(&checks.target, Objection::Unverified(error.to_string())).await;
                return drop(guest.write_all(&ACCESS_DENIED).await);
            }
        };
        let protocol = host.get_ref().1.alpn_protocol();
        let version = protocol.and_then(Version::named).unwrap_or(Version::One);
        if let Ok(guest) = self.tls.accept(guest, &checks.target.host, protocol).await {
            http::serve(self, guest, Replayed { first: Bytes::new(), stream: host }, version, checks).await;
        }
    }
}

/// A client names no server when it connects to an address.
fn agrees(hello: &Hello, host: &Host) -> bool {
    hello.server_name.as_ref().map_or(matches!(host, Host::Address(_)), |name| name == host)
}

fn may_be_http(hello: &Hello) -> bool {
    hello.protocols.is_empty() || hello.protocols.iter().any(|protocol| Version::named(protocol).is_some())
}

/// Reads until the guest's speech is known, or one side closes. Unless the connection `is_narrow`, a protocol in
/// which the host speaks first, or the guest waits in mid-line, gets under way meanwhile.
async fn open(guest: &mut impl GuestStream, host: &mut TcpStream, is_narrow: bool) -> io::Result<Opening> {
    let (mut greeting, mut sent, mut has_begun, mut host_may_speak) = (Vec::new(), 0, false, true);
    let mut from_host = vec![0; GREETING_CHUNK];
    let speech = loop {
        let speech = sniff::sniff(&greeting);
        if !matches!(speech, Speech::Undecided | Speech::PartOfTls) {
            break speech;
        }
        let may_send = !is_narrow && speech == Speech::Undecided && sent < greeting.len();
        greeting.reserve(GREETING_CHUNK);
        tokio::select! {
            biased;
            count = guest.read_buf(&mut greeting) => if count? == 0 { break speech },
            () = tokio::time::sleep(if has_begun { Duration::ZERO } else { PAUSE }), if may_send => {
                host.write_all(&greeting[sent..]).await?;
                (sent, has_begun) = (greeting.len(), true);
            }
            count = host.peek(&mut from_host), if host_may_speak => match &mut from_host[..count?] {
                // The host can still read, so what the guest sends next must still be checked.
                [] => {
                    guest.shutdown().await?;
                    (host_may_speak, has_begun) = (false, true);
                }
                bytes if is_narrow || (!has_begun && sniff::is_http2_greeting(bytes)) => host_may_speak = false,
                bytes => {
                    host.read_exact(bytes).await?;
                    guest.write_all(bytes).await?;
                    has_begun = true;
                }
            },
        }
    };
    Ok(Opening { speech, unsent: greeting.split_off(sent).into(), has_begun })
}
