//! The record of what both ends had after the last transfer. It is the base of the three-way comparison.
//!
//! Users keep these files, so a change of format needs a new version.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use vmtool_base::stored;
use vmtool_base::user::User;
use vmtool_settings::Settings;

use super::RemoteFolder;
use super::listing::Listing;

const VERSION: u64 = 1;

/// The record for one pair of a local and a remote workspace.
pub struct TransferRecord {
    file: PathBuf,
    /// The file's other fields.
    header: Value,
    pub entries: Listing,
    /// The lock on a pod's records, which its session and the user's commands both write.
    _lock: Option<File>,
}

/// Returns the folder of the records for the pod with this uid. Two pods can have the same path and inode number, and a
/// shared record would make the files that only one of them has count as deleted.
fn pod_folder(user: &User, uid: &str) -> PathBuf {
    user.state().join("transfers/pods").join(stored::sha256_hex(uid.as_bytes()))
}

/// Removes the records for a pod that has been deleted.
pub fn forget_pod(user: &User, uid: &str) -> io::Result<()> {
    stored::remove_folder(&pod_folder(user, uid))
}

impl TransferRecord {
    /// Reads the record from vmtool's state folder. It is empty before the first transfer.
    pub fn load(settings: &Settings, remote: &RemoteFolder, pod: Option<&str>) -> io::Result<Self> {
        let key = json!([settings.workspace(), remote.path, remote.identity]).to_string();
        let folder =
            pod.map_or_else(|| settings.user().state().join("transfers"), |uid| pod_folder(settings.user(), uid));
        let _lock = pod.map(|_| stored::lock_folder(&folder)).transpose()?;
        let file = folder.join(stored::sha256_hex(key.as_bytes())).with_extension("json");
        let entries =
            read_entries(&file).map_err(|why| io::Error::other(format!("cannot use {}: {why}", file.display())))?;
        let header = json!({"version": VERSION, "workspace": settings.workspace(), "farWorkspace": remote.path});
        Ok(Self { file, header, entries, _lock })
    }

    /// Writes the record. If that never happens, the next transfer finds the copied files equal, and catches up.
    pub fn save(mut self) -> io::Result<()> {
        self.header["entries"] = json!(self.entries);
        stored::write_atomically(&self.file, self.header.to_string()).map_err(|error| {
            io::Error::other(format!("cannot write {}: {error}; make room there", self.file.display()))
        })
    }
}

fn read_entries(file: &Path) -> Result<Listing, String> {
    let bytes = match std::fs::read(file) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Listing::new()),
        Err(error) => return Err(error.to_string()),
    };
    let damaged =
        |error: serde_json::Error| format!("{error}; remove it, after which files that differ count as conflicts");
    let mut stored: Value = serde_json::from_slice(&bytes).map_err(damaged)?;
    if let Some(newer) = stored["version"].as_u64().filter(|version| *version > VERSION) {
        return Err(format!("it is version {newer}, and this vmtool reads {VERSION}; upgrade vmtool"));
    }
    serde_json::from_value(stored.get_mut("entries").map(Value::take).unwrap_or_default()).map_err(damaged)
}
