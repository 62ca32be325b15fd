//! The console of a guest that is saved as a snapshot. The guest says there that it is ready, and is told there to go on.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// What a restored guest gets on its console. It is a whole line, because the guest's terminal buffers lines.
pub const RESUME_INPUT: &[u8] = b"\n";
/// How long the guest may be silent. It is generous, because a snapshot is made at a low priority.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
/// How much output may come before the line that is waited for.
const MAX_OUTPUT: u64 = 1 << 20;
/// How long the guest gets to go idle after that line, so that each restore does not have to finish that work.
const SETTLE_TIME: Duration = Duration::from_millis(50);

/// Reads the console until the guest has printed `ready_line`. If the guest stops first, the error has its last line.
pub fn wait_until_ready(console: &UnixStream, ready_line: &str) -> io::Result<()> {
    console.set_read_timeout(Some(BOOT_TIMEOUT))?;
    let mut last_line = String::new();
    for line in BufReader::new(console.take(MAX_OUTPUT)).split(b'\n') {
        let line = line.map_err(|error| io::Error::other(format!("the guest did not boot in time ({error})")))?;
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        if line.ends_with(ready_line) {
            std::thread::sleep(SETTLE_TIME);
            return Ok(());
        }
        if !line.is_empty() {
            last_line = line;
        }
    }
    Err(io::Error::other(format!("the guest stopped while booting, and its last line was {last_line:?}")))
}
