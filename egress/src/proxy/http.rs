//! Carries HTTP request by request. One connection of the guest's has one to the host, of the same version, and
//! neither outlives the other: so clients retry and reconnect as they would without us.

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

use super::Proxy;
use super::body::{Scrubbed, scrub_headers};
use super::relay::relay;
use super::request::Checks;
use super::websocket::Messages;
use crate::control::Objection;
use crate::secrets::scrubber::Scrubber;
use crate::secrets::{self, Swapped};

// With the number of connections, these bound our memory.
const HTTP1_BUFFER: usize = 128 << 10;
const HTTP2_STREAMS: u32 = 100;
const HTTP2_SEND_BUFFER: usize = 16 << 10;
const HTTP2_HEADERS: u32 = 64 << 10;
const WINDOW_FOR_GUEST: u32 = 512 << 10;
/// Enough for a fast line to a distant host. A stream gets half, so that one that is not read stalls no other.
const WINDOW_FOR_HOST: u32 = 4 << 20;

type Reply = Response<Either<Scrubbed, Full<Bytes>>>;

#[derive(Clone, Copy)]
pub enum Version {
    One,
    Two,
}

impl Version {
    /// By its name in TLS.
    pub fn named(protocol: &[u8]) -> Option<Self> {
        match protocol {
            b"http/1.1" | b"http/1.0" => Some(Self::One),
            b"h2" => Some(Self::Two),
            _ => None,
        }
    }
}

enum Sender {
    One(Mutex<client::http1::SendRequest<Incoming>>),
    Two(client::http2::SendRequest<Incoming>),
}

struct Exchange {
    proxy: Arc<Proxy>,
    checks: Checks,
    sender: Sender,
    /// Told when the host will take no more requests.
    host_is_done: Arc<Notify>,
    /// Then the host's connection ends as HTTP, but must go on as a WebSocket.
    is_upgrading: AtomicBool,
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

pub async fn serve(proxy: Arc<Proxy>, guest: impl Stream, host: impl Stream, version: Version, checks: Checks) {
    // Boxed, so that hyper is compiled once.
    serve_boxed(proxy, Box::new(guest), Box::new(host), version, checks).await.ok();
}

async fn serve_boxed(
    proxy: Arc<Proxy>,
    guest: Box<dyn Stream>,
    host: Box<dyn Stream>,
    version: Version,
    checks: Checks,
) -> hyper::Result<()> {
    let host_is_done = Arc::new(Notify::new());
    let sender = greet(TokioIo::new(host), version, host_is_done.clone()).await?;
    let exchange = Arc::new(Exchange { proxy, checks, sender, host_is_done, is_upgrading: false.into() });
    let service = service_fn({
        let exchange = exchange.clone();
        move |request| exchange.clone().forward(request)
    });
    macro_rules! until_either_ends {
        ($connection:expr) => {{
            let mut connection = std::pin::pin!($connection);
            tokio::select! {
                biased;
                ended = connection.as_mut() => return ended,
                () = exchange.host_is_done.notified() => {}
            }
            if !exchange.is_upgrading.load(Ordering::Relaxed) {
                connection.as_mut().graceful_shutdown();
            }
            connection.await
        }};
    }
    match version {
        Version::One => until_either_ends!(
            server::http1::Builder::new()
                .preserve_header_case(true)
                .auto_date_header(false)
                .max_buf_size(HTTP1_BUFFER)
                .serve_connection(TokioIo::new(guest), service)
                .with_upgrades()
        ),
        Version::Two => until_either_ends!(
            server::http2::Builder::new(TokioExecutor::new())
                .auto_date_header(false)
                .max_concurrent_streams(HTTP2_STREAMS)
                .max_send_buf_size(HTTP2_SEND_BUFFER)
                .max_header_list_size(HTTP2_HEADERS)
                .initial_connection_window_size(WINDOW_FOR_GUEST)
                .initial_stream_window_size(WINDOW_FOR_GUEST / 2)
                .serve_connection(TokioIo::new(guest), service)
        ),
    }
}

async fn greet(host: TokioIo<Box<dyn Stream>>, version: Version, done: Arc<Notify>) -> hyper::Result<Sender> {
    Ok(match version {
        Version::One => {
            let mut builder = client::http1::Builder::new();
            let (sender, connection) =
                builder.preserve_header_case(true).max_buf_size(HTTP1_BUFFER).handshake(host).await?;
            tokio::spawn(async move { (connection.with_upgrades().await, done.notify_one()) });
            Sender::One(sender.into())
        }
        Version::Two => {
            let (sender, connection) = client::http2::Builder::new(TokioExecutor::new())
                .max_send_buf_size(HTTP2_SEND_BUFFER)
                .max_header_list_size(HTTP2_HEADERS)
                .initial_connection_window_size(WINDOW_FOR_HOST)
                .initial_stream_window_size(WINDOW_FOR_HOST / 2)
                .handshake(host)
                .await?;
            tokio::spawn(async move { (connection.await, done.notify_one()) });
            Sender::Two(sender)
        }
    })
}

impl Exchange {
    /// An error breaks off the guest's request, as the host broke off ours.
    async fn forward(self: Arc<Self>, request: Request<Incoming>) -> hyper::Result<Reply> {
        let (mut head, body) = request.into_parts();
        if let Err(objection) = self.checks.apply(&mut head) {
            return Ok(self.refuse(StatusCode::FORBIDDEN, objection).await);
        }
        let mut headers = head.headers.clone();
        let Swapped { has_secret, scrubber } = secrets::swap_in(&mut headers, &self.checks.secrets);
        if self.checks.may_send_secrets {
            head.headers = headers;
        } else if has_secret {
            self.proxy.bridge.report(&self.checks.target, Objection::SecretInClear).await;
        }
        let guest_upgrade = head.extensions.remove::<OnUpgrade>().filter(|_| head.headers.contains_key(UPGRADE));
        self.is_upgrading.store(guest_upgrade.is_some(), Ordering::Relaxed);

        let sent = self.send(Request::from_parts(head, body)).await;
        let (mut head, body) = sent?.into_parts();
        if has_secret && self.checks.may_send_secrets && is_compressed(&head.headers) {
            return Ok(self.refuse(StatusCode::BAD_GATEWAY, Objection::CompressedReply).await);
        }
        scrub_headers(&mut head.headers, &scrubber);
        if let Some(reason) = head.extensions.remove::<ReasonPhrase>() {
            ReasonPhrase::try_from(scrubber.scrub(reason.as_bytes())).ok().map(|reason| head.extensions.insert(reason));
        }
        match (guest_upgrade, head.extensions.remove::<OnUpgrade>()) {
            (Some(guest), Some(host)) if head.status == StatusCode::SWITCHING_PROTOCOLS => {
                tokio::spawn(carry_websocket(guest, host, scrubber.clone()));
            }
            (Some(_), _) => drop(head.headers.insert(CONNECTION, HeaderValue::from_static("close"))),
            (None, _) => {}
        }
        Ok(Response::from_parts(head, Either::Left(Scrubbed::new(body, scrubber))))
    }

    async fn send(&self, request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
        match &self.sender {
            Sender::One(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
            Sender::Two(sender) => sender.clone().send_request(request).await,
        }
    }

    async fn refuse(&self, status: StatusCode, objection: Objection) -> Reply {
        let target = &self.checks.target;
        self.proxy.bridge.report(target, objection).await;
        let text = format!("vmtool refused this request to {target}. Its note after the command's output says why.\n");
        let mut reply = Response::new(Either::Right(Full::from(text)));
        *reply.status_mut() = status;
        reply
    }
}

fn is_compressed(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(CONTENT_ENCODING).iter().chain(headers.get_all(TRANSFER_ENCODING));
    codings.any(|coding| {
        ![&b""[..], b"identity", b"chunked"].iter().any(|plain| coding.as_bytes().eq_ignore_ascii_case(plain))
    })
}

async fn carry_websocket(guest: OnUpgrade, host: OnUpgrade, scrubber: Scrubber) -> hyper::Result<bool> {
    let (guest, host) = tokio::try_join!(guest, host)?;
    let mut messages = (!scrubber.is_idle()).then(|| Messages::new(scrubber));
    Ok(relay(TokioIo::new(guest), TokioIo::new(host), |bytes| Some(messages.as_mut()?.push(bytes))).await)
}
