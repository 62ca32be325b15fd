//! virtio-blk over a host file.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR,
    VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::FromBytes;

use super::queue::Chain;
use super::{Description, Device, QueueError, Virtqueue};
use crate::Memory;
use crate::control::{DiskSpec, Writes};

const SECTOR: u64 = 512;
const MAX_SEGMENTS: u32 = 254;

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    _reserved: u32,
    sector: u64,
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
            VIRTIO_BLK_T_OUT if self.spec.writes == Writes::Refused => return Ok(VIRTIO_BLK_S_IOERR),
            VIRTIO_BLK_T_OUT => chain.readable.len(),
            VIRTIO_BLK_T_FLUSH if self.spec.writes == Writes::Durable => {
                return self.file.sync_data().map(|()| VIRTIO_BLK_S_OK);
            }
            VIRTIO_BLK_T_GET_ID => {
                let mut serial = self.spec.serial.clone().into_bytes();
                serial.resize(room.min(VIRTIO_BLK_ID_BYTES as usize), 0);
                return Ok(chain.writable.write_at(0, &serial).map_or(VIRTIO_BLK_S_IOERR, |()| VIRTIO_BLK_S_OK));
            }
            _ => return Ok(VIRTIO_BLK_S_UNSUPP),
        };
        if header.sector.checked_add((length as u64).div_ceil(SECTOR)).is_none_or(|end| end > self.sectors) {
            return Ok(VIRTIO_BLK_S_IOERR);
        }
        let offset = Some(header.sector * SECTOR);
        let moved = match header.kind {
            VIRTIO_BLK_T_IN => chain.writable.read_from_file(0, self.file.as_fd(), offset, length)?,
            _ => chain.readable.write_to_file(self.file.as_fd(), offset, length, 0)?,
        };
        Ok(if moved == length { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR })
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        let mut description = Description::new("block", VIRTIO_ID_BLOCK, 1);
        description.features |= 1 << VIRTIO_BLK_F_SEG_MAX;
        description.features |= match self.spec.writes {
            Writes::Refused => 1 << VIRTIO_BLK_F_RO,
            Writes::Fleeting => 0,
            Writes::Durable => 1 << VIRTIO_BLK_F_FLUSH,
        };
        description.config = [&self.sectors.to_le_bytes()[..], &[0; 4], &MAX_SEGMENTS.to_le_bytes()].concat();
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

    fn disk_of_four_sectors(writes: Writes) -> (Driver, File) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(4 * SECTOR).unwrap();
        (Driver::new(Block::new(DiskSpec { serial: "kept".into(), writes }, file.try_clone().unwrap()).unwrap()), file)
    }

    #[test]
    fn reads_back_what_was_written_however_the_chain_is_split() {
        let (mut driver, _) = disk_of_four_sectors(Writes::Fleeting);
        let request = [header(VIRTIO_BLK_T_OUT, 3), vec![7; 512]].concat();
        assert_eq!(driver.request(0, &[&request[..5], &request[5..100], &request[100..]], &[1]), [0]);
        let reply = driver.request(0, &[&header(VIRTIO_BLK_T_IN, 2)], &[700, 325]);
        assert_eq!(reply, [vec![0; 512], vec![7; 512], vec![0]].concat());
    }

    #[test]
    fn tells_its_serial_flushes_and_can_be_read_only() {
        let (mut driver, _) = disk_of_four_sectors(Writes::Durable);
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_GET_ID, 0)], &[20, 1]), [&b"kept"[..], &[0; 17]].concat());
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), [0]);
        let (mut driver, file) = disk_of_four_sectors(Writes::Refused);
        assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_OUT, 0), &[1; 512]], &[1]), [1]);
        assert_eq!(io::read_to_string(file).unwrap(), "\0".repeat(2048));
    }

    #[test]
    fn refuses_what_lies_beyond_the_disk_or_is_malformed() {
        let (mut driver, file) = disk_of_four_sectors(Writes::Fleeting);
        for sector in [4, u64::MAX / SECTOR, u64::MAX] {
            assert_eq!(driver.request(0, &[&header(VIRTIO_BLK_T_OUT, sector), &[1; 512]], &[1]), [1]);
        }
        assert_eq!(driver.request(0, &[&header(99, 0)], &[1]), [2]);
        assert_eq!(driver.request(0, &[&[0; 3]], &[1]), [1]);
        assert_eq!(file.metadata().unwrap().len(), 4 * SECTOR);
    }
}
