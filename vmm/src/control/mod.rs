//! The protocol between the bridge and the VMM process: lines of JSON on the VMM's standard input, which is a socket.
//!
//! The bridge first sends a [`MachineSpec`], so that the VMM can load the guest while the bridge plans the shares. It then
//! passes the [`VmFiles`], sends a [`VmSpec`], and sends any number of [`VmmCommand`]s. Each command has its own type of
//! reply. The VM ends when the socket closes.

mod commands;
mod spec;

pub use commands::{
    Approve, CountExits, CountRequests, EndCall, ExpectChanges, HostChanges, InspectSecret, OpenSecret, RefuseHolding,
    SetJournalOwner, TakeWrittenFiles, VmmCommand, VmmRequest,
};
pub use spec::{
    BootSource, DiskMode, DiskSpec, FileSystemSpec, JournalSpec, KernelFiles, MachineKind, MachineSpec, NetSpec,
    ShareSpec, VmFiles, VmSpec,
};
