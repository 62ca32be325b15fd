//! The environment in an image, which has none of the host's files or locales.

use std::collections::BTreeMap;

use super::EnvPolicy;

/// Docker's, for an image that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The one that needs no files.
const LOCALE: &str = "C.UTF-8";

impl EnvPolicy {
    /// What the user has set by name wins, then the image's variables, and then those of the host's that can still hold.
    pub fn fit_to_image(&self, env: &mut BTreeMap<String, String>, of_image: &BTreeMap<String, String>) {
        env.retain(|name, value| {
            self.explicit.contains_key(name)
                || (name != "PATH" && (self.allow.matches(name) || !is_about_host(name, value)))
        });
        let applied = of_image.iter().filter(|(name, _)| !self.explicit.contains_key(*name));
        env.extend(applied.map(|(name, value)| (name.clone(), value.clone())));
        for (name, value) in [("PATH", DEFAULT_PATH), ("LANG", LOCALE)] {
            env.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        }
    }
}

pub(super) fn is_about_host(name: &str, value: &str) -> bool {
    // What follows a URL's colon is no path.
    let names_path = value.split(':').any(|part| part.starts_with('/') && !part.starts_with("//"));
    names_path || name.starts_with("LC_") || ["LANG", "LANGUAGE"].contains(&name)
}
