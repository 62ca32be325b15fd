//! Arguments and results of the seven tools. They have the same form as Pi's, so a number can be any `f64`, as in
//! JavaScript.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Arguments of `read`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReadArgs {
    /// The file, as the caller wrote it.
    pub path: String,
    /// The first line to show, counted from 1.
    pub offset: Option<f64>,
    /// The most lines to show.
    pub limit: Option<f64>,
}

/// Arguments of `write`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WriteArgs {
    /// The file, as the caller wrote it.
    pub path: String,
    /// Its whole new content.
    pub content: String,
}

/// Arguments of `edit`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EditArgs {
    /// The file, as the caller wrote it.
    pub path: String,
    /// Replacements, all matched against the original content.
    pub edits: Vec<Replacement>,
}

/// One replacement of an `edit`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replacement {
    /// Text that must occur exactly once.
    pub old_text: String,
    /// What takes its place.
    pub new_text: String,
}

/// Arguments of `bash`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct BashArgs {
    /// The shell command.
    pub command: String,
    /// Seconds after which its whole process tree is killed.
    pub timeout: Option<f64>,
}

/// Arguments of `grep`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GrepArgs {
    /// A Rust regular expression, or plain text with `literal`.
    pub pattern: String,
    /// The folder or file to search, as the caller wrote it.
    pub path: Option<String>,
    /// Search only the files that match this.
    pub glob: Option<String>,
    /// Match without regard to case.
    pub ignore_case: Option<bool>,
    /// Take `pattern` as plain text.
    pub literal: Option<bool>,
    /// Lines to show around each match.
    pub context: Option<f64>,
    /// The most matches to show.
    pub limit: Option<f64>,
}

/// Arguments of `find`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FindArgs {
    /// A glob.
    pub pattern: String,
    /// The folder to search, as the caller wrote it.
    pub path: Option<String>,
    /// The most results to show.
    pub limit: Option<f64>,
}

/// Arguments of `ls`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LsArgs {
    /// The folder, as the caller wrote it.
    pub path: Option<String>,
    /// The most entries to show.
    pub limit: Option<f64>,
}

/// What a tool gives the model. A tool that ran and failed is a result with `is_error`, not a JSON-RPC error.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    /// Text, followed by an image when `read` finds one.
    pub content: Vec<Content>,
    /// Facts for a renderer, such as a diff or what was truncated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<Value>,
    /// Whether the text describes a failure.
    pub is_error: bool,
    /// For `bash`, the command's exit code, unless it was killed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<u8>,
    /// Whether the call was ended by its time limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub timed_out: bool,
}

/// One block of a [`ToolResult`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Content {
    /// Text for the model.
    Text {
        /// The text.
        text: String,
    },
    /// An image file, unscaled.
    Image {
        /// The file's bytes in base64.
        data: String,
        /// Its media type, detected from its first bytes.
        mime_type: String,
    },
}

impl ToolResult {
    /// A success that consists of `text`.
    pub fn text(text: impl Into<String>) -> Self {
        Self { content: vec![Content::Text { text: text.into() }], ..Self::default() }
    }

    /// A failure that `text` explains.
    pub fn error(text: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::text(text) }
    }

    /// Returns the length of its content in bytes.
    pub fn size(&self) -> usize {
        self.content
            .iter()
            .map(|(Content::Text { text: bytes } | Content::Image { data: bytes, .. })| bytes.len())
            .sum()
    }

    /// Adds a paragraph to the end of the text.
    pub fn append_paragraph(&mut self, paragraph: &str) {
        match self.content.first_mut() {
            Some(Content::Text { text }) if text.is_empty() => text.push_str(paragraph),
            Some(Content::Text { text }) => *text = format!("{text}\n\n{paragraph}"),
            _ => self.content.insert(0, Content::Text { text: paragraph.to_owned() }),
        }
    }
}

/// A call of one of the seven tools.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "tool", content = "args", rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names say it all")]
pub enum ToolCall {
    Read(ReadArgs),
    Write(WriteArgs),
    Edit(EditArgs),
    Bash(BashArgs),
    Grep(GrepArgs),
    Find(FindArgs),
    Ls(LsArgs),
}

impl ToolCall {
    /// The tools' names.
    pub const NAMES: [&str; 7] = ["read", "write", "edit", "bash", "grep", "find", "ls"];

    /// Parses `arguments` as those of the tool called `name`.
    pub fn parse(name: &str, arguments: Value) -> Result<Self, serde_json::Error> {
        Self::parse_noting_unknown(name, arguments, &mut Vec::new())
    }

    /// Like [`Self::parse`], and adds the names of the arguments that the tool does not have to `unknown`.
    pub fn parse_noting_unknown(
        name: &str,
        mut arguments: Value,
        unknown: &mut Vec<String>,
    ) -> serde_json::Result<Self> {
        if name == "edit"
            && let Some(fields) = arguments.as_object_mut()
        {
            normalise_edits(fields)?;
        }
        let mut note = |path: serde_ignored::Path<'_>| unknown.push(path.to_string());
        let arguments = serde_ignored::Deserializer::new(arguments, &mut note);
        Ok(match name {
            "read" => Self::Read(Deserialize::deserialize(arguments)?),
            "write" => Self::Write(Deserialize::deserialize(arguments)?),
            "edit" => Self::Edit(Deserialize::deserialize(arguments)?),
            "bash" => Self::Bash(Deserialize::deserialize(arguments)?),
            "grep" => Self::Grep(Deserialize::deserialize(arguments)?),
            "find" => Self::Find(Deserialize::deserialize(arguments)?),
            "ls" => Self::Ls(Deserialize::deserialize(arguments)?),
            _ => return Err(serde::de::Error::unknown_variant(name, &Self::NAMES)),
        })
    }

    /// The tool's name.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Read(_) => "read",
            Self::Write(_) => "write",
            Self::Edit(_) => "edit",
            Self::Bash(_) => "bash",
            Self::Grep(_) => "grep",
            Self::Find(_) => "find",
            Self::Ls(_) => "ls",
        }
    }

    /// The `path` argument, which is empty if there is none.
    pub fn path(&self) -> &str {
        match self {
            Self::Read(ReadArgs { path, .. })
            | Self::Write(WriteArgs { path, .. })
            | Self::Edit(EditArgs { path, .. }) => path,
            Self::Grep(GrepArgs { path, .. }) | Self::Find(FindArgs { path, .. }) | Self::Ls(LsArgs { path, .. }) => {
                path.as_deref().unwrap_or_default()
            }
            Self::Bash(_) => "",
        }
    }
}

/// Turns the other forms in which models send the arguments of `edit` into a list under `edits`. Those forms are a single
/// edit, the list as a JSON string, and one `oldText` and `newText` beside `path`.
fn normalise_edits(fields: &mut Map<String, Value>) -> Result<(), serde_json::Error> {
    let given = match fields.remove("edits") {
        Some(Value::String(text)) => Some(serde_json::from_str(&text)?),
        other => other,
    };
    let mut edits = match given {
        Some(Value::Array(edits)) => edits,
        other => other.into_iter().collect(),
    };
    if fields.contains_key("oldText") {
        edits.push(serde_json::json!({"oldText": fields.remove("oldText"), "newText": fields.remove("newText")}));
    }
    fields.insert("edits".to_owned(), edits.into());
    Ok(())
}
