//! Builds the Landlock rulesets, which say what files each confined process may open.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, path_beneath_rules,
};

/// The Landlock version whose access rights we restrict. An older kernel enforces the ones that it knows.
const TARGET_ABI: ABI = ABI::V5;
/// The oldest Landlock version that we can use. Version 1 forbids every rename between folders.
const MINIMUM_ABI: ABI = ABI::V2;

/// The system files that QEMU may read.
const QEMU_SYSTEM_PATHS: [&str; 7] =
    ["/usr", "/lib", "/lib64", "/nix/store", "/etc/ld.so.cache", "/dev/urandom", "/sys/devices/system/cpu"];
/// The folders that QEMU may read under its installation prefix, such as `/opt/qemu`.
const QEMU_PREFIX_PATHS: [&str; 3] = ["lib", "lib64", "share/qemu"];

/// A file or folder that a confined process may open.
pub struct AllowedFile<T> {
    /// The path, or the open file.
    pub target: T,
    /// Whether the process may also change it.
    pub is_writable: bool,
}

/// Whether this host's kernel can limit a process to certain folders.
pub fn landlock_is_available() -> bool {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    ruleset.handle_access(AccessFs::from_all(MINIMUM_ABI)).and_then(Ruleset::create).is_ok()
}

/// Creates a ruleset that denies all file and TCP access, until rules are added to it.
pub fn empty_ruleset() -> io::Result<RulesetCreated> {
    Ruleset::default()
        .handle_access(AccessFs::from_all(TARGET_ABI))
        .and_then(|ruleset| ruleset.handle_access(AccessNet::from_all(TARGET_ABI)))
        .and_then(Ruleset::create)
        .map_err(io::Error::other)
}

/// Creates the VMM's ruleset. Even under a writable path, it cannot execute a file or create a device.
pub fn vmm_ruleset(allowed: &[AllowedFile<&Path>]) -> io::Result<RulesetCreated> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let write = AccessFs::from_all(TARGET_ABI) & !(AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock);
    let mut ruleset = empty_ruleset()?;
    for AllowedFile { target, is_writable } in allowed {
        let access = if *is_writable { write } else { read };
        ruleset = ruleset.add_rules(path_beneath_rules([target], access)).map_err(io::Error::other)?;
    }
    Ok(ruleset)
}

/// Creates QEMU's ruleset, which allows its installation and the `allowed` files. `program` must be canonical.
pub fn qemu_ruleset(program: &Path, allowed: &[AllowedFile<&File>]) -> io::Result<RulesetCreated> {
    // The program is at PREFIX/bin/NAME.
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
    let mut installation = Vec::from(QEMU_SYSTEM_PATHS.map(PathBuf::from));
    installation.extend(QEMU_PREFIX_PATHS.map(|path| prefix.join(path)));
    installation.push(program.to_owned());

    let mut ruleset = empty_ruleset()?
        .add_rules(path_beneath_rules(installation, AccessFs::from_read(TARGET_ABI)))
        .map_err(io::Error::other)?;
    for AllowedFile { target, is_writable } in allowed {
        let access = if *is_writable { AccessFs::ReadFile | AccessFs::WriteFile } else { AccessFs::ReadFile.into() };
        ruleset = ruleset.add_rule(PathBeneath::new(*target, access)).map_err(io::Error::other)?;
    }
    Ok(ruleset)
}
