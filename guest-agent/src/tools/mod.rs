//! The tools, one module each. Their texts, limits and `details` are those of Pi's own tools.
//!
//! Every function blocks, and acts with the rights of the calling thread.

pub mod bash_output;
mod edit;
mod failure;
mod file_lock;
mod find;
mod grep;
mod image;
mod javascript;
mod listing;
mod ls;
mod read;
mod truncation;
mod utf8;
mod walk;
mod write;

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tokio_util::sync::CancellationToken;
use vmtool_protocol::tool::{EditArgs, FindArgs, GrepArgs, LsArgs, ReadArgs, ToolResult, WriteArgs};

pub use self::bash_output::{BashOutput, Ending};
use self::failure::Failure;

/// What a call needs besides its arguments.
#[derive(Debug, Clone)]
pub struct Context {
    /// The absolute guest path that the call's `path` argument resolved to.
    pub target: PathBuf,
    /// Where the workspace is mounted, and how results name it.
    pub workspace: PathBuf,
    /// The workspace again, at its host path. Copies of the host's outer ignore files lie above it.
    pub workspace_alias: PathBuf,
    /// The folder whose `.config` holds the user's global ignore files. `HOME` must name it too.
    pub home: PathBuf,
    /// Aborts the call.
    pub cancel: CancellationToken,
}

impl Context {
    fn check_cancelled(&self) -> Result<(), Failure> {
        if self.cancel.is_cancelled() { Err(Failure::Aborted) } else { Ok(()) }
    }

    fn run<Args>(&self, tool: fn(&Self, &Args) -> Result<ToolResult, Failure>, args: &Args) -> ToolResult {
        self.check_cancelled()
            .and_then(|()| tool(self, args))
            .unwrap_or_else(|failure| ToolResult::error(failure.to_string()))
    }
}

/// Without `O_NONBLOCK`, a FIFO would hold this thread until someone opened its other end.
fn open_without_waiting(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// Shows a range of a file's lines, or returns an image unscaled.
pub fn read(context: &Context, args: &ReadArgs) -> ToolResult {
    context.run(read::run, args)
}

/// Creates or overwrites a file, along with any missing parents.
pub fn write(context: &Context, args: &WriteArgs) -> ToolResult {
    context.run(write::run, args)
}

/// Replaces unique passages of a file: all of them, or none.
pub fn edit(context: &Context, args: &EditArgs) -> ToolResult {
    context.run(edit::run, args)
}

/// Searches the content of files, as ripgrep does.
pub fn grep(context: &Context, args: &GrepArgs) -> ToolResult {
    context.run(grep::run, args)
}

/// Lists the paths that match a glob, as fd does.
pub fn find(context: &Context, args: &FindArgs) -> ToolResult {
    context.run(find::run, args)
}

/// Lists one folder.
pub fn ls(context: &Context, args: &LsArgs) -> ToolResult {
    context.run(ls::run, args)
}
