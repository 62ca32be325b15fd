//! Runs the local end of a transfer over a link.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use vmtool_base::task::blocking;
use vmtool_protocol::socket::into_tokio;
use vmtool_settings::Settings;
use vmtool_trace::OrTrace;

use super::{Link, LinkError};
use crate::transfer::{self, Direction, TransferOptions, TransferReport};

/// How long the link gets to close after the transfer has ended.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a transfer has not finished.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error(transparent)]
    Local(#[from] io::Error),
    #[error(transparent)]
    Link(LinkError),
    /// The remote end has already printed the cause.
    #[error("the transfer has failed on the remote machine")]
    Remote,
}

/// Runs an upload or a download. The report holds what was done, even if it fails.
pub async fn run(
    link: Link,
    settings: Arc<Settings>,
    direction: Direction,
    options: TransferOptions,
) -> (TransferReport, Result<(), TransferError>) {
    let mut report = TransferReport::default();
    let (sender, receiver) = std::sync::mpsc::channel();
    let result = converse(link, move |stream| {
        let result = transfer::run_local_end(&settings, direction, options, (stream, stream), &mut report);
        // The receiver has gone if the transfer was abandoned.
        sender.send(report).ok();
        result
    });
    let result = result.await;
    (receiver.try_recv().unwrap_or_default(), result)
}

/// Runs `work`, which blocks, with a stream that leads to the remote end of a transfer.
pub async fn converse<T: Send + 'static>(
    link: Link,
    work: impl FnOnce(&UnixStream) -> io::Result<T> + Send + 'static,
) -> Result<T, TransferError> {
    let (for_work, for_link) = UnixStream::pair()?;
    let (input, output) = into_tokio(for_link)?.into_split();
    let relay = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(link.relay(input, output)));
    let result = blocking(move || work(&for_work)).await;
    let joined = tokio::time::timeout(CLOSE_TIMEOUT, relay).await.ok_or_trace("wait for the link to close");
    result.map_err(|error| match joined.and_then(|joined| joined.ok_or_trace("relay the link")) {
        _ if !transfer::is_disconnect(&error) => error.into(),
        Some(Err(lost)) => TransferError::Link(lost),
        Some(Ok(crate::error::OWN_FAILURE)) => TransferError::Remote,
        _ => error.into(),
    })
}
