//! Returns unused memory to the host.
//!
//! The balloon driver reports free pages to the host. A build leaves most memory in the page cache, where it is not
//! free, so the agent shrinks that cache when the guest has been idle for a while.

use std::fs::{self, File};
use std::thread;
use std::time::{Duration, Instant};

use vmtool_trace::OrTrace;

use crate::{kernel_modules, process};

/// How long after the boot the balloon driver is loaded. A VM that ends sooner is spared the time that this takes.
const BALLOON_DELAY: Duration = Duration::from_secs(30);
/// How long after the last call the page cache is shrunk.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How much page cache is retained, which is enough for a project's sources and the tools in use.
const RETAINED_CACHE_KIB: u64 = 256 << 10;

/// Loads the balloon driver's modules in the background, after [`BALLOON_DELAY`].
pub fn load_balloon_later(modules: Vec<File>) {
    let load = move || {
        thread::sleep(BALLOON_DELAY);
        modules.into_iter().try_for_each(kernel_modules::load).ok_or_trace("load the balloon driver");
    };
    thread::Builder::new().spawn(load).ok_or_trace("start the thread that loads the balloon driver");
}

/// Shrinks the page cache once in each idle period.
#[derive(Default)]
pub struct IdleTimer {
    /// When the last call ended, or `None` if the cache has been shrunk since then.
    idle_since: Option<Instant>,
}

impl IdleTimer {
    /// Records that a call has just ended.
    pub fn restart(&mut self) {
        self.idle_since = Some(Instant::now());
    }

    /// Starts to shrink the cache if [`IDLE_TIMEOUT`] has passed. Call this periodically while no call is running.
    pub fn reclaim_if_due(&mut self) {
        if self.idle_since.is_some_and(|since| since.elapsed() > IDLE_TIMEOUT) {
            self.idle_since = None;
            // This needs root, and the runtime's blocking threads run as the user.
            thread::Builder::new().spawn(reclaim_page_cache).ok_or_trace("start reclaiming the page cache");
        }
    }
}

fn reclaim_page_cache() {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    // The page cache is the sum of `Active(file)` and `Inactive(file)`.
    let cache_lines = meminfo.lines().filter(|line| line.contains("(file):"));
    let cached_kib: u64 = cache_lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum();
    if let Some(excess_kib) = cached_kib.checked_sub(RETAINED_CACHE_KIB) {
        tracing::debug!(excess_kib, "reclaiming the page cache");
        process::reclaim_memory(excess_kib).ok_or_trace("reclaim the page cache");
        // The balloon reports only large free blocks, which compaction creates.
        fs::write("/proc/sys/vm/compact_memory", "1").ok_or_trace("compact memory");
    }
}
