//! Runs commands as the user, each in its own cgroup, and carries their input and output.

mod cgroup;
mod exit_status;
mod output;
mod reaper;
mod runner;
mod streams;
mod terminal;

pub use cgroup::{CgroupPool, all_command_pids, delegate_all_controllers, kill_all_commands, reclaim_memory};
pub use output::OutputReader;
pub use runner::{CommandRunner, Launch, find_shell};
pub use streams::{ChildStdio, connect_streams, user_pipe};
pub use terminal::Terminal;
