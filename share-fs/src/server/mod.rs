//! Decodes FUSE requests and encodes their replies. Every byte of a request is hostile.
//!
//! OPEN, OPENDIR, CREATE, FLUSH and the extended attributes are answered with `ENOSYS`, after which Linux stops
//! sending them: opening and closing a file then costs no request at all.

mod encode;
mod replay;
mod top;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, RenameFlags, SeekFrom};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::guard::Guard;
use crate::journal::{Owner, Recorder, Trouble};
use crate::name::Name;
use crate::tree::{NewEntry, Tree};
use crate::wire::{self, InHeader, OutHeader, init_flag, opcode};
use crate::{Change, Degraded, Denial, ListAhead, Options, Reply, Request, Result, Share, ShareError};
use encode::{Answer, REPLY_BODY};

/// The most data in one read or write.
const MAX_IO: u32 = 1 << 20;
/// A name and a symlink's target, each with its NUL.
const MAX_STRINGS: usize = 1025 + 4096;
/// The server is busy for the whole of one copy, so a large one is made in parts.
const MAX_COPY: u64 = 64 << 20;

/// Serves shares as the folders `0`, `1`, ... of one file system.
pub struct Server {
    tree: Tree,
    options: Options,
    request_counts: BTreeMap<&'static str, u64>,
}

impl Server {
    /// Opens the shares. The process's umask should be 0, as the guest has applied its own.
    pub fn new(shares: Vec<Share>, options: Options) -> Result<Self, ShareError> {
        Ok(Self { tree: Tree::new(shares, &options)?, options, request_counts: BTreeMap::new() })
    }

    /// Serves one request and returns the length of its reply, which is 0 if there is none or no room for one.
    pub fn handle(&mut self, request: &mut impl Request, reply: &mut impl Reply) -> usize {
        let Ok(header) = take::<InHeader>(request) else { return 0 };
        *self.request_counts.entry(opcode::name(header.opcode)).or_default() += 1;
        let (error, body) = match self.answer(&header, request, reply) {
            Ok(Answer::Silence) => return 0,
            Ok(Answer::InPlace(length)) => (0, length),
            Ok(Answer::Bytes(bytes)) if reply.write_at(REPLY_BODY, &bytes).is_ok() => (0, bytes.len()),
            Ok(Answer::Bytes(_)) => (-libc::EINVAL, 0),
            Err(errno) => (-errno.raw_os_error(), 0),
        };
        let length = REPLY_BODY + body;
        let header = OutHeader { len: u32::try_from(length).unwrap_or(u32::MAX), error, unique: header.unique };
        reply.write_at(0, header.as_bytes()).map_or(0, |()| length)
    }

    /// What the host has changed since the last call, in the order to apply it. With `poll`, also compares the files
    /// that no event covers.
    pub fn take_changes(&mut self, poll: bool) -> Vec<Change> {
        self.tree.take_changes(poll)
    }

    /// What the guest should list, going by its lookups since the last call.
    pub fn suggest_listing(&mut self) -> Option<ListAhead> {
        self.tree.suggest_listing()
    }

    /// Has the guard look the shares over now, and not when the guest first waits for it.
    pub fn prepare_guard(&mut self) {
        self.tree.guard().into_iter().for_each(Guard::search);
    }

    /// Lets the guest change the guarded host path `path`, until the end of the first call that does.
    pub fn approve(&mut self, path: &Path) {
        self.tree.guard().into_iter().for_each(|guard| guard.approve(path));
    }

    /// Marks the end of a call, and returns what the guard has refused since the last one.
    pub fn end_call(&mut self) -> Vec<Denial> {
        self.tree.guard().map(Guard::end_call).unwrap_or_default()
    }

    /// From now on saves what each change destroys, in the folder `journal`, up to `budget` bytes for one call.
    pub fn keep_journal(&mut self, journal: &Path, budget: u64, owner: Owner) -> std::io::Result<()> {
        Recorder::new(journal, budget, owner, None).map(|recorder| *self.tree.journal() = Some(recorder))
    }

    /// Makes further changes `owner`'s, and says what the journal has met since the last time. Calls that are not
    /// `running` are forgotten.
    pub fn hand_over(&mut self, owner: Owner, running: &[Owner]) -> Trouble {
        self.tree.journal().as_mut().map(|journal| journal.hand_over(owner, running)).unwrap_or_default()
    }

    /// Lets an undo know that the files which this call has just written may be written again.
    pub fn expect_changes(&mut self, owner: &Owner) {
        self.tree.journal().iter_mut().for_each(|journal| journal.expect_changes(owner));
    }

    /// Completes the journal's step, as the guest has gone.
    pub fn end_step(&mut self) {
        self.tree.journal().iter_mut().for_each(|journal| journal.end_step(true));
    }

    /// To be called at short intervals. Closes the files that are open for writing, which are opened again when needed,
    /// and brings the journal up to date.
    pub fn settle(&mut self) {
        self.tree.close_writers();
        self.tree.journal().iter_mut().for_each(Recorder::tick);
    }

    /// Why changes are, or were, found by comparison.
    pub fn degraded(&self) -> impl Iterator<Item = Degraded> {
        self.tree.degraded()
    }

    /// How many requests of each kind have arrived.
    pub fn request_counts(&self) -> &BTreeMap<&'static str, u64> {
        &self.request_counts
    }

    fn answer(&mut self, header: &InHeader, request: &mut impl Request, reply: &mut impl Reply) -> Result<Answer> {
        match header.opcode {
            opcode::INIT => self.init(take(request)?),
            opcode::DESTROY | opcode::RELEASE => Ok(Answer::EMPTY),
            opcode::INTERRUPT => Ok(Answer::Silence),
            opcode::FORGET => {
                self.tree.forget(header.node, take(request)?);
                Ok(Answer::Silence)
            }
            opcode::BATCH_FORGET => {
                for _ in 0..take::<wire::BatchForgetIn>(request)?.count {
                    let one: wire::ForgetOne = take(request)?;
                    self.tree.forget(one.node, one.lookups);
                }
                Ok(Answer::Silence)
            }
            opcode::SYNCFS => self.tree.sync_file_systems().map(|()| Answer::EMPTY),
            _ if header.node == wire::ROOT => self.answer_for_top(header, request),
            _ if self.is_replay(header) => self.answer_replay(header, request),
            opcode::READ | opcode::WRITE | opcode::READDIR | opcode::READDIRPLUS => {
                self.transfer(header, request, reply)
            }
            _ => self.answer_for_node(header, request),
        }
    }

    fn init(&self, offer: wire::InitIn) -> Result<Answer> {
        if offer.major != wire::MAJOR || offer.minor < wire::MINOR {
            return Err(Errno::PROTO);
        }
        // No write-back cache: with it the guest would ignore the host's size and times.
        let wanted = init_flag::ASYNC_READ
            | init_flag::BIG_WRITES
            | init_flag::AUTO_INVAL_DATA
            | init_flag::DO_READDIRPLUS
            | init_flag::ASYNC_DIO
            | init_flag::PARALLEL_DIROPS
            | init_flag::MAX_PAGES
            | init_flag::CACHE_SYMLINKS
            | if self.options.eager_attributes { 0 } else { init_flag::READDIRPLUS_AUTO };
        Ok(Answer::of(&wire::InitOut {
            major: wire::MAJOR,
            minor: wire::MINOR,
            max_readahead: offer.max_readahead,
            flags: offer.flags & wanted,
            max_background: 64,
            congestion_threshold: 48,
            max_write: MAX_IO,
            time_granularity: 1,
            max_pages: u16::try_from(MAX_IO / 4096).unwrap_or(u16::MAX),
            ..wire::InitOut::default()
        }))
    }

    fn answer_for_node(&mut self, header: &InHeader, request: &mut impl Request) -> Result<Answer> {
        let (tree, node) = (&mut self.tree, header.node);
        let done = |()| Answer::EMPTY;
        match header.opcode {
            opcode::LOOKUP => {
                let name = take_name(request)?;
                match tree.lookup(node, &name) {
                    Err(Errno::NOENT) if tree.note_absent(node, &name) => Ok(Answer::absent()),
                    other => other.map(Answer::entry),
                }
            }
            opcode::GETATTR => tree.getattr(node).map(Answer::attr),
            opcode::SETATTR => tree.setattr(node, &take(request)?).map(Answer::attr),
            opcode::READLINK => tree.readlink(node).map(Answer::Bytes),
            opcode::STATFS => tree.statfs(node).map(|stats| Answer::of(&stats)),
            opcode::MKNOD => {
                let new = NewEntry::Node(take::<wire::MknodIn>(request)?.mode);
                tree.create(node, &take_name(request)?, new).map(Answer::entry)
            }
            opcode::MKDIR => {
                let new = NewEntry::Folder(take::<wire::MkdirIn>(request)?.mode);
                tree.create(node, &take_name(request)?, new).map(Answer::entry)
            }
            opcode::SYMLINK => {
                let [name, target] = take_strings(request)?;
                tree.create(node, &Name::new(&name)?, NewEntry::Symlink(OsStr::from_bytes(&target))).map(Answer::entry)
            }
            opcode::LINK => tree.link(take(request)?, node, &take_name(request)?).map(Answer::entry),
            opcode::UNLINK => tree.remove(node, &take_name(request)?, AtFlags::empty()).map(done),
            opcode::RMDIR => tree.remove(node, &take_name(request)?, AtFlags::REMOVEDIR).map(done),
            opcode::RENAME | opcode::RENAME2 => {
                let wire::Rename2In { new_parent, flags, .. } = match header.opcode {
                    opcode::RENAME => wire::Rename2In { new_parent: take(request)?, ..Default::default() },
                    _ => take(request)?,
                };
                let [old, new] = take_strings(request)?;
                let flags = RenameFlags::from_bits_retain(flags);
                tree.rename((node, &Name::new(&old)?), (new_parent, &Name::new(&new)?), flags).map(done)
            }
            opcode::FSYNC | opcode::FSYNCDIR => {
                tree.sync(node, take::<wire::FsyncIn>(request)?.flags & wire::FSYNC_DATA_ONLY != 0).map(done)
            }
            opcode::FALLOCATE => {
                let wanted: wire::FallocateIn = take(request)?;
                tree.allocate(node, wanted.mode, wanted.offset, wanted.length).map(done)
            }
            opcode::LSEEK => {
                let wanted: wire::LseekIn = take(request)?;
                let position = match wanted.whence.cast_signed() {
                    libc::SEEK_DATA => SeekFrom::Data(wanted.offset),
                    libc::SEEK_HOLE => SeekFrom::Hole(wanted.offset),
                    _ => return Err(Errno::INVAL),
                };
                tree.seek(node, position).map(|offset| Answer::of(&offset))
            }
            opcode::COPY_FILE_RANGE => {
                let wanted: wire::CopyFileRangeIn = take(request)?;
                let length = usize::try_from(wanted.length.min(MAX_COPY)).map_err(|_| Errno::INVAL)?;
                tree.copy((node, wanted.offset), (wanted.target, wanted.target_offset), length).map(Answer::written)
            }
            _ => Err(Errno::NOSYS),
        }
    }

    fn transfer(&mut self, header: &InHeader, request: &mut impl Request, reply: &mut impl Reply) -> Result<Answer> {
        let io: wire::IoIn = take(request)?;
        let size = io.size as usize;
        let room = if header.opcode == opcode::WRITE {
            request.remaining()
        } else {
            reply.capacity().saturating_sub(REPLY_BODY)
        };
        if io.size > MAX_IO || size > room || i64::try_from(io.offset).is_err() {
            return Err(Errno::INVAL);
        }
        match header.opcode {
            opcode::READ => self
                .tree
                .read(header.node, |file| reply.read_from_file(REPLY_BODY, file, io.offset, size))
                .map(Answer::InPlace),
            opcode::WRITE => {
                // The guest's idea of where the end is may be behind the host's.
                let appends =
                    io.open_flags & libc::O_APPEND.cast_unsigned() != 0 && io.io_flags & wire::WRITE_FROM_CACHE == 0;
                let offset = (!appends).then_some(io.offset);
                self.tree.write(header.node, offset, size, request).map(Answer::written)
            }
            _ => {
                let plus = header.opcode == opcode::READDIRPLUS;
                let mut bytes = Vec::new();
                let cost = |name_length| encode::listed_size(name_length, plus);
                let listed = self
                    .tree
                    .list(header.node, io.offset, plus, size, cost, |one| encode::listed(&mut bytes, one, plus));
                // Entries that were looked up must reach the guest, or it would never forget them.
                if bytes.is_empty() { listed.map(|()| Answer::EMPTY) } else { Ok(Answer::Bytes(bytes)) }
            }
        }
    }
}

fn take<T: FromBytes>(request: &mut impl Request) -> Result<T> {
    T::read_from_io(request).map_err(|_| Errno::INVAL)
}

/// The rest of the request, as `N` strings that each end in NUL.
fn take_strings<const N: usize>(request: &mut impl Request) -> Result<[Vec<u8>; N]> {
    if request.remaining() > MAX_STRINGS {
        return Err(Errno::NAMETOOLONG);
    }
    let mut bytes = vec![0; request.remaining()];
    request.read_exact(&mut bytes).map_err(|_| Errno::INVAL)?;
    let strings = bytes.strip_suffix(&[0]).ok_or(Errno::INVAL)?.split(|byte| *byte == 0);
    strings.map(<[u8]>::to_vec).collect::<Vec<_>>().try_into().map_err(|_| Errno::INVAL)
}

fn take_name(request: &mut impl Request) -> Result<Name> {
    let [name] = take_strings(request)?;
    Name::new(&name)
}
