//! Keeps all of a kernel's modules in its cache folder, and finds those that a running guest asks for.
//!
//! The names come from the guest. They are only compared with the names of files and with aliases, and never become a path.

use std::path::{Path, PathBuf};
use std::{fs, io};

use vmtool_base::names::wildcard_matches;
use vmtool_base::stored;
use vmtool_trace::OrTrace;

use super::modules::{self, Module, ModuleSelector};
use super::{Kernel, unpack};

/// The subfolder that has the modules, compressed as they came.
const FOLDER: &str = "modules";
const BUILT_IN_FILE: &str = "modules.builtin";
/// The list of aliases, in the format that `depmod` writes. A package that is not installed has none.
const ALIAS_FILE: &str = "modules.alias";
/// The kernel's own limit on the name that it asks for is lower.
const MAX_NAME_LENGTH: usize = 256;

/// Why a guest gets no module.
#[derive(Debug, thiserror::Error)]
pub enum ModuleError {
    #[error("this kernel has no such module")]
    NotFound,
    #[error(
        "the cached kernel has only the modules for its boot. The user can get the others with 'vmtool setup --force', \
        or with 'vmtool setup --kernel FILE' for a kernel of their own"
    )]
    NotCached,
    #[error("the cached kernel has been replaced since this VM started. A new session has the new one")]
    KernelReplaced,
    #[error("cannot read the cached modules. The user can run 'vmtool setup --force'")]
    Unreadable(#[from] io::Error),
}

/// Copies every module below `source` into a kernel's `folder`. A kernel without a `source` has none.
pub fn store_modules(source: Option<&Path>, folder: &Path) -> io::Result<()> {
    let destination = folder.join(FOLDER);
    fs::create_dir_all(&destination)?;
    let Some(source) = source else { return Ok(()) };
    let mut selector = ModuleSelector::default();
    // Modules from elsewhere, such as graphics drivers that DKMS has built, are beside this folder.
    selector.index(&Some(source.join("kernel")).filter(|own| own.is_dir()).unwrap_or(source.to_owned()))?;
    let lists = [BUILT_IN_FILE, ALIAS_FILE].map(|name| source.join(name));
    for file in selector.files().map(|(_, file)| file).chain(lists.iter().filter(|list| list.is_file())) {
        fs::copy(file, destination.join(file.file_name().unwrap_or_default()))?;
    }
    Ok(())
}

impl Kernel {
    /// Whether a guest can load every module. An earlier release cached only those for the boot.
    pub(super) fn has_all_modules(&self) -> bool {
        self.modules.is_empty() || self.modules_folder().is_dir()
    }

    fn modules_folder(&self) -> PathBuf {
        self.folder.join(FOLDER)
    }

    /// Returns the modules that `modprobe NAME` would load, in order, in a guest of `release` that has `loaded` already.
    pub fn find_modules(&self, name: &str, release: &str, loaded: &[String]) -> Result<Vec<Module>, ModuleError> {
        if !self.has_all_modules() {
            return Err(ModuleError::NotCached);
        }
        if name.len() > MAX_NAME_LENGTH || !self.modules_folder().is_dir() {
            return Err(ModuleError::NotFound);
        }
        if self.unpacked_from.is_none() && self.name != release {
            return Err(ModuleError::KernelReplaced);
        }
        select(&self.modules_folder(), name, loaded)
    }
}

fn select(folder: &Path, name: &str, loaded: &[String]) -> Result<Vec<Module>, ModuleError> {
    let built_in = fs::read_to_string(folder.join(BUILT_IN_FILE)).unwrap_or_default();
    let mut selector = ModuleSelector::with_built_in(&built_in, loaded);
    selector.index(folder)?;
    let wanted = resolve(folder, &selector, name)?;
    if wanted.is_empty() {
        return Err(ModuleError::NotFound);
    }
    for module in wanted {
        selector.select(&module)?;
    }
    Ok(selector.into_selected())
}

/// Returns the modules that a name or an alias stands for.
fn resolve(folder: &Path, selector: &ModuleSelector, name: &str) -> io::Result<Vec<String>> {
    let name = name.replace('-', "_");
    if selector.knows(&name) {
        return Ok(vec![name]);
    }
    let aliases = match fs::read_to_string(folder.join(ALIAS_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => make_alias_file(folder, selector)?,
        read => read?,
    };
    let module_if_matching = |line: &str| {
        let (pattern, module) = line.strip_prefix("alias ")?.rsplit_once(' ')?;
        (wildcard_matches(&pattern.replace('-', "_"), &name) && selector.knows(module)).then(|| module.to_owned())
    };
    Ok(aliases.lines().filter_map(module_if_matching).collect())
}

/// Reads the aliases from the modules themselves, which takes a few seconds, and keeps them for the next time.
fn make_alias_file(folder: &Path, selector: &ModuleSelector) -> io::Result<String> {
    // The kernel often asks for several modules at once, and one of the requests does the work for all.
    let _lock = stored::lock_folder(folder).ok_or_trace("lock the modules' folder");
    if let Ok(aliases) = fs::read_to_string(folder.join(ALIAS_FILE)) {
        return Ok(aliases);
    }
    let mut aliases = String::new();
    for (name, file) in selector.files() {
        let content = unpack::decompress(&fs::read(file)?)?;
        aliases.extend(modules::module_info_values(&content, "alias=").map(|alias| format!("alias {alias} {name}\n")));
    }
    stored::write_atomically(&folder.join(ALIAS_FILE), &aliases).ok_or_trace("keep the modules' aliases");
    Ok(aliases)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(name: &str, loaded: &[&str]) -> Result<Vec<String>, String> {
        let [source, cache] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::create_dir_all(source.path().join("kernel/net")).unwrap();
        for (path, content) in [
            ("modules.builtin", "kernel/net/llc.ko\n"),
            ("kernel/net/bridge.ko", "\0alias=rtnl-link-bridge\0alias=net-pf-7-*\0depends=stp,llc\0"),
            ("kernel/net/stp.ko", "\0depends=llc\0"),
            ("kernel/br-filter.ko", "\0depends=bridge\0"),
        ] {
            fs::write(source.path().join(path), content).unwrap();
        }
        store_modules(Some(source.path()), cache.path()).unwrap();
        let loaded: Vec<_> = loaded.iter().map(|name| (*name).to_owned()).collect();
        let modules = select(&cache.path().join(FOLDER), name, &loaded).map_err(|error| error.to_string())?;
        Ok(modules.into_iter().map(|module| module.file_name).collect())
    }

    #[test]
    fn a_module_is_found_by_its_name_or_an_alias_and_follows_what_it_needs() {
        for name in ["bridge", "rtnl-link-bridge", "net-pf-7-proto-1"] {
            assert_eq!(selected(name, &[]).unwrap(), ["stp.ko", "bridge.ko"], "{name}");
        }
    }

    #[test]
    fn what_is_loaded_or_built_in_is_not_sent() {
        assert_eq!(selected("br-filter", &["bridge"]).unwrap(), ["br_filter.ko"]);
        assert_eq!(selected("llc", &[]).unwrap(), [""; 0]);
    }

    #[test]
    fn a_path_names_no_module() {
        for name in ["../modules/bridge", "bridge.ko", "modules.builtin", "", "*"] {
            assert_eq!(selected(name, &[]).unwrap_err(), "this kernel has no such module", "{name}");
        }
    }
}
