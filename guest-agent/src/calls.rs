//! Keeps track of the calls that are running, so that they can be cancelled, and so that the agent knows when it is idle.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use tokio_util::sync::CancellationToken;

use crate::memory::IdleTimer;
use crate::mutex::lock;

/// How many cancellations of unknown calls are remembered. The bridge has far fewer file tools on their way at once.
const MAX_EARLY_CANCELLATIONS: usize = 1024;

/// The running calls. Any thread may use it.
#[derive(Default)]
pub struct Calls(Mutex<CallsState>);

#[derive(Default)]
struct CallsState {
    /// The token that cancels each running call, by the call's id.
    running: HashMap<u64, CancellationToken>,
    /// A file tool's request travels on a stream of its own, so its cancellation can overtake it.
    cancelled_early: VecDeque<u64>,
    is_shutting_down: bool,
    idle_timer: IdleTimer,
}

/// A call, which counts as running until this is dropped.
pub struct RunningCall<'c> {
    calls: &'c Calls,
    id: u64,
    /// Tells the call to stop.
    pub cancel: CancellationToken,
}

impl Calls {
    pub fn begin(&self, id: u64) -> RunningCall<'_> {
        let cancel = CancellationToken::new();
        let mut state = lock(&self.0);
        if state.is_shutting_down || state.cancelled_early.contains(&id) {
            cancel.cancel();
        }
        state.running.insert(id, cancel.clone());
        RunningCall { calls: self, id, cancel }
    }

    /// Cancels the call `id`, even if it has yet to begin.
    pub fn cancel(&self, id: u64) {
        let mut state = lock(&self.0);
        if let Some(token) = state.running.get(&id) {
            token.cancel();
        } else {
            state.cancelled_early.push_front(id);
            state.cancelled_early.truncate(MAX_EARLY_CANCELLATIONS);
        }
    }

    /// Cancels the running calls and all later ones.
    pub fn cancel_all(&self) {
        let mut state = lock(&self.0);
        state.is_shutting_down = true;
        state.running.values().for_each(CancellationToken::cancel);
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).running.is_empty()
    }

    /// Starts to shrink the page cache if no call has run for a while. Only root may call this.
    pub fn reclaim_memory_if_idle(&self) {
        let mut state = lock(&self.0);
        if state.running.is_empty() {
            state.idle_timer.reclaim_if_due();
        }
    }
}

impl Drop for RunningCall<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.calls.0);
        state.running.remove(&self.id);
        state.idle_timer.restart();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cancellation_that_overtakes_its_call_still_counts() {
        let calls = Calls::default();
        calls.cancel(1);
        assert!(calls.is_empty());
        assert_eq!([1, 2].map(|id| calls.begin(id).cancel.is_cancelled()), [true, false]);
    }

    #[test]
    fn no_call_does_anything_after_a_shutdown_has_begun() {
        let calls = Calls::default();
        let earlier = calls.begin(1);
        calls.cancel_all();
        assert!(earlier.cancel.is_cancelled() && calls.begin(2).cancel.is_cancelled());
        drop(earlier);
        assert!(calls.is_empty());
    }
}
