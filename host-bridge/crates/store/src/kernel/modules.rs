//! Selects the modules that a kernel needs in the guest, and orders them so that each comes after its
//! dependencies.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use vmtool_base::text;
use vmtool_trace::OrTrace;

use super::unpack;

/// The modules that every guest needs. The virtio-mmio bus comes last, so that the drivers of its devices are loaded
/// already.
const REQUIRED_MODULES: [&str; 7] =
    ["ext4", "overlay", "virtiofs", "virtio_blk", "virtio_net", "vmw_vsock_virtio_transport", "virtio_mmio"];
/// The modules that are loaded if they exist. ext4 requests crc32c at run time instead of depending on it, and some
/// kernels have no such module.
const OPTIONAL_MODULES: [&str; 2] = ["crc32c_generic", "virtio_rng"];

/// A kernel module, decompressed.
#[derive(Debug)]
pub struct Module {
    pub file_name: String,
    pub content: Vec<u8>,
}

/// The modules of one kernel, each list in load order.
#[derive(Debug)]
pub struct ModuleSet {
    /// The modules that every VM needs.
    pub required: Vec<Module>,
    /// The further modules that a VM with an image needs, or `None` if the kernel has no EROFS driver.
    pub for_images: Option<Vec<Module>>,
    /// The further modules for the balloon device. It is empty if the kernel has no such driver.
    pub for_balloon: Vec<Module>,
    /// The folder that has all of the kernel's modules, if it has any.
    pub source: Option<PathBuf>,
}

impl ModuleSet {
    /// The set for a kernel that has every driver built in.
    pub const BUILT_IN: Self =
        Self { required: Vec::new(), for_images: Some(Vec::new()), for_balloon: Vec::new(), source: None };

    /// Fails if one of the modules was built for another kernel than `release`, which would refuse to load it.
    pub fn check_release(&self, release: &str) -> io::Result<()> {
        for Module { file_name, content } in
            self.required.iter().chain(self.for_images.iter().flatten()).chain(&self.for_balloon)
        {
            let magic = module_info(content, "vermagic=");
            if let Some(other) = magic.split_whitespace().next().filter(|other| *other != release) {
                return Err(io::Error::other(format!(
                    "it is Linux {release}, but {file_name} was built for {}",
                    text::excerpt(other)
                )));
            }
        }
        Ok(())
    }
}

/// Reads the modules that the guest needs from `folder`, which is a `/lib/modules/<release>`.
pub fn needed(folder: &Path) -> io::Result<ModuleSet> {
    let built_in = fs::read_to_string(folder.join("modules.builtin"))?;
    let mut selector = ModuleSelector::with_built_in(&built_in, &[]);
    selector.index(&folder.join("kernel"))?;
    selector.select_all(Some(folder))
}

/// Resolves the dependencies of modules, as `modprobe` does.
#[derive(Default)]
pub struct ModuleSelector {
    /// The names of the modules that are built in or have been selected.
    satisfied: HashSet<String>,
    /// The file of each available module, by its name.
    files: HashMap<String, PathBuf>,
    /// The selected modules, in load order.
    selected: Vec<Module>,
}

impl ModuleSelector {
    /// Starts with the drivers in `built_in`, which is the text of `modules.builtin`, and the `loaded` modules.
    pub fn with_built_in(built_in: &str, loaded: &[String]) -> Self {
        let built_in = built_in.lines().filter_map(|line| module_name(Path::new(line)));
        Self { satisfied: built_in.chain(loaded.iter().cloned()).collect(), ..Self::default() }
    }

    /// Returns the name and the file of each module that has been found.
    pub fn files(&self) -> impl Iterator<Item = (&String, &PathBuf)> {
        self.files.iter()
    }

    /// Whether `name` is that of a module or of a built-in driver.
    pub fn knows(&self, name: &str) -> bool {
        self.satisfied.contains(name) || self.files.contains_key(name)
    }

    /// Returns the selected modules, in load order.
    pub fn into_selected(self) -> Vec<Module> {
        self.selected
    }

    /// Finds the module files below `folder`. `modules.dep` is not used, because a package that is not installed has
    /// none.
    pub fn index(&mut self, folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                self.index(&entry.path())?;
            } else if let Some(name) = module_name(&entry.path()) {
                self.files.insert(name, entry.path());
            }
        }
        Ok(())
    }

    /// Takes the drivers with these names to be built in, unless a module of that name has been found.
    pub fn assume_built_in<'n>(&mut self, names: impl Iterator<Item = &'n str>) {
        self.satisfied.extend(names.filter(|name| !self.files.contains_key(*name)).map(str::to_owned));
    }

    /// Returns the names of the required drivers that are neither built in nor among the modules.
    pub fn missing_drivers(&self) -> impl Iterator<Item = &'static str> {
        REQUIRED_MODULES.into_iter().filter(|name| !self.satisfied.contains(*name) && !self.files.contains_key(*name))
    }

    /// Reads the modules that a guest may need to boot. `source` is the folder in which they were found.
    pub fn select_all(mut self, source: Option<&Path>) -> io::Result<ModuleSet> {
        let optional: Vec<_> = OPTIONAL_MODULES.into_iter().filter(|name| self.files.contains_key(*name)).collect();
        for name in optional.into_iter().chain(REQUIRED_MODULES) {
            self.select(name)?;
        }
        let required = std::mem::take(&mut self.selected);
        let for_images = self.select_extra("erofs");
        let for_balloon = self.select_extra("virtio_balloon").unwrap_or_default();
        Ok(ModuleSet { required, for_images, for_balloon, source: source.map(Path::to_owned) })
    }

    /// Selects the module `name` after its dependencies, unless it is built in or selected already.
    pub fn select(&mut self, name: &str) -> io::Result<()> {
        if !self.satisfied.insert(name.to_owned()) {
            return Ok(());
        }
        let missing = || io::Error::other(format!("it has no {} driver", text::excerpt(name)));
        let file = self.files.get(name).ok_or_else(missing)?;
        let unreadable = |error| io::Error::other(format!("cannot read {}: {error}", file.display()));
        let content = fs::read(file).and_then(|bytes| unpack::decompress(&bytes)).map_err(unreadable)?;
        let dependencies = module_info(&content, "depends=").replace('-', "_");
        for dependency in dependencies.split(',').filter(|name| !name.is_empty()) {
            self.select(dependency)?;
        }
        self.selected.push(Module { file_name: format!("{name}.ko"), content });
        Ok(())
    }

    /// Returns the modules that `name` needs besides those selected so far, or `None` if one of them is not available.
    fn select_extra(&mut self, name: &str) -> Option<Vec<Module>> {
        let result = self.select(name);
        let modules = std::mem::take(&mut self.selected);
        result.ok_or_trace("select an optional kernel module")?;
        Some(modules)
    }
}

/// Returns the values that follow `key` in a module's `.modinfo` section, which holds `key=value` strings that end with
/// NUL.
pub fn module_info_values(module: &[u8], key: &str) -> impl Iterator<Item = String> {
    let values = module.split(|byte| *byte == 0).filter_map(|field| field.strip_prefix(key.as_bytes()));
    values.map(|value| String::from_utf8_lossy(value).into_owned())
}

/// Returns the first of [`module_info_values`]. It is empty if there is none.
fn module_info(module: &[u8], key: &str) -> String {
    module_info_values(module, key).next().unwrap_or_default()
}

/// Returns the name of the module in a file such as `virtio-ring.ko.xz`, with `_` for `-` as the kernel writes it.
fn module_name(file: &Path) -> Option<String> {
    let (name, compression) = file.file_name()?.to_str()?.split_once(".ko")?;
    ["", ".gz", ".xz", ".zst"].contains(&compression).then(|| name.replace('-', "_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a folder of modules that has every required driver but `virtio_mmio`.
    fn modules_without_the_bus() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let drivers = folder.path().join("kernel/drivers");
        fs::create_dir_all(&drivers).unwrap();
        let built_in = "kernel/ext4.ko\nkernel/overlay.ko\nkernel/virtio_blk.ko\nkernel/virtio_net.ko\nkernel/vmw_vsock_virtio_transport.ko\n";
        fs::write(folder.path().join("modules.builtin"), built_in).unwrap();
        fs::write(drivers.join("virtiofs.ko"), "x\0depends=fuse,virtio-ring\0").unwrap();
        fs::write(drivers.join("fuse.ko"), "x\0depends=\0").unwrap();
        fs::write(drivers.join("virtio-ring.ko"), "x").unwrap();
        folder
    }

    #[test]
    fn a_missing_driver_is_named() {
        let folder = modules_without_the_bus();
        assert_eq!(needed(folder.path()).unwrap_err().to_string(), "it has no virtio_mmio driver");
    }

    #[test]
    fn dependencies_come_first() {
        let folder = modules_without_the_bus();
        fs::write(folder.path().join("kernel/drivers/virtio_mmio.ko"), "x\0depends=virtio_ring\0").unwrap();
        let names: Vec<_> =
            needed(folder.path()).unwrap().required.into_iter().map(|module| module.file_name).collect();
        assert_eq!(names, ["fuse.ko", "virtio_ring.ko", "virtiofs.ko", "virtio_mmio.ko"]);
    }
}
