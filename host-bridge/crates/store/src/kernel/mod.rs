//! The guest's kernel, which is kept unpacked in the cache. It is one that the user has chosen, or else the tuned kernel
//! if there is one, or else a stock one.

mod custom;
mod error;
mod inspect;
mod integrity;
mod modules;
mod on_demand;
mod source;
mod stock;
mod unpack;
mod version;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_settings::BaseSettings;
use vmtool_trace::OrTrace;

use crate::{CachePolicy, arch};
pub use custom::KernelCandidate;
pub use error::{CacheDamage, CacheMiss, KernelError};
pub use modules::Module;
use modules::ModuleSet;
pub use on_demand::ModuleError;
pub use source::shipped_kernel_path;
use source::{FileStamp, Source};
use stock::StockKernel;
use unpack::KernelImage;

/// The version of the cache's format. A cached kernel with another version is created again.
const FORMAT: u32 = 2;
const MANIFEST_FILE: &str = "kernel.json";
const ELF_FILE: &str = "vmlinux";

/// A kernel in the cache. It is stored as `kernel.json`, beside the files that it describes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Kernel {
    format: u32,
    /// The kernel's release, or `tuned`.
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
        Self::read_cache(&Source::choose(&cache_folder(settings)), settings, integrity::damaged_files)
    }

    /// Returns the same kernel as [`Self::cached`], but reads only its manifest. Its files may be damaged, so this is
    /// for a start that does not use them, such as one from a snapshot.
    pub fn cached_unverified(settings: &BaseSettings) -> Option<Self> {
        Self::read_cache(&Source::choose(&cache_folder(settings)), settings, |_| Vec::new()).ok()
    }

    fn read_cache(
        source: &Source,
        settings: &BaseSettings,
        damaged_files: fn(&Path) -> Vec<String>,
    ) -> Result<Self, CacheMiss> {
        let folder = source.folder(&cache_folder(settings));
        let manifest = fs::read(folder.join(MANIFEST_FILE)).map_err(|_| CacheMiss::Absent)?;
        let files = damaged_files(&folder);
        if !files.is_empty() {
            return Err(CacheMiss::Damaged(CacheDamage { folder, files }));
        }
        let kernel = Self { folder, ..serde_json::from_slice(&manifest).map_err(|_| CacheMiss::Absent)? };
        let is_current = kernel.format == FORMAT && kernel.unpacked_from == source.stamp();
        if is_current && kernel.has_module_files(settings) { Ok(kernel) } else { Err(CacheMiss::Absent) }
    }

    /// Returns a hexadecimal digest that changes whenever the kernel or one of its modules is replaced or written to.
    /// It reads none of them.
    pub fn fingerprint(&self) -> String {
        integrity::fingerprint(&self.folder)
    }

    /// Returns the cached kernel. It is created first if it is missing or damaged, or if `policy` asks for that.
    pub fn obtain(settings: &BaseSettings, policy: CachePolicy, progress: &dyn Fn(&str)) -> Result<Self, KernelError> {
        Self::obtain_from(&Source::choose(&cache_folder(settings)), settings, policy, progress)
    }

    fn obtain_from(
        source: &Source,
        settings: &BaseSettings,
        policy: CachePolicy,
        progress: &dyn Fn(&str),
    ) -> Result<Self, KernelError> {
        let cached = || match policy {
            CachePolicy::Reuse => Self::read_cache(source, settings, integrity::damaged_files),
            CachePolicy::Refresh => Err(CacheMiss::Absent),
        };
        if let Ok(kernel) = cached() {
            return Ok(kernel);
        }
        let cache = cache_folder(settings);
        let cache_error = |error| KernelError::Cache(cache.clone(), error);
        let _lock = stored::lock_folder(&cache).map_err(cache_error)?;
        // Another process may have created the kernel while this one waited for the lock.
        let miss = match cached() {
            Ok(kernel) => return Ok(kernel),
            Err(miss) => miss,
        };
        if let CacheMiss::Damaged(damage) = &miss {
            progress(&format!("{damage}; making it again"));
            if integrity::repair_in_place(&damage.folder, &damage.files)
                && let Ok(kernel) = cached()
            {
                return Ok(kernel);
            }
        }

        let work = empty_work_folder(&cache).map_err(cache_error)?;
        let folder = work.join("kernel");
        let unpack_tuned =
            |file| Self::write(&folder, "tuned", KernelImage::read(file)?, ModuleSet::BUILT_IN, source.stamp());
        let created = match source {
            // The file that it came from is not read again unasked, since a guest may have changed it since.
            Source::Custom => Err(KernelError::Custom(match (policy, miss) {
                (CachePolicy::Reuse, CacheMiss::Absent) if settings.has_docker() => {
                    "was cached without the modules that --docker needs, or has no erofs driver for --image"
                }
                (CachePolicy::Reuse, CacheMiss::Absent) if settings.image().is_some() => {
                    "has no erofs driver, which --image needs"
                }
                (CachePolicy::Reuse, _) => "is damaged",
                (CachePolicy::Refresh, _) => "cannot be fetched again",
            })),
            Source::Built(file, _) => unpack_tuned(file).map_err(|error| KernelError::Tuned(file.clone(), error)),
            Source::Shipped(file, _) => unpack_tuned(file).map_err(|error| KernelError::Shipped(file.clone(), error)),
            Source::Stock => Self::create_stock(settings, &folder, &work, progress),
        };
        let result = created.and_then(|kernel| kernel.move_to(source.folder(&cache)).map_err(cache_error));
        stored::remove_folder(&work).ok_or_trace("remove the kernel's work folder");
        result
    }

    /// Returns the file names of the modules that a VM with these settings needs, in load order, or `None` if the
    /// kernel lacks some of them.
    pub fn modules(&self, settings: &BaseSettings) -> Option<Vec<String>> {
        let for_image = if settings.image().is_some() { self.image_modules.as_deref()? } else { &[] };
        Some([&self.modules, for_image].concat())
    }

    /// Returns the file names of the modules that any VM may need to boot, in load order.
    pub fn all_boot_modules(&self) -> Vec<String> {
        [&self.modules, self.image_modules.as_deref().unwrap_or_default()].concat()
    }

    /// Opens the file to boot. The kvm machine always boots the ELF file. QEMU needs a PVH entry point for that, and
    /// otherwise gets the compressed file.
    pub fn open(&self, for_qemu: bool) -> io::Result<File> {
        if !for_qemu || self.has_pvh_entry {
            return File::open(self.folder.join(ELF_FILE));
        }
        File::open(self.folder.join(arch::KERNEL_FILE)).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::other(format!(
                "QEMU cannot boot an uncompressed kernel that lacks CONFIG_PVH; give 'vmtool setup --kernel' its {}",
                arch::KERNEL_FILE
            )),
            _ => error,
        })
    }

    /// Whether the folder has every module that a VM with these settings needs.
    fn has_module_files(&self, settings: &BaseSettings) -> bool {
        let Some(modules) = self.modules(settings) else { return false };
        modules.iter().chain(&self.balloon_modules).all(|name| self.folder.join(name).is_file())
            && (self.has_all_modules() || !settings.has_docker())
    }

    /// Creates a kernel's `folder` from the host's kernel, or else from the distribution's, which is downloaded to `work`.
    fn create_stock(
        settings: &BaseSettings,
        folder: &Path,
        work: &Path,
        progress: &dyn Fn(&str),
    ) -> Result<Self, KernelError> {
        let unpack_stock = |stock: StockKernel| {
            let modules = modules::needed(&stock.modules_folder)?;
            if settings.image().is_some() && modules.for_images.is_none() {
                return Err(io::Error::other("it has no erofs driver, which --image needs"));
            }
            Self::write(folder, &stock.release, KernelImage::read(&stock.vmlinuz)?, modules, None)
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

    /// Writes the kernel, its modules, its manifest and its checksums to `folder`.
    fn write(
        folder: &Path,
        name: &str,
        KernelImage { elf, compressed }: KernelImage,
        ModuleSet { required, for_images, for_balloon, source }: ModuleSet,
        unpacked_from: Option<FileStamp>,
    ) -> io::Result<Self> {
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
        on_demand::store_modules(source.as_deref(), folder)?;
        fs::write(folder.join(ELF_FILE), elf)?;
        if let Some(compressed) = compressed {
            fs::write(folder.join(arch::KERNEL_FILE), compressed)?;
        }
        fs::write(folder.join(MANIFEST_FILE), serde_json::to_vec(&kernel)?)?;
        integrity::record_checksums(folder)?;
        Ok(kernel)
    }

    /// Moves the kernel to `folder`, in place of the one that is there. The caller holds the cache's lock.
    fn move_to(self, folder: PathBuf) -> io::Result<Self> {
        stored::remove_folder(&folder).ok_or_trace("remove the old kernel");
        fs::rename(&self.folder, &folder)?;
        tracing::debug!(name = self.name, ?folder, "cached a kernel");
        Ok(Self { folder, ..self })
    }
}

fn cache_folder(settings: &BaseSettings) -> PathBuf {
    settings.user().cache().join("kernel")
}

/// Creates the folder in which a kernel is prepared. The caller holds the cache's lock.
fn empty_work_folder(cache: &Path) -> io::Result<PathBuf> {
    // The name is fixed, so that the next run removes whatever a killed run has left.
    let work = cache.join("partial");
    stored::remove_folder(&work).ok_or_trace("remove an unfinished kernel");
    fs::create_dir(&work).map(|()| work)
}
