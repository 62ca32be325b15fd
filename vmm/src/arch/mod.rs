//! Everything that depends on the processor architecture. Only x86-64 is supported.

mod error;
mod x86_64;

pub use error::SetupError;
pub use x86_64::*;
