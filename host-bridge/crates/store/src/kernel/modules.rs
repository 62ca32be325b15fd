//! Picks the modules that a stock kernel needs in our guest, in an order in which they load.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::image;

/// The bus comes last, so that its devices find their drivers waiting.
const REQUIRED: [&str; 7] =
    ["ext4", "overlay", "virtiofs", "virtio_blk", "virtio_net", "vmw_vsock_virtio_transport", "virtio_mmio"];
/// ext4 asks for its checksum at run time, and some kernels have none as a module.
const OPTIONAL: [&str; 2] = ["crc32c_generic", "virtio_rng"];

/// Its file's name and uncompressed content.
pub type Module = (String, Vec<u8>);

#[derive(Debug)]
pub struct Modules {
    pub always: Vec<Module>,
    /// To be loaded after those. `None` if the kernel has no such driver.
    pub for_images: Option<Vec<Module>>,
    /// Empty if it has none.
    pub for_balloon: Vec<Module>,
}

impl Modules {
    /// For a kernel that has all built in.
    pub const NONE: Self = Self { always: Vec::new(), for_images: Some(Vec::new()), for_balloon: Vec::new() };
}

/// `folder` is a `/lib/modules/<release>`.
pub fn needed(folder: &Path) -> io::Result<Modules> {
    let built_in = fs::read_to_string(folder.join("modules.builtin"))?;
    let mut picker = Picker {
        present: built_in.lines().filter_map(|line| module_name(Path::new(line))).collect(),
        files: HashMap::new(),
        picked: Vec::new(),
    };
    picker.index(&folder.join("kernel"))?;
    let optional: Vec<_> = OPTIONAL.into_iter().filter(|name| picker.files.contains_key(*name)).collect();
    optional.into_iter().chain(REQUIRED).try_for_each(|name| picker.pick(name))?;
    let always = std::mem::take(&mut picker.picked);
    let mut also = |name| {
        let outcome = picker.pick(name);
        outcome.ok().and(Some(std::mem::take(&mut picker.picked)))
    };
    Ok(Modules { always, for_images: also("erofs"), for_balloon: also("virtio_balloon").unwrap_or_default() })
}

struct Picker {
    present: HashSet<String>,
    files: HashMap<String, PathBuf>,
    picked: Vec<Module>,
}

impl Picker {
    /// A package that is not installed has no `modules.dep`, so we look for ourselves.
    fn index(&mut self, folder: &Path) -> io::Result<()> {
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

    fn pick(&mut self, name: &str) -> io::Result<()> {
        if !self.present.insert(name.to_owned()) {
            return Ok(());
        }
        let file = self.files.get(name).ok_or_else(|| io::Error::other(format!("it has no {name} driver")))?;
        let module = image::decompress(&fs::read(file)?)?;
        let listed = module.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"depends="));
        let dependencies = String::from_utf8_lossy(listed.unwrap_or_default()).replace('-', "_");
        dependencies.split(',').filter(|name| !name.is_empty()).try_for_each(|name| self.pick(name))?;
        self.picked.push((format!("{name}.ko"), module));
        Ok(())
    }
}

fn module_name(file: &Path) -> Option<String> {
    Some(file.file_name()?.to_str()?.split_once(".ko")?.0.replace('-', "_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependencies_come_first_and_a_missing_driver_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let drivers = folder.path().join("kernel/drivers");
        fs::create_dir_all(&drivers).unwrap();
        let built_in = "kernel/ext4.ko\nkernel/overlay.ko\nkernel/virtio_blk.ko\nkernel/virtio_net.ko\nkernel/vmw_vsock_virtio_transport.ko\n";
        fs::write(folder.path().join("modules.builtin"), built_in).unwrap();
        fs::write(drivers.join("virtiofs.ko"), "x\0depends=fuse,virtio-ring\0").unwrap();
        fs::write(drivers.join("fuse.ko"), "x\0depends=\0").unwrap();
        fs::write(drivers.join("virtio-ring.ko"), "x").unwrap();
        assert_eq!(needed(folder.path()).unwrap_err().to_string(), "it has no virtio_mmio driver");

        fs::write(drivers.join("virtio_mmio.ko"), "x\0depends=virtio_ring\0").unwrap();
        let names: Vec<_> = needed(folder.path()).unwrap().always.into_iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["fuse.ko", "virtio_ring.ko", "virtiofs.ko", "virtio_mmio.ko"]);
    }
}
