//! Finding and ending the processes that a test started.

use rustix::process::{Pid, Signal};

/// The state and the parent of a process.
fn state(pid: u32) -> Option<(String, u32)> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

/// Whether the process still runs. A zombie does not.
pub fn is_alive(pid: u32) -> bool {
    state(pid).is_some_and(|(state, _)| state != "Z")
}

/// The id and command line of every process below `ancestor`.
pub fn descendants(ancestor: u32) -> Vec<(u32, String)> {
    let pids = std::fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let children = pids.filter(|pid| state(*pid).is_some_and(|(_, parent)| parent == ancestor));
    let command = |pid| std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default().replace('\0', " ");
    children.flat_map(|pid| [(pid, command(pid))].into_iter().chain(descendants(pid))).collect()
}

/// `None` for a process that has closed itself even to its own user.
pub fn readable_environment(pid: u32) -> Option<String> {
    std::fs::read_to_string(format!("/proc/{pid}/environ")).ok()
}

/// Sends SIGKILL.
pub fn kill(pid: u32) {
    rustix::process::kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL).unwrap();
}
