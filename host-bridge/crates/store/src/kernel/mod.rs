//! The guest's kernel, kept unpacked in the cache: the tuned one if it has been built, else a stock one.

mod image;
mod integrity;
mod modules;
mod stock;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::stored;
use vmtool_settings::BaseSettings;

use modules::{Module, Modules};

/// A cached kernel of another format is made again.
const FORMAT: u32 = 2;
const MANIFEST: &str = "kernel.json";
const ELF: &str = "vmlinux";
const PACKED: &str = "bzImage";
/// Where `kernel-config/build` puts its result.
const TUNED_IMAGE: &str = "tuned.bzImage";

#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("cannot keep a kernel in {}; make that folder writable, or set XDG_CACHE_HOME", .0.display())]
    Cache(PathBuf, #[source] io::Error),
    #[error("cannot use the tuned kernel {}; build it again with kernel-config/build, or remove it", .0.display())]
    Tuned(PathBuf, #[source] io::Error),
    #[error(
        "found no kernel for the guest. The host's own will not do: {host}. The distribution's could not be had: {distribution}. \
        Mend that and run 'vmtool setup', or build one with kernel-config/build"
    )]
    NoStock { host: io::Error, distribution: io::Error },
}

/// Why there is no cached kernel to boot.
pub enum CacheMiss {
    /// None has been made yet, or not the one that is wanted now.
    Absent,
    Damaged(Damage),
}

#[derive(Debug, thiserror::Error)]
#[error("the cached kernel in {} is damaged ({})", folder.display(), vmtool_base::text::one_line(&files.join(", ")))]
pub struct Damage {
    folder: PathBuf,
    files: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Kernel {
    format: u32,
    /// The stock kernel's release, or `tuned`.
    pub name: String,
    /// For the tuned kernel, the size and time of the image that it was unpacked from.
    unpacked_from: Option<(u64, i64, i64)>,
    has_pvh_entry: bool,
    /// File names in `folder`, in the order of loading.
    modules: Vec<String>,
    /// Those that an image takes besides. `None` if it cannot mount one, or was cached without a thought of that.
    #[serde(default)]
    image_modules: Option<Vec<String>>,
    /// Loaded after the boot.
    #[serde(default)]
    pub balloon_modules: Vec<String>,
    #[serde(skip)]
    pub folder: PathBuf,
}

impl Kernel {
    /// The kernel that a VM would boot, if it is ready. All its files are read and verified.
    pub fn cached(settings: &BaseSettings) -> Result<Self, CacheMiss> {
        let cache = cache_of(settings);
        let tuned = signature(&cache.join(TUNED_IMAGE));
        let folder = cache.join(if tuned.is_some() { "tuned" } else { "stock" });
        let manifest = fs::read(folder.join(MANIFEST)).map_err(|_| CacheMiss::Absent)?;
        let files = integrity::damaged_files(&folder);
        if !files.is_empty() {
            return Err(CacheMiss::Damaged(Damage { folder, files }));
        }
        let is_wanted = |kernel: &Self| {
            let is_present = |name: &String| folder.join(name).is_file();
            let has_modules = |modules: Vec<String>| modules.iter().chain(&kernel.balloon_modules).all(is_present);
            kernel.format == FORMAT
                && kernel.unpacked_from == tuned
                && kernel.modules(settings).is_some_and(has_modules)
        };
        let kernel = serde_json::from_slice(&manifest).ok().filter(is_wanted).ok_or(CacheMiss::Absent)?;
        Ok(Self { folder, ..kernel })
    }

    /// The file names of the modules that a VM needs, in the order of loading. `None` if it lacks some.
    pub fn modules(&self, settings: &BaseSettings) -> Option<Vec<String>> {
        let more = if settings.image().is_some() { self.image_modules.as_deref()? } else { &[] };
        Some([&self.modules, more].concat())
    }

    /// The cached kernel; made first if there is none, if it is damaged, or if `afresh`.
    pub fn obtain(settings: &BaseSettings, afresh: bool, progress: &dyn Fn(&str)) -> Result<Self, KernelError> {
        let cached = || if afresh { Err(CacheMiss::Absent) } else { Self::cached(settings) };
        if let Ok(kernel) = cached() {
            return Ok(kernel);
        }
        let cache = cache_of(settings);
        let in_cache = |error| KernelError::Cache(cache.clone(), error);
        let _lock = stored::lock_folder(&cache).map_err(in_cache)?;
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

        // One fixed name, so that what a killed run left is cleared by the next.
        let work = cache.join("partial");
        fs::remove_dir_all(&work).ok();
        fs::create_dir(&work).map_err(in_cache)?;
        let made = Self::make(settings, &cache, &work, progress).and_then(|kernel| {
            let folder = cache.join(if kernel.unpacked_from.is_some() { "tuned" } else { "stock" });
            fs::remove_dir_all(&folder).ok();
            fs::rename(&kernel.folder, &folder).map_err(in_cache)?;
            Ok(Self { folder, ..kernel })
        });
        fs::remove_dir_all(&work).ok();
        made
    }

    fn make(settings: &BaseSettings, cache: &Path, work: &Path, progress: &dyn Fn(&str)) -> Result<Self, KernelError> {
        let folder = work.join("kernel");
        let tuned = cache.join(TUNED_IMAGE);
        if let Some(signature) = signature(&tuned) {
            let unpacked = Self::unpack(&folder, "tuned", &tuned, Modules::NONE, Some(signature));
            return unpacked.map_err(|error| KernelError::Tuned(tuned, error));
        }
        let unpack = |source: stock::Source| {
            let modules = modules::needed(&source.modules)?;
            if settings.image().is_some() && modules.for_images.is_none() {
                return Err(io::Error::other("it has no erofs driver, which --image needs"));
            }
            Self::unpack(&folder, &source.release, &source.image, modules, None)
        };
        stock::of_host().and_then(unpack).or_else(|host| {
            let fetched = stock::of_distribution(settings, work, progress).and_then(unpack);
            fetched.map_err(|distribution| KernelError::NoStock { host, distribution })
        })
    }

    fn unpack(
        folder: &Path,
        name: &str,
        image: &Path,
        Modules { always, for_images, for_balloon }: Modules,
        unpacked_from: Option<(u64, i64, i64)>,
    ) -> io::Result<Self> {
        let packed = fs::read(image)?;
        let elf = image::elf_of(&packed)?;
        let names = |modules: &Vec<Module>| modules.iter().map(|(name, _)| name.clone()).collect();
        let kernel = Self {
            format: FORMAT,
            name: name.to_owned(),
            unpacked_from,
            has_pvh_entry: image::has_pvh_entry(&elf),
            modules: names(&always),
            image_modules: for_images.as_ref().map(names),
            balloon_modules: names(&for_balloon),
            folder: folder.to_owned(),
        };
        let own_files = [(ELF, elf), (PACKED, packed), (MANIFEST, serde_json::to_vec(&kernel)?)];
        fs::create_dir_all(folder)?;
        let modules = always.into_iter().chain(for_images.into_iter().flatten()).chain(for_balloon);
        for (name, content) in modules.chain(own_files.map(|(name, content)| (name.to_owned(), content))) {
            fs::write(folder.join(name), content)?;
        }
        integrity::record(folder)?;
        Ok(kernel)
    }

    /// The file to boot. Our own machine always takes the ELF; QEMU does only if it has a PVH entry point.
    pub fn open(&self, for_qemu: bool) -> io::Result<File> {
        File::open(self.folder.join(if for_qemu && !self.has_pvh_entry { PACKED } else { ELF }))
    }
}

fn cache_of(settings: &BaseSettings) -> PathBuf {
    settings.user().cache().join("kernel")
}

fn signature(file: &Path) -> Option<(u64, i64, i64)> {
    fs::metadata(file).ok().map(|stat| (stat.len(), stat.mtime(), stat.mtime_nsec()))
}
