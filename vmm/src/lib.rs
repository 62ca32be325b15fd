//! The VMM process: virtio devices, and the two machines that carry them.
//!
//! The bridge starts it with [`process::main`] and drives it with the messages in [`control`]. It parses everything
//! that the guest puts in its queues, so it runs confined and is never given a secret.

mod arch;
pub mod control;
mod machine;
mod pinned_folder;
pub mod process;
mod supervisor;
mod virtio;

pub use arch::{QEMU_PACKAGE, QEMU_PROGRAM};
pub use machine::kvm::{Unavailable as KvmUnavailable, check as check_kvm};
#[cfg(feature = "fuzzing")]
pub use virtio::fuzzing::{descriptor_chains, vsock_packets};

/// The guest's RAM.
type Memory = vm_memory::GuestMemoryMmap;
