//! The qemu machine's RAM: a memfd that both QEMU and our devices map.
//!
//! Hosts seldom back a memfd with huge pages, so a boot would take a page fault for each of some 40,000 small ones.
//! This module allocates those pages ahead of the guest.
#![allow(unsafe_code, reason = "mapping the file to give advice about it")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, SealFlags};

use crate::arch::{self, HUGE_PAGE_SIZE};

/// The file that holds the guest's RAM.
pub struct SharedRam {
    pub file: File,
    /// The offsets that a boot is expected to write to.
    boot_ranges: [Range<usize>; 3],
}

impl SharedRam {
    /// Creates the file. `kernel_size`, in bytes, is only used to estimate which pages the boot needs.
    pub fn create(memory_mib: u32, kernel_size: u64) -> io::Result<Self> {
        let size = (memory_mib as usize) << 20;
        let file = File::from(rustix::fs::memfd_create("guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(size as u64)?;
        // If QEMU could shrink the file, our devices would get SIGBUS on their next access.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let kernel_size = usize::try_from(kernel_size).map_err(io::Error::other)?;
        Ok(Self { file, boot_ranges: arch::qemu_boot_ranges(size, kernel_size) })
    }

    /// Allocates the pages that the boot will need, as huge pages where the host can.
    ///
    /// It changes no byte, so the guest may already be running.
    pub fn prefault_boot_pages(&self) -> io::Result<()> {
        let window = MappingWindow::reserve()?;
        for range in &self.boot_ranges {
            let whole_pages = range.start.div_ceil(HUGE_PAGE_SIZE)..range.end / HUGE_PAGE_SIZE;
            for page in whole_pages {
                window.prefault(&self.file, page * HUGE_PAGE_SIZE)?;
            }
        }
        Ok(())
    }
}

/// Reserved address space that is large enough to map one huge page at an aligned address.
struct MappingWindow(*mut libc::c_void);

impl MappingWindow {
    const SIZE: usize = 2 * HUGE_PAGE_SIZE;

    fn reserve() -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel chooses an address that nothing uses.
        check_mmap(unsafe { libc::mmap(std::ptr::null_mut(), Self::SIZE, libc::PROT_NONE, flags, -1, 0) }).map(Self)
    }

    /// Maps the huge page at `offset` in `file` into the window, and makes the host allocate it.
    fn prefault(&self, file: &File, offset: usize) -> io::Result<()> {
        let start = self.0.map_addr(|address| address.next_multiple_of(HUGE_PAGE_SIZE));
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        let offset = offset.try_into().map_err(io::Error::other)?;
        // SAFETY: this replaces only a part of our reservation, to which no reference exists.
        check_mmap(unsafe { libc::mmap(start, HUGE_PAGE_SIZE, protection, flags, file.as_raw_fd(), offset) })?;
        // MADV_COLLAPSE needs a range that has a page in it, so the first step allocates one. If collapsing fails, as
        // it does before Linux 6.1, the last step allocates small pages instead.
        for (length, advice) in [
            (1, libc::MADV_POPULATE_WRITE),
            (HUGE_PAGE_SIZE, libc::MADV_COLLAPSE),
            (HUGE_PAGE_SIZE, libc::MADV_POPULATE_WRITE),
        ] {
            // SAFETY: this is advice about the mapping just made, and changes none of its content.
            unsafe { libc::madvise(start, length, advice) };
        }
        Ok(())
    }
}

impl Drop for MappingWindow {
    fn drop(&mut self) {
        // SAFETY: the reservation is ours, and no reference to it exists.
        unsafe { libc::munmap(self.0, Self::SIZE) };
    }
}

/// Turns the return value of `mmap` into a `Result`.
fn check_mmap(address: *mut libc::c_void) -> io::Result<*mut libc::c_void> {
    if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    fn allocated_mib(ram: &SharedRam) -> u64 {
        (ram.file.metadata().unwrap().blocks() * 512) >> 20
    }

    #[test]
    fn prefaulting_allocates_only_the_boot_pages() {
        let ram = SharedRam::create(256, 7 << 20).unwrap();
        ram.prefault_boot_pages().unwrap();
        // These are the kernel, the tables and the other allocations, each without its partial pages.
        assert_eq!(allocated_mib(&ram), 6 + 16 + 30);
    }

    #[test]
    fn prefaulting_keeps_what_the_guest_has_written() {
        let ram = SharedRam::create(256, 7 << 20).unwrap();
        let offsets = [16 << 20, (19 << 20) + 5000, (256 << 20) - 5];
        for offset in offsets {
            ram.file.write_all_at(b"guest", offset).unwrap();
        }
        ram.prefault_boot_pages().unwrap();
        for offset in offsets {
            let mut bytes = [0; 5];
            ram.file.read_exact_at(&mut bytes, offset).unwrap();
            assert_eq!(&bytes, b"guest");
        }
    }

    #[test]
    fn a_kernel_larger_than_the_memory_is_cut_off() {
        let ram = SharedRam::create(129, 1 << 30).unwrap();
        ram.prefault_boot_pages().unwrap();
        assert_eq!(allocated_mib(&ram), 128 - 16);
    }

    #[test]
    fn the_file_cannot_be_resized() {
        let ram = SharedRam::create(64, 0).unwrap();
        assert!(ram.file.set_len(0).is_err());
        assert!(ram.file.set_len(1 << 30).is_err());
    }
}
