//! Scrubs secrets from an HTTP response while it streams to the guest.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{HeaderMap, HeaderValue};
use tokio::time::{Instant, Sleep};

use crate::secrets::scrubber::Scrubber;

/// The longest start of a secret that is released when the stream stalls.
///
/// A streamed message may end in a secret's first bytes by chance, and the next message may never come, so holding
/// those bytes for ever would hang the client. A longer match would reveal too much, and does not happen by chance.
const MAX_RELEASED_PREFIX: usize = 3;
/// How long the stream must stall before that happens.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);

/// A response body whose secrets are replaced with their placeholders.
pub struct ScrubbedBody {
    /// The upstream server's body, or `None` once its data has ended.
    body: Option<Incoming>,
    scrubber: Scrubber,
    /// The trailers, which wait here until the bytes that were held back have been sent.
    trailers: Option<HeaderMap>,
    stall_timer: Pin<Box<Sleep>>,
}

/// Replaces secrets with their placeholders in the value of every header.
pub fn scrub_headers(headers: &mut HeaderMap, scrubber: &Scrubber) {
    if scrubber.is_empty() {
        return;
    }
    for value in headers.values_mut() {
        *value = HeaderValue::from_bytes(&scrubber.scrub(value.as_bytes())).unwrap_or(HeaderValue::from_static(""));
    }
}

impl ScrubbedBody {
    pub fn new(body: Incoming, scrubber: Scrubber) -> Self {
        Self { body: Some(body), scrubber, trailers: None, stall_timer: Box::pin(tokio::time::sleep(STALL_TIMEOUT)) }
    }
}

impl Body for ScrubbedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body: source, scrubber, trailers, stall_timer } = &mut *self;
        while let Some(body) = source {
            if scrubber.is_empty() {
                return Pin::new(body).poll_frame(context);
            }
            let bytes = match Pin::new(body).poll_frame(context)?.map(|frame| frame.map(Frame::into_data)) {
                Poll::Ready(Some(Ok(data))) => {
                    stall_timer.as_mut().reset(Instant::now() + STALL_TIMEOUT);
                    scrubber.push(&data)
                }
                // The data has ended, either with trailers or without.
                Poll::Ready(last) => {
                    *source = None;
                    if let Some(Err(frame)) = last {
                        *trailers = frame.into_trailers().ok();
                    }
                    scrubber.release()
                }
                Poll::Pending if scrubber.held_len() > 0 && scrubber.partial_match_len() <= MAX_RELEASED_PREFIX => {
                    std::task::ready!(stall_timer.as_mut().poll(context));
                    scrubber.release()
                }
                Poll::Pending => return Poll::Pending,
            };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes.into()))));
            }
        }
        let Some(mut trailers) = trailers.take() else { return Poll::Ready(None) };
        scrub_headers(&mut trailers, scrubber);
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream) && self.scrubber.held_len() == 0 && self.trailers.is_none()
    }

    /// Passes on the upstream hint. It is accurate because hyper asks before the first frame, and scrubbing
    /// keeps the length.
    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
