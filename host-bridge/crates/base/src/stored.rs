//! What the files that we keep for the user have in common. Several sessions use them at once, and any may be killed.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

/// Makes a folder, and any missing above it, that only the user can enter.
pub fn make_private_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Makes the folder if need be, and keeps others who lock it waiting until the result is dropped.
pub fn lock_folder(folder: &Path) -> io::Result<File> {
    let opened = make_private_folder(folder).and_then(|()| File::open(folder))?;
    opened.lock().map(|()| opened)
}

/// Whole or not at all, even if the power fails.
pub fn replace(file: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    let folder = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut new = make_private_folder(folder).and_then(|()| tempfile::NamedTempFile::new_in(folder))?;
    new.write_all(content.as_ref())?;
    new.as_file().sync_all()?;
    new.persist(file).map(drop).map_err(|failure| failure.error)
}

/// A JSON object whose `version` must be ours. `None` if there is no such file.
pub fn read<T: DeserializeOwned>(file: &Path, version: u32) -> io::Result<Option<T>> {
    let stored: Value = match fs::read(file) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        bytes => serde_json::from_slice(&bytes?)?,
    };
    if stored["version"] != version {
        return Err(io::Error::other(format!("it is version {}, and this vmtool reads {version}", stored["version"])));
    }
    Ok(Some(serde_json::from_value(stored)?))
}

/// SHA-256. Stored files are named by it, so it never changes.
pub fn digest(bytes: &[u8]) -> String {
    crate::text::hex(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// The name under which what belongs to a path is stored.
pub fn name_for(path: &Path) -> String {
    digest(path.as_os_str().as_encoded_bytes())
}
