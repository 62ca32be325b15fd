//! The network's part of the status. It reads no secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
use vmtool_egress::rules::{Mapping, Pattern, Rule};
use vmtool_sandbox::network::{NetworkError, remembered};
use vmtool_settings::BaseSettings;

/// The network's settings. Programs read this, so fields may only be added.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkStatus {
    allow_hosts: Vec<Rule>,
    /// The hosts that the user has allowed for this project.
    remembered_hosts: Vec<Rule>,
    /// The file that holds them.
    remembered_in: PathBuf,
    map_hosts: Vec<Mapping>,
    /// The hosts that each secret may be sent to, by the name of its variable.
    secrets: BTreeMap<String, Vec<Pattern>>,
    publish: Vec<String>,
}

fn joined(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

impl NetworkStatus {
    pub fn of(settings: &BaseSettings, workspace: &Path) -> Result<Self, NetworkError> {
        let network = settings.network();
        let user = settings.user();
        Ok(Self {
            allow_hosts: network.allow_hosts.clone(),
            remembered_hosts: remembered::load(user, workspace)?,
            remembered_in: remembered::file(user, workspace),
            map_hosts: network.map_hosts.clone(),
            secrets: network.secrets.iter().map(|(name, secret)| (name.clone(), secret.hosts.clone())).collect(),
            publish: network.publish.iter().map(ToString::to_string).collect(),
        })
    }

    /// Says how many rules of each kind there are, without naming any host.
    pub fn counts(&self) -> String {
        let allowed = self.allow_hosts.len() + self.remembered_hosts.len();
        let mapped = self.map_hosts.len();
        let secrets = self.secrets.len();
        let published = self.publish.len();
        format!("allowed hosts: {allowed}, mapped hosts: {mapped}, secrets: {secrets}, published ports: {published}")
    }

    /// Returns the lines of the Network section.
    pub fn rows(&self) -> Vec<String> {
        let reachable = [
            ("allowed".to_owned(), joined(&self.allow_hosts)),
            (format!("allowed in {}", self.remembered_in.display()), joined(&self.remembered_hosts)),
            ("mapped".to_owned(), joined(&self.map_hosts)),
        ];
        let mut rows = Vec::new();
        if reachable.iter().all(|(_, list)| list.is_empty()) {
            rows.push("no host is allowed".to_owned());
        }
        let secrets = self.secrets.iter().map(|(name, hosts)| (format!("secret {name}"), joined(hosts)));
        let lists = reachable.into_iter().chain(secrets).chain([("published".to_owned(), joined(&self.publish))]);
        rows.extend(lists.filter(|(_, list)| !list.is_empty()).map(|(title, list)| format!("{title}: {list}")));
        rows
    }
}
