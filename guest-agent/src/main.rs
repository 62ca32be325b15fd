//! The guest's `/init` program.

use std::path::Path;
use std::process::ExitCode;

use vmtool_protocol::setup::SETUP_FILE;

fn main() -> ExitCode {
    // Outside the guest, the agent would mount over the folders of a real system and then power it off.
    if std::process::id() != 1 || !Path::new(SETUP_FILE).exists() {
        eprintln!("this program is PID 1 of vmtool's guest, and runs nowhere else");
        return ExitCode::FAILURE;
    }
    vmtool_guest_agent::run()
}
