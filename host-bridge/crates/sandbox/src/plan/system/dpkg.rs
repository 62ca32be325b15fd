//! Reads from dpkg's database which files in `/etc`, and which folders there and in `/var`, the host's packages installed.
//!
//! That takes too long for every start, so the result is cached until the database changes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmtool_base::user::User;
use vmtool_base::{stored, untrusted};
use vmtool_settings::env::secret_in;
use vmtool_share_fs::{FolderRule, Original};
use vmtool_trace::OrTrace;

const DATABASE: &str = "var/lib/dpkg";
/// The checksums of the files that packages install through ucf, and not through dpkg.
const UCF_CHECKSUMS: &str = "var/lib/ucf/hashfile";
const CACHE_FILE: &str = "system/files.json";
/// The version of the cache's format. A cache of another version is made again.
const CACHE_VERSION: u32 = 1;
/// The paths of which the guest gets its own version.
const REPLACED: [&str; 5] = ["/etc/pam.d/", "/etc/sudoers", "/etc/apt/sources", "/etc/apt/mirrors/", "/etc/apt/auth"];
const MAX_SEARCHED_BYTES: u64 = 1 << 20;

/// What the host's packages installed outside `/usr`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Installed {
    version: u32,
    /// The inode number and the change time of the database's status file when it was read.
    stamp: (u64, i64, i64),
    pub originals: BTreeMap<PathBuf, Original>,
    pub folders: BTreeSet<PathBuf>,
}

impl Installed {
    /// Returns `None` if the host does not use dpkg.
    pub fn of_host(user: &User) -> Option<Self> {
        let root = Path::new("/");
        let status = root.join(DATABASE).join("status").metadata().ok()?;
        let stamp = (status.ino(), status.ctime(), status.ctime_nsec());
        let cache = user.cache().join(CACHE_FILE);
        if let Ok(Some(cached)) = stored::read_versioned::<Self>(&cache, CACHE_VERSION)
            && cached.stamp == stamp
        {
            return Some(cached);
        }
        let installed = Self { version: CACHE_VERSION, stamp, ..Self::read(root) };
        let text = serde_json::to_string(&installed).ok_or_trace("serialise the list of system files")?;
        stored::write_atomically(&cache, text).ok_or_trace("cache the list of system files");
        Some(installed)
    }

    /// Reads the database of the system at `root`, which is `/` except in tests.
    fn read(root: &Path) -> Self {
        let text_of = |path: &Path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        let on_host = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        let mut installed = Self::default();
        for line in text_of(&root.join(DATABASE).join("status")).lines().filter(|line| line.starts_with(" /etc/")) {
            let line = line.trim().trim_end_matches(" obsolete").trim_end_matches(" remove-on-upgrade");
            if let Some((path, md5)) = line.rsplit_once(' ') {
                installed.add_file(path, md5);
            }
        }
        for (md5, path) in text_of(&root.join(UCF_CHECKSUMS)).lines().filter_map(|line| line.split_once("  ")) {
            installed.add_file(path, md5);
        }
        let files =
            fs::read_dir(root.join(DATABASE).join("info")).into_iter().flatten().flatten().map(|entry| entry.path());
        for list in files.filter(|file| file.extension().is_some_and(|extension| extension == "list")) {
            let mut has_other_files = false;
            for path in text_of(&list)
                .lines()
                .filter(|line| ["/etc/", "/var/", "/run/"].iter().any(|top| line.starts_with(top)))
            {
                match on_host(path.as_ref()).symlink_metadata() {
                    Ok(stat) if stat.is_dir() => drop(installed.folders.insert(path.into())),
                    Ok(stat) if stat.is_symlink() => drop(installed.originals.insert(path.into(), Original::Symlink)),
                    _ => has_other_files |= !installed.originals.contains_key(Path::new(path)),
                }
            }
            // The few files in /etc that are not marked as settings have their checksums with the package's other files.
            let checksums = if has_other_files { text_of(&list.with_extension("md5sums")) } else { String::new() };
            for (md5, path) in checksums.lines().filter_map(|line| line.split_once("  ")) {
                installed.add_file(&format!("/{path}"), md5);
            }
        }
        // A package that is not the distribution's may install a credential.
        let is_harmless = |path: &Path| {
            let content = untrusted::read_start(&on_host(path), MAX_SEARCHED_BYTES);
            content.is_some_and(|content| !holds_secret(&String::from_utf8_lossy(&content)))
        };
        installed.originals.retain(|path, original| {
            !REPLACED.iter().any(|prefix| path.to_string_lossy().starts_with(prefix))
                && (*original == Original::Symlink || is_harmless(path))
        });
        installed
    }

    fn add_file(&mut self, path: &str, md5: &str) {
        if path.starts_with("/etc/") && md5.len() == 32 && md5.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            self.originals.insert(path.into(), Original::File(md5.to_owned()));
        }
    }
}

/// Whether a settings file holds a recognisable secret. Comments do not count, since they are full of examples.
fn holds_secret(text: &str) -> bool {
    text.lines().any(|line| !line.trim_start().starts_with(['#', ';']) && secret_in(line).is_some())
}

/// Returns the folders that dpkg and APT need in order to install a package. `lists` holds the globs of APT's lists.
pub fn databases(lists: Vec<String>) -> Vec<FolderRule> {
    let words = |text: &str| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>();
    let apt_parts = lists.iter().map(|glob| format!("lists/{glob}")).chain(words("extended_states")).collect();
    let dpkg_parts = words("status available arch diversions statoverride alternatives info triggers updates");
    let rules = [
        ("/var/lib/dpkg", dpkg_parts, words("info/*.{preinst,postinst,prerm,postrm,config}")),
        ("/var/lib/apt", apt_parts, Vec::new()),
        ("/var/lib/ucf", words("hashfile registry"), Vec::new()),
    ];
    let rules =
        rules.into_iter().map(|(folder, parts, screened)| FolderRule { folder: folder.into(), parts, screened });
    rules.filter(|rule| rule.folder.canonicalize().is_ok_and(|real| real == rule.folder)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MD5: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn files_count_if_a_package_has_their_checksum_and_they_hold_no_secret() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let status = ["a/my settings", "a/vendor", "pam.d/su"].map(|name| format!(" /etc/{name} {MD5}\n")).concat();
        for (name, content) in [
            ("var/lib/dpkg/status", format!("Package: a\nConffiles:\n{status} /etc/a/new newconffile\n")),
            ("var/lib/dpkg/info/a.list", "/etc/a\n/etc/a/link\n/etc/a/plain\n/var/log/a\n/usr/bin\n".to_owned()),
            ("var/lib/dpkg/info/a.md5sums", format!("{MD5}  etc/a/plain\n{MD5}  usr/bin/a\n")),
            ("var/lib/ucf/hashfile", format!("{MD5}  /etc/a/managed\n")),
            ("etc/a/my settings", "# password=example\n".to_owned()),
            ("etc/a/vendor", "url = https://ada:made-up@a.test/\n".to_owned()),
        ]
        .into_iter()
        .chain(
            ["etc/a/plain", "etc/a/managed", "etc/a/new", "etc/a/local", "etc/pam.d/su", "var/log/a/log"]
                .map(|name| (name, String::new())),
        ) {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), content).unwrap();
        }
        std::os::unix::fs::symlink("plain", root.join("etc/a/link")).unwrap();

        let installed = Installed::read(&root);
        let names: Vec<_> = installed.originals.keys().map(|path| path.to_str().unwrap()).collect();
        assert_eq!(names, ["/etc/a/link", "/etc/a/managed", "/etc/a/my settings", "/etc/a/plain"]);
        assert_eq!(installed.folders, ["/etc/a", "/var/log/a"].map(PathBuf::from).into());
    }
}
