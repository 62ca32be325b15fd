//! Where a stock kernel comes from: the host itself, or its distribution's packages, unpacked and not installed.

use std::path::{Path, PathBuf};
use std::{fs, io};

use vmtool_base::helper;
use vmtool_settings::BaseSettings;

/// The first version that can kill a cgroup and has all that our file server relies on.
const OLDEST: [u32; 2] = [5, 15];

pub struct Source {
    pub release: String,
    pub image: PathBuf,
    pub modules: PathBuf,
}

/// The kernel called `release` in the file tree at `root`.
fn in_tree(root: &Path, release: &str) -> io::Result<Source> {
    if numbers(release)[..] < OLDEST[..] {
        return Err(io::Error::other(format!("Linux {release} is older than {}.{}", OLDEST[0], OLDEST[1])));
    }
    let modules = ["lib/modules", "usr/lib/modules"]
        .map(|folder| root.join(folder).join(release))
        .into_iter()
        .find(|folder| folder.is_dir());
    let modules = modules.ok_or_else(|| io::Error::other(format!("Linux {release} has no folder of modules")))?;
    let image = [modules.join("vmlinuz"), root.join(format!("boot/vmlinuz-{release}"))]
        .into_iter()
        .find(|image| fs::File::open(image).is_ok());
    let image = image.ok_or_else(|| io::Error::other(format!("Linux {release} has no image that you may read")))?;
    Ok(Source { release: release.to_owned(), image, modules })
}

pub fn of_host() -> io::Result<Source> {
    in_tree(Path::new("/"), &rustix::system::uname().release().to_string_lossy())
}

/// Fetches the distribution's kernel into the empty folder `work`. It takes no root.
pub fn of_distribution(settings: &BaseSettings, work: &Path, progress: &dyn Fn(&str)) -> io::Result<Source> {
    let program =
        |name| settings.find_program(name).ok_or_else(|| io::Error::other(format!("this host has no {name}")));
    let (apt_get, apt_cache, dpkg_deb) = (program("apt-get")?, program("apt-cache")?, program("dpkg-deb")?);
    let download = |options: &[String]| {
        let apt = |program: &Path, arguments: &[&str]| {
            helper::output_of(helper::tool(program).args(options).args(arguments).current_dir(work))
        };
        if !options.is_empty() {
            apt(&apt_get, &["update"])?;
        }
        let known = String::from_utf8_lossy(&apt(&apt_cache, &["pkgnames", "linux-"])?).into_owned();
        let (release, packages) =
            choose(&known).ok_or_else(|| io::Error::other("apt knows no kernel for virtual machines"))?;
        progress(&format!("fetching a kernel for the VM, just this once: {}", packages.join(" and ")));
        packages.iter().try_for_each(|package| apt(&apt_get, &["download", package]).map(drop))?;
        io::Result::Ok(release)
    };
    let release = download(&[]).or_else(|_| {
        // The system's lists are missing or out of date, and only root could mend those.
        progress("fetching the package lists");
        fs::create_dir_all(work.join("lists/partial"))?;
        let lists = format!("-oDir::State::Lists={}", work.join("lists").display());
        download(&[lists, format!("-oDir::Cache={}", work.display()), "-oDebug::NoLocking=true".to_owned()])
    })?;

    progress(&format!("unpacking Linux {release}"));
    for entry in fs::read_dir(work)? {
        let package = entry?.path();
        if package.extension().is_some_and(|extension| extension == "deb") {
            helper::output_of(helper::tool(&dpkg_deb).arg("--extract").arg(package).arg(work.join("tree")))?;
        }
    }
    in_tree(&work.join("tree"), &release)
}

/// The newest release for virtual machines among `known` package names, and the packages that hold it.
fn choose(known: &str) -> Option<(String, Vec<String>)> {
    let is_ours = |release: &&str| {
        release.starts_with(|first: char| first.is_ascii_digit())
            // Debian's meta packages, such as 6.12-cloud-amd64, have a shorter version and no kernel.
            && release.split('-').next().is_some_and(|version| version.split('.').count() >= 3)
            && (release.ends_with("-cloud-amd64") || release.ends_with("-generic"))
    };
    let release = known
        .lines()
        .filter_map(|name| name.strip_prefix("linux-image-"))
        .filter(is_ours)
        .max_by_key(|release| numbers(release))?;
    let parts = ["image", "binary", "modules"].map(|part| format!("linux-{part}-{release}"));
    Some((release.to_owned(), parts.into_iter().filter(|part| known.lines().any(|name| name == part)).collect()))
}

fn numbers(release: &str) -> Vec<u32> {
    release.split(|character: char| !character.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_newest_real_kernel_of_debian_or_ubuntu() {
        let debian = "linux-image-6.1.0-59-cloud-amd64\nlinux-image-6.13-cloud-amd64\nlinux-image-6.12.99+deb12-cloud-amd64\n\
            linux-image-6.12.122+deb12-cloud-amd64\nlinux-image-6.12.123+deb12-rt-amd64\nlinux-image-cloud-amd64\n";
        assert_eq!(choose(debian).unwrap().1, ["linux-image-6.12.122+deb12-cloud-amd64"]);
        let ubuntu = "linux-image-6.8.0-9-generic\nlinux-image-6.8.0-31-generic\nlinux-modules-6.8.0-31-generic\nlinux-image-generic\n";
        assert_eq!(choose(ubuntu).unwrap().1, ["linux-image-6.8.0-31-generic", "linux-modules-6.8.0-31-generic"]);
        assert_eq!(choose("linux-libc-dev\n"), None);
    }
}
