//! The guest's `/init`.

use std::process::ExitCode;

fn main() -> ExitCode {
    // Anywhere else it would mount over, and then power off, a real system.
    if std::process::id() != 1 || !std::path::Path::new(vmtool_protocol::setup::SETUP_FILE).exists() {
        eprintln!("this program is PID 1 of vmtool's guest, and runs nowhere else");
        return ExitCode::FAILURE;
    }
    vmtool_guest_agent::run()
}
