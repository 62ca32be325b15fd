//! The VMM process: virtio devices, and the two machines that carry them.
//!
//! The bridge starts it with [`process::main`] and drives it with the messages in [`control`]. It parses everything
//! that the guest puts in its queues, so it runs confined and is never given a secret.

mod confine;
pub mod control;
pub mod kvm;
pub mod passing;
pub mod process;
mod qemu;
mod virtio;

pub use confine::{close_inherited_descriptors, confine_to_descriptors, landlock_is_available};
#[cfg(feature = "fuzzing")]
pub use virtio::fuzzing::{descriptor_chains, vsock_packets};

/// The guest's RAM.
type Memory = vm_memory::GuestMemoryMmap;
