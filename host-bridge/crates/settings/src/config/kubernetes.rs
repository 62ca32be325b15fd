//! The `[kubernetes]` table, and the value of `--kubernetes`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::entry::{ParseError, TomlEntry};

const KEYS: &str = "context, image, pool, kvm-resource, emulation, resources, node-selector, pod-template, secrets, \
    download, autoscaler, start-timeout, idle-timeout";
const MAX_NAME_LENGTH: usize = 253;
/// A shorter time could pass between two links of one session.
const MIN_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A longer time would overflow a deadline.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// The name of a namespace, a pod or another object of Kubernetes. It is safe in a URL and in a shell command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ObjectName(String);

impl FromStr for ObjectName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
        let is_label = |label: &str| {
            label.starts_with(is_plain) && label.ends_with(is_plain) && label.chars().all(|c| is_plain(c) || c == '-')
        };
        if text.len() <= MAX_NAME_LENGTH && text.split('.').all(is_label) {
            return Ok(Self(text.to_owned()));
        }
        Err("a name in Kubernetes has lower-case letters and digits, with - between them".to_owned())
    }
}

impl TryFrom<String> for ObjectName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// One key of a Kubernetes Secret, written `SECRET/KEY`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretKey {
    pub secret: ObjectName,
    pub key: String,
}

/// How pods are made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubernetesConfig {
    /// The kubeconfig's context, if it is not the current one.
    pub context: Option<String>,
    /// The image that holds vmtool.
    pub image: Option<String>,
    /// The `SandboxWarmPool` from which pods are claimed. Its template then describes them.
    pub pool: Option<ObjectName>,
    /// The name under which a device plugin offers `/dev/kvm`.
    pub kvm_resource: String,
    /// Whether the VM runs on the qemu machine.
    pub emulation: bool,
    /// Quantities that replace or add to the ones that follow from the VM's size.
    pub requests: BTreeMap<String, String>,
    pub limits: BTreeMap<String, String>,
    pub node_selector: BTreeMap<String, String>,
    /// A YAML or JSON file that is merged into the pod.
    pub pod_template: Option<PathBuf>,
    /// Where the value of each network secret is.
    pub secrets: BTreeMap<String, SecretKey>,
    /// Whether the pod's changes are downloaded without being asked for.
    pub download: bool,
    /// Whether the cluster adds nodes, so that a pod which fits on none is still waited for.
    pub autoscaler: bool,
    /// How long a pod gets to start.
    pub start_timeout: Duration,
    /// How long a pod lives without a client.
    pub idle_timeout: Duration,
}

impl Default for KubernetesConfig {
    fn default() -> Self {
        Self {
            context: None,
            image: None,
            pool: None,
            kvm_resource: "devices.kubevirt.io/kvm".to_owned(),
            emulation: false,
            requests: BTreeMap::new(),
            limits: BTreeMap::new(),
            node_selector: BTreeMap::new(),
            pod_template: None,
            secrets: BTreeMap::new(),
            download: true,
            autoscaler: false,
            start_timeout: Duration::from_secs(15 * 60),
            idle_timeout: Duration::from_secs(10 * 60),
        }
    }
}

pub(super) fn parse_kubernetes(table: &TomlEntry, home: &Path) -> Result<KubernetesConfig, ParseError> {
    if table.text().is_some() {
        let fix = "to make a namespace a project's default, put it under [projects.\"PATH\"]";
        return Err(table.error(format!("`kubernetes` is a table here; {fix}")));
    }
    let mut config = KubernetesConfig::default();
    for entry in table.table("kubernetes")? {
        match entry.key {
            "context" => config.context = Some(parse_text(&entry)?),
            "image" => config.image = Some(parse_text(&entry)?),
            "pool" => config.pool = Some(entry.parse_like_flag(str::parse)?),
            "kvm-resource" => config.kvm_resource = parse_text(&entry)?,
            "emulation" => config.emulation = entry.boolean()?,
            "resources" => parse_resources(&entry, &mut config)?,
            "node-selector" => config.node_selector = parse_map(&entry, "kubernetes.node-selector", parse_label)?,
            "pod-template" => config.pod_template = Some(entry.path(home)?),
            "secrets" => config.secrets = parse_map(&entry, "kubernetes.secrets", parse_secret_key)?,
            "download" => config.download = entry.boolean()?,
            "autoscaler" => config.autoscaler = entry.boolean()?,
            "start-timeout" => config.start_timeout = parse_time(&entry, Duration::from_secs(1))?,
            "idle-timeout" => config.idle_timeout = parse_time(&entry, MIN_IDLE_TIMEOUT)?,
            _ => return Err(entry.unknown_key("[kubernetes]", KEYS)),
        }
    }
    Ok(config)
}

fn parse_resources(table: &TomlEntry, config: &mut KubernetesConfig) -> Result<(), ParseError> {
    for entry in table.table("kubernetes.resources")? {
        let quantities = match entry.key {
            "requests" => &mut config.requests,
            "limits" => &mut config.limits,
            _ => return Err(entry.unknown_key("[kubernetes.resources]", "requests, limits")),
        };
        *quantities = parse_map(&entry, &format!("kubernetes.resources.{}", entry.key), |quantity| {
            let expected = "a quantity such as 2 or \"4Gi\", and a name that has a dot must be in quotes";
            quantity.parse_like_flag(|text| Ok(text.to_owned())).map_err(|_| quantity.must_be(expected))
        })?;
    }
    Ok(())
}

fn parse_map<T>(
    table: &TomlEntry,
    header: &str,
    parse_value: impl Fn(&TomlEntry) -> Result<T, ParseError>,
) -> Result<BTreeMap<String, T>, ParseError> {
    table.table(header)?.iter().map(|entry| Ok((entry.key.to_owned(), parse_value(entry)?))).collect()
}

fn parse_text(entry: &TomlEntry) -> Result<String, ParseError> {
    entry.text().filter(|text| !text.is_empty()).map(str::to_owned).ok_or_else(|| entry.must_be("a name in quotes"))
}

fn parse_label(entry: &TomlEntry) -> Result<String, ParseError> {
    entry.text().map(str::to_owned).ok_or_else(|| entry.must_be("text in quotes, as must a name that has a dot"))
}

/// The error does not quote the text, because the user may have put the secret's value there.
fn parse_secret_key(entry: &TomlEntry) -> Result<SecretKey, ParseError> {
    let parts = entry.text().and_then(|text| text.split_once('/')).filter(|(_, key)| !key.is_empty());
    let parsed = parts.and_then(|(secret, key)| Some(SecretKey { secret: secret.parse().ok()?, key: key.to_owned() }));
    parsed.ok_or_else(|| entry.must_be("the name of a Kubernetes Secret and one of its keys, written \"SECRET/KEY\""))
}

fn parse_time(entry: &TomlEntry, minimum: Duration) -> Result<Duration, ParseError> {
    match entry.text().map(humantime::parse_duration) {
        Some(Ok(time)) if (minimum..=MAX_TIMEOUT).contains(&time) => Ok(time),
        _ => Err(entry.must_be(&format!("a time in quotes, such as \"10m\", from {}s to a year", minimum.as_secs()))),
    }
}
