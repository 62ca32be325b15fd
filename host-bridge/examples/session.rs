//! Starts a session in a folder, calls two tools, and stops it: `cargo run --example session -- FOLDER [OPTION...]`.
//!
//! It needs `vmtool` on `PATH`, or its path in `VMTOOL_BIN`.

use serde_json::json;

fn main() -> Result<(), vmtool::Error> {
    let mut arguments = std::env::args().skip(1);
    let (folder, options) = (arguments.next().unwrap_or_else(|| ".".into()), arguments.collect::<Vec<_>>());
    let session = vmtool::Session::start(folder, &options.iter().map(String::as_str).collect::<Vec<_>>())?;

    let listing = session.call("ls", json!({}))?;
    println!("{}", listing.text);
    let command = session.call("bash", json!({"command": "uname -n"}))?;
    println!("uname -n gave {:?}, and exit code {:?}", command.text, command.exit_code);

    session.stop()
}
