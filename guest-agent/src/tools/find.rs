//! `find`: the paths below a folder that match a glob, with fd's rules for case and for ignore files.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use ignore::{WalkBuilder, WalkState};
use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::hir::{Class, Hir, HirKind};
use vmtool_protocol::tool::{FindArgs, ToolResult};

use super::failure::reject_nul_in_argument;
use super::listing::{Listing, Wording, item_limit};
use super::{Context, Failure, javascript, walk};

const DEFAULT_LIMIT: usize = 1000;
/// Results are sorted in batches of this many, so that all but long listings are in order, like fd's.
const SORTED_BATCH: usize = 4096;
const WORDING: Wording = Wording {
    nothing: "No files found matching pattern",
    items: "results",
    advice: ", or refine pattern",
    limit_field: "resultLimitReached",
};

pub fn run(context: &Context, args: &FindArgs) -> Result<ToolResult, Failure> {
    let root = walk::through_alias(context, &context.target);
    let in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
    let glob = Glob::new(&args.pattern, &context.target);
    glob.reject_nul(&context.target, in_repository)?;
    args.limit.map_or(Ok(()), check_limit)?;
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
    let mut listing = Listing::new(&WORDING, limit);
    let (mut batch, mut found) = (Vec::new(), 0);
    walk::run(context, &mut walker(context, &root, in_repository), |entry| {
        // fd passes over what it cannot read in silence.
        let Some(entry) = entry.ok().filter(|entry| entry.depth() > 0) else { return WalkState::Continue };
        let relative = || entry.path().strip_prefix(&root).unwrap_or(entry.path());
        let matches = match glob.subject {
            Subject::Name => is_match(Path::new(entry.file_name())),
            Subject::RelativePath => is_match(&context.target.join(relative())),
            // The pattern may spell the workspace either way.
            Subject::AbsolutePath => is_match(&context.target.join(relative())) || is_match(entry.path()),
        };
        if matches {
            batch.push((relative().to_owned(), entry.file_type().is_some_and(|file_type| file_type.is_dir())));
            found += 1;
        }
        if batch.len() == SORTED_BATCH {
            list_sorted(&mut batch, &mut listing);
        }
        if found > limit { WalkState::Quit } else { WalkState::Continue }
    })?;
    list_sorted(&mut batch, &mut listing);
    Ok(listing.finish())
}

fn fd_error(message: impl std::fmt::Display) -> Failure {
    Failure::Message(format!("[fd error]: {message}"))
}

/// fd takes no limit past 64 bits.
fn check_limit(limit: f64) -> Result<(), Failure> {
    if limit < u64::MAX as f64 {
        return Ok(());
    }
    let text = javascript::number(limit);
    text.parse::<u64>().map(drop).map_err(|error| {
        Failure::Message(format!(
            "error: invalid value '{text}' for '--max-results <count>': {error}\n\nFor more information, try '--help'."
        ))
    })
}

fn walker(context: &Context, root: &Path, in_repository: bool) -> WalkBuilder {
    let mut builder = walk::builder(root, ".fdignore");
    // Pi starts fd in the workspace, which is thus where global rules are anchored.
    builder.require_git(in_repository).current_dir(&context.workspace_alias);
    // The file is optional, and its good lines count even if others are malformed.
    builder.add_ignore(context.home.join(".config/fd/ignore"));
    builder
}

/// Moves paths, each with whether it is a folder, from `batch` to `listing`.
fn list_sorted(batch: &mut Vec<(PathBuf, bool)>, listing: &mut Listing) {
    batch.sort_unstable();
    for (path, is_folder) in batch.drain(..) {
        let printed = format!("{}{}", path.display(), if is_folder { "/" } else { "" });
        // Pi reads fd's output line by line and trims each. The first starts with the folder, so only its end shows it.
        for (position, line) in printed.split(['\n', '\r']).enumerate() {
            let line = if position == 0 { line } else { line.trim_start_matches(javascript::is_space) };
            let line = line.trim_end_matches(javascript::is_space);
            if (position == 0 || !line.is_empty()) && listing.admit() {
                listing.push_row(&[line]);
            }
        }
    }
}

/// What of an entry a pattern describes.
#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Name,
    RelativePath,
    AbsolutePath,
}

/// A pattern as fd is given it.
struct Glob {
    text: String,
    subject: Subject,
    /// Set when the caller's pattern is in lower case, but the folder that we put before it may not be.
    always_ignore_case: bool,
}

impl Glob {
    fn new(pattern: &str, folder: &Path) -> Self {
        let pattern = pattern.trim_start_matches("./");
        let subject = match pattern.find('/') {
            None => Subject::Name,
            Some(0) => Subject::AbsolutePath,
            Some(_) => Subject::RelativePath,
        };
        let mut text = String::new();
        if subject == Subject::RelativePath {
            for character in folder.to_string_lossy().trim_end_matches('/').chars() {
                text.extend(r"\*?[]{}".contains(character).then_some('\\'));
                text.push(character);
            }
            text.push('/');
        }
        let always_ignore_case = subject == Subject::RelativePath && pattern == pattern.to_lowercase();
        Self { text: text + pattern, subject, always_ignore_case }
    }

    fn reject_nul(&self, folder: &Path, in_repository: bool) -> Result<(), Failure> {
        const FIXED_ARGUMENTS: usize = 6;
        let flags = [!in_repository, self.subject != Subject::Name, self.always_ignore_case];
        let position = FIXED_ARGUMENTS + flags.into_iter().filter(|&given| given).count();
        reject_nul_in_argument(position, &self.text)?;
        reject_nul_in_argument(position + 1, &folder.to_string_lossy())
    }

    fn compile(&self) -> Result<Regex, Failure> {
        let glob = GlobBuilder::new(&self.text).literal_separator(true).build().map_err(fd_error)?;
        let expression = if self.text.is_empty() { "" } else { glob.regex() };
        let parsed = regex_syntax::ParserBuilder::new().utf8(false).build().parse(expression);
        let ignore_case = self.always_ignore_case || !parsed.is_ok_and(|parsed| names_upper_case(&parsed));
        RegexBuilder::new(expression).case_insensitive(ignore_case).dot_matches_new_line(true).build().map_err(fd_error)
    }
}

/// Whether an upper-case letter is among the literals or bounds a range, which turns smart case off.
fn names_upper_case(expression: &Hir) -> bool {
    match expression.kind() {
        HirKind::Literal(literal) => String::from_utf8_lossy(&literal.0).chars().any(char::is_uppercase),
        HirKind::Class(Class::Bytes(class)) => {
            class.iter().flat_map(|range| [range.start(), range.end()]).any(|byte| char::from(byte).is_uppercase())
        }
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().flat_map(|range| [range.start(), range.end()]).any(char::is_uppercase)
        }
        other => other.subs().iter().any(names_upper_case),
    }
}
