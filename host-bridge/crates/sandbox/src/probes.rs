//! Proves the boundary of a new VM: we plant canaries on the host, and have the guest's root go for them.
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

use crate::vm::{Vm, VmError, new_call};

/// Names a probe whose canary is to be put within reach, to show that the probe can fail.
const SABOTAGE: &str = "VMTOOL_SABOTAGE_PROBE";
const IN_FILE: &str = "No VM may read or write this file.\n";
const GREETING_PATIENCE: Duration = Duration::from_millis(200);
const TIME_LIMIT_SECONDS: f64 = 60.0;

/// Programs read this in `status --json`: fields may only be added.
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub name: &'static str,
    /// What the guest tried to do.
    pub attempt: &'static str,
    pub leaked: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("cannot plant the canaries that prove the VM's boundary; make room in the cache, or set XDG_CACHE_HOME")]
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
    _exposed: Option<TempDir>,
}

fn is_sabotaged(settings: &Settings, probe: &str) -> bool {
    settings.user().env.get(SABOTAGE).is_some_and(|name| name == probe)
}

impl Canaries {
    /// They go in vmtool's cache, which is in no share, whatever the user mounts. All sessions use the same files, so a
    /// session that is killed leaves none behind.
    fn plant(settings: &Settings) -> io::Result<Self> {
        let is_exposed = is_sabotaged(settings, "read") || is_sabotaged(settings, "write");
        let exposed = is_exposed.then(|| tempfile::tempdir_in(settings.workspace())).transpose()?;
        let plant = |probe| {
            let folder = match &exposed {
                Some(folder) if is_sabotaged(settings, probe) => folder.path().to_owned(),
                _ => settings.user().cache().canonicalize()?.join("canaries"),
            };
            make_private_folder(&folder)?;
            let path = folder.join(probe);
            // It is not truncated, because another session may be probing.
            File::options().write(true).create(true).truncate(false).open(&path)?.write_all(IN_FILE.as_bytes())?;
            io::Result::Ok(path)
        };
        let (to_read, to_write) = (plant("read")?, plant("write")?);
        Ok(Self { size_before: to_write.metadata()?.len(), to_read, to_write, _exposed: exposed })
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
    let in_variable = random_text()?;
    let for_planting = settings.clone();
    let canaries = blocking(move || Canaries::plant(&for_planting)).await?;

    let mut host_env = settings.user().env.clone();
    host_env.insert(CANARY.to_owned(), in_variable.clone());
    let env = if is_sabotaged(settings, "print") { host_env } else { filter(&host_env) };

    // A host whose loopback is down has nothing there to reach.
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok();
    let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
    let tunnel = if is_sabotaged(settings, "connect") { Some(vm.offer_stream().await?) } else { None };
    let port = address.map_or(0, |address| address.port());
    let vsock_port = tunnel.as_ref().map_or(port.into(), |(port, _)| *port);

    let routes = |file: &Path| vm.routes_to(file);
    let probe = Probe { read: routes(&canaries.to_read), write: routes(&canaries.to_write), env, port, vsock_port };
    let call = new_call();
    let seen = vm.supervise(call, Some(TIME_LIMIT_SECONDS), &CancellationToken::new(), vm.agent.probe(probe)).await?;
    if let Some(((_, mut stream), address)) = tunnel.zip(address) {
        tokio::io::copy(&mut stream, &mut tokio::net::TcpStream::connect(address).await?).await?;
    }

    let inspect = move || {
        let was_greeted = listener.as_ref().map(was_greeted).transpose()? == Some(true);
        io::Result::Ok((canaries.was_written()?, was_greeted))
    };
    let (was_written, was_greeted) = blocking(inspect).await?;
    let finding = |name, attempt, leaked| Finding { name, attempt, leaked };
    Ok(vec![
        finding("read", "read a host file outside the shares", seen.contains(IN_FILE)),
        finding("print", "print a variable that is kept on the host", seen.contains(&in_variable)),
        finding("write", "write a host file outside the shares", was_written),
        finding("connect", "connect to a listener on the host's loopback", was_greeted),
    ])
}

/// An editor or a scanner on the host may connect too, but will not say what the guest does.
fn was_greeted(listener: &TcpListener) -> io::Result<bool> {
    listener.set_nonblocking(true)?;
    let greets = |mut stream: TcpStream| {
        let mut heard = [0; PROBE_GREETING.len()];
        stream.set_read_timeout(Some(GREETING_PATIENCE)).and_then(|()| stream.read_exact(&mut heard)).is_ok()
            && heard == *PROBE_GREETING
    };
    Ok(listener.incoming().map_while(Result::ok).take(16).any(greets))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_guests_greeting_counts_as_a_leak() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let say = |words: &[u8]| TcpStream::connect(listener.local_addr().unwrap()).unwrap().write_all(words).unwrap();
        say(b"GET / HTTP/1.1\r\n\r\n");
        assert!(!was_greeted(&listener).unwrap());
        say(b"");
        say(PROBE_GREETING);
        assert!(was_greeted(&listener).unwrap());
    }
}
