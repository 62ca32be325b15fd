//! The lock around a file server, which the device's thread, its pool and the control thread share.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::io::ReadWriteFlags;
use vmtool_share_fs::wire::opcode;
use vmtool_share_fs::{Progress, Reply, Request, Server, SlowRequest, SlowWork};

use super::super::buffers::GuestBuffers;
use super::super::queue::{DescriptorChain, OwnedChain};
use crate::pinned_folder::PinnedFolder;

/// The requests that change a file, and that the server may carry out on a descriptor which it has open already.
const OPCODES_ON_OPEN_FILES: [u32; 4] = [opcode::SETATTR, opcode::WRITE, opcode::FALLOCATE, opcode::COPY_FILE_RANGE];
/// How often [`SharedServer::shut_down`] looks whether the server is free, and how long it waits after each failure.
const SHUTDOWN_LOCK_ATTEMPTS: usize = 100;
const SHUTDOWN_LOCK_INTERVAL: Duration = Duration::from_millis(5);

/// A handle to a file server.
#[derive(Clone)]
pub struct SharedServer {
    server: Arc<Mutex<Server>>,
    /// The folders of the server's shares.
    pub(super) folders: Arc<[PinnedFolder]>,
}

/// Returns the opcode of a request. The guest can still change it afterwards.
pub(super) fn peek_opcode(chain: &DescriptorChain<'_>) -> Option<u32> {
    // A FUSE header starts with a 32-bit length, and then the opcode.
    chain.readable.peek::<8>().ok().map(|[_, _, _, _, opcode @ ..]| u32::from_le_bytes(opcode))
}

impl SharedServer {
    pub(super) fn new(server: Server) -> Self {
        Self { server: Arc::new(Mutex::new(server)), folders: Arc::default() }
    }

    /// Returns a shared folder that the host has moved, deleted or replaced, if there is one.
    pub fn replaced_folder(&self) -> Option<&Path> {
        self.folders.iter().find(|folder| folder.is_replaced()).map(|folder| &*folder.path)
    }

    fn lock_at_once(&self) -> MutexGuard<'_, Server> {
        // A panic ends the whole process, so the lock is never seen poisoned.
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the server once no write is in flight. The guest's requests wait until it is unlocked.
    pub fn lock(&self) -> MutexGuard<'_, Server> {
        let server = self.lock_at_once();
        let Some(pause) = server.pause_writes() else { return server };
        drop(server);
        pause.wait();
        self.lock_at_once()
    }

    /// Runs the slow work that `find` returns, if it returns any, while the server is unlocked.
    pub fn run_unlocked(&self, find: impl FnOnce(&mut Server) -> Option<Arc<dyn SlowWork>>) {
        let work = find(&mut self.lock_at_once());
        if let Some(work) = work {
            work.run();
        }
    }

    fn lock_for(&self, chain: &DescriptorChain<'_>) -> MutexGuard<'_, Server> {
        let mut server = self.lock_at_once();
        // The server consults a share's layers only when it opens a file. Once a folder is replaced, the server must
        // therefore close its open files, or it would go on writing to them.
        if peek_opcode(chain).is_some_and(|opcode| OPCODES_ON_OPEN_FILES.contains(&opcode))
            && self.replaced_folder().is_some()
        {
            server.tick();
        }
        server
    }

    /// Serves a new request, as far as that is quick.
    pub(super) fn begin(&self, chain: &mut DescriptorChain<'_>) -> Progress {
        self.lock_for(chain).begin(&mut chain.readable, &mut chain.writable)
    }

    /// Serves the rest of a slow request, and returns the length of its reply.
    pub(super) fn finish(&self, mut slow: SlowRequest, chain: &OwnedChain) -> usize {
        loop {
            let mut buffers = chain.buffers();
            slow.work(&mut buffers.readable, &mut buffers.writable);
            let mut buffers = chain.buffers();
            match self.lock_for(&buffers).resume(slow, &mut buffers.readable, &mut buffers.writable) {
                Progress::Done(length) => return length,
                Progress::Slow(next) => slow = next,
            }
        }
    }

    /// Ends the journal's current step, and stops serving requests for good.
    ///
    /// If the server stays busy for half a second, the step is left unfinished, as it would be if the
    /// process were killed.
    pub fn shut_down(&self) {
        let mut pause = None;
        for _ in 0..SHUTDOWN_LOCK_ATTEMPTS {
            if let Ok(mut server) = self.server.try_lock() {
                let Some(next_pause) = server.pause_writes() else {
                    server.end_step();
                    // The lock is never released, so that no change can follow the end of the step.
                    return std::mem::forget(server);
                };
                pause.replace(next_pause);
            }
            std::thread::sleep(SHUTDOWN_LOCK_INTERVAL);
        }
        tracing::debug!("the file server is still busy, so the journal's step stays unfinished");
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

    fn read_from_file(
        &mut self,
        at: usize,
        file: BorrowedFd<'_>,
        offset: u64,
        length: usize,
        flags: ReadWriteFlags,
    ) -> io::Result<usize> {
        self.read_with_flags(at, file, Some(offset), length, flags.bits().cast_signed())
    }
}
