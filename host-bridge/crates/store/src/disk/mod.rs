//! Creates the guest's writable disks, which are sparse files with an ext4 file system.

mod template;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use vmtool_base::user::User;
use vmtool_base::{helper, stored};
use vmtool_settings::BaseSettings;
use vmtool_settings::config::Size;
use vmtool_trace::OrTrace;

use template::Template;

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
/// The folder in the cache that holds a [`Template`] for each size of scratch disk.
const TEMPLATE_FOLDER: &str = "scratch";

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
    // The cache is used instead of /tmp, which is often in RAM.
    create_scratch_in(&settings.user().cache(), settings.disk(), || find_mke2fs(settings))
}

/// `mke2fs` runs only if `cache` has no sound template for the size. Racing starts may each run it, and the last one's
/// template stays.
fn create_scratch_in(
    cache: &Path,
    size: Size,
    find_mke2fs: impl FnOnce() -> Result<PathBuf, DiskError>,
) -> Result<File, DiskError> {
    let failed = |error| DiskError::Create(cache.to_owned(), error);
    let disk = stored::make_private_folder(cache).and_then(|()| tempfile::tempfile_in(cache)).map_err(failed)?;
    let file = template_file(cache, size);
    if let Some(template) = Template::load(&file, size.bytes()).ok_or_trace("read the disk's template").flatten() {
        template.write_to(&disk).map_err(failed)?;
    } else {
        format(&find_mke2fs()?, &disk, size, Ext4Journal::Disabled).map_err(failed)?;
        // No guest has had the disk yet, so nothing of one gets into the template.
        Template::of(&disk).and_then(|template| template.save(&file)).ok_or_trace("save the disk's template");
    }
    Ok(disk)
}

/// The name covers the options, so that releases which format their disks differently can share a cache.
fn template_file(cache: &Path, size: Size) -> PathBuf {
    let options = stored::sha256_hex((MKE2FS_OPTIONS.concat() + EXT4_FEATURES).as_bytes());
    cache.join(TEMPLATE_FOLDER).join(format!("{size}-{options:.16}.json"))
}

/// Removes the templates of the scratch disk, which the next start makes again. Returns how many bytes they took.
pub fn remove_templates(user: &User) -> u64 {
    let folder = user.cache().join(TEMPLATE_FOLDER);
    let remove = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let bytes = entry.metadata().ok()?.len();
        fs::remove_file(entry.path()).ok_or_trace("remove a disk's template").map(|()| bytes)
    };
    let freed = fs::read_dir(&folder).into_iter().flatten().filter_map(remove).sum();
    // It may be missing, or a start may have filled it again.
    fs::remove_dir(folder).ok();
    freed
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

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const SIZE: Size = Size::from_mib(64);

    fn with_mke2fs(cache: &Path, size: Size) -> File {
        create_scratch_in(cache, size, || Ok("/sbin/mke2fs".into())).unwrap()
    }

    fn without_mke2fs(cache: &Path, size: Size) -> Result<File, DiskError> {
        create_scratch_in(cache, size, || Err(DiskError::NoMke2fs))
    }

    #[track_caller]
    fn assert_sound(disk: File) {
        helper::checked_output(Command::new("/sbin/e2fsck").args(["-fn", "/proc/self/fd/0"]).stdin(disk)).unwrap();
    }

    #[test]
    fn a_disk_from_the_template_equals_the_formatted_one() {
        let cache = tempfile::tempdir().unwrap();
        let content =
            |disk: File| fs::read(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&disk))).unwrap();
        assert!(content(with_mke2fs(cache.path(), SIZE)) == content(without_mke2fs(cache.path(), SIZE).unwrap()));
    }

    #[test]
    fn each_size_has_its_own_template() {
        let cache = tempfile::tempdir().unwrap();
        let large = Size::from_mib(32 << 10);
        with_mke2fs(cache.path(), SIZE);
        assert!(without_mke2fs(cache.path(), large).is_err());
        with_mke2fs(cache.path(), large);
        assert_sound(without_mke2fs(cache.path(), large).unwrap());
    }

    #[test]
    fn a_damaged_template_is_made_again() {
        let cache = tempfile::tempdir().unwrap();
        let file = template_file(cache.path(), SIZE);
        with_mke2fs(cache.path(), SIZE);
        let good = fs::read_to_string(&file).unwrap();
        for damaged in
            [&good[..good.len() / 2], "", &good.replacen("AAAA", "AAAB", 1), &good.replace("[1024,", "[512,")]
        {
            fs::write(&file, damaged).unwrap();
            assert!(without_mke2fs(cache.path(), SIZE).is_err());
            with_mke2fs(cache.path(), SIZE);
            assert_sound(without_mke2fs(cache.path(), SIZE).unwrap());
        }
    }

    #[test]
    fn racing_starts_all_get_a_sound_disk() {
        let cache = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_sound(with_mke2fs(cache.path(), SIZE)));
            }
        });
        assert_sound(without_mke2fs(cache.path(), SIZE).unwrap());
    }

    #[test]
    fn a_template_of_version_1_gives_a_sound_disk() {
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/1/scratch-template.json");
        let disk = tempfile::tempfile().unwrap();
        Template::load(fixture.as_ref(), SIZE.bytes()).unwrap().unwrap().write_to(&disk).unwrap();
        assert_sound(disk);
    }
}
