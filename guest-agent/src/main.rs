//! The guest's `/init` program, which is also its built-in `sudo`, its `modprobe`, and Docker's way to `runc`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use vmtool_guest_agent::containers::runc_wrapper;
use vmtool_guest_agent::{modprobe, sudo};
use vmtool_protocol::setup::STARTUP_FILE;

fn main() -> ExitCode {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    match program.file_name().and_then(|name| name.to_str()) {
        Some("sudo") => return sudo::main(),
        Some("runc") => return runc_wrapper::main(),
        // The kernel starts its helper by the program's own path.
        _ if program.ends_with("modprobe") || program == Path::new(modprobe::AGENT_PROGRAM) => return modprobe::main(),
        _ => {}
    }
    // Outside the guest, the agent would mount over the folders of a real system and then power it off.
    if std::process::id() != 1 || !Path::new(STARTUP_FILE).exists() {
        eprintln!("this program is PID 1 of vmtool's guest, and runs nowhere else");
        return ExitCode::FAILURE;
    }
    vmtool_guest_agent::run()
}
