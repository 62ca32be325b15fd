//! What an MCP client, and through it the model, is told of the tools.

use rmcp::model::Tool;
use serde_json::{Value, json};

pub const INSTRUCTIONS: &str = "These tools run in a Linux VM, not on the user's machine. The project is at /workspace, \
    where relative paths start, and changes there reach the user's files. The VM has none of the user's other files or \
    credentials, and reaches only the hosts that they allow. A [vmtool ...] note says when a call meets a rule, which \
    only the user can lift.";

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    Replaces,
    Changes,
    Anything,
}

fn text(description: &str) -> Value {
    json!({"type": "string", "description": description})
}

fn count(minimum: u8, description: &str) -> Value {
    json!({"type": "integer", "minimum": minimum, "description": description})
}

fn switch(description: &str) -> Value {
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

pub fn tools() -> serde_json::Result<Vec<Tool>> {
    let (file, folder) = (text("The file, absolute or from /workspace"), text("Where to look; /workspace by default"));
    let read = json!({"path": file, "offset": count(1, "The first line, counted from 1"), "limit": count(1, "The most lines")});
    let write = json!({"path": file, "content": text("All that it is to hold")});
    let replacement =
        json!({"oldText": text("Text that occurs exactly once"), "newText": text("What takes its place")});
    let edit = json!({"path": file, "edits": {"type": "array", "minItems": 1, "items": object(replacement, &["oldText", "newText"])}});
    let seconds =
        json!({"type": "number", "description": "Seconds after which it is killed, with all that it started"});
    let bash = json!({"command": text("The script"), "timeout": seconds});
    let grep = json!({
        "pattern": text("A regular expression, in ripgrep's syntax"),
        "path": folder,
        "glob": text("Only the files that match, such as *.rs"),
        "ignoreCase": switch("Match capitals and small letters alike"),
        "literal": switch("Take the pattern as plain text"),
        "context": count(0, "Lines to show on each side of a match"),
        "limit": count(1, "The most matches; 100 by default"),
    });
    let find = json!({"pattern": text("A glob, such as src/**/*.ts"), "path": folder, "limit": count(1, "The most paths; 1000 by default")});
    let ls = json!({"path": folder, "limit": count(1, "The most entries; 500 by default")});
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
            "Runs a script in a new shell in /workspace, with no input. Gives the last 2000 lines or 50 KB of its output and \
             errors. Background jobs go on afterwards.",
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
