//! The virtio-fs device, which passes the guest's FUSE requests to a [`Server`].
//!
//! The device's thread begins every request, and answers the quick ones itself. A slow one moves to a pool of threads, so
//! requests are completed in any order.

mod polling;
mod pool;
mod shared_server;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use vmtool_share_fs::wire::opcode;
use vmtool_share_fs::{Progress, Server};
use vmtool_trace::OrTrace;

pub use shared_server::SharedServer;

use super::queue::{DescriptorChain, OwnedChain};
use super::{DeviceInfo, QueueError, VirtioDevice, Virtqueue};
use crate::GuestRam;
use crate::pinned_folder::PinnedFolder;
use polling::AdaptivePoll;
use pool::Pool;
use shared_server::peek_opcode;

/// The size of the tag field in the configuration space.
const TAG_LENGTH: usize = 36;
const NUM_REQUEST_QUEUES: u32 = 1;
/// Nobody waits for a FORGET, and each deleted file causes one. So those that follow another are served in batches of
/// this size, or after this delay, which saves a kick and an interrupt for each.
const FORGET_BATCH: u16 = 32;
const FORGET_DELAY: Duration = Duration::from_millis(50);

/// A request that the pool has served.
struct Completion {
    chain: OwnedChain,
    /// The length of its reply.
    length: usize,
}

/// A virtio-fs device. A clone is another device for the same server.
pub struct Fs {
    /// The name by which the guest mounts the file system.
    pub tag: String,
    pub server: SharedServer,
    poll: AdaptivePoll,
    /// It is made for the first slow request, so its threads are started by the device's own.
    pool: Option<Pool<Completion>>,
    /// When the next batch of FORGET requests is due. Without one, the next is served at once.
    forgets_due: Option<Instant>,
}

impl Clone for Fs {
    fn clone(&self) -> Self {
        Self { tag: self.tag.clone(), server: self.server.clone(), poll: self.poll, pool: None, forgets_due: None }
    }
}

impl Fs {
    /// `busy_poll` is the longest that the device polls for the next request before it sleeps, unless the host is slow.
    pub fn new(tag: String, server: Server, busy_poll: Duration) -> Self {
        Self {
            tag,
            server: SharedServer::new(server),
            poll: AdaptivePoll::new(busy_poll),
            pool: None,
            forgets_due: None,
        }
    }

    /// Tells the device the folders of the server's shares, so that it notices when the host replaces one.
    pub(crate) fn with_folders(mut self, folders: Vec<PinnedFolder>) -> Self {
        self.server.folders = folders.into();
        self
    }

    /// Serves the request that was just taken from `queue`, or hands it to the pool. Returns whether it is completed.
    fn serve(
        &mut self,
        memory: &GuestRam,
        queue: &mut Virtqueue,
        mut chain: DescriptorChain<'_>,
    ) -> Result<bool, QueueError> {
        let slow = match self.server.begin(&mut chain) {
            Progress::Done(length) => return queue.add_used(memory, &chain, length).map(|()| true),
            Progress::Slow(slow) => slow,
        };
        self.poll.note_slow_request();
        let chain = queue.keep(chain, memory);
        let server = self.server.clone();
        let finish = move || Completion { length: server.finish(slow, &chain), chain };
        if self.pool.is_none() {
            self.pool = Pool::new().ok_or_trace("create the pool for slow requests");
        }
        match &mut self.pool {
            Some(pool) => pool.submit(finish),
            None => return complete(memory, queue, &finish()).map(|()| true),
        }
        Ok(false)
    }

    /// Completes the requests that the pool has served. Returns whether there were any.
    fn complete_slow_requests(&mut self, memory: &GuestRam, queue: &mut Virtqueue) -> Result<bool, QueueError> {
        let completions = self.pool.as_mut().map(Pool::take_results).unwrap_or_default();
        for completion in &completions {
            complete(memory, queue, completion)?;
        }
        Ok(!completions.is_empty())
    }

    /// Serves the high-priority queue, if its batch is due or `is_urgent`.
    fn serve_forgets(&mut self, memory: &GuestRam, queue: &mut Virtqueue, is_urgent: bool) -> Result<(), QueueError> {
        let waiting = queue.waiting(memory)?;
        if !is_urgent && waiting < FORGET_BATCH && self.forgets_due.is_some_and(|due| Instant::now() < due) {
            return Ok(());
        }
        self.forgets_due = None;
        // If none is waiting, `pop` asks the driver to kick for the next.
        for _ in 0..waiting.max(1) {
            let Some(mut chain) = queue.pop(memory)? else { break };
            // A slow request does not belong in this queue, and gets no reply.
            let length = if let Progress::Done(length) = self.server.begin(&mut chain) { length } else { 0 };
            queue.add_used(memory, &chain, length)?;
            self.forgets_due.get_or_insert_with(|| Instant::now() + FORGET_DELAY);
        }
        if self.forgets_due.is_some() {
            queue.postpone_kick(memory, FORGET_BATCH)?;
        }
        queue.notify_driver(memory)
    }
}

fn complete(memory: &GuestRam, queue: &mut Virtqueue, completion: &Completion) -> Result<(), QueueError> {
    queue.add_used(memory, &completion.chain.buffers(), completion.length)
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
        let (requests, high_priority) = queues.split_last_mut().ok_or(QueueError::Missing)?;
        loop {
            let mut has_replied = self.complete_slow_requests(memory, requests)?;
            let has_room = !self.pool.as_ref().is_some_and(Pool::is_full);
            let chain = if has_room && !has_replied { requests.pop(memory)? } else { None };
            // On NFS, a deleted file that the server holds open would keep its folder from being removed.
            let is_urgent = chain.as_ref().and_then(peek_opcode) == Some(opcode::RMDIR);
            for queue in high_priority.iter_mut() {
                self.serve_forgets(memory, queue, is_urgent)?;
            }
            match chain {
                Some(chain) => {
                    self.poll.note_request();
                    has_replied = self.serve(memory, requests, chain)?;
                }
                None if has_replied => {}
                None => return Ok(()),
            }
            if has_replied {
                requests.notify_driver(memory)?;
                // The driver has not been asked to kick yet.
                let pool = self.pool.as_ref();
                self.poll.poll(|| !matches!(requests.waiting(memory), Ok(0)) || pool.is_some_and(Pool::has_results));
            }
        }
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        self.pool.as_ref()?.result_event()
    }

    fn timeout(&self) -> Option<Duration> {
        self.forgets_due.map(|due| due.saturating_duration_since(Instant::now()))
    }

    fn drain(&mut self, memory: &GuestRam, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        self.forgets_due = None;
        let (Some(pool), Some(requests)) = (&self.pool, queues.last_mut()) else { return Ok(()) };
        pool.wait_until_idle();
        self.complete_slow_requests(memory, requests)?;
        requests.notify_driver(memory)
    }
}
