//! The vhost-user back end, which serves one of our devices to QEMU.
//!
//! The guest may have taken QEMU over, so its messages are trusted no more than the guest's.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::fs::SealFlags;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_queue::QueueState;
use vm_memory::{GuestAddress, GuestRegionMmap};
use vmtool_trace::OrTrace;

use crate::GuestRam;
use crate::virtio::{DeviceWorker, FEATURE_EVENT_IDX, Interrupt, MAX_QUEUE_SIZE, Virtqueue};

/// Serves the device in `worker` until QEMU closes the socket or breaks the protocol, and then stops it.
pub fn serve(worker: DeviceWorker, socket: UnixStream) -> Result<()> {
    let vrings = (0..worker.info.served_queues).map(|_| Vring::default()).collect();
    let backend = Backend { worker, vrings, acked_features: 0, memory: GuestRam::default(), regions: Vec::new() };
    let backend = Arc::new(Mutex::new(backend));
    let mut handler = BackendReqHandler::from_stream(socket, backend.clone());
    let outcome = loop {
        match handler.handle_request() {
            Ok(()) | Err(Error::SocketRetry(_)) => {}
            Err(Error::Disconnected | Error::SocketBroken(_)) => break Ok(()),
            Err(error) => break Err(error),
        }
    };
    backend.lock().map_err(|_| Error::BackendInternalError)?.stop();
    outcome
}

/// The eventfd that interrupts the guest for one vring. It is behind a lock because QEMU replaces it while
/// the device runs.
#[derive(Default)]
struct CallEventfd(Mutex<Option<File>>);

impl Interrupt for CallEventfd {
    fn signal(&self) {
        if let Ok(Some(file)) = self.0.lock().as_deref_mut() {
            file.write_all(&1u64.to_ne_bytes()).ok_or_trace("signal a vring's call eventfd");
        }
    }
}

/// What QEMU has told us about one virtqueue.
#[derive(Default)]
struct Vring {
    state: QueueState,
    /// The eventfd on which the guest's notifications arrive. The vring is started while it has one.
    kick: Option<Arc<OwnedFd>>,
    call: Arc<CallEventfd>,
}

/// One device, and the state that QEMU has set up for it.
struct Backend {
    worker: DeviceWorker,
    vrings: Vec<Vring>,
    /// The virtio features that the driver has accepted.
    acked_features: u64,
    memory: GuestRam,
    /// The regions of `memory`, with the addresses at which QEMU has mapped them.
    regions: Vec<VhostUserMemoryRegion>,
}

impl Backend {
    fn vring(&mut self, index: impl Into<u32>) -> Result<&mut Vring> {
        self.vrings.get_mut(index.into() as usize).ok_or(Error::InvalidParam)
    }

    /// Translates an address in QEMU's own process, which is how it names a vring, to a guest physical address.
    fn guest_address(&self, qemu_address: u64) -> Result<u64> {
        let translate = |region: &VhostUserMemoryRegion| {
            let offset = qemu_address.checked_sub(region.user_addr).filter(|offset| *offset < region.memory_size)?;
            offset.checked_add(region.guest_phys_addr)
        };
        self.regions.iter().find_map(translate).ok_or(Error::InvalidParam)
    }

    /// Stops the device, and saves each queue's position so that it can continue from there.
    fn stop(&mut self) {
        for (vring, queue) in self.vrings.iter_mut().zip(self.worker.stop()) {
            // A stopped device has completed every request that it took, so the two indexes are equal.
            vring.state.next_avail = queue.next_avail();
            vring.state.next_used = queue.next_avail();
        }
    }

    /// Starts the device if every vring has its kick eventfd.
    fn start_if_ready(&mut self) -> Result<()> {
        let Some(kicks) = self.vrings.iter().map(|vring| vring.kick.clone()).collect() else { return Ok(()) };
        let event_idx_enabled = self.acked_features & FEATURE_EVENT_IDX != 0;
        let mut queues = Vec::new();
        for vring in &self.vrings {
            let state = QueueState { max_size: MAX_QUEUE_SIZE, ready: true, event_idx_enabled, ..vring.state };
            let queue = Virtqueue::from_state(state, &self.memory, vring.call.clone());
            queues.push(queue.ok_or_trace("set up a vring").ok_or(Error::InvalidParam)?);
        }
        self.worker.start(self.memory.clone(), queues, kicks).map_err(Error::ReqHandlerError)
    }
}

/// Fails unless `file` holds all of `region` and cannot shrink. A device would otherwise get SIGBUS on an access to it.
fn require_backing(region: &VhostUserMemoryRegion, file: &File) -> Result<()> {
    let is_sealed = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let size = file.metadata().map_err(Error::ReqHandlerError)?.len();
    let is_within = region.mmap_offset.checked_add(region.memory_size).is_some_and(|end| end <= size);
    if is_sealed && is_within { Ok(()) } else { Err(Error::InvalidParam) }
}

/// Defines handlers that fail, for the requests of protocol features that we do not offer.
macro_rules! unsupported_requests {
    ($($name:ident($($argument:ty),*) -> $output:ty;)*) => {$(
        fn $name(&mut self, $(_: $argument),*) -> Result<$output> {
            Err(Error::InvalidOperation(stringify!($name)))
        }
    )*};
}

impl VhostUserBackendReqHandlerMut for Backend {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.stop();
        for vring in &mut self.vrings {
            vring.kick = None;
        }
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(self.worker.info.features | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.acked_features = features;
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        // QEMU provides the configuration space of an fs device itself, and warns if we offer ours.
        let has_config = self.worker.info.id != virtio_bindings::virtio_ids::VIRTIO_ID_FS;
        Ok(if has_config { VhostUserProtocolFeatures::CONFIG } else { VhostUserProtocolFeatures::empty() })
    }

    fn set_protocol_features(&mut self, _features: u64) -> Result<()> {
        Ok(())
    }

    fn get_config(&mut self, offset: u32, size: u32, _flags: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let mut config = vec![0; size.min(VHOST_USER_CONFIG_SIZE) as usize];
        self.worker.info.read_config(offset as usize, &mut config);
        Ok(config)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _postcopy: Option<bool>,
    ) -> Result<Option<Vec<u64>>> {
        let mut sorted: Vec<_> = regions.iter().zip(files).collect();
        sorted.sort_by_key(|(region, _)| region.guest_phys_addr);
        let mut mapped = Vec::new();
        for (region, file) in sorted {
            require_backing(region, &file)?;
            let mapping = GuestRegionMmap::new(region.mmap_region(file)?, GuestAddress(region.guest_phys_addr));
            mapped.push(mapping.ok_or(Error::InvalidParam)?);
        }
        self.stop();
        self.memory = GuestRam::from_regions(mapped).map_err(|_| Error::InvalidParam)?;
        self.regions = regions.to_vec();
        self.start_if_ready()?;
        Ok(None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.vring(index)?.state.size = size.try_into().map_err(|_| Error::InvalidParam)?;
        Ok(())
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _flags: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _log: u64,
    ) -> Result<()> {
        let desc_table = self.guest_address(descriptors)?;
        let used_ring = self.guest_address(used)?;
        let avail_ring = self.guest_address(available)?;
        let state = &mut self.vring(index)?.state;
        *state = QueueState { desc_table, used_ring, avail_ring, ..*state };
        Ok(())
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        let base = base.try_into().map_err(|_| Error::InvalidParam)?;
        let state = &mut self.vring(index)?.state;
        state.next_avail = base;
        state.next_used = base;
        Ok(())
    }

    /// QEMU sends this to stop a vring. A device runs with all of its vrings or none, so this stops them all.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.reset_owner()?;
        Ok(VhostUserVringState::new(index, self.vring(index)?.state.next_avail.into()))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.stop();
        self.vring(index)?.kick = file.map(|file| Arc::new(file.into()));
        self.start_if_ready()
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let vring = self.vring(index)?;
        *vring.call.0.lock().map_err(|_| Error::BackendInternalError)? = file;
        if vring.kick.is_some() {
            // Signal again, in case the last signal went to the old eventfd and was lost.
            vring.call.signal();
        }
        Ok(())
    }

    fn set_vring_err(&mut self, _index: u8, _file: Option<File>) -> Result<()> {
        Ok(())
    }

    /// QEMU versions disagree on whether to send this, so a vring counts as enabled once it has its kick eventfd.
    fn set_vring_enable(&mut self, _index: u32, _enable: bool) -> Result<()> {
        Ok(())
    }

    unsupported_requests! {
        reset_device() -> ();
        get_queue_num() -> u64;
        set_config(u32, &[u8], VhostUserConfigFlags) -> ();
        set_gpu_socket(GpuBackend) -> ();
        get_shared_object(VhostUserSharedMsg) -> File;
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        set_inflight_fd(&VhostUserInflight, File) -> ();
        get_max_mem_slots() -> u64;
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>) -> Option<u64>;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File) -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
        set_log_base(&VhostUserLog, File) -> ();
    }
}
