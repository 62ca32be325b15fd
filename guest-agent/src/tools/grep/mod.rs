//! The `grep` tool, which searches a file or a folder with ripgrep's libraries, configured as Pi configures `rg`.

mod rows;
mod stderr;

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder};
use ignore::WalkState;
use ignore::overrides::{Override, OverrideBuilder};
use tokio_util::sync::CancellationToken;
use vmtool_protocol::tool::{GrepArgs, ToolResult};

use self::rows::MatchRows;
use self::stderr::RgStderr;
use super::context::ToolContext;
use super::error::{ToolError, errno_name, reject_nul_in_argument};
use super::listing::item_limit;
use super::open::open_nonblocking;
use super::truncation::{MIB, format_size};
use super::{javascript, walk};

const DEFAULT_LIMIT: usize = 100;
/// The most memory that a line and the context before it may take up.
const HEAP_LIMIT: usize = 64 * MIB;

pub fn run(context: &ToolContext, args: &GrepArgs) -> Result<ToolResult, ToolError> {
    let target = walk::to_workspace_alias(context, &context.target);
    let metadata = target.metadata().map_err(|_| ToolError::path_not_found(&context.target))?;
    let context_lines = args.context.map_or(0, javascript::to_index).min(javascript::MAX_SAFE_INTEGER);
    let glob = args.glob.as_deref().filter(|glob| !glob.is_empty()).map(without_leading_dot);
    reject_nul(args, glob.as_deref(), context_lines)?;

    let root = if metadata.is_dir() { working_folder(context, &target)? } else { target };
    let overrides = build_overrides(&root, glob.as_deref()).map_err(|error| stderr::fatal(&error))?;
    let mut search = Search {
        context,
        matcher: build_matcher(args)?,
        searcher: SearcherBuilder::new()
            .before_context(context_lines)
            .after_context(context_lines)
            .heap_limit(Some(HEAP_LIMIT))
            .binary_detection(BinaryDetection::quit(0))
            .build(),
        rows: MatchRows::new(item_limit(args.limit, DEFAULT_LIMIT), context_lines),
        stderr: RgStderr::new(context, metadata.is_dir().then_some(&root)),
        oversized_file: None,
    };
    if metadata.is_dir() {
        search.search_folder(&root, overrides)?;
    } else {
        search.search_named_file(&root, &metadata);
    }
    search.finish()
}

/// Removes a leading `./` from a glob, even after a `!`. rg would treat it as part of a name.
fn without_leading_dot(glob: &str) -> String {
    let (negation, rest) = glob.split_at(usize::from(glob.starts_with('!')));
    format!("{negation}{}", rest.trim_start_matches("./"))
}

/// Fails as Pi does if the glob or the pattern has a NUL byte. The message gives its position among rg's arguments.
fn reject_nul(args: &GrepArgs, glob: Option<&str>, context_lines: usize) -> Result<(), ToolError> {
    const FIXED_ARGUMENTS: usize = 5;
    let mut position =
        FIXED_ARGUMENTS + usize::from(args.ignore_case == Some(true)) + usize::from(args.literal == Some(true));
    // The glob and the context are each an option followed by its value.
    if let Some(glob) = glob {
        reject_nul_in_argument(position + 1, glob)?;
        position += 2;
    }
    if context_lines > 0 {
        position += 2;
    }
    // The pattern follows a `--`.
    reject_nul_in_argument(position + 1, &args.pattern)
}

/// Returns the working directory that rg would have if started in `folder`, which is its real path below the alias.
fn working_folder(context: &ToolContext, folder: &Path) -> Result<PathBuf, ToolError> {
    // Looking up `.` fails, as starting rg would, in a folder that may not be entered.
    let real = folder.join(".").metadata().and_then(|_| folder.canonicalize());
    let real =
        real.map_err(|error| ToolError::Message(format!("Failed to run ripgrep: spawn rg {}", errno_name(&error))))?;
    Ok(if real.starts_with(&context.workspace_alias) { real } else { walk::to_workspace_alias(context, &real) })
}

/// Builds the filter for rg's `--glob` option.
fn build_overrides(root: &Path, glob: Option<&str>) -> Result<Override, ignore::Error> {
    let Some(glob) = glob else { return Ok(Override::empty()) };
    // In rg a bare `!` or `/` excludes every file, whereas this version of its library would skip the rule.
    let glob = if matches!(glob.trim_end(), "!" | "/") { "!*" } else { glob };
    OverrideBuilder::new(root).add(glob)?.build()
}

fn build_matcher(args: &GrepArgs) -> Result<RegexMatcher, ToolError> {
    RegexMatcherBuilder::new()
        .multi_line(true)
        .line_terminator(Some(b'\n'))
        .ban_byte(Some(0))
        .case_insensitive(args.ignore_case == Some(true))
        .fixed_strings(args.literal == Some(true))
        .build(&args.pattern)
        .map_err(|error| stderr::bad_pattern(&error))
}

/// How a file came to be searched.
#[derive(Clone, Copy, PartialEq)]
enum FileOrigin {
    /// The walk of a folder found it.
    Walk,
    /// The call named it.
    Argument,
}

/// The state of one call's search.
struct Search<'a> {
    context: &'a ToolContext,
    matcher: RegexMatcher,
    searcher: Searcher,
    rows: MatchRows,
    stderr: RgStderr<'a>,
    /// The first file that needed more than the heap limit.
    oversized_file: Option<String>,
}

impl Search<'_> {
    /// Searches the regular files below `root`, until there are more matches than the limit.
    fn search_folder(&mut self, root: &Path, overrides: Override) -> Result<(), ToolError> {
        let mut builder = walk::builder(root, ".rgignore");
        walk::run(self.context, builder.overrides(overrides).current_dir(root), |entry| {
            match entry {
                Err(error) => self.stderr.error(&error),
                Ok(entry) => {
                    if let Some(error) = entry.error() {
                        self.stderr.warning(error);
                    }
                    if entry.file_type().is_some_and(|file_type| file_type.is_file()) {
                        self.search_file(entry.path(), open(entry.path()), FileOrigin::Walk, &|| {
                            label(entry.path(), root)
                        });
                    }
                }
            }
            if self.rows.exceeded_limit() { WalkState::Quit } else { WalkState::Continue }
        })
    }

    /// Searches the file that the call named, even if it is binary.
    fn search_named_file(&mut self, path: &Path, metadata: &Metadata) {
        let file = open(path);
        // rg keeps NUL bytes in a file that it can memory-map and need not decode. In any other, it
        // turns them into newlines.
        let keeps_nul = metadata.is_file() && metadata.len() > 0 && !file.as_ref().is_ok_and(has_byte_order_mark);
        let detection = if keeps_nul { BinaryDetection::none() } else { BinaryDetection::convert(0) };
        self.searcher.set_binary_detection(detection);
        self.search_file(path, file, FileOrigin::Argument, &|| base_name(path));
    }

    /// Searches one file, or records why it could not be opened or read. `label` gives the file's name for the rows.
    fn search_file(&mut self, path: &Path, file: io::Result<File>, origin: FileOrigin, label: &dyn Fn() -> String) {
        let may_be_secret = origin == FileOrigin::Walk && file.is_ok();
        let outcome = file.and_then(|file| {
            let reader = CancellableReader { file, cancel: &self.context.cancel };
            self.searcher.search_reader(&self.matcher, reader, self.rows.sink(label))
        });
        match outcome {
            Ok(()) => {}
            // A file that opens but cannot be read is a secret that the host's guard protects. A walk
            // skips it silently.
            Err(error) if may_be_secret && error.kind() == io::ErrorKind::PermissionDenied => {}
            // The only error that does not come from the system is the searcher's heap limit.
            Err(error) if error.raw_os_error().is_none() => {
                self.oversized_file.get_or_insert_with(label);
            }
            Err(error) => self.stderr.error(&format_args!("{}: {error}", path.display())),
        }
    }

    fn finish(self) -> Result<ToolResult, ToolError> {
        self.context.check_cancelled()?;
        // Pi kills rg once past the limit, and then ignores its errors.
        if !self.rows.exceeded_limit() {
            self.stderr.into_result()?;
        }
        let mut listing = self.rows.into_listing();
        if let Some(file) = self.oversized_file {
            let limit = format_size(HEAP_LIMIT);
            let notice =
                format!("Stopped early in {file}: a line and its context exceed {limit}. Use bash to search it");
            listing.add_notice(notice, None);
        }
        Ok(listing.finish())
    }
}

fn open(path: &Path) -> io::Result<File> {
    open_nonblocking(File::options().read(true), path)
}

fn has_byte_order_mark(file: &File) -> bool {
    let mut start = [0; 3];
    file.read_at(&mut start, 0).is_ok() && matches!(start, [0xef, 0xbb, 0xbf] | [0xff, 0xfe, _] | [0xfe, 0xff, _])
}

/// Returns the name that the rows show for a file below `root`.
fn label(path: &Path, root: &Path) -> String {
    let relative = path.strip_prefix(root).unwrap_or(path).to_string_lossy();
    // Pi treats any path that starts with two dots as outside the folder, and any backslash as a separator.
    if relative.starts_with("..") { base_name(path) } else { relative.replace('\\', "/") }
}

fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Reports the end of the file once the call is cancelled, so that a huge file without a match cannot delay an abort.
struct CancellableReader<'a> {
    file: File,
    cancel: &'a CancellationToken,
}

impl Read for CancellableReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.cancel.is_cancelled() { Ok(0) } else { self.file.read(buffer) }
    }
}
