//! Helpers for the files that vmtool stores for the user. Several sessions use these files at once, and any session may
//! be killed at any time.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

/// Creates a folder and its missing ancestors, so that only the user can enter them.
pub fn make_private_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Creates the folder if it is missing, and waits for an exclusive `flock` on it. Dropping the result releases the
/// lock.
pub fn lock_folder(folder: &Path) -> io::Result<File> {
    let opened = make_private_folder(folder).and_then(|()| File::open(folder))?;
    opened.lock().map(|()| opened)
}

/// Removes a folder with everything in it. A folder that does not exist is not an error.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Creates or replaces `file`, and creates its folder if that is missing. Even after a power failure, the file has
/// either all of its old content or all of the new.
pub fn write_atomically(file: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    let folder = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
    make_private_folder(folder)?;
    let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
    temporary.write_all(content.as_ref())?;
    temporary.as_file().sync_all()?;
    temporary.persist(file).map_err(|failure| failure.error)?;
    Ok(())
}

/// Reads a JSON object whose `version` field must equal `version`. Returns `None` if there is no such file.
pub fn read_versioned<T: DeserializeOwned>(file: &Path, version: u32) -> io::Result<Option<T>> {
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

/// Returns the SHA-256 of `bytes` in hexadecimal. Stored files are named by it, so the algorithm must never change.
pub fn sha256_hex(bytes: &[u8]) -> String {
    crate::text::hex(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Returns the file name under which data about `path`, such as a workspace's journal, is stored.
pub fn file_name_for(path: &Path) -> String {
    sha256_hex(path.as_os_str().as_encoded_bytes())
}
