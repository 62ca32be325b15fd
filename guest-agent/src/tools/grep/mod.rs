//! `grep`: searches a file or a folder with ripgrep's libraries, set up as Pi sets up `rg`.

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

use self::rows::Rows;
use self::stderr::Stderr;
use super::failure::{describe, reject_nul_in_argument};
use super::listing::{UNLIMITED, item_limit};
use super::truncation::{MIB, format_size};
use super::{Context, Failure, javascript, walk};

const DEFAULT_LIMIT: usize = 100;
/// The most that a line and the context before it may take up.
const HEAP_LIMIT: usize = 64 * MIB;

pub fn run(context: &Context, args: &GrepArgs) -> Result<ToolResult, Failure> {
    let target = walk::through_alias(context, &context.target);
    let metadata = target.metadata().map_err(|_| Failure::path_not_found(&context.target))?;
    let context_lines = args.context.map_or(0, javascript::index).min(UNLIMITED);
    let glob = args.glob.as_deref().filter(|glob| !glob.is_empty()).map(without_leading_dot);
    reject_nul(args, glob.as_deref(), context_lines)?;

    let root = if metadata.is_dir() { enter(context, &target)? } else { target };
    let overrides = overrides(&root, glob.as_deref()).map_err(|error| stderr::fatal(&error))?;
    let mut search = Search {
        context,
        matcher: matcher(args)?,
        searcher: SearcherBuilder::new()
            .before_context(context_lines)
            .after_context(context_lines)
            .heap_limit(Some(HEAP_LIMIT))
            .binary_detection(BinaryDetection::quit(0))
            .build(),
        rows: Rows::new(item_limit(args.limit, DEFAULT_LIMIT), context_lines),
        stderr: Stderr::new(context, metadata.is_dir().then_some(&root)),
        oversized: None,
    };
    if metadata.is_dir() {
        search.folder(&root, overrides)?;
    } else {
        search.named_file(&root, &metadata);
    }
    search.finish()
}

/// rg would take a leading `./` for part of a name.
fn without_leading_dot(glob: &str) -> String {
    let (negation, rest) = glob.split_at(usize::from(glob.starts_with('!')));
    format!("{negation}{}", rest.trim_start_matches("./"))
}

fn reject_nul(args: &GrepArgs, glob: Option<&str>, context_lines: usize) -> Result<(), Failure> {
    const FIXED_ARGUMENTS: usize = 5;
    let mut position =
        FIXED_ARGUMENTS + [args.ignore_case, args.literal].iter().filter(|&&on| on == Some(true)).count();
    if let Some(glob) = glob {
        reject_nul_in_argument(position + 1, glob)?;
        position += 2;
    }
    reject_nul_in_argument(position + 2 * usize::from(context_lines > 0) + 1, &args.pattern)
}

/// The working directory that rg would have in `folder`: its real path, by way of the alias.
fn enter(context: &Context, folder: &Path) -> Result<PathBuf, Failure> {
    let real = folder.join(".").metadata().and_then(|_| folder.canonicalize());
    let real =
        real.map_err(|error| Failure::Message(format!("Failed to run ripgrep: spawn rg {}", describe(&error).0)))?;
    Ok(if real.starts_with(&context.workspace_alias) { real } else { walk::through_alias(context, &real) })
}

fn overrides(root: &Path, glob: Option<&str>) -> Result<Override, ignore::Error> {
    let Some(glob) = glob else { return Ok(Override::empty()) };
    // To rg a bare `!` or `/` leaves no file, where this version of its library would skip the rule.
    OverrideBuilder::new(root).add(if matches!(glob.trim_end(), "!" | "/") { "!*" } else { glob })?.build()
}

fn matcher(args: &GrepArgs) -> Result<RegexMatcher, Failure> {
    RegexMatcherBuilder::new()
        .multi_line(true)
        .line_terminator(Some(b'\n'))
        .ban_byte(Some(0))
        .case_insensitive(args.ignore_case == Some(true))
        .fixed_strings(args.literal == Some(true))
        .build(&args.pattern)
        .map_err(|error| stderr::bad_pattern(&error))
}

struct Search<'a> {
    context: &'a Context,
    matcher: RegexMatcher,
    searcher: Searcher,
    rows: Rows,
    stderr: Stderr<'a>,
    /// The first file that needed more than the heap limit.
    oversized: Option<String>,
}

impl Search<'_> {
    fn folder(&mut self, root: &Path, overrides: Override) -> Result<(), Failure> {
        let mut builder = walk::builder(root, ".rgignore");
        walk::run(self.context, builder.overrides(overrides).current_dir(root), |entry| {
            match entry {
                Err(error) => self.stderr.error(&error),
                Ok(entry) => {
                    if let Some(error) = entry.error() {
                        self.stderr.warning(error);
                    }
                    if entry.file_type().is_some_and(|file_type| file_type.is_file()) {
                        self.file(entry.path(), open(entry.path()), true, &|| label(entry.path(), root));
                    }
                }
            }
            if self.rows.overflowed() { WalkState::Quit } else { WalkState::Continue }
        })
    }

    /// A file that was asked for by name is searched even if it is binary.
    fn named_file(&mut self, path: &Path, metadata: &Metadata) {
        let file = open(path);
        // rg leaves NULs alone in a file that it can map and need not decode. In any other they end lines.
        let as_is = metadata.is_file() && metadata.len() > 0 && !file.as_ref().is_ok_and(has_byte_order_mark);
        self.searcher.set_binary_detection(if as_is { BinaryDetection::none() } else { BinaryDetection::convert(0) });
        self.file(path, file, false, &|| base_name(path));
    }

    fn file(&mut self, path: &Path, file: io::Result<File>, was_found: bool, label: &dyn Fn() -> String) {
        let may_be_secret = was_found && file.is_ok();
        let outcome = file.and_then(|file| {
            let reader = Cancellable { file, cancel: &self.context.cancel };
            self.searcher.search_reader(&self.matcher, reader, self.rows.sink(label))
        });
        match outcome {
            Ok(()) => {}
            // Only the host's guard lets a file be opened and then not be read.
            Err(error) if may_be_secret && error.kind() == io::ErrorKind::PermissionDenied => {}
            // The searcher raises one error of its own, and that is the heap limit.
            Err(error) if error.raw_os_error().is_none() => _ = self.oversized.get_or_insert_with(label),
            Err(error) => self.stderr.error(&format_args!("{}: {error}", path.display())),
        }
    }

    fn finish(self) -> Result<ToolResult, Failure> {
        self.context.check_cancelled()?;
        // Pi kills rg once past the limit, and then takes no notice of its errors.
        if !self.rows.overflowed() {
            self.stderr.into_outcome()?;
        }
        let mut listing = self.rows.into_listing();
        if let Some(file) = self.oversized {
            let limit = format_size(HEAP_LIMIT);
            let notice =
                format!("Stopped early in {file}: a line and its context exceed {limit}. Use bash to search it");
            listing.add_notice(notice, None);
        }
        Ok(listing.finish())
    }
}

fn open(path: &Path) -> io::Result<File> {
    super::open_without_waiting(File::options().read(true), path)
}

fn has_byte_order_mark(file: &File) -> bool {
    let mut start = [0; 3];
    file.read_at(&mut start, 0).is_ok() && matches!(start, [0xef, 0xbb, 0xbf] | [0xff, 0xfe, _] | [0xfe, 0xff, _])
}

/// How rows name a file below `root`.
fn label(path: &Path, root: &Path) -> String {
    let relative = path.strip_prefix(root).unwrap_or(path).to_string_lossy();
    // Pi takes any path that starts with two dots for one outside the folder, and any backslash for a separator.
    if relative.starts_with("..") { base_name(path) } else { relative.replace('\\', "/") }
}

fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Ends at an abort, so that a huge file without a match cannot delay it.
struct Cancellable<'a> {
    file: File,
    cancel: &'a CancellationToken,
}

impl Read for Cancellable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.cancel.is_cancelled() { Ok(0) } else { self.file.read(buffer) }
    }
}
