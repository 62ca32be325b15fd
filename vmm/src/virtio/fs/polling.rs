//! Decides how long the device's thread busy-polls for the next request before it sleeps.
//!
//! A request that arrives meanwhile saves the guest a kick, and this thread a sleep and a wake-up. Polling in vain only
//! costs processor time, so it stops after a few misses, and starts again when requests follow each other closely.

use std::time::{Duration, Instant};

/// The length of the next poll, in tenths of the limit, after each number of misses in a row.
const TENTHS_AFTER_MISSES: [u32; 3] = [10, 8, 6];

#[derive(Clone, Copy)]
pub struct AdaptivePoll {
    /// The longest poll. Zero turns polling off.
    limit: Duration,
    misses: usize,
    /// When the last request was completed, if no other has arrived since.
    idle_since: Option<Instant>,
}

impl AdaptivePoll {
    pub fn new(limit: Duration) -> Self {
        Self { limit, misses: 0, idle_since: None }
    }

    fn window(&self) -> Duration {
        self.limit * TENTHS_AFTER_MISSES.get(self.misses).copied().unwrap_or(0) / 10
    }

    /// Notes that a request has been completed, and polls until `has_work` is true or the window has passed.
    pub fn poll(&mut self, mut has_work: impl FnMut() -> bool) {
        if self.limit.is_zero() {
            return;
        }
        let deadline = *self.idle_since.insert(Instant::now()) + self.window();
        while !has_work() && Instant::now() < deadline {
            // The guest may be waiting for this very core.
            std::thread::yield_now();
        }
    }

    /// Notes that a request has arrived.
    pub fn note_request(&mut self) {
        if let Some(since) = self.idle_since.take() {
            self.note_gap(since.elapsed());
        }
    }

    /// Adapts to the time between a reply and the next request.
    fn note_gap(&mut self, gap: Duration) {
        // A gap in which this thread slept includes its wake-up, so a poll might have caught one of twice the limit.
        self.misses = if gap <= self.limit * 2 { 0 } else { self.misses.saturating_add(1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the window after each of `gaps`. All times are in microseconds.
    fn windows(gaps: &[u64]) -> Vec<u128> {
        let mut poll = AdaptivePoll::new(Duration::from_micros(50));
        let window_after = |gap: &u64| {
            poll.note_gap(Duration::from_micros(*gap));
            poll.window().as_micros()
        };
        gaps.iter().map(window_after).collect()
    }

    #[test]
    fn polling_shrinks_and_stops_when_requests_are_far_apart() {
        assert_eq!(windows(&[20, 500, 500, 500, 500]), [50, 40, 30, 0, 0]);
    }

    #[test]
    fn polling_resumes_after_a_short_gap() {
        assert_eq!(windows(&[500, 500, 500, 70]), [40, 30, 0, 50]);
    }
}
