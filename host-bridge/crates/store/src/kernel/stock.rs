//! Finds a stock kernel: the host's own, or one from its distribution's packages, which are unpacked but not installed.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{fs, io};

use vmtool_base::helper;
use vmtool_settings::BaseSettings;

use super::version::{check_version, version_numbers};

const MODULE_FOLDERS: [&str; 2] = ["lib/modules", "usr/lib/modules"];

/// The files of a stock kernel.
pub struct StockKernel {
    /// The release, as `uname -r` prints it.
    pub release: String,
    pub vmlinuz: PathBuf,
    pub modules_folder: PathBuf,
}

/// Finds the modules of the kernel `release` in the file tree at `root`.
pub fn find_modules(root: &Path, release: &str) -> Option<PathBuf> {
    MODULE_FOLDERS.map(|folder| root.join(folder).join(release)).into_iter().find(|folder| folder.is_dir())
}

/// Finds the kernel `release` in the file tree at `root`.
fn find_in_tree(root: &Path, release: &str) -> io::Result<StockKernel> {
    check_version(release)?;
    let modules_folder = find_modules(root, release)
        .ok_or_else(|| io::Error::other(format!("Linux {release} has no folder in /lib/modules")))?;
    let vmlinuz = [modules_folder.join("vmlinuz"), root.join(format!("boot/vmlinuz-{release}"))]
        .into_iter()
        .find(|image| fs::File::open(image).is_ok())
        .ok_or_else(|| io::Error::other(format!("Linux {release} has no vmlinuz file that you can read")))?;
    Ok(StockKernel { release: release.to_owned(), vmlinuz, modules_folder })
}

/// Finds the kernels that are installed in the tree at `root`: the `running` one, and then the others, newest first.
///
/// After an upgrade, some distributions keep only the new one.
pub fn installed(root: &Path, running: &str) -> Vec<io::Result<StockKernel>> {
    let folders =
        MODULE_FOLDERS.into_iter().flat_map(|folder| root.join(folder).read_dir().into_iter().flatten().flatten());
    let mut others: Vec<_> = folders.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    others.retain(|release| release != running);
    others.sort_by_key(|release| (Reverse(version_numbers(release)), release.clone()));
    others.dedup();
    [running].into_iter().chain(others.iter().map(String::as_str)).map(|release| find_in_tree(root, release)).collect()
}

/// Downloads the distribution's kernel with apt, and unpacks it in the empty folder `work`. This does not need root.
pub fn from_distribution(settings: &BaseSettings, work: &Path, progress: &dyn Fn(&str)) -> io::Result<StockKernel> {
    let program =
        |name| settings.find_program(name).ok_or_else(|| io::Error::other(format!("this host has no {name}")));
    let mut apt = Apt { apt_get: program("apt-get")?, apt_cache: program("apt-cache")?, work, options: Vec::new() };
    let dpkg_deb = program("dpkg-deb")?;
    let needs_erofs = settings.image().is_some();
    let release = match apt.download_kernel(needs_erofs, progress) {
        Ok(release) => release,
        Err(_) => {
            // The system's package lists are missing or out of date, and only root could update them.
            progress("fetching the package lists");
            apt.fetch_private_lists()?;
            apt.download_kernel(needs_erofs, progress)?
        }
    };

    progress(&format!("unpacking Linux {release}"));
    let tree = work.join("tree");
    for entry in fs::read_dir(work)? {
        let package = entry?.path();
        if package.extension().is_some_and(|extension| extension == "deb") {
            helper::checked_output(helper::command(&dpkg_deb).arg("--extract").arg(package).arg(&tree))?;
        }
    }
    find_in_tree(&tree, &release)
}

/// Runs apt's programs as an ordinary user, in the folder `work`.
struct Apt<'w> {
    apt_get: PathBuf,
    apt_cache: PathBuf,
    work: &'w Path,
    /// The options that every command gets.
    options: Vec<String>,
}

impl Apt<'_> {
    fn run(&self, program: &Path, arguments: &[&str]) -> io::Result<Vec<u8>> {
        helper::checked_output(helper::command(program).args(&self.options).args(arguments).current_dir(self.work))
    }

    /// Downloads the package lists into `work`, and uses them instead of the system's from here on.
    fn fetch_private_lists(&mut self) -> io::Result<()> {
        fs::create_dir_all(self.work.join("lists/partial"))?;
        self.options = vec![
            format!("-oDir::State::Lists={}", self.work.join("lists").display()),
            format!("-oDir::Cache={}", self.work.display()),
            "-oDebug::NoLocking=true".to_owned(),
        ];
        self.run(&self.apt_get, &["update"])?;
        Ok(())
    }

    /// Downloads the packages of the newest kernel for virtual machines, and returns its release.
    fn download_kernel(&self, needs_erofs: bool, progress: &dyn Fn(&str)) -> io::Result<String> {
        let known = self.run(&self.apt_cache, &["pkgnames", "linux-"])?;
        let KernelPackages { release, packages } = choose_packages(&String::from_utf8_lossy(&known), needs_erofs)
            .ok_or_else(|| io::Error::other("apt knows no kernel for virtual machines"))?;
        progress(&format!("fetching a kernel for the VM, just this once: {}", packages.join(" and ")));
        for package in &packages {
            self.run(&self.apt_get, &["download", package])?;
        }
        Ok(release)
    }
}

/// A kernel release, and the names of the packages that hold it.
#[derive(Debug, PartialEq)]
struct KernelPackages {
    release: String,
    packages: Vec<String>,
}

/// Chooses the newest kernel for virtual machines among the `known` package names, which are one to a line.
///
/// Ubuntu may keep EROFS among its extra modules. That package is large, so it is fetched only if `needs_erofs`.
fn choose_packages(known: &str, needs_erofs: bool) -> Option<KernelPackages> {
    let is_vm_kernel = |release: &&str| {
        release.starts_with(|first: char| first.is_ascii_digit())
            // Debian's meta packages, such as 6.12-cloud-amd64, have a shorter version and no kernel.
            && release.split('-').next().is_some_and(|version| version.split('.').count() >= 3)
            && crate::arch::VM_KERNEL_SUFFIXES.iter().any(|suffix| release.ends_with(suffix))
    };
    let release = known
        .lines()
        .filter_map(|name| name.strip_prefix("linux-image-"))
        .filter(is_vm_kernel)
        .max_by_key(|release| version_numbers(release))?;
    let parts = ["image", "binary", "modules"].into_iter().chain(needs_erofs.then_some("modules-extra"));
    let packages = parts
        .map(|part| format!("linux-{part}-{release}"))
        .filter(|part| known.lines().any(|name| name == part))
        .collect();
    Some(KernelPackages { release: release.to_owned(), packages })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debians_newest_cloud_kernel_is_chosen_and_no_meta_package() {
        let debian = "linux-image-6.1.0-59-cloud-amd64\nlinux-image-6.13-cloud-amd64\nlinux-image-6.12.99+deb12-cloud-amd64\n\
            linux-image-6.12.122+deb12-cloud-amd64\nlinux-image-6.12.123+deb12-rt-amd64\nlinux-image-cloud-amd64\n";
        assert_eq!(choose_packages(debian, true).unwrap().packages, ["linux-image-6.12.122+deb12-cloud-amd64"]);
    }

    #[test]
    fn ubuntus_newest_kernel_is_chosen_with_its_modules() {
        let ubuntu = "linux-image-6.8.0-9-generic\nlinux-image-6.8.0-31-generic\nlinux-modules-6.8.0-31-generic\nlinux-image-generic\n";
        assert_eq!(
            choose_packages(ubuntu, false).unwrap().packages,
            ["linux-image-6.8.0-31-generic", "linux-modules-6.8.0-31-generic"]
        );
    }

    #[test]
    fn nothing_is_chosen_if_there_is_no_kernel() {
        assert_eq!(choose_packages("linux-libc-dev\n", false), None);
    }

    #[test]
    fn ubuntus_extra_modules_are_fetched_only_for_an_image() {
        let ubuntu = "linux-image-6.8.0-31-generic\nlinux-modules-extra-6.8.0-31-generic\n";
        assert_eq!(
            [false, true].map(|needs_erofs| choose_packages(ubuntu, needs_erofs).unwrap().packages.len()),
            [1, 2]
        );
    }

    #[test]
    fn other_installed_kernels_follow_the_running_one_newest_first() {
        let root = tempfile::tempdir().unwrap();
        for release in ["6.9.1-arch1", "6.10.2-arch1", "5.14.0-el9"] {
            let folder = root.path().join("usr/lib/modules").join(release);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("vmlinuz"), "").unwrap();
        }
        std::os::unix::fs::symlink("usr/lib", root.path().join("lib")).unwrap();
        let found = |running| -> Vec<_> {
            installed(root.path(), running).into_iter().flatten().map(|kernel| kernel.release).collect()
        };
        assert_eq!(found("6.8.0-removed"), ["6.10.2-arch1", "6.9.1-arch1"]);
        assert_eq!(found("6.9.1-arch1"), ["6.9.1-arch1", "6.10.2-arch1"]);
    }
}
