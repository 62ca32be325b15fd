//! The lists of system calls, which differ between processor architectures.

mod x86_64;

pub use x86_64::{DESCRIPTOR_SYSTEM_CALLS, VCPU_IOCTLS, VCPU_SYSTEM_CALLS, VMM_SYSTEM_CALLS};
