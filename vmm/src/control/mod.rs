//! The protocol between the bridge and the VMM process: lines of JSON on the VMM's standard input, which is a socket.
//!
//! The bridge passes the [`VmFiles`], sends a [`VmSpec`], and then sends any number of [`VmmCommand`]s. Each command
//! has its own type of reply. The VM ends when the socket closes.

mod commands;
mod spec;

pub use commands::{
    Approve, CountRequests, EndCall, ExpectChanges, HostChanges, InspectSecret, OpenSecret, RefuseHolding,
    SetJournalOwner, TakeWrittenFiles, VmmCommand, VmmRequest,
};
pub use spec::{DiskMode, DiskSpec, FileSystemSpec, JournalSpec, MachineKind, NetSpec, ShareSpec, VmFiles, VmSpec};
