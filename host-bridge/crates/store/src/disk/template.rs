//! A record of the few bytes that `mke2fs` writes to an empty disk. Writing them to another empty disk of the same size
//! formats it, without starting a program.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_protocol::bytes::Bytes;

const VERSION: u32 = 1;
/// The unit in which zeroes are left out.
const SECTOR_SIZE: usize = 512;
/// The most data that is read from a formatted disk. A host file system that has no holes reports all of it as data.
const MAX_DATA_BYTES: u64 = 64 << 20;

/// The stored form, which is JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    version: u32,
    size_bytes: u64,
    /// All of the disk that is not zero, as offsets and their data.
    extents: Vec<(u64, Bytes)>,
    /// The digest of the size and the extents, which shows damage.
    sha256: String,
}

impl Template {
    /// Records a disk that has just been formatted.
    pub fn of(disk: &File) -> io::Result<Self> {
        let mut extents: Vec<(u64, Bytes)> = Vec::new();
        for (start, data) in read_data(disk)? {
            for (offset, sector) in (start..).step_by(SECTOR_SIZE).zip(data.chunks(SECTOR_SIZE)) {
                match extents.last_mut() {
                    _ if sector.iter().all(|byte| *byte == 0) => {}
                    Some((last, Bytes(bytes))) if *last + bytes.len() as u64 == offset => bytes.extend(sector),
                    _ => extents.push((offset, Bytes(sector.to_vec()))),
                }
            }
        }
        let template = Self { version: VERSION, size_bytes: disk.metadata()?.len(), extents, sha256: String::new() };
        Ok(Self { sha256: template.digest(), ..template })
    }

    /// Reads the template for a disk of `size_bytes`. Returns `None` if there is no such file, and fails if it is damaged.
    pub fn load(file: &Path, size_bytes: u64) -> io::Result<Option<Self>> {
        match stored::read_versioned::<Self>(file, VERSION)? {
            Some(template) if template.sha256 != template.digest() || template.size_bytes != size_bytes => {
                Err(io::ErrorKind::InvalidData.into())
            }
            template => Ok(template),
        }
    }

    /// Creates or replaces `file`. A reader never sees a part of it.
    pub fn save(&self, file: &Path) -> io::Result<()> {
        stored::write_atomically(file, serde_json::to_vec(self)?)
    }

    /// Formats the empty file `disk`.
    pub fn write_to(&self, disk: &File) -> io::Result<()> {
        disk.set_len(self.size_bytes)?;
        self.extents.iter().try_for_each(|(offset, Bytes(data))| disk.write_all_at(data, *offset))
    }

    fn digest(&self) -> String {
        let mut content = self.size_bytes.to_le_bytes().to_vec();
        for (offset, Bytes(data)) in &self.extents {
            content.extend(offset.to_le_bytes());
            content.extend((data.len() as u64).to_le_bytes());
            content.extend(data);
        }
        stored::sha256_hex(&content)
    }
}

/// Returns the parts of a sparse file that are not holes, with their offsets.
fn read_data(file: &File) -> io::Result<Vec<(u64, Vec<u8>)>> {
    let mut parts = Vec::new();
    let mut room = MAX_DATA_BYTES;
    let mut end = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(parts),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        room = room.checked_sub(end - start).ok_or(io::ErrorKind::FileTooLarge)?;
        let mut data = vec![0; usize::try_from(end - start).map_err(io::Error::other)?];
        file.read_exact_at(&mut data, start)?;
        parts.push((start, data));
    }
}
