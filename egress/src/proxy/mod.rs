//! Proxies a connection that the bridge has allowed. It either relays the bytes untouched, or inspects
//! each HTTP request.
//!
//! "Upstream" is the server that the guest has connected to. Neither it nor the guest is trusted.

mod body;
pub mod detect;
mod http;
mod opening;
mod prefixed_stream;
mod relay;
mod request_body;
pub mod request_policy;
mod tls;
pub mod websocket;

use std::sync::Arc;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use vmtool_trace::OrTrace;

pub use tls::TlsContext;

use crate::bridge_client::BridgeClient;
use crate::control::{ConnectionTerms, RefusalReason, Secret};
use crate::rules::{Host, Target};
use detect::{ClientHello, DetectedProtocol};
use http::HttpVersion;
use opening::{EarlyRelay, Opening, read_opening};
use prefixed_stream::PrefixedStream;
use relay::relay;
use request_policy::RequestPolicy;

/// A TLS record with the fatal alert `access_denied`, which the guest's client turns into an error message of its own.
const TLS_ALERT_ACCESS_DENIED: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

/// The guest's end of a connection.
pub trait GuestStream: AsyncRead + AsyncWrite + Send + Unpin + 'static {
    /// Ends the connection with a TCP reset, so that the guest cannot mistake what it has received for
    /// a complete reply.
    fn reset(self);
}

/// What every proxied connection shares.
pub struct Proxy {
    pub bridge: BridgeClient,
    pub tls: TlsContext,
    /// All of the session's secrets.
    pub secrets: Vec<Secret>,
}

/// What to do with a connection once its opening has been read.
enum Handling {
    /// Copy the bytes untouched.
    Relay,
    /// Inspect each request of plain HTTP.
    InspectHttp(HttpVersion),
    /// Terminate TLS, and inspect each HTTP request inside it.
    TerminateTls(ClientHello),
    /// Refuse it, because the TLS server name is wrong or missing.
    RefuseServerName(RefusalReason),
    /// Refuse it, because it must be inspected and cannot be.
    RefuseUninspectable,
    /// Close it without a report, because the guest closed its end before it sent anything to refuse.
    Close,
}

/// Traces what became of a connection. Every connection gets one such event.
pub fn trace_verdict(target: &Target, verdict: &'static str) {
    tracing::debug!(host = %target.host, port = target.port, verdict, "connection");
}

impl Proxy {
    /// Proxies one connection until it ends. `upstream` is the socket that the bridge has connected to `target`.
    pub async fn serve_connection(
        self: Arc<Self>,
        mut guest: impl GuestStream,
        mut upstream: TcpStream,
        target: Target,
        terms: ConnectionTerms,
    ) {
        let early_relay = if terms.request_filters.is_empty() { EarlyRelay::Allowed } else { EarlyRelay::Forbidden };
        let Ok(Opening { protocol, unsent, has_relayed }) = read_opening(&mut guest, &mut upstream, early_relay).await
        else {
            trace_verdict(&target, "allowed, but broken before its protocol was known");
            guest.reset();
            return;
        };
        let mut guest = PrefixedStream { prefix: unsent, stream: guest };
        let policy = RequestPolicy {
            secrets: self.secrets_for(&target),
            may_send_secrets: terms.is_mapped_to_loopback || matches!(protocol, DetectedProtocol::Tls(_)),
            request_filters: terms.request_filters,
            target,
        };
        match Handling::choose(protocol, has_relayed, &policy, terms.allows_missing_server_name) {
            Handling::Relay => {
                trace_verdict(&policy.target, "relayed");
                if relay(&mut guest, upstream, |_| None).await.is_err() {
                    guest.stream.reset();
                }
            }
            Handling::InspectHttp(version) => {
                trace_verdict(&policy.target, "inspected as plain HTTP");
                http::serve(self, guest, upstream, version, policy).await;
            }
            Handling::TerminateTls(hello) => self.terminate_tls(guest, upstream, hello, policy).await,
            Handling::RefuseServerName(reason) => {
                trace_verdict(&policy.target, "refused: the TLS server name does not match");
                self.refuse_tls(&mut guest, &policy.target, reason).await;
            }
            Handling::RefuseUninspectable => {
                trace_verdict(&policy.target, "refused: it cannot be inspected");
                self.bridge.report(&policy.target, RefusalReason::Uninspectable).await;
                guest.stream.reset();
            }
            Handling::Close => trace_verdict(&policy.target, "allowed, but closed before its protocol was known"),
        }
    }

    /// Returns the secrets that `target` may receive.
    fn secrets_for(&self, target: &Target) -> Vec<Secret> {
        let is_for_target = |secret: &&Secret| secret.hosts.iter().any(|pattern| pattern.matches(target));
        self.secrets.iter().filter(is_for_target).cloned().collect()
    }

    /// Makes one TLS connection with the server and another with the guest, and proxies HTTP between them.
    ///
    /// The server's handshake comes first, so that the guest is offered exactly the protocol that the server chose.
    async fn terminate_tls(
        self: Arc<Self>,
        mut guest: PrefixedStream<impl GuestStream>,
        upstream: TcpStream,
        hello: ClientHello,
        policy: RequestPolicy,
    ) {
        let target = &policy.target;
        let mut offered = hello.alpn_protocols;
        offered.retain(|protocol| HttpVersion::from_alpn(protocol).is_some());
        let upstream = match self.tls.connect(upstream, &target.host, offered).await {
            Ok(upstream) => upstream,
            Err(error) => {
                trace_verdict(target, "refused: TLS with the server failed");
                self.refuse_tls(&mut guest, target, RefusalReason::UpstreamTlsFailed(error.to_string())).await;
                return;
            }
        };
        trace_verdict(target, "inspected inside TLS");
        let (_, session) = upstream.get_ref();
        let chosen = session.alpn_protocol();
        let version = chosen.and_then(HttpVersion::from_alpn).unwrap_or(HttpVersion::Http1);
        let accepted = self.tls.accept(guest, &target.host, chosen).await;
        let Some(guest) = accepted.ok_or_trace("complete the TLS handshake with the guest") else { return };
        // There is no prefix. The wrapper is here to accept a server that ends TLS without `close_notify`.
        let upstream = PrefixedStream { prefix: Bytes::new(), stream: upstream };
        http::serve(self, guest, upstream, version, policy).await;
    }

    /// Reports a refusal, and then answers the guest's ClientHello with an alert.
    async fn refuse_tls(&self, guest: &mut (impl AsyncWrite + Unpin), target: &Target, reason: RefusalReason) {
        self.bridge.report(target, reason).await;
        guest.write_all(&TLS_ALERT_ACCESS_DENIED).await.ok_or_trace("send a TLS alert to the guest");
    }
}

impl Handling {
    /// Decides how to handle a connection. `protocol` and `has_relayed` are those of its [`Opening`].
    fn choose(
        protocol: DetectedProtocol,
        has_relayed: bool,
        policy: &RequestPolicy,
        allows_missing_server_name: bool,
    ) -> Self {
        let is_narrow = !policy.request_filters.is_empty();
        let wants_inspection = is_narrow || !policy.secrets.is_empty();
        match protocol {
            DetectedProtocol::Tls(hello) => {
                let terminates = !has_relayed && wants_inspection && may_carry_http(&hello);
                let if_missing = if terminates || is_narrow {
                    Err(RefusalReason::ServerNameNeededForInspection)
                } else if allows_missing_server_name {
                    Ok(())
                } else {
                    Err(RefusalReason::ServerNameMissing)
                };
                match check_server_name(&hello, &policy.target.host, if_missing) {
                    Err(reason) => Self::RefuseServerName(reason),
                    Ok(()) if terminates => Self::TerminateTls(hello),
                    Ok(()) if is_narrow => Self::RefuseUninspectable,
                    Ok(()) => Self::Relay,
                }
            }
            DetectedProtocol::Http1 if !has_relayed => Self::InspectHttp(HttpVersion::Http1),
            DetectedProtocol::Http2 if !has_relayed => Self::InspectHttp(HttpVersion::Http2),
            DetectedProtocol::Other | DetectedProtocol::Undecided if !is_narrow => Self::Relay,
            DetectedProtocol::Undecided | DetectedProtocol::PartialTls => Self::Close,
            _ => Self::RefuseUninspectable,
        }
    }
}

/// Checks that the ClientHello is for `host`. `if_missing` is the result if it should name a server and does not.
fn check_server_name(
    hello: &ClientHello,
    host: &Host,
    if_missing: Result<(), RefusalReason>,
) -> Result<(), RefusalReason> {
    match (&hello.server_name, host) {
        (Some(name), _) if name != host => Err(RefusalReason::ServerNameMismatch(name.clone())),
        (None, Host::Name(_)) => if_missing,
        // A client sends no server name when it connects to an address.
        (Some(_), _) | (None, Host::Address(_)) => Ok(()),
    }
}

/// Whether the client offers a version of HTTP, or does not say what it speaks.
fn may_carry_http(hello: &ClientHello) -> bool {
    let offered = &hello.alpn_protocols;
    offered.is_empty() || offered.iter().any(|protocol| HttpVersion::from_alpn(protocol).is_some())
}
