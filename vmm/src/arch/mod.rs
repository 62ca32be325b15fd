//! All that is specific to the processor.

mod error;
mod x86_64;

pub use error::SetupError;
pub use x86_64::*;
