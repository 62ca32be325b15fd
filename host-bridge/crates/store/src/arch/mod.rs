//! All that the store knows about the processor's architecture.

mod x86_64;

pub use x86_64::*;
