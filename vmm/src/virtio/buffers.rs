//! One direction of a descriptor chain as a stream of bytes, however the driver split it.
#![allow(unsafe_code, reason = "vectored I/O straight to and from guest memory")]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use vm_memory::VolatileSlice;

/// `IOV_MAX`.
const MAX_VECTORS: usize = 1024;
const PAGE: usize = 4096;

#[derive(Default)]
pub struct Buffers<'m> {
    slices: VecDeque<VolatileSlice<'m>>,
    length: usize,
}

impl<'m> Buffers<'m> {
    pub fn push(&mut self, slice: VolatileSlice<'m>) {
        self.length = self.length.saturating_add(slice.len());
        self.slices.push_back(slice);
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// The slices that cover `length` bytes from `at`.
    fn window(&self, mut at: usize, mut length: usize) -> io::Result<impl Iterator<Item = VolatileSlice<'m>>> {
        if at.checked_add(length).is_none_or(|end| end > self.length) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(self.slices.iter().filter_map(move |slice| {
            let skipped = at.min(slice.len());
            let taken = length.min(slice.len() - skipped);
            (at, length) = (at - skipped, length - taken);
            slice.subslice(skipped, taken).ok().filter(|part| !part.is_empty())
        }))
    }

    /// Copies the first bytes without consuming them. The guest can still change them afterwards.
    pub fn peek<const N: usize>(&self) -> io::Result<[u8; N]> {
        let (mut bytes, mut filled) = ([0; N], 0);
        for slice in self.window(0, N)? {
            filled += slice.copy_to(&mut bytes[filled..]);
        }
        Ok(bytes)
    }

    pub fn write_at(&self, at: usize, mut bytes: &[u8]) -> io::Result<()> {
        for slice in self.window(at, bytes.len())? {
            let (now, later) = bytes.split_at(slice.len());
            slice.copy_from(now);
            bytes = later;
        }
        Ok(())
    }

    /// Reads from `file` to position `at`; with no offset, as a stream.
    pub fn read_from_file(
        &self,
        at: usize,
        file: BorrowedFd<'_>,
        offset: Option<u64>,
        length: usize,
    ) -> io::Result<usize> {
        let (vectors, count) = self.vectors(at, length)?;
        let offset = position(offset)?;
        // SAFETY: each vector lies in guest memory that stays mapped for `'m` and to which no reference exists.
        outcome(unsafe { libc::preadv2(file.as_raw_fd(), vectors.as_ptr(), count, offset, 0) })
    }

    /// Writes the first `length` bytes to `file` with `pwritev2`'s flags; with no offset, as a stream.
    pub fn write_to_file(
        &self,
        file: BorrowedFd<'_>,
        offset: Option<u64>,
        length: usize,
        flags: i32,
    ) -> io::Result<usize> {
        let (vectors, count) = self.vectors(0, length)?;
        let offset = position(offset)?;
        // SAFETY: each vector lies in guest memory that stays mapped for `'m`, and the kernel only reads it.
        outcome(unsafe { libc::pwritev2(file.as_raw_fd(), vectors.as_ptr(), count, offset, flags) })
    }

    fn vectors(&self, at: usize, length: usize) -> io::Result<(Vec<libc::iovec>, i32)> {
        let vector = |slice: VolatileSlice<'_>| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        let vectors: Vec<_> = self.window(at, length)?.take(MAX_VECTORS).map(vector).collect();
        let count = i32::try_from(vectors.len()).map_err(io::Error::other)?;
        Ok((vectors, count))
    }

    /// Gives the whole pages among them back to the host. They then read as zeros.
    pub fn discard(&self) {
        for slice in &self.slices {
            let start = slice.ptr_guard_mut().as_ptr();
            let skipped = start.addr().wrapping_neg() % PAGE;
            let length = slice.len().saturating_sub(skipped) / PAGE * PAGE;
            // SAFETY: the range lies in guest memory, which stays mapped and to which no reference exists.
            unsafe { libc::madvise(start.wrapping_add(skipped).cast(), length, libc::MADV_DONTNEED) };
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

impl io::Read for Buffers<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.slices.front().map_or(0, |first| first.copy_to(into));
        self.skip(count);
        Ok(count)
    }
}

fn position(offset: Option<u64>) -> io::Result<i64> {
    offset.map_or(Ok(-1), |offset| i64::try_from(offset).map_err(|_| io::ErrorKind::InvalidInput.into()))
}

fn outcome(count: isize) -> io::Result<usize> {
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}
