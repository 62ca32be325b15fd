//! Encodes the bodies of FUSE replies.

use zerocopy::{Immutable, IntoBytes};

use crate::tree::{ContentChange, ListingEntry, NodeEntry};
use crate::wire;

/// Where a reply's body begins, after its header.
pub(super) const BODY_OFFSET: usize = size_of::<wire::OutHeader>();
/// How long the guest may cache a reply: ten years. It is told of every change, so nothing has to expire.
const CACHE_TIMEOUT_SECONDS: u64 = 315_360_000;

/// The body of a successful reply.
pub(super) enum ReplyBody {
    /// The request takes no reply.
    NoReply,
    /// This many bytes have already been written to the reply buffer.
    InPlace(usize),
    /// These bytes have yet to be copied to the reply buffer.
    Bytes(Vec<u8>),
}

impl ReplyBody {
    pub const EMPTY: Self = Self::InPlace(0);

    pub fn of(message: &(impl IntoBytes + Immutable)) -> Self {
        Self::Bytes(message.as_bytes().to_vec())
    }

    pub fn entry(entry: NodeEntry) -> Self {
        Self::of(&entry_out(entry))
    }

    /// A negative entry. Node id 0 lets the guest cache that a name does not exist.
    pub fn absent() -> Self {
        Self::entry(NodeEntry { id: 0, attr: wire::Attr::default() })
    }

    pub fn attr(attr: wire::Attr) -> Self {
        Self::of(&wire::AttrOut { attr_valid: CACHE_TIMEOUT_SECONDS, attr, ..Default::default() })
    }

    /// The reply to `change`, which has written `size` bytes.
    pub fn changed(change: &ContentChange, size: usize) -> Self {
        match change {
            ContentChange::Allocate { .. } => Self::EMPTY,
            _ => Self::of(&wire::WriteOut { size: u32::try_from(size).unwrap_or(u32::MAX), padding: 0 }),
        }
    }
}

fn entry_out(NodeEntry { id, attr }: NodeEntry) -> wire::EntryOut {
    wire::EntryOut {
        nodeid: id,
        entry_valid: CACHE_TIMEOUT_SECONDS,
        attr_valid: CACHE_TIMEOUT_SECONDS,
        attr,
        ..Default::default()
    }
}

/// Returns the size of one entry in a READDIR reply or, with `plus`, in a READDIRPLUS reply.
pub(super) fn dirent_size(name_length: usize, plus: bool) -> usize {
    let entry = if plus { size_of::<wire::EntryOut>() } else { 0 };
    (entry + size_of::<wire::Dirent>() + name_length).next_multiple_of(8)
}

/// Appends one entry to a READDIR reply or, with `plus`, to a READDIRPLUS reply.
pub(super) fn append_dirent(bytes: &mut Vec<u8>, listed: ListingEntry<'_>, plus: bool) {
    if plus {
        bytes.extend(listed.entry.map(entry_out).unwrap_or_default().as_bytes());
    }
    // The `DT_*` constants are the type bits of the mode, shifted down.
    let kind = if listed.kind == rustix::fs::FileType::Unknown { 0 } else { listed.kind.as_raw_mode() >> 12 };
    let namelen = u32::try_from(listed.name.len()).unwrap_or(u32::MAX);
    bytes.extend(wire::Dirent { ino: listed.inode, off: listed.next_position, namelen, kind }.as_bytes());
    bytes.extend(listed.name);
    bytes.resize(bytes.len().next_multiple_of(8), 0);
}
