//! Lets the host have memory back. The balloon reports what is free, and a build leaves most of it in the page cache.

use std::fs::{self, File};
use std::time::{Duration, Instant};

/// A VM that ends sooner does not pay for the driver.
const DRIVER_DELAY: Duration = Duration::from_secs(30);
const IDLE_TIME: Duration = Duration::from_secs(30);
/// Enough for a project's sources and the tools in use.
const KEPT_CACHE_KIB: u64 = 256 << 10;

pub fn load_balloon_later(modules: Vec<File>) {
    let load = move || {
        std::thread::sleep(DRIVER_DELAY);
        modules.into_iter().try_for_each(crate::modules::load)
    };
    std::thread::Builder::new().spawn(load).ok();
}

/// When the last call ended, unless the cache has been trimmed since.
#[derive(Default)]
pub struct Idleness(Option<Instant>);

impl Idleness {
    pub fn begin(&mut self) {
        self.0 = Some(Instant::now());
    }

    /// To be called now and then, while no call runs.
    pub fn trim_if_due(&mut self) {
        if self.0.take_if(|since| since.elapsed() > IDLE_TIME).is_some() {
            // Not on the runtime's threads, which are the user's.
            std::thread::Builder::new().spawn(trim_cache).ok();
        }
    }
}

fn trim_cache() {
    let figures = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let of_files = figures.lines().filter(|line| line.contains("(file):"));
    let cached: u64 = of_files.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum();
    if let Some(excess) = cached.checked_sub(KEPT_CACHE_KIB) {
        // It takes the least used first, and is new in Linux 5.19.
        fs::write("/sys/fs/cgroup/memory.reclaim", format!("{excess}K")).ok();
        // Only large blocks are reported.
        fs::write("/proc/sys/vm/compact_memory", "1").ok();
    }
}
