//! Keeps blocking work off the async runtime's only thread, where it would stall every call, timer and cancellation.

use tracing::Span;

/// Runs `work` on the runtime's pool of blocking threads. If the future is dropped, the work still runs to its end.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let span = Span::current();
    match tokio::task::spawn_blocking(move || span.in_scope(work)).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this future.
        Err(_) => std::future::pending().await,
    }
}
