//! The log, diffs, undo and forks in the public Rust interface. Their results are the JSON of `docs/protocol.md`, and
//! [`Session::request`] takes the rarer parameters.

use serde_json::{Value, json};

use super::Session;
use crate::error::Error;

impl Session {
    /// Returns the events of the session's audit log, oldest first.
    pub fn log(&self) -> Result<Vec<Value>, Error> {
        let (mut events, mut cursor) = (Vec::new(), json!(0));
        loop {
            let mut page = self.request("log", json!({"cursor": cursor}))?;
            match page["events"].take() {
                Value::Array(more) if !more.is_empty() => events.extend(more),
                _ => return Ok(events),
            }
            cursor = page["cursor"].take();
        }
    }

    /// Returns what `call` has changed, or else the latest call that has changed something.
    pub fn diff(&self, call: Option<&str>) -> Result<Value, Error> {
        self.request("diff", json!({"call": call}))
    }

    /// Undoes the call `to` and all later ones, or else this session's latest. If the result lists `conflicts`, nothing has
    /// been changed.
    pub fn undo(&self, to: Option<&str>) -> Result<Value, Error> {
        self.request("undo", json!({"to": to}))
    }

    /// Lists the workspace's forks.
    pub fn list_forks(&self) -> Result<Value, Error> {
        self.request("listForks", json!({}))
    }

    /// Creates a fork of the workspace, or a copy of the fork `from`. A session works in it with the option `--fork`.
    pub fn create_fork(&self, name: &str, from: Option<&str>) -> Result<(), Error> {
        self.request("createFork", json!({"name": name, "from": from})).map(drop)
    }

    /// Returns a fork's unmerged changes.
    pub fn diff_fork(&self, name: &str) -> Result<Value, Error> {
        self.request("diffFork", json!({"name": name}))
    }

    /// Brings a fork's changes to the workspace. If the result's `done` is false, there is a conflict, and nothing has been
    /// changed.
    pub fn merge_fork(&self, name: &str) -> Result<Value, Error> {
        self.request("mergeFork", json!({"name": name}))
    }

    /// Deletes a fork. Without `force`, it refuses one that has unmerged work.
    pub fn remove_fork(&self, name: &str, force: bool) -> Result<(), Error> {
        self.request("removeFork", json!({"name": name, "force": force})).map(drop)
    }
}
