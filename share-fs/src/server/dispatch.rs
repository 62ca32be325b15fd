//! Routes each FUSE request to the tree. Every byte of a request is untrusted.
//!
//! OPEN, OPENDIR, CREATE, FLUSH and the extended attributes are answered with `ENOSYS`, after which Linux stops
//! sending them. Opening and closing a file then costs no request at all.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{AtFlags, FallocateFlags, RenameFlags, SeekFrom};
use rustix::io::Errno;

use super::Server;
use super::decode::{read_name, read_strings, read_struct};
use super::encode::{self, BODY_OFFSET, ReplyBody};
use super::slow_io::{Handled, SlowIo};
use crate::name::Name;
use crate::tree::{ContentChange, ListingEntry, NewFile, SyncScope, Tree};
use crate::wire::{self, InHeader, init_flag, opcode};
use crate::{Reply, Request, Result};

/// The most bytes in one read or write.
const MAX_IO: u32 = 1 << 20;
/// The most bytes that one COPY_FILE_RANGE copies.
/// The end of a call waits for it, so large copies are made in parts.
const MAX_COPY: u64 = 64 << 20;

/// Returns the most pages in one request, for a guest that speaks this minor version of the protocol.
///
/// Since Linux 6.16, which speaks 7.44, overlayfs asks for listings of that size, and virtio-fs copies each through an
/// atomic allocation. Those fail often above 32 KiB, so 7 pages leave room for the headers.
fn max_pages(minor: u32, is_below_overlayfs: bool) -> u16 {
    if is_below_overlayfs && minor >= 44 { 7 } else { u16::try_from(MAX_IO / 4096).unwrap_or(u16::MAX) }
}

impl Server {
    pub(super) fn dispatch(
        &mut self,
        header: &InHeader,
        request: &mut impl Request,
        reply: &mut impl Reply,
    ) -> Result<Handled> {
        let body = match header.opcode {
            opcode::INIT => self.init(read_struct(request)?)?,
            opcode::DESTROY | opcode::RELEASE => ReplyBody::EMPTY,
            opcode::INTERRUPT => ReplyBody::NoReply,
            opcode::FORGET => {
                self.tree.forget(header.nodeid, read_struct(request)?);
                ReplyBody::NoReply
            }
            opcode::BATCH_FORGET => {
                for _ in 0..read_struct::<wire::BatchForgetIn>(request)?.count {
                    let forget: wire::ForgetOne = read_struct(request)?;
                    self.tree.forget(forget.nodeid, forget.nlookup);
                }
                ReplyBody::NoReply
            }
            opcode::SYNCFS => return Ok(Handled::Started(SlowIo::Sync(self.tree.start_sync_of_file_systems()?))),
            _ if header.nodeid == wire::ROOT_ID => self.handle_root_request(header, request)?,
            _ if self.is_replay(header) => self.handle_replay_request(header, request)?,
            // Of these, only the attributes of a regular file depend on the guard, and the tree waits for it then.
            opcode::LOOKUP | opcode::GETATTR | opcode::READLINK | opcode::STATFS => {
                self.handle_node_request(header, request)?
            }
            _ => {
                self.tree.wait_for_guard()?;
                return self.handle_guarded_request(header, request, reply);
            }
        };
        Ok(Handled::Answered(body))
    }

    /// Handles a request that may need a decision of the guard's.
    fn handle_guarded_request(
        &mut self,
        header: &InHeader,
        request: &mut impl Request,
        reply: &mut impl Reply,
    ) -> Result<Handled> {
        match header.opcode {
            opcode::READ | opcode::WRITE | opcode::READDIR | opcode::READDIRPLUS => {
                self.handle_io_request(header, request, reply)
            }
            opcode::FSYNC | opcode::FSYNCDIR => {
                let args: wire::FsyncIn = read_struct(request)?;
                let is_fdatasync = args.fsync_flags & wire::FSYNC_FDATASYNC != 0;
                let scope = if is_fdatasync { SyncScope::Data } else { SyncScope::All };
                Ok(Handled::Started(SlowIo::Sync(self.tree.start_sync(header.nodeid, scope)?)))
            }
            opcode::FALLOCATE => {
                let wire::FallocateIn { mode, offset, length, .. } = read_struct(request)?;
                let mode = FallocateFlags::from_bits(mode).ok_or(Errno::OPNOTSUPP)?;
                self.change_content(header.nodeid, ContentChange::Allocate { mode, offset, length }, request)
            }
            opcode::COPY_FILE_RANGE => {
                let args: wire::CopyFileRangeIn = read_struct(request)?;
                let length = usize::try_from(args.len.min(MAX_COPY)).map_err(|_| Errno::INVAL)?;
                let source = self.tree.copy_source(header.nodeid)?;
                let change = ContentChange::Copy { source, from: args.off_in, to: args.off_out, length };
                self.change_content(args.nodeid_out, change, request)
            }
            _ => self.handle_node_request(header, request).map(Handled::Answered),
        }
    }

    fn change_content(&mut self, node: u64, change: ContentChange, request: &mut impl Request) -> Result<Handled> {
        if let Some(write) = self.tree.start_write(node, &change)? {
            return Ok(Handled::Started(SlowIo::Write(write, change)));
        }
        let size = self.tree.change_content(node, &change, request)?;
        Ok(Handled::Answered(ReplyBody::changed(&change, size)))
    }

    /// Negotiates the protocol's features.
    fn init(&self, offer: wire::InitIn) -> Result<ReplyBody> {
        if offer.major != wire::MAJOR || offer.minor < wire::MINOR {
            return Err(Errno::PROTO);
        }
        // FUSE_WRITEBACK_CACHE is left out, because with it the guest would ignore the host's sizes and times.
        let supported = init_flag::ASYNC_READ
            | init_flag::BIG_WRITES
            | init_flag::AUTO_INVAL_DATA
            | init_flag::DO_READDIRPLUS
            | init_flag::ASYNC_DIO
            | init_flag::PARALLEL_DIROPS
            | init_flag::MAX_PAGES
            | init_flag::CACHE_SYMLINKS
            | if self.options.eager_attributes { 0 } else { init_flag::READDIRPLUS_AUTO };
        Ok(ReplyBody::of(&wire::InitOut {
            major: wire::MAJOR,
            minor: wire::MINOR,
            max_readahead: offer.max_readahead,
            flags: offer.flags & supported,
            max_background: 64,
            congestion_threshold: 48,
            max_write: MAX_IO,
            time_gran: 1,
            max_pages: max_pages(offer.minor, self.options.is_below_overlayfs),
            ..wire::InitOut::default()
        }))
    }

    /// Handles a request about a node in a share, other than those that move data.
    fn handle_node_request(&mut self, header: &InHeader, request: &mut impl Request) -> Result<ReplyBody> {
        let tree = &mut self.tree;
        let node = header.nodeid;
        let done = |()| ReplyBody::EMPTY;
        let create = |tree: &mut Tree, name: &Name, new: NewFile<'_>| {
            tree.create(node, name, new).map(|entry| ReplyBody::entry(tree.give_to_creator(entry, header)))
        };
        match header.opcode {
            opcode::LOOKUP => {
                let name = read_name(request)?;
                match tree.lookup(node, &name) {
                    Err(Errno::NOENT) if tree.note_absent(node, &name) => Ok(ReplyBody::absent()),
                    other => other.map(ReplyBody::entry),
                }
            }
            opcode::GETATTR => tree.getattr(node).map(ReplyBody::attr),
            opcode::SETATTR => tree.setattr(node, &read_struct(request)?).map(ReplyBody::attr),
            opcode::READLINK => tree.readlink(node).map(ReplyBody::Bytes),
            opcode::STATFS => tree.statfs(node).map(|stats| ReplyBody::of(&stats)),
            opcode::MKNOD => {
                let new = NewFile::Node(read_struct::<wire::MknodIn>(request)?.mode);
                create(tree, &read_name(request)?, new)
            }
            opcode::MKDIR => {
                let new = NewFile::Folder(read_struct::<wire::MkdirIn>(request)?.mode);
                create(tree, &read_name(request)?, new)
            }
            opcode::SYMLINK => {
                let [name, target] = read_strings(request)?;
                create(tree, &Name::new(&name)?, NewFile::Symlink(OsStr::from_bytes(&target)))
            }
            opcode::LINK => tree.link(read_struct(request)?, node, &read_name(request)?).map(ReplyBody::entry),
            opcode::UNLINK => tree.remove(node, &read_name(request)?, AtFlags::empty()).map(done),
            opcode::RMDIR => tree.remove(node, &read_name(request)?, AtFlags::REMOVEDIR).map(done),
            opcode::RENAME | opcode::RENAME2 => {
                let wire::Rename2In { newdir, flags, .. } = match header.opcode {
                    opcode::RENAME => wire::Rename2In { newdir: read_struct(request)?, ..Default::default() },
                    _ => read_struct(request)?,
                };
                let [old, new] = read_strings(request)?;
                let flags = RenameFlags::from_bits_retain(flags);
                tree.rename((node, &Name::new(&old)?), (newdir, &Name::new(&new)?), flags).map(done)
            }
            opcode::LSEEK => {
                let args: wire::LseekIn = read_struct(request)?;
                let position = match args.whence.cast_signed() {
                    libc::SEEK_DATA => SeekFrom::Data(args.offset),
                    libc::SEEK_HOLE => SeekFrom::Hole(args.offset),
                    _ => return Err(Errno::INVAL),
                };
                tree.seek(node, position).map(|offset| ReplyBody::of(&offset))
            }
            _ => Err(Errno::NOSYS),
        }
    }

    /// Handles READ, WRITE, READDIR and READDIRPLUS, which have the same arguments.
    fn handle_io_request(
        &mut self,
        header: &InHeader,
        request: &mut impl Request,
        reply: &mut impl Reply,
    ) -> Result<Handled> {
        let io: wire::IoIn = read_struct(request)?;
        let size = io.size as usize;
        let room = if header.opcode == opcode::WRITE {
            request.remaining()
        } else {
            reply.capacity().saturating_sub(BODY_OFFSET)
        };
        if io.size > MAX_IO || size > room || i64::try_from(io.offset).is_err() {
            return Err(Errno::INVAL);
        }
        match header.opcode {
            opcode::READ => {
                let content = self.tree.read(header.nodeid)?;
                match self.tree.read_quickly((header.nodeid, &content), (reply, BODY_OFFSET), io.offset, size)? {
                    Some(count) => Ok(Handled::Answered(ReplyBody::InPlace(count))),
                    None => {
                        self.tree.scheduler.leave_device_thread()?;
                        Ok(Handled::Started(SlowIo::Read { content, offset: io.offset, size }))
                    }
                }
            }
            opcode::WRITE => {
                // An append ignores the guest's offset, since the host may have made the file longer.
                let appends = io.flags & libc::O_APPEND.cast_unsigned() != 0 && io.rw_flags & wire::WRITE_CACHE == 0;
                let offset = (!appends).then_some(io.offset);
                self.change_content(header.nodeid, ContentChange::Write { offset, size }, request)
            }
            _ => {
                let plus = header.opcode == opcode::READDIRPLUS;
                let mut bytes = Vec::new();
                let cost = |name_length| encode::dirent_size(name_length, plus);
                let append = |entry: ListingEntry<'_>| encode::append_dirent(&mut bytes, entry, plus);
                let listed = self.tree.list(header.nodeid, io.offset, plus, size, cost, append);
                // Entries that were looked up must reach the guest even after an error, or it would never
                // send FORGET for them.
                if bytes.is_empty() {
                    listed?;
                }
                Ok(Handled::Answered(ReplyBody::Bytes(bytes)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_small_only_below_the_overlayfs_of_a_recent_kernel() {
        assert_eq!([max_pages(41, true), max_pages(44, false), max_pages(44, true)], [256, 256, 7]);
    }
}
