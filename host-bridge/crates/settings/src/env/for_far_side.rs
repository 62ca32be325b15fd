//! What of an environment goes to another machine.

use std::collections::BTreeMap;

use super::EnvPolicy;
use super::for_image::is_about_host;

impl EnvPolicy {
    /// What the user has passed by name, and those of the others that pass the filter and can still hold there.
    pub fn for_far_side(&self, env: &BTreeMap<String, String>) -> (BTreeMap<String, String>, BTreeMap<String, String>) {
        let (named, mut others): (_, BTreeMap<_, _>) =
            self.apply(env).kept.into_iter().partition(|(name, value)| self.user_passes(name, value));
        others.retain(|name, value| name != "PATH" && !is_about_host(name, value));
        (named, others)
    }
}
