//! The descriptions of the tools that an MCP client gets, and passes on to its model.

use rmcp::model::Tool;
use serde_json::{Value, json};
use vmtool_protocol::session::GuestDescription;

/// Returns the server's instructions for the model.
pub fn instructions(GuestDescription { workdir, can_be_root, fork }: &GuestDescription) -> String {
    let how = if *can_be_root { "with sudo if it needs root" } else { "but without root" };
    let destination = match fork {
        Some(name) => format!("go to a fork of it named {name}, which the user reviews and merges into their files"),
        None => "reach the user's files".to_owned(),
    };
    format!(
        "These tools run in a Linux VM, not on the user's machine. The project is at {workdir}, where relative paths \
        start, and changes there {destination}. The VM has none of the user's other files or credentials, and \
        reaches only the hosts that they allow. You may install what you need, {how}; that changes only the VM. A \
        [vmtool ...] note says when a call meets a rule, which only the user can lift."
    )
}

/// What a tool can do, from which MCP's annotations are derived.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    /// It overwrites a file, so repeating it changes nothing more.
    Replaces,
    /// It changes a file in a way that cannot be repeated.
    Changes,
    /// It runs a command, which can also use the network.
    Anything,
}

fn string(description: &str) -> Value {
    json!({"type": "string", "description": description})
}

fn integer(minimum: u8, description: &str) -> Value {
    json!({"type": "integer", "minimum": minimum, "description": description})
}

fn boolean(description: &str) -> Value {
    json!({"type": "boolean", "description": description})
}

fn object(properties: Value, required: &[&str]) -> Value {
    json!({"type": "object", "properties": properties, "required": required})
}

fn tool(name: &str, title: &str, effect: Effect, description: &str, schema: Value) -> serde_json::Result<Tool> {
    let annotations = json!({
        "readOnlyHint": effect == Effect::Reads,
        "destructiveHint": effect != Effect::Reads,
        "idempotentHint": matches!(effect, Effect::Reads | Effect::Replaces),
        "openWorldHint": effect == Effect::Anything,
    });
    serde_json::from_value(
        json!({"name": name, "title": title, "description": description, "inputSchema": schema, "annotations": annotations}),
    )
}

/// Returns the seven tools, with the JSON Schema of each one's arguments.
pub fn tools(workdir: &str) -> serde_json::Result<Vec<Tool>> {
    let file = string(&format!("The file, absolute or from {workdir}"));
    let folder = string(&format!("Where to look; {workdir} by default"));
    let read = json!({"path": file, "offset": integer(1, "The first line, counted from 1"), "limit": integer(1, "The most lines")});
    let write = json!({"path": file, "content": string("All that it is to hold")});
    let replacement =
        json!({"oldText": string("Text that occurs exactly once"), "newText": string("What takes its place")});
    let edit = json!({"path": file, "edits": {"type": "array", "minItems": 1, "items": object(replacement, &["oldText", "newText"])}});
    let seconds =
        json!({"type": "number", "description": "Seconds after which it is killed, with all that it started"});
    let bash = json!({"command": string("The script"), "timeout": seconds});
    let grep = json!({
        "pattern": string("A regular expression, in ripgrep's syntax"),
        "path": folder,
        "glob": string("Only the files that match, such as *.rs"),
        "ignoreCase": boolean("Match capitals and small letters alike"),
        "literal": boolean("Take the pattern as plain text"),
        "context": integer(0, "Lines to show on each side of a match"),
        "limit": integer(1, "The most matches; 100 by default"),
    });
    let find = json!({"pattern": string("A glob, such as src/**/*.ts"), "path": folder, "limit": integer(1, "The most paths; 1000 by default")});
    let ls = json!({"path": folder, "limit": integer(1, "The most entries; 500 by default")});
    [
        tool(
            "read",
            "Read a file",
            Effect::Reads,
            "Gives a text file, up to 2000 lines or 50 KB at a time, or a PNG, JPEG, GIF or WebP file as an image.",
            object(read, &["path"]),
        ),
        tool(
            "write",
            "Write a file",
            Effect::Replaces,
            "Creates a file, with any missing folders, or replaces all of its content.",
            object(write, &["path", "content"]),
        ),
        tool(
            "edit",
            "Edit a file",
            Effect::Changes,
            "Replaces parts of a file. Each oldText is sought in the file as it was before this call, and no two may overlap.",
            object(edit, &["path", "edits"]),
        ),
        tool(
            "bash",
            "Run a command",
            Effect::Anything,
            &format!("Runs a script in a new shell in {workdir}, with no input. Gives the last 2000 lines or 50 KB of its output and \
             errors. Background jobs go on afterwards."),
            object(bash, &["command"]),
        ),
        tool(
            "grep",
            "Search in files",
            Effect::Reads,
            "Gives the lines that match, each with its file and number. Passes over what .gitignore lists.",
            object(grep, &["pattern"]),
        ),
        tool(
            "find",
            "Find files",
            Effect::Reads,
            "Gives the paths that match a glob. Passes over what .gitignore lists.",
            object(find, &["pattern"]),
        ),
        tool("ls", "List a folder", Effect::Reads, "Gives a folder's names, hidden ones too, with / after each folder.", object(ls, &[])),
    ]
    .into_iter()
    .collect()
}
