//! The bodies of replies.

use zerocopy::{Immutable, IntoBytes};

use crate::tree::{Entry, Listed};
use crate::wire;

/// Where a reply's body begins.
pub(super) const REPLY_BODY: usize = size_of::<wire::OutHeader>();
/// Ten years, in seconds. The guest is told of every change, so nothing has to expire.
const FOR_EVER: u64 = 315_360_000;

pub(super) enum Answer {
    /// The request takes no reply.
    Silence,
    /// So many bytes of body are in the reply already.
    InPlace(usize),
    Bytes(Vec<u8>),
}

impl Answer {
    pub const EMPTY: Self = Self::InPlace(0);

    pub fn of(message: &(impl IntoBytes + Immutable)) -> Self {
        Self::Bytes(message.as_bytes().to_vec())
    }

    pub fn entry(entry: Entry) -> Self {
        Self::of(&entry_out(entry))
    }

    /// Node 0 lets the guest cache that a name does not exist.
    pub fn absent() -> Self {
        Self::entry(Entry { id: 0, attr: wire::Attr::default() })
    }

    pub fn attr(attr: wire::Attr) -> Self {
        Self::of(&wire::AttrOut { attr_valid: FOR_EVER, attr, ..Default::default() })
    }

    pub fn written(size: usize) -> Self {
        Self::of(&wire::WriteOut { size: u32::try_from(size).unwrap_or(u32::MAX), padding: 0 })
    }
}

fn entry_out(Entry { id, attr }: Entry) -> wire::EntryOut {
    wire::EntryOut { node: id, entry_valid: FOR_EVER, attr_valid: FOR_EVER, attr, ..Default::default() }
}

pub(super) fn listed_size(name_length: usize, plus: bool) -> usize {
    let entry = if plus { size_of::<wire::EntryOut>() } else { 0 };
    (entry + size_of::<wire::Dirent>() + name_length).next_multiple_of(8)
}

pub(super) fn listed(bytes: &mut Vec<u8>, listed: Listed<'_>, plus: bool) {
    if plus {
        bytes.extend(listed.entry.map(entry_out).unwrap_or_default().as_bytes());
    }
    let kind = if listed.kind == rustix::fs::FileType::Unknown { 0 } else { listed.kind.as_raw_mode() >> 12 };
    let name_length = u32::try_from(listed.name.len()).unwrap_or(u32::MAX);
    bytes.extend(wire::Dirent { ino: listed.inode, next_offset: listed.next_position, name_length, kind }.as_bytes());
    bytes.extend(listed.name);
    bytes.resize(bytes.len().next_multiple_of(8), 0);
}
