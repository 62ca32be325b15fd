//! The buffers of a request and its reply. File data moves directly between a file and the guest's memory.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::io::ReadWriteFlags;

/// The bytes of one request, consumed from the front.
pub trait Request: io::Read {
    /// Returns how many bytes are left.
    fn remaining(&self) -> usize;

    /// Writes up to `length` of the next bytes to `file` at `offset`. Without an offset, it appends them.
    fn write_to_file(&mut self, file: BorrowedFd<'_>, offset: Option<u64>, length: usize) -> io::Result<usize>;
}

/// The buffer that the guest has provided for a reply.
pub trait Reply {
    /// Returns the buffer's size in bytes.
    fn capacity(&self) -> usize;

    /// Copies `bytes` to position `at`. Fails if they do not fit.
    fn write_at(&mut self, at: usize, bytes: &[u8]) -> io::Result<()>;

    /// Reads up to `length` bytes of `file`, starting at `offset`, into the buffer at position `at`.
    /// `flags` are those of `preadv2`.
    fn read_from_file(
        &mut self,
        at: usize,
        file: BorrowedFd<'_>,
        offset: u64,
        length: usize,
        flags: ReadWriteFlags,
    ) -> io::Result<usize>;
}

impl Request for &[u8] {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn write_to_file(&mut self, file: BorrowedFd<'_>, offset: Option<u64>, length: usize) -> io::Result<usize> {
        let data = self.get(..length).ok_or(io::ErrorKind::UnexpectedEof)?;
        let flags = if offset.is_some() { ReadWriteFlags::empty() } else { ReadWriteFlags::APPEND };
        Ok(rustix::io::pwritev2(file, &[io::IoSlice::new(data)], offset.unwrap_or(0), flags)?)
    }
}

impl Reply for Vec<u8> {
    fn capacity(&self) -> usize {
        self.len()
    }

    fn write_at(&mut self, at: usize, bytes: &[u8]) -> io::Result<()> {
        window(self, at, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    fn read_from_file(
        &mut self,
        at: usize,
        file: BorrowedFd<'_>,
        offset: u64,
        length: usize,
        flags: ReadWriteFlags,
    ) -> io::Result<usize> {
        Ok(rustix::io::preadv2(file, &mut [io::IoSliceMut::new(window(self, at, length)?)], offset, flags)?)
    }
}

fn window(buffer: &mut [u8], at: usize, length: usize) -> io::Result<&mut [u8]> {
    buffer.get_mut(at..).and_then(|rest| rest.get_mut(..length)).ok_or(io::ErrorKind::WriteZero.into())
}
