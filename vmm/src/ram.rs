//! The host's mapping of a guest's RAM. Offsets in it count RAM alone, without the gap that the guest sees below 4 GiB.
#![allow(unsafe_code, reason = "mapping memory, and giving advice about it")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use rustix::fs::{MemfdFlags, SealFlags};
use vm_memory::{GuestAddress, GuestRegionMmap, MmapRegion};

use crate::GuestRam;
use crate::arch::HUGE_PAGE_SIZE;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Creates a memfd of `size` bytes that can hold a guest's RAM.
pub fn create_file(size: usize) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(size as u64)?;
    // If QEMU could shrink the file, our devices would get SIGBUS on their next access.
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A mapping whose address and length are multiples of the huge page size, as a host needs to give the guest huge pages.
pub struct RamMapping {
    start: *mut u8,
    size: usize,
    /// The address and the length of the larger range that was reserved to align it.
    reservation: (*mut libc::c_void, usize),
}

// SAFETY: the mapping belongs to this value alone, and any thread may use or unmap it.
unsafe impl Send for RamMapping {}

impl RamMapping {
    /// Maps `size` bytes of zeros that no other process can see.
    pub fn anonymous(size: usize) -> io::Result<Self> {
        let mapping = Self::map(size, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?;
        mapping.advise(0..size, libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    /// Maps all of a file from [`create_file`].
    pub fn shared(file: &File) -> io::Result<Self> {
        let size = file.metadata()?.len().try_into().map_err(io::Error::other)?;
        Self::map(size, libc::MAP_SHARED, file.as_raw_fd())
    }

    fn map(size: usize, flags: i32, descriptor: RawFd) -> io::Result<Self> {
        let aligned_size = size.next_multiple_of(HUGE_PAGE_SIZE);
        let reserved_size = aligned_size + HUGE_PAGE_SIZE;
        let reserve = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel chooses an address that nothing uses.
        let reserved = check_mmap(unsafe { libc::mmap(std::ptr::null_mut(), reserved_size, 0, reserve, -1, 0) })?;
        let start = reserved.map_addr(|address| address.next_multiple_of(HUGE_PAGE_SIZE));
        let mapping = Self { start: start.cast(), size, reservation: (reserved, reserved_size) };
        let flags = flags | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: this replaces only a part of our reservation, to which no reference exists.
        check_mmap(unsafe { libc::mmap(start, aligned_size, READ_WRITE, flags, descriptor, 0) })?;
        Ok(mapping)
    }

    /// Returns the content. No guest may be running on it.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped for as long as `self` lives. A guest gets an anonymous mapping only through
        // `into_guest_ram`, and a shared one is used here only while its guest is paused.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.size) }
    }

    /// Allocates the huge pages that lie wholly within `range` of a shared mapping.
    ///
    /// Hosts seldom give a memfd huge pages of their own accord. No byte changes, so the guest may already be running.
    pub fn prefault(&self, range: Range<usize>) {
        for page in range.start.div_ceil(HUGE_PAGE_SIZE)..range.end.min(self.size) / HUGE_PAGE_SIZE {
            let start = page * HUGE_PAGE_SIZE;
            // MADV_COLLAPSE needs a range that has a page in it, so the first step allocates one. If collapsing fails,
            // as it does before Linux 6.1, the last step allocates small pages instead.
            self.advise(start..start + 1, libc::MADV_POPULATE_WRITE);
            self.advise(start..start + HUGE_PAGE_SIZE, libc::MADV_COLLAPSE);
            self.advise(start..start + HUGE_PAGE_SIZE, libc::MADV_POPULATE_WRITE);
        }
    }

    /// Gives advice that changes no content. If the host does not follow it, the guest is only slower.
    fn advise(&self, range: Range<usize>, advice: i32) {
        // SAFETY: the callers' ranges are within the mapping, and their advice changes none of its content.
        unsafe { libc::madvise(self.start.wrapping_add(range.start).cast(), range.len(), advice) };
    }

    /// Hands the mapping to a guest, which gets consecutive parts of it at `ranges`. It then lasts until the process exits.
    pub fn into_guest_ram(self, ranges: &[(GuestAddress, usize)]) -> io::Result<GuestRam> {
        let mut regions = Vec::new();
        let mut offset = 0;
        for &(address, size) in ranges {
            assert!(offset + size <= self.size, "the guest's RAM is larger than its mapping");
            // SAFETY: the range is within the mapping, which is never unmapped once this function has succeeded.
            let region = unsafe { MmapRegion::build_raw(self.start.wrapping_add(offset), size, READ_WRITE, 0) };
            let region = GuestRegionMmap::new(region.map_err(io::Error::other)?, address);
            regions.push(region.ok_or(io::ErrorKind::InvalidInput)?);
            offset += size;
        }
        let memory = GuestRam::from_regions(regions).map_err(io::Error::other)?;
        std::mem::forget(self);
        Ok(memory)
    }
}

impl Drop for RamMapping {
    fn drop(&mut self) {
        let (start, size) = self.reservation;
        // SAFETY: the reservation is ours, and no reference to it exists.
        unsafe { libc::munmap(start, size) };
    }
}

/// Turns the return value of `mmap` into a `Result`.
fn check_mmap(address: *mut libc::c_void) -> io::Result<*mut libc::c_void> {
    if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

    use super::*;
    use crate::arch;

    const MIB: usize = 1 << 20;

    #[test]
    fn every_region_can_have_huge_pages_whatever_the_size() {
        for mib in [129, 1024, 3073, 4096] {
            let memory = RamMapping::anonymous(mib as usize * MIB).unwrap();
            let memory = memory.into_guest_ram(&arch::ram_ranges(mib)).unwrap();
            assert_eq!(memory.iter().map(|region| region.len()).sum::<u64>(), u64::from(mib) << 20);
            for region in memory.iter() {
                assert_eq!(region.as_ptr().addr() % HUGE_PAGE_SIZE, 0);
                assert_eq!(region.start_addr().0 % HUGE_PAGE_SIZE as u64, 0);
            }
        }
    }

    #[test]
    fn prefaulting_allocates_only_whole_pages_within_the_file() {
        let file = create_file(33 * MIB).unwrap();
        let mapping = RamMapping::shared(&file).unwrap();
        mapping.prefault(MIB..7 * MIB);
        mapping.prefault(30 * MIB..1024 * MIB);
        assert_eq!(file.metadata().unwrap().blocks() * 512, 6 << 20);
    }

    #[test]
    fn prefaulting_keeps_what_the_guest_has_written() {
        let file = create_file(8 * MIB).unwrap();
        let offsets = [0, (3 << 20) + 5000, (8 << 20) - 5];
        for offset in offsets {
            file.write_all_at(b"guest", offset).unwrap();
        }
        RamMapping::shared(&file).unwrap().prefault(0..8 * MIB);
        for offset in offsets {
            let mut bytes = [0; 5];
            file.read_exact_at(&mut bytes, offset).unwrap();
            assert_eq!(&bytes, b"guest");
        }
    }

    #[test]
    fn the_file_cannot_be_resized() {
        let file = create_file(64 * MIB).unwrap();
        assert!(file.set_len(0).is_err());
        assert!(file.set_len(1 << 30).is_err());
    }
}
