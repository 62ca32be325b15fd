//! The guest's `/init` program, which is also its built-in `sudo`.

use std::path::Path;
use std::process::ExitCode;

use vmtool_protocol::setup::STARTUP_FILE;

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("sudo")) {
        return vmtool_guest_agent::sudo::main();
    }
    // Outside the guest, the agent would mount over the folders of a real system and then power it off.
    if std::process::id() != 1 || !Path::new(STARTUP_FILE).exists() {
        eprintln!("this program is PID 1 of vmtool's guest, and runs nowhere else");
        return ExitCode::FAILURE;
    }
    vmtool_guest_agent::run()
}
