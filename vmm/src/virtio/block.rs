//! The virtio block device, backed by a host file.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::AsFd;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_ID_BYTES,
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH,
    VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, virtio_blk_config,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use vmtool_trace::OrTrace;
use zerocopy::FromBytes;

use super::buffers::GuestBuffers;
use super::queue::DescriptorChain;
use super::{DeviceInfo, QueueError, VirtioDevice, Virtqueue};
use crate::GuestRam;
use crate::control::{DiskMode, DiskSpec};

const SECTOR_SIZE: u64 = 512;
/// The most data buffers that the driver may put in one request.
const SEG_MAX: u32 = 254;
/// The most sectors in one discard request, which is one GiB.
const MAX_DISCARD_SECTORS: u32 = 1 << 21;
/// The most ranges in one discard request.
const MAX_DISCARD_SEG: u32 = 1;
/// The alignment of a discard, in sectors. The host frees only whole blocks, which are usually 4 KiB.
const DISCARD_SECTOR_ALIGNMENT: u32 = 8;

/// The start of every request (`struct virtio_blk_outhdr`).
#[derive(FromBytes)]
#[repr(C)]
struct RequestHeader {
    request_type: u32,
    _reserved: u32,
    sector: u64,
}

/// The data of a discard request (`struct virtio_blk_discard_write_zeroes`).
#[derive(FromBytes)]
#[repr(C)]
struct DiscardSegment {
    sector: u64,
    num_sectors: u32,
    flags: u32,
}

/// A block device. It never reads or writes beyond the size that its file had when the device was created.
pub struct Block {
    spec: DiskSpec,
    file: File,
    /// The size of the disk in sectors.
    capacity: u64,
}

impl Block {
    pub fn new(spec: DiskSpec, file: File) -> io::Result<Self> {
        Ok(Self { capacity: file.metadata()?.len() / SECTOR_SIZE, spec, file })
    }

    /// Carries out a request, and returns its status. `data_length` is the writable space before the status byte.
    fn execute(&self, chain: &mut DescriptorChain<'_>, data_length: usize) -> io::Result<u32> {
        let RequestHeader { request_type, sector, .. } = RequestHeader::read_from_io(&mut chain.readable)?;
        match (request_type, self.spec.mode) {
            (VIRTIO_BLK_T_IN, _) => self.read(sector, &chain.writable, data_length),
            (VIRTIO_BLK_T_OUT, DiskMode::ReadOnly) => Ok(VIRTIO_BLK_S_IOERR),
            (VIRTIO_BLK_T_OUT, _) => self.write(sector, &chain.readable),
            (VIRTIO_BLK_T_FLUSH, DiskMode::Persistent) => {
                self.file.sync_data()?;
                Ok(VIRTIO_BLK_S_OK)
            }
            (VIRTIO_BLK_T_DISCARD, DiskMode::Scratch | DiskMode::Persistent) => self.discard(chain),
            (VIRTIO_BLK_T_GET_ID, _) => {
                let mut serial = self.spec.serial.clone().into_bytes();
                serial.resize(data_length.min(VIRTIO_BLK_ID_BYTES as usize), 0);
                chain.writable.write_at(0, &serial)?;
                Ok(VIRTIO_BLK_S_OK)
            }
            _ => Ok(VIRTIO_BLK_S_UNSUPP),
        }
    }

    /// Reads `length` bytes from the disk into `data`. Returns the request's status.
    fn read(&self, sector: u64, data: &GuestBuffers<'_>, length: usize) -> io::Result<u32> {
        let Some(offset) = self.file_offset(sector, length) else { return Ok(VIRTIO_BLK_S_IOERR) };
        let count = data.read_from_file(0, self.file.as_fd(), Some(offset), length)?;
        Ok(if count == length { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR })
    }

    /// Writes all of `data` to the disk. Returns the request's status.
    fn write(&self, sector: u64, data: &GuestBuffers<'_>) -> io::Result<u32> {
        let Some(offset) = self.file_offset(sector, data.len()) else { return Ok(VIRTIO_BLK_S_IOERR) };
        let count = data.write_to_file(self.file.as_fd(), Some(offset), data.len(), 0)?;
        Ok(if count == data.len() { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR })
    }

    /// Punches a hole in the file, which gives the space back to the host. Returns the request's status.
    fn discard(&self, chain: &mut DescriptorChain<'_>) -> io::Result<u32> {
        let DiscardSegment { sector, num_sectors, flags } = DiscardSegment::read_from_io(&mut chain.readable)?;
        if flags != 0 || chain.readable.len() > 0 {
            return Ok(VIRTIO_BLK_S_UNSUPP);
        }
        if num_sectors > MAX_DISCARD_SECTORS || !self.contains(sector, num_sectors.into()) {
            return Ok(VIRTIO_BLK_S_IOERR);
        }
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match rustix::fs::fallocate(&self.file, punch, sector * SECTOR_SIZE, u64::from(num_sectors) * SECTOR_SIZE) {
            // A discard is only a hint, and some of the host's file systems have no holes.
            Ok(()) | Err(Errno::OPNOTSUPP) => Ok(VIRTIO_BLK_S_OK),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Returns the offset of `sector` in the file, if `length` bytes from there lie within the disk.
    fn file_offset(&self, sector: u64, length: usize) -> Option<u64> {
        if !self.contains(sector, (length as u64).div_ceil(SECTOR_SIZE)) {
            return None;
        }
        Some(sector * SECTOR_SIZE)
    }

    fn contains(&self, first_sector: u64, count: u64) -> bool {
        first_sector.checked_add(count).is_some_and(|end| end <= self.capacity)
    }
}

impl VirtioDevice for Block {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("block", VIRTIO_ID_BLOCK, 1);
        info.features |= 1 << VIRTIO_BLK_F_SEG_MAX;
        info.features |= match self.spec.mode {
            DiskMode::ReadOnly => 1 << VIRTIO_BLK_F_RO,
            DiskMode::Scratch => 1 << VIRTIO_BLK_F_DISCARD,
            DiskMode::Persistent => 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_DISCARD,
        };
        // This is `struct virtio_blk_config`. The fields of features that we do not offer are zero.
        info.config.extend(self.capacity.to_le_bytes());
        info.config.resize(offset_of!(virtio_blk_config, seg_max), 0);
        info.config.extend(SEG_MAX.to_le_bytes());
        info.config.resize(offset_of!(virtio_blk_config, max_discard_sectors), 0);
        for field in [MAX_DISCARD_SECTORS, MAX_DISCARD_SEG, DISCARD_SECTOR_ALIGNMENT] {
            info.config.extend(field.to_le_bytes());
        }
        info
    }

    fn process(&mut self, memory: &GuestRam, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        let queue = queues.first_mut().ok_or(QueueError::Missing)?;
        queue.serve_all(memory, |chain| {
            // The last writable byte takes the status.
            let Some(data_length) = chain.writable.len().checked_sub(1) else { return 0 };
            let status = self.execute(chain, data_length).ok_or_trace("serve a block request");
            let [status_byte, ..] = status.unwrap_or(VIRTIO_BLK_S_IOERR).to_le_bytes();
            chain.writable.write_at(data_length, &[status_byte]).map_or(0, |()| data_length + 1)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::mock::MockDriver;
    use super::*;

    const OK: u8 = 0;
    const IOERR: u8 = 1;
    const UNSUPP: u8 = 2;

    fn header(request_type: u32, sector: u64) -> Vec<u8> {
        [&request_type.to_le_bytes()[..], &[0; 4], &sector.to_le_bytes()].concat()
    }

    fn disk_of_four_sectors(mode: DiskMode) -> (MockDriver, File) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(4 * SECTOR_SIZE).unwrap();
        let block = Block::new(DiskSpec { serial: "kept".into(), mode }, file.try_clone().unwrap()).unwrap();
        (MockDriver::new(block), file)
    }

    #[test]
    fn a_read_returns_what_was_written_however_the_chain_is_split() {
        let (mut driver, _) = disk_of_four_sectors(DiskMode::Scratch);
        let request = [header(VIRTIO_BLK_T_OUT, 3), vec![7; 512]].concat();
        assert_eq!(driver.request(0, &[&request[..5], &request[5..100], &request[100..]], &[1]), [OK]);
        let reply = driver.request(0, &[&header(VIRTIO_BLK_T_IN, 2)], &[700, 325]);
        assert_eq!(reply, [vec![0; 512], vec![7; 512], vec![OK]].concat());
    }

    #[test]
    fn get_id_returns_the_serial_number() {
        let (mut driver, _) = disk_of_four_sectors(DiskMode::Persistent);
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_GET_ID, 0)], &[20, 1]), [&b"kept"[..], &[0; 17]].concat());
    }

    #[test]
    fn a_persistent_disk_can_be_flushed() {
        let (mut driver, _) = disk_of_four_sectors(DiskMode::Persistent);
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), [OK]);
    }

    #[test]
    fn a_read_only_disk_refuses_writes() {
        let (mut driver, file) = disk_of_four_sectors(DiskMode::ReadOnly);
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_OUT, 0), &[1; 512]], &[1]), [IOERR]);
        assert_eq!(io::read_to_string(file).unwrap(), "\0".repeat(2048));
    }

    /// Fills a disk with ones, and returns the status of a discard and the first byte of each sector afterwards.
    fn discard(mode: DiskMode, sector: u64, sectors: u32, flags: u32) -> (u8, Vec<u8>) {
        let (mut driver, file) = disk_of_four_sectors(mode);
        std::os::unix::fs::FileExt::write_all_at(&file, &[1; 2048], 0).unwrap();
        let range = [&sector.to_le_bytes()[..], &sectors.to_le_bytes(), &flags.to_le_bytes()].concat();
        let status = driver.request(0, &[&header(VIRTIO_BLK_T_DISCARD, 0), &range], &[1])[0];
        (status, io::read_to_string(file).unwrap().bytes().step_by(512).collect())
    }

    #[test]
    fn a_discard_clears_only_its_range() {
        for mode in [DiskMode::Scratch, DiskMode::Persistent] {
            assert_eq!(discard(mode, 1, 2, 0), (OK, vec![1, 0, 0, 1]));
        }
    }

    #[test]
    fn a_discard_that_is_malformed_or_not_offered_changes_nothing() {
        assert_eq!(discard(DiskMode::Persistent, 3, 2, 0), (IOERR, vec![1; 4]));
        assert_eq!(discard(DiskMode::Persistent, u64::MAX, 2, 0), (IOERR, vec![1; 4]));
        assert_eq!(discard(DiskMode::Persistent, 1, 2, 1), (UNSUPP, vec![1; 4]));
        assert_eq!(discard(DiskMode::ReadOnly, 1, 2, 0), (UNSUPP, vec![1; 4]));
    }

    #[test]
    fn a_write_beyond_the_end_fails() {
        let (mut driver, file) = disk_of_four_sectors(DiskMode::Scratch);
        for sector in [4, u64::MAX / SECTOR_SIZE, u64::MAX] {
            assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_OUT, sector), &[1; 512]], &[1]), [IOERR]);
        }
        assert_eq!(file.metadata().unwrap().len(), 4 * SECTOR_SIZE);
    }

    #[test]
    fn an_unknown_request_type_is_unsupported() {
        let (mut driver, _) = disk_of_four_sectors(DiskMode::Scratch);
        assert_eq!(driver.request(0, &[&header(99, 0)], &[1]), [UNSUPP]);
    }

    #[test]
    fn a_truncated_header_fails() {
        let (mut driver, _) = disk_of_four_sectors(DiskMode::Scratch);
        assert_eq!(driver.request(0, &[&[0; 3]], &[1]), [IOERR]);
    }
}
