//! Makes the guest's writable disks, which are sparse files.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use vmtool_base::{helper, stored};
use vmtool_settings::BaseSettings;
use vmtool_settings::config::Size;

/// The file is new and sparse, so nothing has to be zeroed, which spares most of the formatting.
const OPTIONS: [&str; 6] = [
    "-qFm0",
    "-b4096",
    "-I256",
    "-i16384",
    "-G4096",
    "-Elazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,root_owner=0:0",
];
const FEATURES: &str = "none,extent,huge_file,flex_bg,dir_nlink,extra_isize,sparse_super,sparse_super2,large_file,filetype,dir_index,ext_attr,uninit_bg";

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("mke2fs is not on PATH; install e2fsprogs (on Debian or Ubuntu: sudo apt-get install e2fsprogs)")]
    NoFormatter,
    #[error("cannot make the scratch disk in {}; free some space there, or set XDG_CACHE_HOME", .0.display())]
    Create(PathBuf, #[source] io::Error),
}

pub fn formatter(settings: &BaseSettings) -> Result<PathBuf, DiskError> {
    settings.find_program("mke2fs").ok_or(DiskError::NoFormatter)
}

/// It has no name, so that it goes with the last process that holds it.
pub fn create_scratch(settings: &BaseSettings) -> Result<File, DiskError> {
    let formatter = formatter(settings)?;
    // Not in /tmp, which is often in RAM.
    let folder = settings.user().cache();
    let made = stored::make_private_folder(&folder)
        .and_then(|()| tempfile::tempfile_in(&folder))
        .and_then(|disk| format(&formatter, &disk, settings.disk(), false).map(|()| disk));
    made.map_err(|error| DiskError::Create(folder, error))
}

/// Only one that `has_journal` survives a crash.
pub fn format(formatter: &Path, disk: &File, size: Size, has_journal: bool) -> io::Result<()> {
    disk.set_len(size.bytes())?;
    let features = format!("-O{FEATURES}{}", if has_journal { ",has_journal" } else { "" });
    // The file may have no name, so it comes in as standard input.
    let mut command = helper::tool(formatter);
    command.env_clear().args(OPTIONS).args([&features, "/proc/self/fd/0"]).stdin(disk.try_clone()?);
    helper::output_of(&mut command).map(drop)
}
