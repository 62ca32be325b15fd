//! Makes the requests that start in the guest, and relays the ssh agent's socket to the host.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use tokio::net::UnixListener;
use vmtool_protocol::host_service::{self, Request, SERVICE_PORTS};
use vmtool_protocol::setup::SSH_AGENT_SOCKET;
use vmtool_protocol::socket::{copy_bidirectional, into_tokio};
use vmtool_trace::OrTrace;

use crate::sys;

/// How long to wait for one of the host's ports to become free.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_DELAY: Duration = Duration::from_millis(20);

/// Sends `request` to the host, and returns the stream on which it replies. It blocks.
pub fn request(request: &Request) -> io::Result<UnixStream> {
    let start = Instant::now();
    while start.elapsed() < CONNECT_TIMEOUT {
        if let Some(mut host) = SERVICE_PORTS.into_iter().find_map(|port| sys::connect_to_host_blocking(port).ok()) {
            host_service::write_request(&mut host, request)?;
            return Ok(host);
        }
        std::thread::sleep(RETRY_DELAY);
    }
    Err(io::Error::other("the host is busy with other requests"))
}

/// Listens on a socket that every account may use, in place of whatever is at `path`.
pub fn listen_for_all(path: &str) -> io::Result<UnixListener> {
    // A client must never find the path missing or closed to it.
    let staged = format!("{path}.new");
    fs::remove_file(&staged).ok();
    let listener = UnixListener::bind(&staged)?;
    fs::set_permissions(&staged, Permissions::from_mode(0o666))?;
    fs::rename(staged, path)?;
    Ok(listener)
}

/// Starts a task that joins each client of the ssh agent's socket to the host's filter.
pub fn relay_ssh_agent() -> io::Result<()> {
    let listener = listen_for_all(SSH_AGENT_SOCKET)?;
    tokio::spawn(async move {
        while let Some((client, _)) = listener.accept().await.ok_or_trace("accept a client of the ssh agent") {
            let connected = tokio::task::spawn_blocking(|| request(&Request::SshAgent)).await;
            let host = connected.map_err(io::Error::other).flatten().and_then(into_tokio);
            if let Some(host) = host.ok_or_trace("reach the host's ssh filter") {
                tokio::spawn(copy_bidirectional(client, host));
            }
        }
    });
    Ok(())
}
