//! The virtio-fs device, which passes the guest's FUSE requests to a [`Server`].

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use vmtool_share_fs::wire::opcode;
use vmtool_share_fs::{Reply, Request, Server};

use super::buffers::GuestBuffers;
use super::{DeviceInfo, QueueError, VirtioDevice, Virtqueue};
use crate::GuestRam;
use crate::pinned_folder::PinnedFolder;

/// The size of the tag field in the configuration space.
const TAG_LENGTH: usize = 36;
const NUM_REQUEST_QUEUES: u32 = 1;
/// The requests that change a file, and that the server may carry out on a descriptor which it has open already.
const OPCODES_ON_OPEN_FILES: [u32; 4] = [opcode::SETATTR, opcode::WRITE, opcode::FALLOCATE, opcode::COPY_FILE_RANGE];
/// How often [`Fs::shut_down`] tries to lock the server, and how long it waits after each failure.
const SHUTDOWN_LOCK_ATTEMPTS: usize = 100;
const SHUTDOWN_LOCK_INTERVAL: Duration = Duration::from_millis(5);

/// A virtio-fs device. A clone is another handle to the same server.
#[derive(Clone)]
pub struct Fs {
    /// The name by which the guest mounts the file system.
    pub tag: String,
    /// How long to poll for the next request before sleeping.
    busy_poll: Duration,
    server: Arc<Mutex<Server>>,
    folders: Vec<PinnedFolder>,
}

impl Fs {
    pub fn new(tag: String, server: Server, busy_poll: Duration) -> Self {
        Self { tag, busy_poll, server: Arc::new(Mutex::new(server)), folders: Vec::new() }
    }

    /// Tells the device the folders of the server's shares, so that it notices when the host replaces one.
    pub(crate) fn with_folders(self, folders: Vec<PinnedFolder>) -> Self {
        Self { folders, ..self }
    }

    /// Returns a shared folder that the host has moved, deleted or replaced, if there is one.
    pub fn replaced_folder(&self) -> Option<&Path> {
        self.folders.iter().find(|folder| folder.is_replaced()).map(|folder| &*folder.path)
    }

    /// Has the server answer one request, and returns the length of the reply.
    fn handle(&self, request: &mut GuestBuffers<'_>, reply: &mut GuestBuffers<'_>) -> usize {
        let mut server = self.server();
        // A FUSE header starts with a 32-bit length, and then the opcode.
        let opcode = request.peek::<8>().map(|[_, _, _, _, opcode @ ..]| u32::from_le_bytes(opcode));
        // The server consults a share's layers only when it opens a file. Once a folder is replaced, the server must
        // therefore close its open files, or it would go on writing to them.
        if opcode.is_ok_and(|opcode| OPCODES_ON_OPEN_FILES.contains(&opcode)) && self.replaced_folder().is_some() {
            server.tick();
        }
        server.handle(request, reply)
    }

    /// Locks the server. The guest's requests wait until it is unlocked.
    pub fn server(&self) -> MutexGuard<'_, Server> {
        // A panic ends the whole process, so the lock is never seen poisoned.
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the journal's current step, and stops serving requests for good.
    ///
    /// If the server stays busy for half a second, the step is left unfinished, as it would be if the
    /// process were killed.
    pub fn shut_down(&self) {
        for _ in 0..SHUTDOWN_LOCK_ATTEMPTS {
            if let Ok(mut server) = self.server.try_lock() {
                server.end_step();
                // The lock is never released, so that no change can follow the end of the step.
                std::mem::forget(server);
                return;
            }
            std::thread::sleep(SHUTDOWN_LOCK_INTERVAL);
        }
        tracing::debug!("the file server is still busy, so the journal's step stays unfinished");
    }
}

impl VirtioDevice for Fs {
    fn info(&self) -> DeviceInfo {
        let mut config = self.tag.clone().into_bytes();
        config.resize(TAG_LENGTH, 0);
        config.extend(NUM_REQUEST_QUEUES.to_le_bytes());
        // The high-priority queue, which carries FORGET requests, comes before the request queues.
        DeviceInfo { config, ..DeviceInfo::new("fs", VIRTIO_ID_FS, 1 + NUM_REQUEST_QUEUES as usize) }
    }

    fn process(&mut self, memory: &GuestRam, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        let request_queue = queues.last_mut().ok_or(QueueError::Missing)?;
        request_queue.busy_poll = self.busy_poll;
        for queue in queues {
            queue.serve_all(memory, |chain| self.handle(&mut chain.readable, &mut chain.writable))?;
        }
        Ok(())
    }
}

impl Request for GuestBuffers<'_> {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn write_to_file(&mut self, file: BorrowedFd<'_>, offset: Option<u64>, length: usize) -> io::Result<usize> {
        let flags = if offset.is_some() { 0 } else { libc::RWF_APPEND };
        GuestBuffers::write_to_file(self, file, offset, length, flags)
    }
}

impl Reply for GuestBuffers<'_> {
    fn capacity(&self) -> usize {
        self.len()
    }

    fn write_at(&mut self, at: usize, bytes: &[u8]) -> io::Result<()> {
        GuestBuffers::write_at(self, at, bytes)
    }

    fn read_from_file(&mut self, at: usize, file: BorrowedFd<'_>, offset: u64, length: usize) -> io::Result<usize> {
        GuestBuffers::read_from_file(self, at, file, Some(offset), length)
    }
}
