//! The virtual machine monitor (VMM): the virtio devices, and the kvm and qemu machines that attach them to a guest.
//!
//! The bridge runs [`process::main`] in a process of its own, and controls it with the messages in [`control`]. That
//! process parses everything that the guest puts in its queues, so it runs confined and is never given a secret.

mod arch;
pub mod control;
mod machine;
mod pinned_folder;
pub mod process;
mod ram;
mod snapshot;
mod supervisor;
mod virtio;
mod written_files;

pub use arch::{QEMU_PACKAGE, QEMU_PROGRAM, host_processor_model};
pub use machine::kvm::{KvmUnavailable, check_kvm};
pub use machine::make_snapshot;
#[cfg(feature = "fuzzing")]
pub use machine::{kvm::mmio_writes, vhost_user_messages};
#[cfg(feature = "fuzzing")]
pub use virtio::fuzzing::{descriptor_chains, vsock_packets};

/// The guest's RAM.
type GuestRam = vm_memory::GuestMemoryMmap;
