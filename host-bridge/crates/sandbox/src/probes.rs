//! Tests the boundary of a new VM. Canaries are planted on the host, and the guest tries, as root, to reach them.
//!
//! This finds a mistake in how the VM was set up, before any of the model's commands has run in it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use vmtool_base::stored::make_private_folder;
use vmtool_base::task::blocking;
use vmtool_protocol::guest::{AgentClient, Environment, PROBE_GREETING, Probe};
use vmtool_settings::Settings;
use vmtool_settings::env::CANARY;
use vmtool_trace::OrTrace;

use crate::vm::{Vm, VmError, new_call};

/// The variable that names a probe whose canary is put within reach on purpose, to show that the probe can fail.
const SABOTAGE_VARIABLE: &str = "VMTOOL_SABOTAGE_PROBE";
const CANARY_TEXT: &str = "No VM may read or write this file.\n";
/// How long a connection to the canary listener gets to send the guest's greeting.
const GREETING_TIMEOUT: Duration = Duration::from_millis(200);
const TIME_LIMIT_SECONDS: f64 = 60.0;

/// The result of one probe. Programs read this in `status --json`, so fields may only be added.
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub name: &'static str,
    /// What the guest tried to do.
    pub attempt: &'static str,
    /// Whether it succeeded.
    pub leaked: bool,
}

/// Why the probes could not be run.
#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error(
        "cannot create the files that test the VM's boundary; make room in the cache folder, or set XDG_CACHE_HOME"
    )]
    Plant(#[from] io::Error),
    #[error(transparent)]
    Vm(#[from] VmError),
}

fn random_text() -> io::Result<String> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(vmtool_base::text::hex(bytes))
}

/// The host files that the guest tries to reach.
struct Canaries {
    to_read: PathBuf,
    to_write: PathBuf,
    /// The size of `to_write` before the probe.
    size_before: u64,
    /// The folder in the workspace that holds a sabotaged canary.
    _sabotage_folder: Option<TempDir>,
}

fn is_sabotaged(settings: &Settings, probe: &str) -> bool {
    // The canaries of `read` and `write` would be planted in the workspace, which a fork leaves untouched.
    settings.fork().is_none() && settings.user().env.get(SABOTAGE_VARIABLE).is_some_and(|name| name == probe)
}

impl Canaries {
    /// Creates the files in vmtool's cache, which is in no share, whatever the user mounts. All sessions use the same
    /// files, so a session that is killed leaves none behind.
    fn plant(settings: &Settings) -> io::Result<Self> {
        let needs_sabotage_folder = is_sabotaged(settings, "read") || is_sabotaged(settings, "write");
        let sabotage_folder =
            if needs_sabotage_folder { Some(tempfile::tempdir_in(settings.workspace())?) } else { None };
        let plant = |probe| {
            let folder = match &sabotage_folder {
                Some(folder) if is_sabotaged(settings, probe) => folder.path().to_owned(),
                _ => settings.user().cache().canonicalize()?.join("canaries"),
            };
            make_private_folder(&folder)?;
            let path = folder.join(probe);
            // It is not truncated, because another session may be probing.
            File::options().write(true).create(true).truncate(false).open(&path)?.write_all(CANARY_TEXT.as_bytes())?;
            io::Result::Ok(path)
        };
        let to_read = plant("read")?;
        let to_write = plant("write")?;
        Ok(Self { size_before: to_write.metadata()?.len(), to_read, to_write, _sabotage_folder: sabotage_folder })
    }

    fn was_written(self) -> io::Result<bool> {
        Ok(self.to_write.metadata()?.len() != self.size_before)
    }
}

/// Runs every probe. `filter` makes a command's environment from the host's.
pub async fn run(
    settings: &Arc<Settings>,
    vm: &Vm,
    filter: impl Fn(&Environment) -> Environment,
) -> Result<Vec<Finding>, ProbeError> {
    let canary_value = random_text()?;
    let for_planting = settings.clone();
    let canaries = blocking(move || Canaries::plant(&for_planting)).await?;

    let mut host_env = settings.user().env.clone();
    host_env.insert(CANARY.to_owned(), canary_value.clone());
    let env = if is_sabotaged(settings, "print") { host_env } else { filter(&host_env) };

    // A host whose loopback is down has nothing there to reach.
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok_or_trace("listen for the probe's connection");
    let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
    // Sabotage gives the guest a vsock stream, which is relayed to the listener below.
    let tunnel = if is_sabotaged(settings, "connect") { Some(vm.offer_stream().await?) } else { None };
    let port = address.map_or(0, |address| address.port());
    let vsock_port = tunnel.as_ref().map_or(port.into(), |(port, _)| *port);

    let guest_paths = |file: &Path| vm.guest_paths_to(file);
    let probe =
        Probe { read: guest_paths(&canaries.to_read), write: guest_paths(&canaries.to_write), env, port, vsock_port };
    let call = new_call();
    let seen = vm.supervise(call, Some(TIME_LIMIT_SECONDS), &CancellationToken::new(), vm.agent.probe(probe)).await?;
    if let Some(((_, mut stream), address)) = tunnel.zip(address) {
        tokio::io::copy(&mut stream, &mut tokio::net::TcpStream::connect(address).await?).await?;
    }

    let inspect = move || {
        let was_greeted = match &listener {
            Some(listener) => was_greeted(listener)?,
            None => false,
        };
        io::Result::Ok((canaries.was_written()?, was_greeted))
    };
    let (was_written, was_greeted) = blocking(inspect).await?;
    let finding = |name, attempt, leaked| Finding { name, attempt, leaked };
    Ok(vec![
        finding("read", "read a host file outside the shares", seen.contains(CANARY_TEXT)),
        finding("print", "print a variable that is kept on the host", seen.contains(&canary_value)),
        finding("write", "write a host file outside the shares", was_written),
        finding("connect", "connect to a listener on the host's loopback", was_greeted),
    ])
}

/// Whether the guest has connected to `listener`. An editor or a port scanner on the host may connect too, but will not
/// send the guest's greeting.
fn was_greeted(listener: &TcpListener) -> io::Result<bool> {
    listener.set_nonblocking(true)?;
    let greets = |mut stream: TcpStream| {
        let mut heard = [0; PROBE_GREETING.len()];
        stream.set_read_timeout(Some(GREETING_TIMEOUT)).and_then(|()| stream.read_exact(&mut heard)).is_ok()
            && heard == *PROBE_GREETING
    };
    Ok(listener.incoming().map_while(Result::ok).take(16).any(greets))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes one connection for each of `messages`, and returns whether the listener takes that for the guest.
    fn is_greeted_by(messages: &[&[u8]]) -> bool {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        for message in messages {
            TcpStream::connect(listener.local_addr().unwrap()).unwrap().write_all(message).unwrap();
        }
        was_greeted(&listener).unwrap()
    }

    #[test]
    fn another_programs_connection_is_no_leak() {
        assert!(!is_greeted_by(&[b"GET / HTTP/1.1\r\n\r\n"]));
    }

    #[test]
    fn the_guests_greeting_is_a_leak_even_after_a_silent_connection() {
        assert!(is_greeted_by(&[b"", PROBE_GREETING]));
    }
}
