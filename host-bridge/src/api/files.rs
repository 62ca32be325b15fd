//! Files and folders in the public Rust interface.

use std::io::{Read, Write};

use serde::Deserialize;
use serde_json::{Value, json};
use vmtool_protocol::files::{Entry, FileResult};

use super::Session;
use super::transfer::{Transfer, WINDOW, local_failure};
use crate::error::{Error, ErrorKind};

/// The VM's files. A relative path starts at the workspace. Content is streamed, so its size does not matter.
///
/// Each method that changes something returns vmtool's notes, such as that a change was held for the user.
#[derive(Debug, Clone, Copy)]
pub struct Files<'s> {
    session: &'s Session,
    user: Option<&'s str>,
}

#[derive(Deserialize)]
struct Outcome {
    #[serde(flatten)]
    result: FileResult,
    notes: Vec<String>,
}

impl Session {
    /// Returns the VM's files, with the permissions that commands have.
    pub fn files(&self) -> Files<'_> {
        Files { session: self, user: None }
    }
}

impl<'s> Files<'s> {
    /// Uses the permissions of another of the VM's accounts, given by its name or its id.
    #[must_use]
    pub fn as_user(self, user: &'s str) -> Self {
        Self { user: Some(user), ..self }
    }

    /// Copies a file's content to `destination`.
    pub fn read(&self, path: &str, destination: impl Write) -> Result<(), Error> {
        self.download("readFile", path, destination).map(drop)
    }

    /// Replaces a file's content with that of `source`, and creates the file and its folders if they are missing.
    pub fn write(&self, path: &str, source: impl Read) -> Result<Vec<String>, Error> {
        self.upload("writeFile", path, source)
    }

    /// Writes a folder's content to `archive` in the tar format, and returns the paths that could not be read.
    ///
    /// The archive comes from the VM, so unpack it as you would any that you do not trust.
    pub fn read_folder(&self, path: &str, archive: impl Write) -> Result<Vec<String>, Error> {
        Ok(self.download("readFolder", path, archive)?.skipped.unwrap_or_default())
    }

    /// Unpacks a tar archive into a folder, which is created if it is missing.
    pub fn write_folder(&self, path: &str, archive: impl Read) -> Result<Vec<String>, Error> {
        self.upload("writeFolder", path, archive)
    }

    /// Describes what is at `path`, without following a symlink there.
    pub fn stat(&self, path: &str) -> Result<Entry, Error> {
        let entry = self.begin("stat", path, json!({})).finish::<Outcome>()?.result.entry;
        entry.ok_or_else(|| Error::new(ErrorKind::Other, "the result of stat is malformed"))
    }

    /// Returns a folder's entries, sorted by name.
    pub fn list(&self, path: &str) -> Result<Vec<Entry>, Error> {
        Ok(self.begin("listFolder", path, json!({})).finish::<Outcome>()?.result.entries.unwrap_or_default())
    }

    /// Creates a folder and its missing parents.
    pub fn make_folder(&self, path: &str) -> Result<Vec<String>, Error> {
        Ok(self.begin("makeFolder", path, json!({})).finish::<Outcome>()?.notes)
    }

    /// Removes a file, or a folder with all in it.
    pub fn remove(&self, path: &str) -> Result<Vec<String>, Error> {
        Ok(self.begin("remove", path, json!({})).finish::<Outcome>()?.notes)
    }

    /// Moves a file or a folder within one of the VM's file systems.
    pub fn rename(&self, path: &str, to: &str) -> Result<Vec<String>, Error> {
        Ok(self.begin("rename", path, json!({"to": to})).finish::<Outcome>()?.notes)
    }

    fn begin(&self, method: &str, path: &str, mut params: Value) -> Transfer<'s> {
        params["path"] = path.into();
        params["user"] = self.user.into();
        Transfer::begin(&self.session.connection, method, params)
    }

    fn download(&self, method: &str, path: &str, mut destination: impl Write) -> Result<FileResult, Error> {
        let transfer = self.begin(method, path, json!({"window": WINDOW}));
        while let Some(chunk) = transfer.next_chunk() {
            destination.write_all(&chunk.data.0).map_err(local_failure)?;
        }
        destination.flush().map_err(local_failure)?;
        Ok(transfer.finish::<Outcome>()?.result)
    }

    fn upload(&self, method: &str, path: &str, source: impl Read) -> Result<Vec<String>, Error> {
        let transfer = self.begin(method, path, json!({}));
        transfer.send_all(source)?;
        Ok(transfer.finish::<Outcome>()?.notes)
    }
}
