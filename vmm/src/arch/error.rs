//! The error type that the kvm machine shares with the architecture's setup code.

use std::io;

/// Why a VM cannot be set up on KVM.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("KVM refused to set up the VM")]
    Kvm(#[from] kvm_ioctls::Error),
    #[error("KVM refused the model-specific register {0:#x}; use --backend qemu, and report this")]
    Msr(u32),
    #[error("cannot map the guest's memory; try a smaller --memory")]
    Memory(#[source] io::Error),
    #[error("cannot load the kernel; run 'vmtool setup --force'")]
    Kernel(#[from] linux_loader::loader::Error),
    #[error("the kernel and its RAM disk do not fit in the guest; try a larger --memory")]
    NoRoom(#[from] vm_memory::GuestMemoryError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
