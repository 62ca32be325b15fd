//! What rg would print on stderr, which is Pi's error text whenever rg would exit with 2.

use std::fmt::Display;
use std::path::Path;

use crate::tools::truncation::MAX_BYTES;
use crate::tools::{Context, Failure};

const PCRE2_HINT: &str =
    "Consider enabling PCRE2 with the --pcre2 flag, which can handle backreferences\nand look-around.";
const MULTILINE_HINT: &str = "Consider enabling multiline mode with the --multiline flag (or -U for short).\n\
    When multiline mode is enabled, new line characters can be matched.";
const TEXT_HINT: &str = "Consider enabling text mode with the --text flag (or -a for short). Otherwise,\n\
    binary detection is enabled and matching a NUL byte is impossible.";

/// An error that keeps the search from starting.
pub fn fatal(error: &dyn Display) -> Failure {
    Failure::Message(format!("rg: {error}"))
}

pub fn bad_pattern(error: &grep_regex::Error) -> Failure {
    let mut message = error.to_string();
    let hints = [
        (message.contains("the literal") && message.contains("not allowed"), MULTILINE_HINT),
        (message.contains(r#"pattern contains "\0""#), TEXT_HINT),
        (message.contains("backreferences") || message.contains("look-around"), PCRE2_HINT),
    ];
    message.extend(hints.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, hint)| ["\n\n", hint]));
    fatal(&message)
}

/// The complaints of a search under way.
pub struct Stderr<'a> {
    context: &'a Context,
    /// The searched folder, which rg knows as `.`.
    folder: Option<&'a Path>,
    text: String,
    omitted: usize,
    failed: bool,
}

impl<'a> Stderr<'a> {
    pub fn new(context: &'a Context, folder: Option<&'a Path>) -> Self {
        Self { context, folder, text: String::new(), omitted: 0, failed: false }
    }

    pub fn error(&mut self, message: &dyn Display) {
        self.failed = true;
        self.warning(message);
    }

    /// Shown only if there is an error too.
    pub fn warning(&mut self, message: &dyn Display) {
        if self.text.len() > MAX_BYTES {
            self.omitted += 1;
            return;
        }
        self.text.push_str("rg: ");
        for line in message.to_string().lines() {
            let line = self.rename_leading_path(line);
            self.text.extend([&line, "\n"]);
        }
    }

    fn rename_leading_path(&self, line: &str) -> String {
        let rename = |from: &Path, to: &Path| {
            let rest = line.strip_prefix(from.to_string_lossy().trim_end_matches('/'))?;
            rest.starts_with(['/', ':']).then(|| format!("{}{rest}", to.display()))
        };
        self.folder
            .and_then(|folder| rename(folder, Path::new(".")))
            .or_else(|| rename(&self.context.workspace_alias, &self.context.workspace))
            .unwrap_or_else(|| line.to_owned())
    }

    pub fn into_outcome(mut self) -> Result<(), Failure> {
        if self.omitted > 0 {
            self.text.push_str(&format!("\n[{} more errors]", self.omitted));
        }
        if self.failed { Err(Failure::Message(self.text.trim_end().to_owned())) } else { Ok(()) }
    }
}
