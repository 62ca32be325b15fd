//! Keeps the guest's clock with the host's, which stamps the workspace's files and may have slept meanwhile.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, Timespec, clock_settime};

/// The host's time is always a little old when it arrives, so being ahead by less than this is no error.
const MAX_LEAD: Duration = Duration::from_secs(1);
/// Each step disturbs the guest's timers, so between calls a smaller lag is left alone.
const MAX_LAG: Duration = Duration::from_millis(500);

/// At the start of a call.
pub fn follow(host: SystemTime) {
    if !SystemTime::now().duration_since(host).is_ok_and(|lead| lead < MAX_LEAD) {
        set(host);
    }
}

/// At any other time. It never goes back, as a busy guest may hear of the host's time late.
pub fn catch_up(host: SystemTime) {
    if host.duration_since(SystemTime::now()).is_ok_and(|lag| lag > MAX_LAG) {
        set(host);
    }
}

fn set(time: SystemTime) {
    if let Ok(Ok(time)) = time.duration_since(SystemTime::UNIX_EPOCH).map(Timespec::try_from) {
        clock_settime(ClockId::Realtime, time).ok();
    }
}
