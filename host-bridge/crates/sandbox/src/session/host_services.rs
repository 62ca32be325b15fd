//! Serves the requests that start in the guest: for its ssh agent, for a kernel module, and for a container image.
//!
//! Any process in the guest can make them, so each is checked against the session's settings.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, Weak};

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use vmtool_base::prompts::Notify;
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_base::text;
use vmtool_protocol::host_service::{self, ImageReply, ModuleReply, Request, SERVICE_PORTS};
use vmtool_settings::Settings;
use vmtool_store::image::{Image, Progress};
use vmtool_store::kernel::{Kernel, ModuleError};
use vmtool_trace::OrTrace;

use crate::network::Network;
use crate::note::Note;
use crate::vm::Vm;

/// The most notes that may wait for a call when one of these is added.
const MAX_PENDING_NOTES: usize = 8;
const CHUNK_SIZE: usize = 64 << 10;

/// What the services need of their session.
pub struct HostServices {
    pub settings: Arc<Settings>,
    pub network: Arc<Network>,
    pub notify: Notify,
    pub pending_notes: Arc<Mutex<Vec<Note>>>,
    /// The subjects of the notes so far. Each is mentioned once for each VM.
    pub mentioned: Mutex<Vec<String>>,
}

impl HostServices {
    /// Serves `vm` until it has gone. Each port takes one connection at a time, which bounds what the guest can hold.
    pub fn start(self, vm: &Arc<Vm>) {
        let services = Arc::new(self);
        for port in SERVICE_PORTS {
            tokio::spawn(services.clone().serve_port(Arc::downgrade(vm), port));
        }
    }

    async fn serve_port(self: Arc<Self>, vm: Weak<Vm>, port: u32) {
        loop {
            let Some(alive) = vm.upgrade().filter(|vm| vm.stop_cause().is_none()) else { return };
            let Ok(mut stream) = alive.offer_stream_at(port).await else { return };
            drop(alive);
            if let Ok(request) = host_service::read_request(&mut stream).await {
                self.serve(request, &mut stream).await.ok_or_trace("serve a request of the guest's");
            }
            // A new connection to the port would displace this one, so the guest must first have read it all.
            stream.shutdown().await.ok_or_trace("end a reply to the guest");
            while let Ok(1..) = stream.read(&mut [0; 512]).await {}
        }
    }

    async fn serve(self: &Arc<Self>, request: Request, stream: &mut UnixStream) -> io::Result<()> {
        let services = self.clone();
        match request {
            Request::SshAgent if self.network.ssh.has_agent() => self.network.serve_ssh_agent(stream).await,
            Request::SshAgent => Ok(()),
            Request::Module { name, release, loaded } => {
                reply_blocking(stream, move |guest| services.send_modules(&name, &release, &loaded, guest)).await
            }
            Request::Image { name } => reply_blocking(stream, move |guest| services.send_image(&name, guest)).await,
        }
    }

    fn send_modules(&self, name: &str, release: &str, loaded: &[String], guest: &mut dyn Write) -> io::Result<()> {
        let kernel = Kernel::cached_unverified(&self.settings).ok_or(ModuleError::KernelReplaced);
        let modules = match kernel.and_then(|kernel| kernel.find_modules(name, release, loaded)) {
            Ok(modules) => modules,
            Err(error) => {
                // The kernel often asks for drivers that nothing needs, but never by these names.
                let is_needed = ["rtnl-link-", "nf", "ip_tables", "br_", "bridge", "veth", "char-major-10-", "fs-"];
                let cause = text::describe(&error);
                if !matches!(error, ModuleError::NotFound) && is_needed.iter().any(|start| name.starts_with(start)) {
                    self.add_note("a kernel module".to_owned(), cause.clone());
                }
                return host_service::write_line(guest, &ModuleReply::Err(cause));
            }
        };
        let listing = modules.iter().map(|module| (module.file_name.clone(), module.content.len())).collect();
        host_service::write_line(guest, &ModuleReply::Ok(listing))?;
        modules.iter().try_for_each(|module| guest.write_all(&module.content))
    }

    fn send_image(&self, name: &str, guest: &mut dyn Write) -> io::Result<()> {
        let Some(granted) = self.settings.docker_images().iter().find(|image| image.to_string() == name) else {
            return host_service::write_line(guest, &ImageReply::Err("it is not among `docker-images`".to_owned()));
        };
        let progress = Progress::in_lines(&*self.notify);
        let image = Image::obtain_with_config(&granted.image_name(), &self.settings, &progress);
        match image {
            Ok(image) => {
                host_service::write_line(guest, &ImageReply::Ok(image.archive_comment()))?;
                // The guest closes the stream if it has that image already.
                guest.flush()?;
                image.write_docker_archive(guest)
            }
            Err(error) => {
                let cause = error.to_string();
                self.add_note(format!("the image {name}"), cause.clone());
                host_service::write_line(guest, &ImageReply::Err(cause))
            }
        }
    }

    fn add_note(&self, what: String, cause: String) {
        let (mut mentioned, mut pending) = (lock(&self.mentioned), lock(&self.pending_notes));
        if !mentioned.contains(&what) && pending.len() < MAX_PENDING_NOTES {
            mentioned.push(what.clone());
            pending.push(Note::NotSupplied { what, cause: text::one_line(&cause) });
        }
    }
}

/// Has `reply` write to the guest on a thread that may block.
async fn reply_blocking(
    stream: &mut UnixStream,
    reply: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let (from_thread, writer) = std::os::unix::net::UnixStream::pair()?;
    let mut from_thread = vmtool_protocol::socket::into_tokio(from_thread)?;
    let write = blocking(move || {
        let mut writer = io::BufWriter::with_capacity(CHUNK_SIZE, writer);
        reply(&mut writer).and_then(|()| writer.flush())
    });
    // If the guest stops reading, this closes its end, and so ends the thread.
    let copy =
        async move { tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK_SIZE, &mut from_thread), stream).await };
    let (written, copied) = tokio::join!(write, copy);
    copied.and(written)
}
