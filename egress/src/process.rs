//! The egress process, from start to exit. Its standard input is the channel to the bridge, and it ends
//! when that closes.

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Arc;

use rustix::process::{DumpableBehavior, Resource, Rlimit};

use crate::bridge_client::BridgeClient;
use crate::channel::Channel;
use crate::control::{FromEgress, ToEgress};
use crate::link;
use crate::proxy::{Proxy, TlsContext};

/// The limit on this process's data memory.
///
/// Each connection's buffers are bounded, but a guest that fills every HTTP/2 buffer on every connection can still
/// reach this limit. The process then dies, which costs the guest its network and does not harm the host.
const MAX_MEMORY: u64 = 1 << 30;

/// Runs the egress process. It confines itself to its descriptors before it reads any secret or frame.
pub fn main() -> ExitCode {
    // A panic in any task ends the process, because a network with one dead task would hang connections for ever.
    std::panic::set_hook(Box::new(|panic| {
        // The panic's message is left out, because it could quote a secret.
        eprintln!("it panicked at {}", panic.location().map(ToString::to_string).unwrap_or_default());
        std::process::abort();
    }));
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        // These two errors mean that the bridge or the VM has gone, which is the normal way to end.
        Err(error) if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionRefused) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> io::Result<()> {
    vmtool_confine::close_inherited_descriptors()?;
    // Leave the terminal's foreground job, so that only the bridge gets its signals.
    rustix::process::setsid()?;
    // Keep the secrets and the certificate authority's key out of core files and away from debuggers.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let limit = rustix::process::getrlimit(Resource::Data).maximum.map_or(MAX_MEMORY, |hard| hard.min(MAX_MEMORY));
    rustix::process::setrlimit(Resource::Data, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    vmtool_confine::confine_to_descriptors()?;
    runtime.block_on(serve())
}

/// Receives the settings from the bridge, and then serves the guest until the bridge or the VM has gone.
async fn serve() -> io::Result<()> {
    let channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut roots = Vec::new();
    let mut secrets = Vec::new();
    let frames = loop {
        match channel.receive().await? {
            (ToEgress::TrustedRoot(root), _) => roots.push(root.into()),
            (ToEgress::Secret(secret), _) => secrets.push(secret),
            (ToEgress::Start, Some(frames)) => break frames,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    };
    tracing::debug!(trusted_roots = roots.len(), secret_count = secrets.len(), "starting the network");
    let tls = TlsContext::new(roots)?;
    channel.send(&FromEgress::Started(tls.ca_certificate().to_vec()), None).await?;
    let proxy = Arc::new(Proxy { bridge: BridgeClient::new(channel), tls, secrets });
    tokio::select! {
        ended = proxy.bridge.deliver_answers() => ended,
        ended = link::run(frames, proxy.clone()) => ended,
    }
}
