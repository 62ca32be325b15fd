//! Finds, inspects and ends the processes that a test has started.

use std::process::Child;

use rustix::process::{Pid, Signal};

/// Returns the state and the parent of a process, from `/proc/PID/stat`.
fn state_and_parent(pid: u32) -> Option<(String, u32)> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

/// Returns whether the process still runs. A zombie does not.
pub fn is_alive(pid: u32) -> bool {
    state_and_parent(pid).is_some_and(|(state, _)| state != "Z")
}

/// Returns whether none of the processes, as [`descendants`] lists them, still runs.
pub fn have_ended(processes: &[(u32, String)]) -> bool {
    !processes.iter().any(|(pid, _)| is_alive(*pid))
}

/// Returns the id and command line of every process below `ancestor`, with parents before their children.
pub fn descendants(ancestor: u32) -> Vec<(u32, String)> {
    let pids = std::fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let mut found = Vec::new();
    for pid in pids {
        if state_and_parent(pid).is_some_and(|(_, parent)| parent == ancestor) {
            let command_line = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            found.push((pid, command_line.replace('\0', " ")));
            found.extend(descendants(pid));
        }
    }
    found
}

/// Returns the first process below `ancestor` that has `role`, such as `__vmm`, in its command line.
pub fn find_helper(ancestor: u32, role: &str) -> Option<u32> {
    descendants(ancestor).into_iter().find(|(_, line)| line.contains(role)).map(|(pid, _)| pid)
}

/// Returns the number in a field of `/proc/PID/status`, such as `RssAnon`. Sizes there are in KiB.
pub fn status_field(pid: u32, name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}

/// Returns a process's environment, or `None` if it is not dumpable, which hides that even from its own user.
pub fn readable_environment(pid: u32) -> Option<String> {
    std::fs::read_to_string(format!("/proc/{pid}/environ")).ok()
}

/// Sends SIGKILL.
pub fn kill(pid: u32) {
    rustix::process::kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL).unwrap();
}

/// Sends SIGKILL to a child, unless it has ended already, and reaps it.
pub fn kill_and_wait(child: &mut Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}
