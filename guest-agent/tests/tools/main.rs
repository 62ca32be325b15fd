//! Tests the tools on real files, without a VM.
//!
//! `tests/pi` compares the tools with Pi's own. These tests cover the cases that it cannot reach, and
//! behaviour that Pi lacks.
#![cfg(test)]

mod bash_output;
mod grep_and_find;
mod read_and_ls;
mod write_and_edit;

use std::fs;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;
use vmtool_guest_agent::tools::ToolContext;
use vmtool_protocol::tool::{Content, ToolResult};

/// A temporary folder that stands in for the guest's file system.
///
/// The workspace (`workspace`) and its alias (`host/project`) are separate folders here, so a test can tell which of
/// the two a tool used.
struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, creating its parents, and returns its path.
    fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Makes a file longer without using any disk space.
    fn set_len(&self, name: &str, length: u64) {
        fs::File::options().write(true).open(self.path(name)).unwrap().set_len(length).unwrap();
    }

    /// Returns the context of a call on `path`, which is relative to the workspace.
    fn context(&self, path: &str) -> ToolContext {
        ToolContext {
            target: self.path("workspace").join(path).components().collect(),
            workspace: self.path("workspace"),
            workspace_alias: self.path("host/project"),
            home: self.path("home"),
            cancel: Default::default(),
        }
    }

    /// Runs `tool` with arguments that are given as JSON.
    fn call<Args: DeserializeOwned>(&self, tool: fn(&ToolContext, &Args) -> ToolResult, args: Value) -> ToolResult {
        tool(&self.context(args["path"].as_str().unwrap_or(".")), &serde_json::from_value(args).unwrap())
    }
}

/// Returns the text of a result.
fn text(result: &ToolResult) -> &str {
    match &result.content[0] {
        Content::Text { text } => text,
        Content::Image { .. } => panic!("the first block is an image"),
    }
}
