//! Detects damage in a cached kernel's folder, with the checksums that were recorded when it was created.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use vmtool_base::checksum::Checksum;
use vmtool_base::stored;
use vmtool_trace::OrTrace;

use super::source::FileStamp;
use super::{ELF_FILE, MANIFEST_FILE, unpack};
use crate::arch::KERNEL_FILE;

const CHECKSUMS_FILE: &str = "checksums.json";
const VERSION: u32 = 1;

/// The content of `checksums.json`.
#[derive(Serialize, Deserialize)]
struct Checksums {
    version: u32,
    files: BTreeMap<String, Checksum>,
}

/// Records the checksums of a folder's files as they are now.
pub fn record_checksums(folder: &Path) -> io::Result<()> {
    let checksum = |name: String| Checksum::of_file(&folder.join(&name)).map(|sum| (name, sum));
    let files = file_names(folder).into_iter().map(checksum).collect::<io::Result<_>>()?;
    stored::write_atomically(&folder.join(CHECKSUMS_FILE), serde_json::to_vec(&Checksums { version: VERSION, files })?)
}

/// Returns the names of the files that are missing, truncated or changed.
pub fn damaged_files(folder: &Path) -> Vec<String> {
    match stored::read_versioned::<Checksums>(&folder.join(CHECKSUMS_FILE), VERSION) {
        Ok(Some(Checksums { files, .. })) => {
            let differs = |(name, sum): &(String, Checksum)| Checksum::of_file(&folder.join(name)).ok() != Some(*sum);
            files.into_iter().filter(differs).map(|(name, _)| name).collect()
        }
        Ok(None) => check_without_checksums(folder),
        Err(_) => vec![CHECKSUMS_FILE.to_owned()],
    }
}

/// Returns a digest of the recorded checksums, which tell kernels apart, and of the files' stamps, which show a later
/// change.
pub fn fingerprint(folder: &Path) -> String {
    let stamps: BTreeMap<_, _> =
        file_names(folder).into_iter().map(|name| (name.clone(), FileStamp::of(&folder.join(name)))).collect();
    let checksums = fs::read(folder.join(CHECKSUMS_FILE)).unwrap_or_default();
    stored::sha256_hex(&[checksums, format!("{stamps:?}").into_bytes()].concat())
}

/// Extracts the ELF kernel from the cached bzImage again, if it is the only `damaged` file. This needs no download.
/// Returns whether the folder was repaired.
pub fn repair_in_place(folder: &Path, damaged: &[String]) -> bool {
    let extract = || {
        let elf = unpack::extract_elf(&fs::read(folder.join(KERNEL_FILE))?)?;
        stored::write_atomically(&folder.join(ELF_FILE), elf)
    };
    damaged == [ELF_FILE] && extract().ok_or_trace("extract the kernel again").is_some()
}

/// Returns the damaged files of a folder that an earlier release created without checksums, as far as their structure
/// shows. If there are none, it records the checksums.
fn check_without_checksums(folder: &Path) -> Vec<String> {
    let read = |name: &str| fs::read(folder.join(name)).unwrap_or_default();
    let modules = file_names(folder).into_iter().filter(|name| name.ends_with(".ko"));
    let mut damaged: Vec<_> = modules.filter(|name| !unpack::is_complete_elf(&read(name))).collect();
    if serde_json::from_slice::<serde_json::Value>(&read(MANIFEST_FILE)).is_err() {
        damaged.push(MANIFEST_FILE.to_owned());
    }
    match unpack::extract_elf(&read(KERNEL_FILE)) {
        Ok(elf) if elf == read(ELF_FILE) => {}
        Ok(_) => damaged.push(ELF_FILE.to_owned()),
        Err(_) => damaged.push(KERNEL_FILE.to_owned()),
    }
    if damaged.is_empty() {
        // In a cache that cannot be written, each start makes these slower checks again.
        record_checksums(folder).ok_or_trace("record the kernel's checksums");
    }
    damaged
}

/// Returns the names of the files in `folder` that have checksums.
fn file_names(folder: &Path) -> Vec<String> {
    let names =
        fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    names
        .filter(|name| name.ends_with(".ko") || [ELF_FILE, KERNEL_FILE, MANIFEST_FILE].contains(&name.as_str()))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    /// Returns a kernel's folder with one module. All its files have the same modification time.
    fn folder_with(module: &str) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in [(ELF_FILE, "kernel"), ("fuse.ko", module)] {
            let file = folder.path().join(name);
            fs::write(&file, content).unwrap();
            fs::File::open(file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        record_checksums(folder.path()).unwrap();
        folder
    }

    #[test]
    fn the_fingerprint_tells_apart_modules_of_one_size_and_time() {
        let [first, same, other] = ["one", "one", "two"].map(|module| fingerprint(folder_with(module).path()));
        assert_eq!(first, same);
        assert_ne!(first, other);
    }

    #[test]
    fn the_fingerprint_changes_when_the_kernel_is_written_to() {
        let folder = folder_with("one");
        let before = fingerprint(folder.path());
        fs::write(folder.path().join(ELF_FILE), "damage").unwrap();
        assert_ne!(fingerprint(folder.path()), before);
    }
}
