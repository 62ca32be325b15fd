//! Finds damage in a cached kernel's folder, by the checksums that were taken when it was made.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use vmtool_base::checksum::Checksum;
use vmtool_base::stored;

use super::{ELF, MANIFEST, PACKED, image};

const CHECKSUMS: &str = "checksums.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Checksums {
    version: u32,
    files: BTreeMap<String, Checksum>,
}

/// Records the checksums of a folder's files as they are now.
pub fn record(folder: &Path) -> io::Result<()> {
    let checksum = |name: String| Checksum::of_file(&folder.join(&name)).map(|sum| (name, sum));
    let files = file_names(folder).into_iter().map(checksum).collect::<io::Result<_>>()?;
    stored::replace(&folder.join(CHECKSUMS), serde_json::to_vec(&Checksums { version: VERSION, files })?)
}

/// The names of the files that are missing, cut or changed.
pub fn damaged_files(folder: &Path) -> Vec<String> {
    match stored::read::<Checksums>(&folder.join(CHECKSUMS), VERSION) {
        Ok(Some(Checksums { files, .. })) => {
            let differs = |(name, sum): &(String, Checksum)| Checksum::of_file(&folder.join(name)).ok() != Some(*sum);
            files.into_iter().filter(differs).map(|(name, _)| name).collect()
        }
        Ok(None) => adopt(folder),
        Err(_) => vec![CHECKSUMS.to_owned()],
    }
}

/// Unpacks the kernel again if nothing else is `damaged`, which takes no download. Says whether it did.
pub fn repair_in_place(folder: &Path, damaged: &[String]) -> bool {
    let unpack = || stored::replace(&folder.join(ELF), image::elf_of(&fs::read(folder.join(PACKED))?)?);
    damaged == [ELF] && unpack().is_ok()
}

/// Checks a folder that an earlier release made without checksums as far as its files allow, and records them if it is sound.
fn adopt(folder: &Path) -> Vec<String> {
    let read = |name: &str| fs::read(folder.join(name)).unwrap_or_default();
    let modules = file_names(folder).into_iter().filter(|name| name.ends_with(".ko"));
    let mut damaged: Vec<_> = modules.filter(|name| !image::is_whole_elf(&read(name))).collect();
    if serde_json::from_slice::<serde_json::Value>(&read(MANIFEST)).is_err() {
        damaged.push(MANIFEST.to_owned());
    }
    match image::elf_of(&read(PACKED)) {
        Ok(elf) if elf == read(ELF) => {}
        Ok(_) => damaged.push(ELF.to_owned()),
        Err(_) => damaged.push(PACKED.to_owned()),
    }
    if damaged.is_empty() {
        // In a cache that cannot be written, each start makes these slower checks again.
        record(folder).ok();
    }
    damaged
}

fn file_names(folder: &Path) -> Vec<String> {
    let names =
        fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    names.filter(|name| name.ends_with(".ko") || [ELF, PACKED, MANIFEST].contains(&name.as_str())).collect()
}
