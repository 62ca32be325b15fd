//! Creates the guest's writable disks, which are sparse files with an ext4 file system.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use vmtool_base::{helper, stored};
use vmtool_settings::BaseSettings;
use vmtool_settings::config::Size;

/// The options for `mke2fs`. The file is new and sparse, so nothing has to be zeroed, which saves most of the work of
/// formatting.
const MKE2FS_OPTIONS: [&str; 6] = [
    "-qFm0",
    "-b4096",
    "-I256",
    "-i16384",
    "-G4096",
    "-Elazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,root_owner=0:0",
];
const EXT4_FEATURES: &str = "none,extent,huge_file,flex_bg,dir_nlink,extra_isize,sparse_super,sparse_super2,large_file,filetype,dir_index,ext_attr,uninit_bg";

/// Why a disk cannot be created.
#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("mke2fs is not on PATH; install e2fsprogs (on Debian or Ubuntu: sudo apt-get install e2fsprogs)")]
    NoMke2fs,
    #[error("cannot make the scratch disk in {}; free some space there, or set XDG_CACHE_HOME", .0.display())]
    Create(PathBuf, #[source] io::Error),
}

/// Whether a disk's file system has an ext4 journal, without which it does not survive a crash.
#[derive(Clone, Copy)]
pub(crate) enum Ext4Journal {
    Enabled,
    Disabled,
}

/// Finds `mke2fs` on the host.
pub fn find_mke2fs(settings: &BaseSettings) -> Result<PathBuf, DiskError> {
    settings.find_program("mke2fs").ok_or(DiskError::NoMke2fs)
}

/// Creates a scratch disk. Its file has no name, so it disappears with the last process that holds it open.
pub fn create_scratch(settings: &BaseSettings) -> Result<File, DiskError> {
    let mke2fs = find_mke2fs(settings)?;
    // The cache is used instead of /tmp, which is often in RAM.
    let folder = settings.user().cache();
    let create = || {
        stored::make_private_folder(&folder)?;
        let disk = tempfile::tempfile_in(&folder)?;
        format(&mke2fs, &disk, settings.disk(), Ext4Journal::Disabled)?;
        Ok(disk)
    };
    create().map_err(|error| DiskError::Create(folder, error))
}

/// Extends the empty file `disk` to `size`, and creates an ext4 file system in it.
pub(crate) fn format(mke2fs: &Path, disk: &File, size: Size, journal: Ext4Journal) -> io::Result<()> {
    disk.set_len(size.bytes())?;
    let features = match journal {
        Ext4Journal::Enabled => format!("-O{EXT4_FEATURES},has_journal"),
        Ext4Journal::Disabled => format!("-O{EXT4_FEATURES}"),
    };
    // The file may have no name, so it is passed as standard input.
    let mut command = helper::command(mke2fs);
    command.env_clear().args(MKE2FS_OPTIONS).args([&features, "/proc/self/fd/0"]).stdin(disk.try_clone()?);
    helper::checked_output(&mut command)?;
    Ok(())
}
