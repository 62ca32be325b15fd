//! The body of a reply on its way to the guest, with secrets taken out as it streams.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{HeaderMap, HeaderValue};
use tokio::time::{Instant, Sleep};

use crate::secrets::scrubber::Scrubber;

/// A message in a stream may end in a secret's first bytes by chance, and the next one never come. So this many
/// are released after a pause. More would give too much away, and do not match by chance.
const MAX_RELEASED: usize = 3;
const PAUSE: Duration = Duration::from_millis(250);

pub struct Scrubbed {
    /// `None` once it has ended.
    body: Option<Incoming>,
    scrubber: Scrubber,
    trailers: Option<HeaderMap>,
    pause: Pin<Box<Sleep>>,
}

pub fn scrub_headers(headers: &mut HeaderMap, scrubber: &Scrubber) {
    for value in headers.values_mut().filter(|_| !scrubber.is_idle()) {
        *value = HeaderValue::from_bytes(&scrubber.scrub(value.as_bytes())).unwrap_or(HeaderValue::from_static(""));
    }
}

impl Scrubbed {
    pub fn new(body: Incoming, scrubber: Scrubber) -> Self {
        Self { body: Some(body), scrubber, trailers: None, pause: Box::pin(tokio::time::sleep(PAUSE)) }
    }
}

impl Body for Scrubbed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body: source, scrubber, trailers, pause } = &mut *self;
        while let Some(body) = source {
            if scrubber.is_idle() {
                return Pin::new(body).poll_frame(context);
            }
            let bytes = match Pin::new(body).poll_frame(context)?.map(|frame| frame.map(Frame::into_data)) {
                Poll::Ready(Some(Ok(data))) => {
                    pause.as_mut().reset(Instant::now() + PAUSE);
                    scrubber.push(&data)
                }
                Poll::Ready(last) => {
                    (*source, *trailers) = (None, last.and_then(|frame| frame.err()?.into_trailers().ok()));
                    scrubber.release()
                }
                Poll::Pending if scrubber.held() > 0 && scrubber.at_stake() <= MAX_RELEASED => {
                    std::task::ready!(pause.as_mut().poll(context));
                    scrubber.release()
                }
                Poll::Pending => return Poll::Pending,
            };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes.into()))));
            }
        }
        trailers.iter_mut().for_each(|trailers| scrub_headers(trailers, scrubber));
        Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream) && self.scrubber.held() == 0 && self.trailers.is_none()
    }

    /// hyper asks before the first frame, and scrubbing changes no length.
    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
