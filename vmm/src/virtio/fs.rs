//! virtio-fs: carries FUSE requests to a [`Server`].

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use vmtool_share_fs::{Reply, Request, Server};

use super::buffers::Buffers;
use super::{Description, Device, QueueError, Virtqueue};
use crate::Memory;
use crate::pinned_folder::PinnedFolder;

const TAG_LENGTH: usize = 36;
const REQUEST_QUEUES: u32 = 1;
/// SETATTR, WRITE, FALLOCATE and COPY_FILE_RANGE, which the server may carry out on a file that it has open already.
const OPCODES_ON_OPEN_FILES: [u32; 4] = [4, 16, 43, 47];

/// A clone is another handle to the same server.
#[derive(Clone)]
pub struct Fs {
    pub tag: String,
    /// How long to busy-wait for the next request.
    patience: Duration,
    server: Arc<Mutex<Server>>,
    folders: Vec<PinnedFolder>,
}

impl Fs {
    pub fn new(tag: String, server: Server, patience: Duration) -> Self {
        Self { tag, patience, server: Arc::new(Mutex::new(server)), folders: Vec::new() }
    }

    /// `folders` are those of the server's shares.
    pub(crate) fn with_folders(self, folders: Vec<PinnedFolder>) -> Self {
        Self { folders, ..self }
    }

    /// A shared folder that the host has moved, deleted or replaced, if there is one.
    pub fn replaced_folder(&self) -> Option<&Path> {
        self.folders.iter().find(|folder| folder.is_replaced()).map(|folder| &*folder.path)
    }

    fn handle(&self, request: &mut Buffers<'_>, reply: &mut Buffers<'_>) -> usize {
        let mut server = self.server();
        let opcode = request.peek::<8>().map(|[_, _, _, _, opcode @ ..]| u32::from_le_bytes(opcode));
        // The server asks a share's layers only when it opens a file, so it must close them to notice the replacement.
        if opcode.is_ok_and(|opcode| OPCODES_ON_OPEN_FILES.contains(&opcode)) && self.replaced_folder().is_some() {
            server.settle();
        }
        server.handle(request, reply)
    }

    pub fn server(&self) -> MutexGuard<'_, Server> {
        // A panic ends the whole process, so nobody lives to see a poisoned lock.
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the journal's step, and serves nothing more. A server that stays busy is left as a kill would leave it.
    pub fn retire(&self) {
        const ATTEMPTS: usize = 100;
        let lock = |_| self.server.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(5))).ok();
        if let Some(mut server) = (0..ATTEMPTS).find_map(lock) {
            server.end_step();
            std::mem::forget(server);
        }
    }
}

impl Device for Fs {
    fn describe(&self) -> Description {
        let mut config = self.tag.clone().into_bytes();
        config.resize(TAG_LENGTH, 0);
        config.extend(REQUEST_QUEUES.to_le_bytes());
        // The queue for FORGET comes first.
        Description { config, ..Description::new("fs", VIRTIO_ID_FS, 1 + REQUEST_QUEUES as usize) }
    }

    fn process(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        queues.last_mut().ok_or(QueueError::Missing)?.patience = self.patience;
        queues.iter_mut().try_for_each(|queue| {
            queue.serve_all(memory, |chain| self.handle(&mut chain.readable, &mut chain.writable))
        })
    }
}

impl Request for Buffers<'_> {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn write_to_file(&mut self, file: BorrowedFd<'_>, offset: Option<u64>, length: usize) -> io::Result<usize> {
        Buffers::write_to_file(self, file, offset, length, if offset.is_some() { 0 } else { libc::RWF_APPEND })
    }
}

impl Reply for Buffers<'_> {
    fn capacity(&self) -> usize {
        self.len()
    }

    fn write_at(&mut self, at: usize, bytes: &[u8]) -> io::Result<()> {
        Buffers::write_at(self, at, bytes)
    }

    fn read_from_file(&mut self, at: usize, file: BorrowedFd<'_>, offset: u64, length: usize) -> io::Result<usize> {
        Buffers::read_from_file(self, at, file, Some(offset), length)
    }
}
