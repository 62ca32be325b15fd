//! The guest's network, against servers on loopback. Rules about addresses are tested where they are decided.

mod ports;
mod rules;
mod secrets;
mod slow;

use vmtool_tests::{Session, descendants};

/// The session's process whose command line has `role`.
fn process_of(session: &Session, role: &str) -> u32 {
    descendants(session.child.id()).into_iter().find(|(_, command)| command.contains(role)).unwrap().0
}

fn status_field(pid: u32, name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse().ok()).unwrap()
}
