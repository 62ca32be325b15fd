//! Offers one of our devices to QEMU over vhost-user. QEMU may have been taken over by its guest, so what it sends
//! is checked like anything else.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use vhost::vhost_user::message::*;
use vhost::vhost_user::{BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_queue::{Queue, QueueState};
use vm_memory::{GuestAddress, GuestRegionMmap};

use crate::Memory;
use crate::virtio::{EVENT_IDX, Interrupt, Lifecycle, MAX_QUEUE_SIZE, Virtqueue};

/// Serves `device` until QEMU closes the socket.
pub fn serve(device: Lifecycle, socket: UnixStream) -> Result<()> {
    let rings = (0..device.description.served_queues).map(|_| Ring::default()).collect();
    let backend = Backend { device, rings, features: 0, memory: Memory::default(), regions: Vec::new() };
    let mut handler = BackendReqHandler::from_stream(socket, Arc::new(Mutex::new(backend)));
    loop {
        match handler.handle_request() {
            Ok(()) | Err(Error::SocketRetry(_)) => {}
            Err(Error::Disconnected | Error::SocketBroken(_)) => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}

/// QEMU swaps this eventfd while the device runs.
#[derive(Default)]
struct Call(Mutex<Option<File>>);

impl Interrupt for Call {
    fn signal(&self) {
        if let Ok(Some(file)) = self.0.lock().as_deref_mut() {
            file.write_all(&1u64.to_ne_bytes()).ok();
        }
    }
}

#[derive(Default)]
struct Ring {
    state: QueueState,
    kick: Option<Arc<OwnedFd>>,
    call: Arc<Call>,
}

struct Backend {
    device: Lifecycle,
    rings: Vec<Ring>,
    features: u64,
    memory: Memory,
    regions: Vec<VhostUserMemoryRegion>,
}

impl Backend {
    fn ring(&mut self, index: impl Into<u32>) -> Result<&mut Ring> {
        self.rings.get_mut(index.into() as usize).ok_or(Error::InvalidParam)
    }

    /// Ring addresses arrive as addresses in QEMU's own process.
    fn guest_address(&self, address: u64) -> Result<u64> {
        let translate = |region: &VhostUserMemoryRegion| {
            let offset = address.checked_sub(region.user_addr).filter(|offset| *offset < region.memory_size)?;
            offset.checked_add(region.guest_phys_addr)
        };
        self.regions.iter().find_map(translate).ok_or(Error::InvalidParam)
    }

    fn stop(&mut self) {
        for (ring, queue) in self.rings.iter_mut().zip(self.device.stop()) {
            // Requests are completed in order, so both indexes stand at the same place.
            (ring.state.next_avail, ring.state.next_used) = (queue.next_available(), queue.next_available());
        }
    }

    fn start_if_ready(&mut self) -> Result<()> {
        let Some(kicks) = self.rings.iter().map(|ring| ring.kick.clone()).collect() else { return Ok(()) };
        let queue = |ring: &Ring| {
            let event_idx_enabled = self.features & EVENT_IDX != 0;
            let state = QueueState { max_size: MAX_QUEUE_SIZE, ready: true, event_idx_enabled, ..ring.state };
            Virtqueue::new(Queue::try_from(state).ok()?, &self.memory, ring.call.clone()).ok()
        };
        let queues = self.rings.iter().map(queue).collect::<Option<_>>().ok_or(Error::InvalidParam)?;
        self.device.start(self.memory.clone(), queues, kicks).map_err(Error::ReqHandlerError)
    }
}

/// Messages of protocol features that we do not offer.
macro_rules! not_offered {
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
        self.rings.iter_mut().for_each(|ring| ring.kick = None);
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(self.device.description.features | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.features = features;
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        // QEMU keeps a file system's configuration itself, and warns if we offer ours.
        let has_config = self.device.description.id != virtio_bindings::virtio_ids::VIRTIO_ID_FS;
        Ok(if has_config { VhostUserProtocolFeatures::CONFIG } else { VhostUserProtocolFeatures::empty() })
    }

    fn set_protocol_features(&mut self, _features: u64) -> Result<()> {
        Ok(())
    }

    fn get_config(&mut self, offset: u32, size: u32, _flags: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let mut config = vec![0; size.min(VHOST_USER_CONFIG_SIZE) as usize];
        self.device.description.read_config(offset as usize, &mut config);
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
        let map = |(region, file): (&VhostUserMemoryRegion, File)| {
            GuestRegionMmap::new(region.mmap_region(file)?, GuestAddress(region.guest_phys_addr))
                .ok_or(Error::InvalidParam)
        };
        let mapped = sorted.into_iter().map(map).collect::<Result<_>>()?;
        self.stop();
        self.memory = Memory::from_regions(mapped).map_err(|_| Error::InvalidParam)?;
        self.regions = regions.to_vec();
        self.start_if_ready().map(|()| None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.ring(index)?.state.size = size.try_into().map_err(|_| Error::InvalidParam)?;
        Ok(())
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _flags: VhostUserVringAddrFlags,
        table: u64,
        used: u64,
        available: u64,
        _log: u64,
    ) -> Result<()> {
        let addresses = (self.guest_address(table)?, self.guest_address(used)?, self.guest_address(available)?);
        let state = &mut self.ring(index)?.state;
        (state.desc_table, state.used_ring, state.avail_ring) = addresses;
        Ok(())
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        let base = base.try_into().map_err(|_| Error::InvalidParam)?;
        let state = &mut self.ring(index)?.state;
        (state.next_avail, state.next_used) = (base, base);
        Ok(())
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.reset_owner()?;
        Ok(VhostUserVringState::new(index, self.ring(index)?.state.next_avail.into()))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.stop();
        self.ring(index)?.kick = file.map(|file| Arc::new(file.into()));
        self.start_if_ready()
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let ring = self.ring(index)?;
        *ring.call.0.lock().map_err(|_| Error::BackendInternalError)? = file;
        if ring.kick.is_some() {
            // In case the last signal went to the old descriptor.
            ring.call.signal();
        }
        Ok(())
    }

    fn set_vring_err(&mut self, _index: u8, _file: Option<File>) -> Result<()> {
        Ok(())
    }

    /// QEMU versions disagree on whether to send this, so a ring counts as enabled once it has its kick.
    fn set_vring_enable(&mut self, _index: u32, _enable: bool) -> Result<()> {
        Ok(())
    }

    not_offered! {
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
