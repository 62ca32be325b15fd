//! Fixtures for the end-to-end tests. `scripts/test` provides their settings, and runs the tests as an ordinary user.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod hosts;
mod namespace;
mod pool;
mod processes;
mod project;
mod relay;
mod remote_machine;
mod session;
mod terminal;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use hosts::{Hosts, TOKEN};
pub use namespace::Namespace;
pub use pool::{SharedSession, shared_refusing_vm, shared_root_vm, shared_vm};
pub use processes::{
    descendants, find_helper, have_ended, is_alive, kill, kill_and_wait, readable_environment, status_field,
};
pub use project::{Outcome, Project, run};
pub use relay::Relay;
pub use remote_machine::RemoteMachine;
pub use session::Session;
pub use terminal::Terminal;

/// Returns one of the variables that `scripts/test` sets.
pub fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run these tests through scripts/test"))
}

/// Returns the folder that holds the binary under test.
pub fn binary_folder() -> PathBuf {
    PathBuf::from(setting("VMTOOL_BIN")).parent().unwrap().to_owned()
}

/// Waits until `condition` holds, and fails after `seconds`. `what` describes the condition in the failure's message.
#[track_caller]
pub fn wait_until(what: &str, seconds: u64, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up after {seconds} s waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
