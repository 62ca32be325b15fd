//! The guest's kernel, which is kept unpacked in the cache. It is the tuned kernel if that has been built, and
//! otherwise a stock one.

mod integrity;
mod modules;
mod stock;
mod unpack;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_settings::BaseSettings;
use vmtool_trace::OrTrace;

use crate::{CachePolicy, arch};
use modules::{Module, ModuleSet};
use stock::StockKernel;

/// The version of the cache's format. A cached kernel with another version is created again.
const FORMAT: u32 = 2;
const MANIFEST_FILE: &str = "kernel.json";
const ELF_FILE: &str = "vmlinux";

/// Why no kernel can be prepared.
#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("cannot keep a kernel in {}; make that folder writable, or set XDG_CACHE_HOME", .0.display())]
    Cache(PathBuf, #[source] io::Error),
    #[error("cannot use the tuned kernel {}; build it again with kernel-config/build, or remove it", .0.display())]
    Tuned(PathBuf, #[source] io::Error),
    #[error(
        "found no kernel for the guest. The host's kernel cannot be used: {host}. The distribution's kernel could not be fetched or used: {distribution}. \
        Fix one of these problems and run 'vmtool setup', or build a kernel with kernel-config/build"
    )]
    NoStock { host: io::Error, distribution: io::Error },
}

/// Why there is no cached kernel to boot.
pub enum CacheMiss {
    /// No kernel is cached, or the cached one is out of date or lacks a module that the settings need.
    Absent,
    Damaged(CacheDamage),
}

/// The files of a cached kernel that fail their checksums.
#[derive(Debug, thiserror::Error)]
#[error("the cached kernel in {} is damaged ({})", folder.display(), vmtool_base::text::one_line(&files.join(", ")))]
pub struct CacheDamage {
    folder: PathBuf,
    files: Vec<String>,
}

/// A file's size, and the seconds and nanoseconds of its modification time. It changes when the file is rebuilt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct FileStamp(u64, i64, i64);

impl FileStamp {
    fn of(file: &Path) -> Option<Self> {
        fs::metadata(file).ok().map(|stat| Self(stat.len(), stat.mtime(), stat.mtime_nsec()))
    }
}

/// A kernel in the cache. It is stored as `kernel.json`, beside the files that it describes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Kernel {
    format: u32,
    /// The stock kernel's release, or `tuned`.
    pub name: String,
    /// For the tuned kernel, the stamp of the file that it was unpacked from.
    unpacked_from: Option<FileStamp>,
    has_pvh_entry: bool,
    /// The file names in `folder` of the modules that every VM needs, in load order.
    modules: Vec<String>,
    /// The further modules that a VM with an image needs. It is `None` if the kernel cannot mount an image, or if it
    /// was cached by a release without images.
    #[serde(default)]
    image_modules: Option<Vec<String>>,
    /// The modules for the balloon device, which are loaded after the boot.
    #[serde(default)]
    pub balloon_modules: Vec<String>,
    #[serde(skip)]
    pub folder: PathBuf,
}

impl Kernel {
    /// Returns the kernel that a VM would boot, if it is in the cache. All its files are read and verified.
    pub fn cached(settings: &BaseSettings) -> Result<Self, CacheMiss> {
        let cache = cache_folder(settings);
        let tuned_stamp = FileStamp::of(&cache.join(arch::TUNED_KERNEL_FILE));
        let folder = kernel_folder(&cache, tuned_stamp);
        let manifest = fs::read(folder.join(MANIFEST_FILE)).map_err(|_| CacheMiss::Absent)?;
        let files = integrity::damaged_files(&folder);
        if !files.is_empty() {
            return Err(CacheMiss::Damaged(CacheDamage { folder, files }));
        }
        let kernel = Self { folder, ..serde_json::from_slice(&manifest).map_err(|_| CacheMiss::Absent)? };
        let is_current = kernel.format == FORMAT && kernel.unpacked_from == tuned_stamp;
        if is_current && kernel.has_module_files(settings) { Ok(kernel) } else { Err(CacheMiss::Absent) }
    }

    /// Returns the cached kernel. It is created first if it is missing or damaged, or if `policy` asks for that.
    pub fn obtain(settings: &BaseSettings, policy: CachePolicy, progress: &dyn Fn(&str)) -> Result<Self, KernelError> {
        let cached = || match policy {
            CachePolicy::Reuse => Self::cached(settings),
            CachePolicy::Refresh => Err(CacheMiss::Absent),
        };
        if let Ok(kernel) = cached() {
            return Ok(kernel);
        }
        let cache = cache_folder(settings);
        let cache_error = |error| KernelError::Cache(cache.clone(), error);
        let _lock = stored::lock_folder(&cache).map_err(cache_error)?;
        // Another process may have created the kernel while this one waited for the lock.
        match cached() {
            Ok(kernel) => return Ok(kernel),
            Err(CacheMiss::Absent) => {}
            Err(CacheMiss::Damaged(damage)) => {
                progress(&format!("{damage}; making it again"));
                if integrity::repair_in_place(&damage.folder, &damage.files)
                    && let Ok(kernel) = cached()
                {
                    return Ok(kernel);
                }
            }
        }

        // The name is fixed, so that the next run removes whatever a killed run has left.
        let work = cache.join("partial");
        stored::remove_folder(&work).ok_or_trace("remove an unfinished kernel");
        fs::create_dir(&work).map_err(cache_error)?;
        let result = Self::create(settings, &cache, &work, progress).and_then(|kernel| {
            let folder = kernel_folder(&cache, kernel.unpacked_from);
            stored::remove_folder(&folder).ok_or_trace("remove the old kernel");
            fs::rename(&kernel.folder, &folder).map_err(cache_error)?;
            tracing::debug!(name = kernel.name, ?folder, "cached a kernel");
            Ok(Self { folder, ..kernel })
        });
        stored::remove_folder(&work).ok_or_trace("remove the kernel's work folder");
        result
    }

    /// Returns the file names of the modules that a VM with these settings needs, in load order, or `None` if the
    /// kernel lacks some of them.
    pub fn modules(&self, settings: &BaseSettings) -> Option<Vec<String>> {
        let for_image = if settings.image().is_some() { self.image_modules.as_deref()? } else { &[] };
        Some([&self.modules, for_image].concat())
    }

    /// Opens the file to boot. The kvm machine always boots the ELF file. QEMU needs a PVH entry point for that, and
    /// otherwise gets the compressed file.
    pub fn open(&self, for_qemu: bool) -> io::Result<File> {
        File::open(self.folder.join(if for_qemu && !self.has_pvh_entry { arch::KERNEL_FILE } else { ELF_FILE }))
    }

    /// Whether the folder has every module that a VM with these settings needs.
    fn has_module_files(&self, settings: &BaseSettings) -> bool {
        let Some(modules) = self.modules(settings) else { return false };
        modules.iter().chain(&self.balloon_modules).all(|name| self.folder.join(name).is_file())
    }

    /// Creates a kernel's folder inside `work`, from the tuned kernel if there is one, else from the host's, else from
    /// the distribution's.
    fn create(
        settings: &BaseSettings,
        cache: &Path,
        work: &Path,
        progress: &dyn Fn(&str),
    ) -> Result<Self, KernelError> {
        let folder = work.join("kernel");
        let tuned = cache.join(arch::TUNED_KERNEL_FILE);
        if let Some(stamp) = FileStamp::of(&tuned) {
            let unpacked = Self::unpack_into(&folder, "tuned", &tuned, ModuleSet::BUILT_IN, Some(stamp));
            return unpacked.map_err(|error| KernelError::Tuned(tuned, error));
        }
        let unpack_stock = |stock: StockKernel| {
            let modules = modules::needed(&stock.modules_folder)?;
            if settings.image().is_some() && modules.for_images.is_none() {
                return Err(io::Error::other("it has no erofs driver, which --image needs"));
            }
            Self::unpack_into(&folder, &stock.release, &stock.vmlinuz, modules, None)
        };
        let mut failures = Vec::new();
        for installed in stock::installed(Path::new("/"), &rustix::system::uname().release().to_string_lossy()) {
            match installed.and_then(unpack_stock) {
                Ok(kernel) => return Ok(kernel),
                Err(error) => failures.push(error.to_string()),
            }
        }
        let host = io::Error::other(failures.join("; "));
        tracing::debug!("cannot use the host's kernel: {host}");
        let fetched = stock::from_distribution(settings, work, progress).and_then(unpack_stock);
        fetched.map_err(|distribution| KernelError::NoStock { host, distribution })
    }

    /// Writes the kernel in both forms, its modules, its manifest and its checksums to `folder`.
    fn unpack_into(
        folder: &Path,
        name: &str,
        vmlinuz_path: &Path,
        ModuleSet { required, for_images, for_balloon }: ModuleSet,
        unpacked_from: Option<FileStamp>,
    ) -> io::Result<Self> {
        let vmlinuz = fs::read(vmlinuz_path)?;
        let elf = unpack::extract_elf(&vmlinuz)?;
        let file_names = |modules: &[Module]| modules.iter().map(|module| module.file_name.clone()).collect();
        let kernel = Self {
            format: FORMAT,
            name: name.to_owned(),
            unpacked_from,
            has_pvh_entry: arch::has_pvh_entry(&elf),
            modules: file_names(&required),
            image_modules: for_images.as_deref().map(file_names),
            balloon_modules: file_names(&for_balloon),
            folder: folder.to_owned(),
        };
        fs::create_dir_all(folder)?;
        for module in required.into_iter().chain(for_images.into_iter().flatten()).chain(for_balloon) {
            fs::write(folder.join(module.file_name), module.content)?;
        }
        fs::write(folder.join(ELF_FILE), elf)?;
        fs::write(folder.join(arch::KERNEL_FILE), vmlinuz)?;
        fs::write(folder.join(MANIFEST_FILE), serde_json::to_vec(&kernel)?)?;
        integrity::record_checksums(folder)?;
        Ok(kernel)
    }
}

fn cache_folder(settings: &BaseSettings) -> PathBuf {
    settings.user().cache().join("kernel")
}

/// Returns the folder of the tuned kernel if there is a stamp of one, and otherwise that of the stock kernel.
fn kernel_folder(cache: &Path, tuned_stamp: Option<FileStamp>) -> PathBuf {
    cache.join(if tuned_stamp.is_some() { "tuned" } else { "stock" })
}
