//! A task on another machine, over any connection that carries standard input and output, such as ssh.
//!
//! That connection is the transport, and what it carries is the link. It always runs the same words on the remote machine,
//! `vmtool __far`. Everything else travels as data, in frames.

pub mod command;
mod frames;
mod local_end;
pub mod remote_end;
mod rewriter;
pub mod task;
pub mod transfers;
mod untrusted_text;

pub use frames::next_chunk;
pub use local_end::{Link, LinkError, LinkHandle, Transport};
pub use rewriter::serve;
pub use task::Task;
pub use untrusted_text::ErrorPrinter;
