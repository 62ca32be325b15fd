//! Implements the tools, each in its own module. Their messages, limits and `details` match those of Pi's own tools.
//!
//! Every function blocks, and runs with the permissions of the calling thread.

pub mod bash_output;
mod context;
mod edit;
mod error;
mod file_lock;
mod find;
mod grep;
mod image;
mod javascript;
mod listing;
mod ls;
mod open;
mod read;
mod truncation;
mod utf8;
mod walk;
mod write;

use vmtool_protocol::tool::{EditArgs, FindArgs, GrepArgs, LsArgs, ReadArgs, ToolResult, WriteArgs};

pub use self::bash_output::{BashOutcome, BashOutput};
pub use self::context::ToolContext;
use self::error::ToolError;

/// Shows a range of a file's lines, or returns an image unscaled.
pub fn read(context: &ToolContext, args: &ReadArgs) -> ToolResult {
    run_tool(context, read::run, args)
}

/// Creates or overwrites a file, along with any missing parents.
pub fn write(context: &ToolContext, args: &WriteArgs) -> ToolResult {
    run_tool(context, write::run, args)
}

/// Replaces passages of a file, each of which must be unique. Either all of the replacements are made, or none.
pub fn edit(context: &ToolContext, args: &EditArgs) -> ToolResult {
    run_tool(context, edit::run, args)
}

/// Searches the content of files, as ripgrep does.
pub fn grep(context: &ToolContext, args: &GrepArgs) -> ToolResult {
    run_tool(context, grep::run, args)
}

/// Lists the paths that match a glob, as fd does.
pub fn find(context: &ToolContext, args: &FindArgs) -> ToolResult {
    run_tool(context, find::run, args)
}

/// Lists one folder.
pub fn ls(context: &ToolContext, args: &LsArgs) -> ToolResult {
    run_tool(context, ls::run, args)
}

/// Runs `tool` unless the call is already cancelled, and turns its error into a result for the model.
fn run_tool<Args>(
    context: &ToolContext,
    tool: fn(&ToolContext, &Args) -> Result<ToolResult, ToolError>,
    args: &Args,
) -> ToolResult {
    let result = context.check_cancelled().and_then(|()| tool(context, args));
    result.unwrap_or_else(|error| ToolResult::error(error.to_string()))
}
