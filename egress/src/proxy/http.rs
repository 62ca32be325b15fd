//! Proxies HTTP one request at a time, checking each request and scrubbing each response.
//!
//! Each connection from the guest has exactly one upstream connection, of the same HTTP version, and neither outlives
//! the other. Clients therefore retry and reconnect just as they would without a proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn as client;
use hyper::ext::ReasonPhrase;
use hyper::header::{CONNECTION, CONTENT_ENCODING, HeaderMap, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::server::conn as server;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Mutex, Notify};
use vmtool_trace::OrTrace;

use super::Proxy;
use super::body::{ScrubbedBody, scrub_headers};
use super::relay::relay;
use super::request_body::RequestBody;
use super::request_policy::RequestPolicy;
use super::websocket::WebSocketScrubber;
use crate::control::RefusalReason;
use crate::lock;
use crate::secrets::scrubber::Scrubber;
use crate::secrets::unused::UnusedSecrets;
use crate::secrets::{self, Substitution};

// Together with the limit on connections, these bound the process's memory.
const HTTP1_BUFFER_SIZE: usize = 128 << 10;
const HTTP2_MAX_STREAMS: u32 = 100;
const HTTP2_SEND_BUFFER_SIZE: usize = 16 << 10;
const HTTP2_MAX_HEADER_LIST_SIZE: u32 = 64 << 10;
/// The flow-control window for data from the guest. Each stream gets half, so that one that is not read
/// stalls no other.
const HTTP2_GUEST_WINDOW: u32 = 512 << 10;
/// The same for data from the server. It is large enough for a fast link to a distant one.
const HTTP2_UPSTREAM_WINDOW: u32 = 4 << 20;

/// A response for the guest: either the server's, or the proxy's own refusal.
type GuestResponse = Response<Either<ScrubbedBody, Full<Bytes>>>;

/// The major version of HTTP on a connection.
#[derive(Clone, Copy)]
pub enum HttpVersion {
    Http1,
    Http2,
}

impl HttpVersion {
    /// Returns the version that an ALPN protocol id stands for, if it is HTTP.
    pub fn from_alpn(protocol: &[u8]) -> Option<Self> {
        match protocol {
            b"http/1.1" | b"http/1.0" => Some(Self::Http1),
            b"h2" => Some(Self::Http2),
            _ => None,
        }
    }
}

/// Sends requests on the upstream connection.
enum UpstreamSender {
    /// HTTP/1 takes one request at a time, hence the lock.
    Http1(Mutex<client::http1::SendRequest<RequestBody>>),
    Http2(client::http2::SendRequest<RequestBody>),
}

/// Forwards the requests of one connection.
struct Forwarder {
    proxy: Arc<Proxy>,
    policy: RequestPolicy,
    sender: UpstreamSender,
    /// Notified when the upstream connection will take no more requests.
    upstream_closed: Arc<Notify>,
    /// Whether the last request asked for an upgrade. The upstream connection then ends as HTTP but continues as a
    /// WebSocket, so the guest's connection must not be shut down.
    is_upgrading: AtomicBool,
}

/// A byte stream that hyper can run a connection on.
pub trait IoStream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> IoStream for S {}

/// Proxies HTTP between `guest` and `upstream` until either ends.
pub async fn serve(
    proxy: Arc<Proxy>,
    guest: impl IoStream,
    upstream: impl IoStream,
    version: HttpVersion,
    policy: RequestPolicy,
) {
    // The streams are boxed so that hyper's code is compiled once, and not for each type of stream.
    serve_boxed(proxy, Box::new(guest), Box::new(upstream), version, policy)
        .await
        .ok_or_trace("proxy an HTTP connection");
}

async fn serve_boxed(
    proxy: Arc<Proxy>,
    guest: Box<dyn IoStream>,
    upstream: Box<dyn IoStream>,
    version: HttpVersion,
    policy: RequestPolicy,
) -> hyper::Result<()> {
    let upstream_closed = Arc::new(Notify::new());
    let sender = handshake_upstream(TokioIo::new(upstream), version, upstream_closed.clone()).await?;
    let forwarder = Arc::new(Forwarder { proxy, policy, sender, upstream_closed, is_upgrading: false.into() });
    let service = service_fn({
        let forwarder = forwarder.clone();
        move |request| forwarder.clone().forward(request)
    });
    // This is a macro because hyper's connection types share no trait for `graceful_shutdown`.
    macro_rules! serve_until_either_side_ends {
        ($connection:expr) => {{
            let mut connection = std::pin::pin!($connection);
            tokio::select! {
                biased;
                ended = connection.as_mut() => return ended,
                () = forwarder.upstream_closed.notified() => {}
            }
            if !forwarder.is_upgrading.load(Ordering::Relaxed) {
                connection.as_mut().graceful_shutdown();
            }
            connection.await
        }};
    }
    match version {
        HttpVersion::Http1 => serve_until_either_side_ends!(
            server::http1::Builder::new()
                .preserve_header_case(true)
                .auto_date_header(false)
                .max_buf_size(HTTP1_BUFFER_SIZE)
                .serve_connection(TokioIo::new(guest), service)
                .with_upgrades()
        ),
        HttpVersion::Http2 => serve_until_either_side_ends!(
            server::http2::Builder::new(TokioExecutor::new())
                .auto_date_header(false)
                .max_concurrent_streams(HTTP2_MAX_STREAMS)
                .max_send_buf_size(HTTP2_SEND_BUFFER_SIZE)
                .max_header_list_size(HTTP2_MAX_HEADER_LIST_SIZE)
                .initial_connection_window_size(HTTP2_GUEST_WINDOW)
                .initial_stream_window_size(HTTP2_GUEST_WINDOW / 2)
                .serve_connection(TokioIo::new(guest), service)
        ),
    }
}

/// Starts the client side of the upstream connection, on a task that notifies `closed` when that connection ends.
async fn handshake_upstream(
    upstream: TokioIo<Box<dyn IoStream>>,
    version: HttpVersion,
    closed: Arc<Notify>,
) -> hyper::Result<UpstreamSender> {
    Ok(match version {
        HttpVersion::Http1 => {
            let mut builder = client::http1::Builder::new();
            let (sender, connection) =
                builder.preserve_header_case(true).max_buf_size(HTTP1_BUFFER_SIZE).handshake(upstream).await?;
            tokio::spawn(drive_upstream(connection.with_upgrades(), closed));
            UpstreamSender::Http1(sender.into())
        }
        HttpVersion::Http2 => {
            let (sender, connection) = client::http2::Builder::new(TokioExecutor::new())
                .max_send_buf_size(HTTP2_SEND_BUFFER_SIZE)
                .max_header_list_size(HTTP2_MAX_HEADER_LIST_SIZE)
                .initial_connection_window_size(HTTP2_UPSTREAM_WINDOW)
                .initial_stream_window_size(HTTP2_UPSTREAM_WINDOW / 2)
                .handshake(upstream)
                .await?;
            tokio::spawn(drive_upstream(connection, closed));
            UpstreamSender::Http2(sender)
        }
    })
}

async fn drive_upstream(connection: impl Future<Output = hyper::Result<()>>, closed: Arc<Notify>) {
    connection.await.ok_or_trace("keep an upstream HTTP connection open");
    closed.notify_one();
}

impl Forwarder {
    /// Checks a request, substitutes its secrets, sends it upstream, and returns the scrubbed response.
    ///
    /// An error means that the server broke the request off, and makes hyper do the same to the guest.
    async fn forward(self: Arc<Self>, request: Request<Incoming>) -> hyper::Result<GuestResponse> {
        let (mut head, body) = request.into_parts();
        if let Err(reason) = self.policy.apply(&mut head) {
            return Ok(self.refuse(StatusCode::FORBIDDEN, reason).await);
        }
        // The substitution works on a copy, because the result is discarded if secrets may not be sent.
        let mut headers = head.headers.clone();
        let Substitution { inserted, has_secret, scrubber } =
            secrets::substitute_secrets(&mut headers, &self.policy.secrets);
        let unused = self.policy.secrets.iter().zip(inserted).filter(|(_, is_inserted)| !is_inserted);
        let unused_secrets = Arc::new(UnusedSecrets::new(&head, unused.map(|(secret, _)| secret)).into());
        if self.policy.may_send_secrets {
            head.headers = headers;
        } else if has_secret {
            self.proxy.bridge.report(&self.policy.target, RefusalReason::SecretWithoutTls).await;
        }
        let guest_upgrade = head.extensions.remove::<OnUpgrade>().filter(|_| head.headers.contains_key(UPGRADE));
        self.is_upgrading.store(guest_upgrade.is_some(), Ordering::Relaxed);

        let body = RequestBody { body, unused_secrets: Arc::clone(&unused_secrets) };
        let response = self.send(Request::from_parts(head, body)).await?;
        let (mut head, body) = response.into_parts();
        let reports = lock(&unused_secrets).reports(head.status.is_client_error());
        for reason in reports {
            self.proxy.bridge.report(&self.policy.target, reason).await;
        }
        if has_secret && self.policy.may_send_secrets && is_compressed(&head.headers) {
            return Ok(self.refuse(StatusCode::BAD_GATEWAY, RefusalReason::CompressedResponse).await);
        }
        scrub_headers(&mut head.headers, &scrubber);
        if let Some(phrase) = head.extensions.remove::<ReasonPhrase>()
            && let Ok(scrubbed) = ReasonPhrase::try_from(scrubber.scrub(phrase.as_bytes()))
        {
            head.extensions.insert(scrubbed);
        }
        match (guest_upgrade, head.extensions.remove::<OnUpgrade>()) {
            (Some(guest), Some(upstream)) if head.status == StatusCode::SWITCHING_PROTOCOLS => {
                tokio::spawn(relay_websocket(guest, upstream, scrubber.clone()));
            }
            // The server has declined the upgrade. While `is_upgrading` is set the guest's connection would outlive the
            // upstream one, so it is closed after this response.
            (Some(_), _) => {
                head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
            }
            (None, _) => {}
        }
        Ok(Response::from_parts(head, Either::Left(ScrubbedBody::new(body, scrubber))))
    }

    async fn send(&self, request: Request<RequestBody>) -> hyper::Result<Response<Incoming>> {
        match &self.sender {
            UpstreamSender::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
            UpstreamSender::Http2(sender) => sender.clone().send_request(request).await,
        }
    }

    /// Reports a refusal to the bridge, and builds the response that tells the guest.
    async fn refuse(&self, status: StatusCode, reason: RefusalReason) -> GuestResponse {
        let target = &self.policy.target;
        tracing::trace!(host = %target.host, port = target.port, status = status.as_u16(), "refused a request");
        self.proxy.bridge.report(target, reason).await;
        let text = format!("vmtool refused this request to {target}. Its note after the command's output says why.\n");
        let mut response = Response::new(Either::Right(Full::from(text)));
        *response.status_mut() = status;
        response
    }
}

/// Whether the headers name a content coding or transfer coding that could hide a secret from the scrubber.
fn is_compressed(headers: &HeaderMap) -> bool {
    const PLAIN_CODINGS: [&[u8]; 3] = [b"", b"identity", b"chunked"];
    let is_plain =
        |coding: &HeaderValue| PLAIN_CODINGS.iter().any(|plain| coding.as_bytes().eq_ignore_ascii_case(plain));
    !headers.get_all(CONTENT_ENCODING).iter().chain(headers.get_all(TRANSFER_ENCODING)).all(is_plain)
}

/// Waits until both connections are upgraded, and then relays them, scrubbing the server's messages.
async fn relay_websocket(guest: OnUpgrade, upstream: OnUpgrade, scrubber: Scrubber) {
    let Some((guest, upstream)) = tokio::try_join!(guest, upstream).ok_or_trace("upgrade to a WebSocket") else {
        return;
    };
    let mut scrubber = if scrubber.is_empty() { None } else { Some(WebSocketScrubber::new(scrubber)) };
    let scrub = |bytes: &[u8]| Some(scrubber.as_mut()?.push(bytes));
    if relay(TokioIo::new(guest), TokioIo::new(upstream), scrub).await.is_err() {
        tracing::trace!("a WebSocket ended with an error");
    }
}
