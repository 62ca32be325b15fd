//! virtio-blk over a host file.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_ID_BYTES,
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH,
    VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, virtio_blk_config,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::FromBytes;

use super::queue::Chain;
use super::{Description, Device, QueueError, Virtqueue};
use crate::Memory;
use crate::control::{DiskMode, DiskSpec};

const SECTOR: u64 = 512;
const MAX_SEGMENTS: u32 = 254;
/// One GiB, in one range for each request.
const MAX_DISCARD_SECTORS: u32 = 1 << 21;
/// The host frees only whole blocks, which are usually 4 KiB.
const DISCARD_ALIGNMENT_SECTORS: u32 = 8;

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    _reserved: u32,
    sector: u64,
}

#[derive(FromBytes)]
#[repr(C)]
struct DiscardRange {
    sector: u64,
    sectors: u32,
    flags: u32,
}

pub struct Block {
    spec: DiskSpec,
    file: File,
    sectors: u64,
}

impl Block {
    pub fn new(spec: DiskSpec, file: File) -> io::Result<Self> {
        Ok(Self { sectors: file.metadata()?.len() / SECTOR, spec, file })
    }

    /// Returns the request's status. `room` is the writable space before the status byte.
    fn transfer(&self, chain: &mut Chain<'_>, room: usize) -> io::Result<u32> {
        let header = Header::read_from_io(&mut chain.readable)?;
        let length = match header.kind {
            VIRTIO_BLK_T_IN => room,
            VIRTIO_BLK_T_OUT if self.spec.mode == DiskMode::ReadOnly => return Ok(VIRTIO_BLK_S_IOERR),
            VIRTIO_BLK_T_OUT => chain.readable.len(),
            VIRTIO_BLK_T_FLUSH if self.spec.mode == DiskMode::Persistent => {
                return self.file.sync_data().map(|()| VIRTIO_BLK_S_OK);
            }
            VIRTIO_BLK_T_DISCARD if self.spec.mode == DiskMode::Persistent => return self.discard(chain),
            VIRTIO_BLK_T_GET_ID => {
                let mut serial = self.spec.serial.clone().into_bytes();
                serial.resize(room.min(VIRTIO_BLK_ID_BYTES as usize), 0);
                return Ok(chain.writable.write_at(0, &serial).map_or(VIRTIO_BLK_S_IOERR, |()| VIRTIO_BLK_S_OK));
            }
            _ => return Ok(VIRTIO_BLK_S_UNSUPP),
        };
        if !self.contains(header.sector, (length as u64).div_ceil(SECTOR)) {
            return Ok(VIRTIO_BLK_S_IOERR);
        }
        let offset = Some(header.sector * SECTOR);
        let moved = match header.kind {
            VIRTIO_BLK_T_IN => chain.writable.read_from_file(0, self.file.as_fd(), offset, length)?,
            _ => chain.readable.write_to_file(self.file.as_fd(), offset, length, 0)?,
        };
        Ok(if moved == length { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR })
    }

    /// Punches a hole in the file, which gives the space back to the host. Returns the request's status.
    fn discard(&self, chain: &mut Chain<'_>) -> io::Result<u32> {
        let DiscardRange { sector, sectors, flags } = DiscardRange::read_from_io(&mut chain.readable)?;
        if flags != 0 || chain.readable.len() > 0 {
            return Ok(VIRTIO_BLK_S_UNSUPP);
        }
        if sectors > MAX_DISCARD_SECTORS || !self.contains(sector, sectors.into()) {
            return Ok(VIRTIO_BLK_S_IOERR);
        }
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match rustix::fs::fallocate(&self.file, punch, sector * SECTOR, u64::from(sectors) * SECTOR) {
            // A discard is only a hint, and some of the host's file systems have no holes.
            Ok(()) | Err(Errno::OPNOTSUPP) => Ok(VIRTIO_BLK_S_OK),
            Err(errno) => Err(errno.into()),
        }
    }

    fn contains(&self, first_sector: u64, count: u64) -> bool {
        first_sector.checked_add(count).is_some_and(|end| end <= self.sectors)
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        let mut description = Description::new("block", VIRTIO_ID_BLOCK, 1);
        description.features |= 1 << VIRTIO_BLK_F_SEG_MAX;
        description.features |= match self.spec.mode {
            DiskMode::ReadOnly => 1 << VIRTIO_BLK_F_RO,
            DiskMode::Scratch => 0,
            DiskMode::Persistent => 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_DISCARD,
        };
        description.config = [&self.sectors.to_le_bytes()[..], &[0; 4], &MAX_SEGMENTS.to_le_bytes()].concat();
        description.config.resize(std::mem::offset_of!(virtio_blk_config, max_discard_sectors), 0);
        description.config.extend([MAX_DISCARD_SECTORS, 1, DISCARD_ALIGNMENT_SECTORS].map(u32::to_le_bytes).concat());
        description
    }

    fn process(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<(), QueueError> {
        queues.first_mut().ok_or(QueueError::Missing)?.serve_all(memory, |chain| {
            let Some(room) = chain.writable.len().checked_sub(1) else { return 0 };
            let [status, ..] = self.transfer(chain, room).unwrap_or(VIRTIO_BLK_S_IOERR).to_le_bytes();
            chain.writable.write_at(room, &[status]).map_or(0, |()| room + 1)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::mock::Driver;
    use super::*;

    fn header(kind: u32, sector: u64) -> Vec<u8> {
        [&kind.to_le_bytes()[..], &[0; 4], &sector.to_le_bytes()].concat()
    }

    fn disk_of_four_sectors(mode: DiskMode) -> (Driver, File) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(4 * SECTOR).unwrap();
        (Driver::new(Block::new(DiskSpec { serial: "kept".into(), mode }, file.try_clone().unwrap()).unwrap()), file)
    }

    #[test]
    fn reads_back_what_was_written_however_the_chain_is_split() {
        let (mut driver, _) = disk_of_four_sectors(DiskMode::Scratch);
        let request = [header(VIRTIO_BLK_T_OUT, 3), vec![7; 512]].concat();
        assert_eq!(driver.request(0, &[&request[..5], &request[5..100], &request[100..]], &[1]), [0]);
        let reply = driver.request(0, &[&header(VIRTIO_BLK_T_IN, 2)], &[700, 325]);
        assert_eq!(reply, [vec![0; 512], vec![7; 512], vec![0]].concat());
    }

    #[test]
    fn tells_its_serial_flushes_and_can_be_read_only() {
        let (mut driver, _) = disk_of_four_sectors(DiskMode::Persistent);
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_GET_ID, 0)], &[20, 1]), [&b"kept"[..], &[0; 17]].concat());
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), [0]);
        let (mut driver, file) = disk_of_four_sectors(DiskMode::ReadOnly);
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_OUT, 0), &[1; 512]], &[1]), [1]);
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
        assert_eq!(discard(DiskMode::Persistent, 1, 2, 0), (0, vec![1, 0, 0, 1]));
    }

    #[test]
    fn a_discard_that_is_malformed_or_not_offered_changes_nothing() {
        assert_eq!(discard(DiskMode::Persistent, 3, 2, 0), (1, vec![1; 4]));
        assert_eq!(discard(DiskMode::Persistent, u64::MAX, 2, 0), (1, vec![1; 4]));
        assert_eq!(discard(DiskMode::Persistent, 1, 2, 1), (2, vec![1; 4]));
        assert_eq!(discard(DiskMode::ReadOnly, 1, 2, 0), (2, vec![1; 4]));
    }

    #[test]
    fn refuses_what_lies_beyond_the_disk_or_is_malformed() {
        let (mut driver, file) = disk_of_four_sectors(DiskMode::Scratch);
        for sector in [4, u64::MAX / SECTOR, u64::MAX] {
            assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_OUT, sector), &[1; 512]], &[1]), [1]);
        }
        assert_eq!(driver.request(0, &[&header(99, 0)], &[1]), [2]);
        assert_eq!(driver.request(0, &[&[0; 3]], &[1]), [1]);
        assert_eq!(file.metadata().unwrap().len(), 4 * SECTOR);
    }
}
