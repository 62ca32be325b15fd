//! Keeps the guest's clock with the host's, which stamps the workspace's files and may have slept meanwhile.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, Timespec, clock_settime};

/// The host's time is always a little old when it arrives, so being ahead by less than this is no error.
const MAX_LEAD: Duration = Duration::from_secs(1);

pub fn follow(host: SystemTime) {
    let is_right = SystemTime::now().duration_since(host).is_ok_and(|lead| lead < MAX_LEAD);
    if !is_right && let Ok(Ok(time)) = host.duration_since(SystemTime::UNIX_EPOCH).map(Timespec::try_from) {
        clock_settime(ClockId::Realtime, time).ok();
    }
}
