//! Reproduces what rg would print on stderr. Pi returns that text as the error whenever rg exits with code 2.

use std::fmt::Display;
use std::path::Path;

use crate::tools::context::ToolContext;
use crate::tools::error::ToolError;
use crate::tools::truncation::MAX_BYTES;

const PCRE2_HINT: &str =
    "Consider enabling PCRE2 with the --pcre2 flag, which can handle backreferences\nand look-around.";
const MULTILINE_HINT: &str = "Consider enabling multiline mode with the --multiline flag (or -U for short).\n\
    When multiline mode is enabled, new line characters can be matched.";
const TEXT_HINT: &str = "Consider enabling text mode with the --text flag (or -a for short). Otherwise,\n\
    binary detection is enabled and matching a NUL byte is impossible.";

/// Formats an error that keeps the search from starting.
pub fn fatal(error: &dyn Display) -> ToolError {
    ToolError::Message(format!("rg: {error}"))
}

/// Formats the error for an invalid pattern, with the hints that rg adds.
pub fn bad_pattern(error: &grep_regex::Error) -> ToolError {
    let mut message = error.to_string();
    let hints = [
        (message.contains("the literal") && message.contains("not allowed"), MULTILINE_HINT),
        (message.contains(r#"pattern contains "\0""#), TEXT_HINT),
        (message.contains("backreferences") || message.contains("look-around"), PCRE2_HINT),
    ];
    for (applies, hint) in hints {
        if applies {
            message.extend(["\n\n", hint]);
        }
    }
    fatal(&message)
}

/// Collects the errors and warnings of a search.
pub struct RgStderr<'a> {
    context: &'a ToolContext,
    /// The searched folder, which rg's messages call `.`.
    folder: Option<&'a Path>,
    text: String,
    /// How many messages were dropped because the text was too long.
    omitted_count: usize,
    has_error: bool,
}

impl<'a> RgStderr<'a> {
    pub fn new(context: &'a ToolContext, folder: Option<&'a Path>) -> Self {
        Self { context, folder, text: String::new(), omitted_count: 0, has_error: false }
    }

    /// Records a message that makes the search fail.
    pub fn error(&mut self, message: &dyn Display) {
        self.has_error = true;
        self.warning(message);
    }

    /// Records a message that is shown only if there is also an error.
    pub fn warning(&mut self, message: &dyn Display) {
        if self.text.len() > MAX_BYTES {
            self.omitted_count += 1;
            return;
        }
        self.text.push_str("rg: ");
        for line in message.to_string().lines() {
            let line = self.rename_leading_path(line);
            self.text.extend([&line, "\n"]);
        }
    }

    /// Rewrites a path at the start of `line`. The searched folder becomes `.`, and the alias becomes the workspace.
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

    /// Fails with all of the messages if any of them was an error.
    pub fn into_result(mut self) -> Result<(), ToolError> {
        if self.omitted_count > 0 {
            self.text.push_str(&format!("\n[{} more errors]", self.omitted_count));
        }
        if self.has_error { Err(ToolError::Message(self.text.trim_end().to_owned())) } else { Ok(()) }
    }
}
