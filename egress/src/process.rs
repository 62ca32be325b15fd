//! The life of the egress process. Its standard input is the channel to the bridge, and it ends when that closes.

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Arc;

use rustix::process::{DumpableBehavior, Resource, Rlimit};

use crate::bridge::Bridge;
use crate::channel::Channel;
use crate::control::{FromEgress, ToEgress};
use crate::link;
use crate::proxy::{Proxy, Tls};

/// Each connection's buffers are bounded, but a guest that fills all those of HTTP/2 on every connection gets this far.
/// It then loses its network, and the host nothing.
const MAX_MEMORY: u64 = 1 << 30;

/// Runs the process. It is confined to its descriptors before any secret or frame has arrived.
pub fn main() -> ExitCode {
    // A network with one dead task would hang connections for ever.
    std::panic::set_hook(Box::new(|panic| {
        // Not the message, which could quote a secret.
        eprintln!("it panicked at {}", panic.location().map(ToString::to_string).unwrap_or_default());
        std::process::abort();
    }));
    let run = || {
        vmtool_confine::close_inherited_descriptors()?;
        // Signals for the terminal's foreground job are the bridge's to handle.
        rustix::process::setsid()?;
        // No core file or debugger gets the secrets or the authority's key.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let limit = rustix::process::getrlimit(Resource::Data).maximum.map_or(MAX_MEMORY, |hard| hard.min(MAX_MEMORY));
        rustix::process::setrlimit(Resource::Data, Rlimit { current: Some(limit), maximum: Some(limit) })?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        vmtool_confine::confine_to_descriptors()?;
        runtime.block_on(serve())
    };
    match run() {
        // These two tell that the bridge or the VM has gone.
        Err(error) if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionRefused) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

async fn serve() -> io::Result<()> {
    let channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?)?;
    let (mut roots, mut secrets) = (Vec::new(), Vec::new());
    let frames = loop {
        match channel.receive().await? {
            (ToEgress::Root(root), _) => roots.push(root.into()),
            (ToEgress::Secret(secret), _) => secrets.push(secret),
            (ToEgress::Start, Some(frames)) => break frames,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    };
    let tls = Tls::new(roots)?;
    channel.send(&FromEgress::Started(tls.authority().to_vec()), None).await?;
    let proxy = Arc::new(Proxy { bridge: Bridge::new(channel), tls, secrets });
    tokio::select! {
        ended = proxy.bridge.deliver_answers() => ended,
        ended = link::run(frames, proxy.clone()) => ended,
    }
}
