//! The part of the plan that is the same in any workspace: the host's tools that a guest gets, and what it never sees.

use std::path::{Path, PathBuf};

use vmtool_settings::BaseSettings;
use vmtool_settings::config::SecretSource;
use vmtool_settings::host_tools::{self, HostTools};

/// Returns the host's tools for the guest's root. With an image there are none.
pub fn tools(settings: &BaseSettings) -> HostTools {
    let user = settings.user();
    match settings.image() {
        Some(_) => HostTools::default(),
        None => host_tools::discover(&user.env, &user.home, settings.guest_controlled(), settings.toolchains()),
    }
}

/// Returns the paths that no share may show: vmtool's and Pi's own folders, and the files that hold secrets, since one may
/// be inside a shared toolchain.
pub fn hidden_paths(settings: &BaseSettings) -> Vec<PathBuf> {
    let secret_files = settings.network().secrets.values().filter_map(|secret| match &secret.source {
        SecretSource::File(file) => file.canonicalize().ok(),
        _ => None,
    });
    settings.user().canonical_private_paths().into_iter().chain(secret_files).collect()
}

/// Returns a notice for each toolchain in the config that is not among `tools`.
pub fn toolchain_notices(settings: &BaseSettings, tools: &HostTools) -> Vec<String> {
    if settings.image().is_some() {
        return Vec::new();
    }
    let shared: Vec<_> = tools.toolchains.iter().flat_map(|toolchain| &toolchain.paths).collect();
    let is_shared =
        |folder: &Path| folder.canonicalize().is_ok_and(|real| shared.iter().any(|path| real.starts_with(path)));
    let why = "it is missing, contains your home folder, or is reached through the workspace";
    let unshared = settings.toolchains().iter().filter(|folder| !is_shared(folder));
    unshared.map(|folder| format!("{} from the config's `toolchains` is not shared: {why}", folder.display())).collect()
}
