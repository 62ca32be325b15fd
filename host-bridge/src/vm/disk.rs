//! The scratch disk: a sparse file with no name, so that it goes with the last process that holds it.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use crate::helper;
use crate::settings::Settings;

/// Nothing on the disk has to survive a crash or be checked, which spares most of the formatting.
const FORMAT: [&str; 10] = [
    "-qFm0",
    "-b4096",
    "-I256",
    "-i16384",
    "-O",
    "none,extent,huge_file,flex_bg,dir_nlink,extra_isize,sparse_super,sparse_super2,large_file,filetype,dir_index,ext_attr,uninit_bg",
    "-E",
    "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0",
    "-G4096",
    // The file has no name, so it comes in as standard input.
    "/proc/self/fd/0",
];

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("mke2fs is not on PATH; install e2fsprogs (on Debian or Ubuntu: sudo apt-get install e2fsprogs)")]
    NoFormatter,
    #[error("cannot make the scratch disk in {}; free some space there, or set XDG_CACHE_HOME", .0.display())]
    Create(PathBuf, #[source] io::Error),
}

pub fn formatter(settings: &Settings) -> Result<PathBuf, DiskError> {
    settings.find_program("mke2fs").ok_or(DiskError::NoFormatter)
}

pub fn create(settings: &Settings) -> Result<File, DiskError> {
    let formatter = formatter(settings)?;
    // Not in /tmp, which is often in RAM.
    let folder = settings.user.cache();
    let create = || {
        let disk = tempfile::tempfile_in(&folder)?;
        disk.set_len(settings.disk.bytes())?;
        helper::output_of(helper::tool(&formatter).env_clear().args(FORMAT).stdin(disk.try_clone()?))?;
        Ok(disk)
    };
    create().map_err(|error| DiskError::Create(folder.clone(), error))
}
