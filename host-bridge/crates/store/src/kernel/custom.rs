//! Takes a kernel that the user names, and says what it lacks.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use vmtool_base::stored;
use vmtool_settings::BaseSettings;
use vmtool_trace::OrTrace;

use super::error::KernelError;
use super::modules::{ModuleSelector, ModuleSet};
use super::source::Source;
use super::unpack::KernelImage;
use super::{Kernel, cache_folder, empty_work_folder, inspect, stock, version};
use crate::CachePolicy;

/// A kernel that has been checked and unpacked into a cache of its own. No session uses it until it is installed.
pub struct KernelCandidate {
    kernel: Kernel,
    cache: PathBuf,
    work: PathBuf,
    _lock: File,
}

impl KernelCandidate {
    /// Copies the kernel in `file`, and its modules from the folder `modules`. Without that folder, they
    /// are taken from the host's `/lib/modules`, if it has that release.
    pub fn prepare(settings: &BaseSettings, file: &Path, modules: Option<&Path>) -> Result<Self, KernelError> {
        let (release, image, modules) =
            examine(file, modules).map_err(|error| KernelError::Unsuitable(file.to_owned(), error))?;
        let cache = cache_folder(settings);
        let unpack = || {
            let lock = stored::lock_folder(&cache)?;
            let work = empty_work_folder(&cache)?;
            let folder = Source::Custom.folder(&work.join("vmtool/kernel"));
            let kernel = Kernel::write(&folder, &release, image, modules, None)?;
            Ok(Self { kernel, cache: cache.clone(), work, _lock: lock })
        };
        unpack().map_err(|error| KernelError::Cache(cache.clone(), error))
    }

    /// Returns a temporary folder. A vmtool that has it as `XDG_CACHE_HOME` boots this kernel.
    pub fn cache_home(&self) -> &Path {
        &self.work
    }

    /// Returns what the user should know about a limit of this kernel.
    pub fn notice(&self) -> Option<&'static str> {
        self.kernel
            .image_modules
            .is_none()
            .then_some("this kernel lacks CONFIG_EROFS_FS, so it cannot run with --image")
    }

    /// Makes this the kernel of every later session.
    pub fn install(self) -> Result<Kernel, KernelError> {
        let folder = Source::Custom.folder(&self.cache);
        self.kernel.clone().move_to(folder).map_err(|error| KernelError::Cache(self.cache.clone(), error))
    }
}

impl Drop for KernelCandidate {
    fn drop(&mut self) {
        stored::remove_folder(&self.work).ok_or_trace("remove the kernel's work folder");
    }
}

impl Kernel {
    /// Goes back from a kernel that the user has chosen to the default one. If that cannot be had, the choice stays.
    pub fn restore_default(
        settings: &BaseSettings,
        policy: CachePolicy,
        progress: &dyn Fn(&str),
    ) -> Result<Self, KernelError> {
        let cache = cache_folder(settings);
        let kernel = Self::obtain_from(&Source::default_for(&cache), settings, policy, progress)?;
        let remove = |_lock| stored::remove_folder(&Source::Custom.folder(&cache));
        stored::lock_folder(&cache).and_then(remove).map_err(|error| KernelError::Cache(cache.clone(), error))?;
        Ok(kernel)
    }
}

/// Reads a kernel and its modules, and returns them with its release. The error says what the guest would miss.
fn examine(file: &Path, modules: Option<&Path>) -> io::Result<(String, KernelImage, ModuleSet)> {
    let image = KernelImage::read(file)?;
    let release = inspect::release(&image.elf).ok_or_else(|| io::Error::other("it is not a Linux kernel"))?.to_owned();
    version::check_version(&release)?;

    let folder = match modules {
        Some(given) => Some(folder_of_release(given, &release)),
        None => stock::find_modules(Path::new("/"), &release),
    };
    let mut selector = ModuleSelector::default();
    if let Some(folder) = &folder {
        let unreadable = |error| io::Error::other(format!("cannot read the modules in {}: {error}", folder.display()));
        selector.index(folder).map_err(unreadable)?;
    }
    selector.assume_built_in(inspect::built_in_drivers(&image.elf));

    let name_all =
        |options: Vec<&str>| options.iter().map(|option| format!("CONFIG_{option}")).collect::<Vec<_>>().join(", ");
    let features: Vec<_> = inspect::missing_core_features(&image.elf).collect();
    if !features.is_empty() {
        return Err(io::Error::other(format!(
            "Linux {release} lacks {}; build it with those options",
            name_all(features)
        )));
    }
    let drivers: Vec<_> = selector.missing_drivers().map(inspect::option_of).collect();
    if !drivers.is_empty() {
        let cure = match &folder {
            Some(folder) => format!("no module in {} provides them, so build them in or as modules", folder.display()),
            None => "if they are modules, name their folder with --modules".to_owned(),
        };
        return Err(io::Error::other(format!("Linux {release} lacks the drivers {}; {cure}", name_all(drivers))));
    }
    let modules = selector.select_all(folder.as_deref())?;
    modules.check_release(&release)?;
    Ok((release, image, modules))
}

/// Returns the folder of `release` if `given` is a root tree or a `/lib/modules`, and otherwise `given` itself.
fn folder_of_release(given: &Path, release: &str) -> PathBuf {
    let subfolder = Some(given.join(release)).filter(|folder| folder.is_dir());
    stock::find_modules(given, release).or(subfolder).unwrap_or_else(|| given.to_owned())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const RELEASE: &str = "6.6.1-made-up";

    /// Examines `kernel` with a folder that holds `modules`, each a path and the content. Returns the modules' names.
    fn examined(kernel: &[u8], modules: &[(&str, &str)]) -> Result<Vec<String>, String> {
        let folder = tempfile::tempdir().unwrap();
        let [file, tree] = ["vmlinux", "tree"].map(|name| folder.path().join(name));
        fs::write(&file, kernel).unwrap();
        for (path, content) in modules {
            fs::create_dir_all(tree.join(path).parent().unwrap()).unwrap();
            fs::write(tree.join(path), content).unwrap();
        }
        let (_, _, set) = examine(&file, (!modules.is_empty()).then_some(&tree)).map_err(|error| error.to_string())?;
        Ok(set.required.into_iter().map(|module| module.file_name).collect())
    }

    #[test]
    fn a_kernel_with_everything_built_in_needs_no_modules() {
        assert_eq!(examined(&inspect::kernel_without(RELEASE, &[]), &[]), Ok(Vec::new()));
    }

    #[test]
    fn every_missing_driver_is_named_with_the_cure() {
        assert_eq!(
            examined(&inspect::kernel_without(RELEASE, &["VIRTIO_FS", "VIRTIO_VSOCKETS", "EROFS_FS"]), &[])
                .unwrap_err(),
            "Linux 6.6.1-made-up lacks the drivers CONFIG_VIRTIO_FS, CONFIG_VIRTIO_VSOCKETS; if they are modules, name \
             their folder with --modules"
        );
    }

    #[test]
    fn a_missing_core_feature_is_named() {
        let error = examined(&inspect::kernel_without(RELEASE, &["ACPI"]), &[]).unwrap_err();
        assert!(error.contains("lacks CONFIG_ACPI;"), "{error}");
    }

    #[test]
    fn an_old_kernel_is_refused() {
        let error = examined(&inspect::kernel_without("5.14.0-427.el9", &[]), &[]).unwrap_err();
        assert_eq!(error, "Linux 5.14.0-427.el9 is older than 5.15");
    }

    #[test]
    fn the_modules_of_the_release_are_found_in_any_usual_layout() {
        let kernel = inspect::kernel_without(RELEASE, &["VIRTIO_FS"]);
        for place in ["", "kernel/fs/", "6.6.1-made-up/", "lib/modules/6.6.1-made-up/kernel/"] {
            let modules = [(&*format!("{place}virtiofs.ko"), "\0vermagic=6.6.1-made-up SMP\0")];
            assert_eq!(examined(&kernel, &modules), Ok(vec!["virtiofs.ko".to_owned()]), "{place}");
        }
    }

    #[test]
    fn the_modules_of_another_release_are_refused() {
        let kernel = inspect::kernel_without(RELEASE, &["VIRTIO_FS"]);
        assert_eq!(
            examined(&kernel, &[("virtiofs.ko", "\0vermagic=6.6.10 SMP\0")]).unwrap_err(),
            "it is Linux 6.6.1-made-up, but virtiofs.ko was built for 6.6.10"
        );
    }

    #[test]
    fn what_is_no_kernel_is_refused() {
        let program = crate::arch::elf_file_with(b"hello");
        assert_eq!(examined(&program, &[]).unwrap_err(), "it is not a Linux kernel");
        assert!(examined(b"text", &[]).unwrap_err().contains("bzImage"));
        assert_eq!(examine(Path::new("/dev/zero"), None).err().unwrap().to_string(), "it is not a regular file");
    }
}
