//! The tools on real files. `tests/pi` compares them with Pi itself; these cover what that cannot reach or Pi lacks.
#![cfg(test)]

mod bash_output;
mod changing;
mod reading;
mod searching;

use std::fs;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;
use vmtool_guest_agent::tools::Context;
use vmtool_protocol::tool::{Content, ToolResult};

/// A guest's folders. The alias is a folder of its own here, which shows which of the two a tool went through.
struct Guest(TempDir);

impl Guest {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Makes a file longer without using any disk.
    fn extend(&self, name: &str, length: u64) {
        fs::File::options().write(true).open(self.path(name)).unwrap().set_len(length).unwrap();
    }

    fn context(&self, path: &str) -> Context {
        Context {
            target: self.path("workspace").join(path).components().collect(),
            workspace: self.path("workspace"),
            workspace_alias: self.path("host/project"),
            home: self.path("home"),
            cancel: Default::default(),
        }
    }

    fn call<Args: DeserializeOwned>(&self, tool: fn(&Context, &Args) -> ToolResult, args: Value) -> ToolResult {
        tool(&self.context(args["path"].as_str().unwrap_or(".")), &serde_json::from_value(args).unwrap())
    }
}

fn text(result: &ToolResult) -> &str {
    match &result.content[0] {
        Content::Text { text } => text,
        Content::Image { .. } => panic!("the first block is an image"),
    }
}
