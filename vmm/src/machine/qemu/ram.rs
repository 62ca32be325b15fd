//! The emulated guest's memory: a file in memory, which QEMU and our devices both map.
//!
//! Hosts seldom give such a file huge pages, and a boot would take a fault for each of some 40,000 small ones.
#![allow(unsafe_code, reason = "mapping the file to give advice about it")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, SealFlags};

pub const HUGE_PAGE: usize = 2 << 20;
/// Where Linux is loaded.
const KERNEL_START: usize = 16 << 20;
/// What lies above this in the file, the guest sees above 4 GiB.
const HIGH_MEMORY_START: usize = 3 << 30;
/// Linux keeps a description of each page, in this fraction of a page, and then its hash tables at the top of its memory.
const PAGE_DESCRIPTION_SHARE: usize = 64;
const HASH_TABLES: usize = 12 << 20;
/// About what a boot allocates, which comes from the bottom of the high memory, or else from behind the kernel.
const ALLOCATIONS: usize = 32 << 20;

pub struct Ram {
    pub file: File,
    /// What a boot writes to. A wrong guess costs only memory.
    boot_ranges: [Range<usize>; 3],
}

impl Ram {
    pub fn create(mebibytes: u32, kernel_bytes: u64) -> io::Result<Self> {
        let size = (mebibytes as usize) << 20;
        let file = File::from(rustix::fs::memfd_create("guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(size as u64)?;
        // If QEMU could shorten it, our devices would die of their next access.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let kernel_end = KERNEL_START.saturating_add(usize::try_from(kernel_bytes).map_err(io::Error::other)?);
        let first_free = if size > HIGH_MEMORY_START { HIGH_MEMORY_START } else { kernel_end };
        let tables_start = size.saturating_sub(size / PAGE_DESCRIPTION_SHARE + HASH_TABLES);
        let in_order_of_use = [KERNEL_START..kernel_end, tables_start..size, first_free..first_free + ALLOCATIONS];
        Ok(Self { file, boot_ranges: in_order_of_use.map(|range| range.start..range.end.min(size)) })
    }

    /// Makes the pages that the boot will need, huge ones where the host can. It changes no byte, so the guest may be running.
    pub fn prepare_for_boot(&self) -> io::Result<()> {
        let window = Window::reserve()?;
        let whole_pages = |range: &Range<usize>| range.start.div_ceil(HUGE_PAGE)..range.end / HUGE_PAGE;
        self.boot_ranges.iter().flat_map(whole_pages).try_for_each(|page| window.fill(&self.file, page * HUGE_PAGE))
    }
}

/// Address space that holds one aligned huge page.
struct Window(*mut libc::c_void);

impl Window {
    const SIZE: usize = 2 * HUGE_PAGE;

    fn reserve() -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel chooses an address that nothing uses.
        mapped(unsafe { libc::mmap(std::ptr::null_mut(), Self::SIZE, libc::PROT_NONE, flags, -1, 0) }).map(Self)
    }

    fn fill(&self, file: &File, offset: usize) -> io::Result<()> {
        let start = self.0.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        let offset = offset.try_into().map_err(io::Error::other)?;
        // SAFETY: this replaces only a part of our reservation, to which no reference exists.
        mapped(unsafe { libc::mmap(start, HUGE_PAGE, rights, flags, file.as_raw_fd(), offset) })?;
        // Only a range with a page in it can be collapsed. Where that fails, as before Linux 6.1, small pages are made.
        for (length, advice) in
            [(1, libc::MADV_POPULATE_WRITE), (HUGE_PAGE, libc::MADV_COLLAPSE), (HUGE_PAGE, libc::MADV_POPULATE_WRITE)]
        {
            // SAFETY: this is advice about the mapping just made, and changes none of its content.
            unsafe { libc::madvise(start, length, advice) };
        }
        Ok(())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: the reservation is ours, and no reference to it exists.
        unsafe { libc::munmap(self.0, Self::SIZE) };
    }
}

fn mapped(address: *mut libc::c_void) -> io::Result<*mut libc::c_void> {
    if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    fn mebibytes_made(ram: &Ram) -> u64 {
        (ram.file.metadata().unwrap().blocks() * 512) >> 20
    }

    #[test]
    fn only_the_boots_pages_are_made_and_what_the_guest_wrote_stays() {
        let ram = Ram::create(256, 7 << 20).unwrap();
        let places = [16 << 20, (19 << 20) + 5000, (256 << 20) - 5];
        places.iter().for_each(|place| ram.file.write_all_at(b"guest", *place).unwrap());
        ram.prepare_for_boot().unwrap();
        // The kernel, the tables and the allocations, each less its partial pages.
        assert_eq!(mebibytes_made(&ram), 6 + 16 + 30);
        for place in places {
            let mut bytes = [0; 5];
            ram.file.read_exact_at(&mut bytes, place).unwrap();
            assert_eq!(&bytes, b"guest");
        }
    }

    #[test]
    fn a_kernel_larger_than_the_memory_is_cut_off() {
        let ram = Ram::create(129, 1 << 30).unwrap();
        ram.prepare_for_boot().unwrap();
        assert_eq!(mebibytes_made(&ram), 128 - 16);
    }

    #[test]
    fn its_size_cannot_change() {
        let ram = Ram::create(64, 0).unwrap();
        assert!(ram.file.set_len(0).is_err() && ram.file.set_len(1 << 30).is_err());
    }
}
