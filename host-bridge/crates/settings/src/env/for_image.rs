//! Adapts an environment to an image, which has none of the host's files or locales.

use std::collections::BTreeMap;

use super::EnvPolicy;

/// Docker's default `PATH`, for an image that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The UTF-8 locale that needs no locale files.
const DEFAULT_LOCALE: &str = "C.UTF-8";

impl EnvPolicy {
    /// Adapts the filtered `env` to an image whose own variables are `image_env`.
    ///
    /// Variables that the user has set by name take precedence, and then the image's. An inherited variable that names
    /// a host path or a locale is removed, unless `env.allow` matches it. The host's `PATH` is always removed.
    pub fn fit_to_image(&self, env: &mut BTreeMap<String, String>, image_env: &BTreeMap<String, String>) {
        env.retain(|name, value| {
            self.explicit.contains_key(name)
                || (name != "PATH" && (self.allow.matches(name) || !is_host_specific(name, value)))
        });
        let applied = image_env.iter().filter(|(name, _)| !self.explicit.contains_key(*name));
        env.extend(applied.map(|(name, value)| (name.clone(), value.clone())));
        for (name, value) in [("PATH", DEFAULT_PATH), ("LANG", DEFAULT_LOCALE)] {
            env.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        }
    }
}

/// Whether a variable names a locale or an absolute path, which another system may not have.
pub(super) fn is_host_specific(name: &str, value: &str) -> bool {
    // The `//` after a URL's scheme does not start a path.
    let names_path = value.split(':').any(|part| part.starts_with('/') && !part.starts_with("//"));
    names_path || name.starts_with("LC_") || ["LANG", "LANGUAGE"].contains(&name)
}
