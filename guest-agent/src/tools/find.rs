//! The `find` tool, which lists the paths below a folder that match a glob.
//!
//! Pi runs fd for this, so the rules for case and ignore files, and the error messages, are fd's.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use ignore::{WalkBuilder, WalkState};
use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::hir::{Class, Hir, HirKind};
use vmtool_protocol::tool::{FindArgs, ToolResult};

use super::context::ToolContext;
use super::error::{ToolError, reject_nul_in_argument};
use super::listing::{Listing, ListingText, item_limit};
use super::{javascript, walk};

const DEFAULT_LIMIT: usize = 1000;
/// Results are sorted in batches of this many, so that short listings are fully sorted, as fd's are.
const SORT_BATCH_SIZE: usize = 4096;
const LISTING_TEXT: ListingText = ListingText {
    when_empty: "No files found matching pattern",
    items: "results",
    advice: ", or refine pattern",
    limit_details_key: "resultLimitReached",
};

pub fn run(context: &ToolContext, args: &FindArgs) -> Result<ToolResult, ToolError> {
    let root = walk::to_workspace_alias(context, &context.target);
    let in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
    let glob = FdGlob::new(&args.pattern, &context.target);
    glob.reject_nul(&context.target, in_repository)?;
    if let Some(limit) = args.limit {
        check_limit(limit)?;
    }
    if !root.is_dir() {
        return Err(fd_error(format!(
            "Search path '{}' is not a directory.\n{}",
            context.target.display(),
            fd_error("No valid search paths given.")
        )));
    }
    let regex = glob.compile()?;
    let is_match = |path: &Path| regex.is_match(path.as_os_str().as_bytes());

    let limit = item_limit(args.limit, DEFAULT_LIMIT);
    let mut listing = Listing::new(&LISTING_TEXT, limit);
    let mut batch = Vec::new();
    let mut found = 0;
    walk::run(context, &mut walker(context, &root, in_repository), |entry| {
        // fd silently skips what it cannot read, and does not list the root itself.
        let Ok(entry) = entry else { return WalkState::Continue };
        if entry.depth() == 0 {
            return WalkState::Continue;
        }
        let relative = || entry.path().strip_prefix(&root).unwrap_or(entry.path());
        let matches = match glob.match_target {
            MatchTarget::Name => is_match(Path::new(entry.file_name())),
            MatchTarget::RelativePath => is_match(&context.target.join(relative())),
            // The pattern may name the workspace by its guest path or by its alias.
            MatchTarget::AbsolutePath => is_match(&context.target.join(relative())) || is_match(entry.path()),
        };
        if matches {
            let is_folder = entry.file_type().is_some_and(|file_type| file_type.is_dir());
            batch.push((relative().to_owned(), is_folder));
            found += 1;
        }
        if batch.len() == SORT_BATCH_SIZE {
            list_sorted(&mut batch, &mut listing);
        }
        if found > limit { WalkState::Quit } else { WalkState::Continue }
    })?;
    list_sorted(&mut batch, &mut listing);
    Ok(listing.finish())
}

fn fd_error(message: impl std::fmt::Display) -> ToolError {
    ToolError::Message(format!("[fd error]: {message}"))
}

/// Fails with fd's message if `limit` does not fit in 64 bits.
fn check_limit(limit: f64) -> Result<(), ToolError> {
    if limit < u64::MAX as f64 {
        return Ok(());
    }
    let text = javascript::format_number(limit);
    match text.parse::<u64>() {
        Ok(_) => Ok(()),
        Err(error) => Err(ToolError::Message(format!(
            "error: invalid value '{text}' for '--max-results <count>': {error}\n\nFor more information, try '--help'."
        ))),
    }
}

/// Sets up the walk with the ignore rules that fd would use.
fn walker(context: &ToolContext, root: &Path, in_repository: bool) -> WalkBuilder {
    let mut builder = walk::builder(root, ".fdignore");
    // Pi starts fd in the workspace, so global ignore rules are anchored there.
    builder.require_git(in_repository).current_dir(&context.workspace_alias);
    // The file is optional, and its valid lines apply even if others are malformed.
    builder.add_ignore(context.home.join(".config/fd/ignore"));
    builder
}

/// Sorts `batch` and moves it into `listing`. Each item is a path and whether it is a folder.
fn list_sorted(batch: &mut Vec<(PathBuf, bool)>, listing: &mut Listing) {
    batch.sort_unstable();
    for (path, is_folder) in batch.drain(..) {
        let printed = format!("{}{}", path.display(), if is_folder { "/" } else { "" });
        // Pi splits fd's output into lines and trims each, which also splits a name that has a line break. In fd's
        // output the first line of a path starts with the searched folder, so only its end is affected by the trimming.
        for (position, line) in printed.split(['\n', '\r']).enumerate() {
            let line = if position == 0 { line } else { line.trim_start_matches(javascript::is_whitespace) };
            let line = line.trim_end_matches(javascript::is_whitespace);
            if (position == 0 || !line.is_empty()) && listing.count_item() {
                listing.push_row(&[line]);
            }
        }
    }
}

/// What a pattern is matched against. That depends on whether it has a slash, and where.
#[derive(Clone, Copy, PartialEq)]
enum MatchTarget {
    Name,
    RelativePath,
    AbsolutePath,
}

/// A pattern in the form in which Pi passes it to fd. A relative path is prefixed with the searched folder.
struct FdGlob {
    text: String,
    match_target: MatchTarget,
    /// Set if the caller's pattern is all lower case and has been prefixed. Capitals in the prefix must not turn smart
    /// case off.
    always_ignore_case: bool,
}

impl FdGlob {
    fn new(pattern: &str, folder: &Path) -> Self {
        let pattern = pattern.trim_start_matches("./");
        let match_target = match pattern.find('/') {
            None => MatchTarget::Name,
            Some(0) => MatchTarget::AbsolutePath,
            Some(_) => MatchTarget::RelativePath,
        };
        let mut text = String::new();
        if match_target == MatchTarget::RelativePath {
            for character in folder.to_string_lossy().trim_end_matches('/').chars() {
                if r"\*?[]{}".contains(character) {
                    text.push('\\');
                }
                text.push(character);
            }
            text.push('/');
        }
        let always_ignore_case = match_target == MatchTarget::RelativePath && pattern == pattern.to_lowercase();
        Self { text: text + pattern, match_target, always_ignore_case }
    }

    /// Fails as Pi does if the pattern or the folder has a NUL byte. The message gives its position
    /// among fd's arguments.
    fn reject_nul(&self, folder: &Path, in_repository: bool) -> Result<(), ToolError> {
        const FIXED_ARGUMENTS: usize = 6;
        let optional_flags = [!in_repository, self.match_target != MatchTarget::Name, self.always_ignore_case];
        let position = FIXED_ARGUMENTS + optional_flags.into_iter().filter(|&given| given).count();
        reject_nul_in_argument(position, &self.text)?;
        reject_nul_in_argument(position + 1, &folder.to_string_lossy())
    }

    /// Compiles the glob with smart case, which ignores case unless the pattern has an upper-case letter.
    fn compile(&self) -> Result<Regex, ToolError> {
        let glob = GlobBuilder::new(&self.text).literal_separator(true).build().map_err(fd_error)?;
        let expression = if self.text.is_empty() { "" } else { glob.regex() };
        let parsed = regex_syntax::ParserBuilder::new().utf8(false).build().parse(expression);
        let ignore_case = self.always_ignore_case || !parsed.is_ok_and(|parsed| has_upper_case(&parsed));
        RegexBuilder::new(expression).case_insensitive(ignore_case).dot_matches_new_line(true).build().map_err(fd_error)
    }
}

/// Whether an upper-case letter appears in a literal of `expression`, or as an end of one of its ranges.
fn has_upper_case(expression: &Hir) -> bool {
    match expression.kind() {
        HirKind::Literal(literal) => String::from_utf8_lossy(&literal.0).chars().any(char::is_uppercase),
        HirKind::Class(Class::Bytes(class)) => {
            class.iter().flat_map(|range| [range.start(), range.end()]).any(|byte| char::from(byte).is_uppercase())
        }
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().flat_map(|range| [range.start(), range.end()]).any(char::is_uppercase)
        }
        other => other.subs().iter().any(has_upper_case),
    }
}
