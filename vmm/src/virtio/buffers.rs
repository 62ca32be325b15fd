//! Presents the buffers of a descriptor chain as one stream of bytes, however the driver has split them.
#![allow(unsafe_code, reason = "vectored I/O straight to and from guest memory")]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use vm_memory::VolatileSlice;

use crate::arch::PAGE_SIZE;

/// The most buffers that one vectored system call accepts.
const IOV_MAX: usize = 1024;

/// Either the readable or the writable buffers of one chain. They lie in guest memory, which is mapped for `'m`.
#[derive(Default)]
pub struct GuestBuffers<'m> {
    slices: VecDeque<VolatileSlice<'m>>,
    length: usize,
}

impl<'m> GuestBuffers<'m> {
    pub fn push(&mut self, slice: VolatileSlice<'m>) {
        self.length = self.length.saturating_add(slice.len());
        self.slices.push_back(slice);
    }

    /// Returns the total length in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Returns the slices that cover `length` bytes from position `at`. Fails if that range goes past the end.
    fn subslices(&self, mut at: usize, mut length: usize) -> io::Result<impl Iterator<Item = VolatileSlice<'m>>> {
        if at.checked_add(length).is_none_or(|end| end > self.length) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(self.slices.iter().filter_map(move |slice| {
            let skipped = at.min(slice.len());
            let taken = length.min(slice.len() - skipped);
            at -= skipped;
            length -= taken;
            slice.subslice(skipped, taken).ok().filter(|part| !part.is_empty())
        }))
    }

    /// Copies the first `N` bytes without consuming them. The guest can still change them afterwards.
    pub fn peek<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        let mut filled = 0;
        for slice in self.subslices(0, N)? {
            filled += slice.copy_to(&mut bytes[filled..]);
        }
        Ok(bytes)
    }

    /// Copies `bytes` to position `at`. If they do not fit, it fails and writes nothing.
    pub fn write_at(&self, at: usize, mut bytes: &[u8]) -> io::Result<()> {
        for slice in self.subslices(at, bytes.len())? {
            let (part, rest) = bytes.split_at(slice.len());
            slice.copy_from(part);
            bytes = rest;
        }
        Ok(())
    }

    /// Reads up to `length` bytes from `file` to position `at`, and returns how many it read.
    ///
    /// `offset` is the position in the file. Pass `None` for a socket.
    pub fn read_from_file(
        &self,
        at: usize,
        file: BorrowedFd<'_>,
        offset: Option<u64>,
        length: usize,
    ) -> io::Result<usize> {
        self.read_with_flags(at, file, offset, length, 0)
    }

    /// Like [`Self::read_from_file`], with the `flags` of `preadv2`.
    pub fn read_with_flags(
        &self,
        at: usize,
        file: BorrowedFd<'_>,
        offset: Option<u64>,
        length: usize,
        flags: i32,
    ) -> io::Result<usize> {
        let (iovecs, count) = self.iovecs(at, length)?;
        let offset = raw_offset(offset)?;
        // SAFETY: each iovec lies in guest memory that stays mapped for `'m` and to which no reference exists.
        check_byte_count(unsafe { libc::preadv2(file.as_raw_fd(), iovecs.as_ptr(), count, offset, flags) })
    }

    /// Writes up to the first `length` bytes to `file` without consuming them, and returns how many it wrote.
    ///
    /// `offset` is the position in the file. Pass `None` for a socket, or to append. `flags` are those of `pwritev2`.
    pub fn write_to_file(
        &self,
        file: BorrowedFd<'_>,
        offset: Option<u64>,
        length: usize,
        flags: i32,
    ) -> io::Result<usize> {
        let (iovecs, count) = self.iovecs(0, length)?;
        let offset = raw_offset(offset)?;
        // SAFETY: each iovec lies in guest memory that stays mapped for `'m`, and the kernel only reads it.
        check_byte_count(unsafe { libc::pwritev2(file.as_raw_fd(), iovecs.as_ptr(), count, offset, flags) })
    }

    /// Returns the iovecs for `length` bytes from position `at`, up to [`IOV_MAX`] of them, and their count.
    fn iovecs(&self, at: usize, length: usize) -> io::Result<(Vec<libc::iovec>, i32)> {
        let iovec = |slice: VolatileSlice<'_>| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        let iovecs: Vec<_> = self.subslices(at, length)?.take(IOV_MAX).map(iovec).collect();
        let count = i32::try_from(iovecs.len()).map_err(io::Error::other)?;
        Ok((iovecs, count))
    }

    /// Gives every whole page within the buffers back to the host. Those pages then read as zeros.
    pub fn discard(&self) {
        for slice in &self.slices {
            let start = slice.ptr_guard_mut().as_ptr();
            let to_page_boundary = start.addr().wrapping_neg() % PAGE_SIZE;
            let length = slice.len().saturating_sub(to_page_boundary) / PAGE_SIZE * PAGE_SIZE;
            // SAFETY: the range lies in guest memory, which stays mapped and to which no reference exists.
            unsafe { libc::madvise(start.wrapping_add(to_page_boundary).cast(), length, libc::MADV_DONTNEED) };
        }
    }

    /// Drops up to `count` bytes from the front.
    pub fn skip(&mut self, mut count: usize) {
        self.length = self.length.saturating_sub(count);
        while count > 0
            && let Some(first) = self.slices.pop_front()
        {
            if count < first.len()
                && let Ok(rest) = first.offset(count)
            {
                self.slices.push_front(rest);
            }
            count = count.saturating_sub(first.len());
        }
    }
}

impl io::Read for GuestBuffers<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.slices.front().map_or(0, |first| first.copy_to(into));
        self.skip(count);
        Ok(count)
    }
}

/// Converts an offset for `preadv2` and `pwritev2`, which take -1 to mean the file's current position.
fn raw_offset(offset: Option<u64>) -> io::Result<i64> {
    match offset {
        Some(offset) => i64::try_from(offset).map_err(|_| io::ErrorKind::InvalidInput.into()),
        None => Ok(-1),
    }
}

/// Turns the return value of those system calls into a `Result`.
fn check_byte_count(count: isize) -> io::Result<usize> {
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}
