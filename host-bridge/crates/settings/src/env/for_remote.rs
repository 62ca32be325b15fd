//! Chooses the variables that are sent to the remote machine.

use std::collections::BTreeMap;

use super::EnvPolicy;
use super::for_image::is_host_specific;

/// The local variables that are sent to the remote machine.
pub struct RemoteEnv {
    /// The variables that the user has passed by name.
    pub named: BTreeMap<String, String>,
    /// The other variables that pass the filter and do not describe the local machine.
    pub inherited: BTreeMap<String, String>,
}

impl EnvPolicy {
    /// Filters `env`, and returns the part of it that is valid on another machine.
    pub fn for_remote(&self, env: &BTreeMap<String, String>) -> RemoteEnv {
        let (named, mut inherited): (_, BTreeMap<_, _>) =
            self.apply(env).kept.into_iter().partition(|(name, value)| self.is_passed_by_user(name, value));
        inherited.retain(|name, value| name != "PATH" && !is_host_specific(name, value));
        RemoteEnv { named, inherited }
    }
}
