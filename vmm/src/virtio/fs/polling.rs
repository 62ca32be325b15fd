//! Decides how long the device's thread busy-polls for the next request before it sleeps.
//!
//! A request that arrives meanwhile saves the guest a kick, and this thread a sleep and a wake-up. Polling in vain only
//! costs processor time, so it stops after a few misses, and starts again when requests follow each other closely.

use std::time::{Duration, Instant};

/// The length of the next poll, in tenths of the limit, after each number of misses in a row.
const TENTHS_AFTER_MISSES: [u32; 3] = [10, 8, 6];
/// A poll may last this many times as long as a typical request takes to serve. On a slow host, such as one that is itself
/// a VM, the guest needs longer for its next request, and a kick and a wake-up cost more.
const LIMIT_PER_SERVICE_TIME: u32 = 4;
const MAX_LIMIT: Duration = Duration::from_millis(4);
/// The number of requests over which the typical time is averaged.
const AVERAGED_REQUESTS: u32 = 8;

#[derive(Clone, Copy)]
pub struct AdaptivePoll {
    /// The longest poll on a fast host. Zero turns polling off.
    min_limit: Duration,
    /// A moving average of the time from a request's arrival to its reply.
    service_time: Duration,
    misses: usize,
    /// When the current request arrived.
    busy_since: Option<Instant>,
    /// When the last request was completed, if no other has arrived since.
    idle_since: Option<Instant>,
}

impl AdaptivePoll {
    pub fn new(min_limit: Duration) -> Self {
        Self { min_limit, service_time: Duration::ZERO, misses: 0, busy_since: None, idle_since: None }
    }

    fn limit(&self) -> Duration {
        (self.service_time * LIMIT_PER_SERVICE_TIME).max(self.min_limit)
    }

    fn window(&self) -> Duration {
        self.limit() * TENTHS_AFTER_MISSES.get(self.misses).copied().unwrap_or(0) / 10
    }

    /// Notes that a request has been completed, and polls until `has_work` is true or the window has passed.
    pub fn poll(&mut self, mut has_work: impl FnMut() -> bool) {
        if self.min_limit.is_zero() {
            return;
        }
        let now = *self.idle_since.insert(Instant::now());
        if let Some(since) = self.busy_since.take() {
            self.note_service_time(now - since);
        }
        let deadline = now + self.window();
        while !has_work() && Instant::now() < deadline {
            // The guest may be waiting for this very core.
            std::thread::yield_now();
        }
    }

    /// Notes that a request has arrived.
    pub fn note_request(&mut self) {
        let now = *self.busy_since.insert(Instant::now());
        if let Some(since) = self.idle_since.take() {
            self.note_gap(now - since);
        }
    }

    /// Notes that the request has gone to the pool. Its time says nothing about the host's speed.
    pub fn note_slow_request(&mut self) {
        self.busy_since = None;
    }

    fn note_service_time(&mut self, time: Duration) {
        let time = time.min(MAX_LIMIT / LIMIT_PER_SERVICE_TIME);
        self.service_time = (self.service_time * (AVERAGED_REQUESTS - 1) + time) / AVERAGED_REQUESTS;
    }

    /// Adapts to the time between a reply and the next request.
    fn note_gap(&mut self, gap: Duration) {
        // A gap in which this thread slept includes its wake-up, so a poll might have caught one of twice the limit.
        self.misses = if gap <= self.limit() * 2 { 0 } else { self.misses.saturating_add(1) };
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
    fn the_limit_follows_the_speed_of_the_host_within_bounds() {
        let mut poll = AdaptivePoll::new(Duration::from_micros(50));
        let mut limit_after = |service_time| {
            (0..100).for_each(|_| poll.note_service_time(Duration::from_micros(service_time)));
            poll.limit().as_micros().next_multiple_of(10)
        };
        assert_eq!([5, 500, 60_000, 5].map(&mut limit_after), [50, 2000, 4000, 50]);
    }

    #[test]
    fn polling_resumes_after_a_short_gap() {
        assert_eq!(windows(&[500, 500, 500, 70]), [40, 30, 0, 50]);
    }
}
