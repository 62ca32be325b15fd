//! What the end-to-end tests share. `scripts/test` provides the settings, and runs them as an ordinary user.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod far;
mod hosts;
mod processes;
mod project;
mod session;
mod terminal;

use std::time::{Duration, Instant};

pub use far::{Far, Wire};
pub use hosts::{Hosts, TOKEN};
pub use processes::{descendants, is_alive, kill, readable_environment};
pub use project::{Outcome, Project, run};
pub use session::Session;
pub use terminal::Terminal;

/// One of the variables that `scripts/test` sets.
pub fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run these tests through scripts/test"))
}

/// Waits until `condition` holds, and fails after `seconds`.
#[track_caller]
pub fn wait_until(what: &str, seconds: u64, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up after {seconds} s waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
