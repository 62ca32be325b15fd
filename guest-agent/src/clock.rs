//! Keeps the guest's clock in sync with the host's.
//!
//! The host's clock sets the timestamps of the workspace's files, and the guest's falls behind while the host sleeps.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, Timespec, clock_settime};
use vmtool_trace::OrTrace;

/// How far the guest's clock may be ahead at the start of a call. The host's time is a little old when it arrives.
const MAX_LEAD: Duration = Duration::from_secs(1);
/// How far the guest's clock may be behind between calls. Setting it disturbs timers, so a small lag is left alone.
const MAX_LAG: Duration = Duration::from_millis(500);

/// Sets the clock at the start of a call, if it is behind the host's at all or ahead by [`MAX_LEAD`] or more.
pub fn sync(host_time: SystemTime) {
    let is_slightly_ahead = SystemTime::now().duration_since(host_time).is_ok_and(|lead| lead < MAX_LEAD);
    if !is_slightly_ahead {
        set(host_time);
    }
}

/// Whether the clock is so far from the host's that a file tool, which runs no process, needs [`sync`] first.
pub fn is_far_from(host_time: SystemTime) -> bool {
    match SystemTime::now().duration_since(host_time) {
        Ok(lead) => lead >= MAX_LEAD,
        Err(lag) => lag.duration() > MAX_LAG,
    }
}

/// Moves the clock forward if it is more than [`MAX_LAG`] behind the host's.
///
/// It never moves the clock back, because a busy guest may receive the host's time late.
pub fn catch_up(host_time: SystemTime) {
    if host_time.duration_since(SystemTime::now()).is_ok_and(|lag| lag > MAX_LAG) {
        set(host_time);
    }
}

fn set(time: SystemTime) {
    if let Ok(since_epoch) = time.duration_since(SystemTime::UNIX_EPOCH)
        && let Ok(time) = Timespec::try_from(since_epoch)
    {
        clock_settime(ClockId::Realtime, time).ok_or_trace("set the clock");
    }
}
