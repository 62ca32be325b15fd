//! What the readers of all formats share: finding and opening a file safely, judging a value, and recording the result.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use url::Url;
use vmtool_base::names::wildcard_matches;
use vmtool_trace::OrTrace;

use super::{CarriedFile, Credential, Ecosystem, Placeholders, Registry, ToolSettings};
use crate::BaseSettings;
use crate::env::{Login, is_registry_variable, rewrite_urls, without_credentials};
use crate::host_tools::is_outside_guest_control;

const MAX_FILE_SIZE: u64 = 1 << 20;
/// A shorter value of a variable is not searched for in settings, where it could occur by chance.
const MIN_WITHHELD_LENGTH: usize = 6;

/// The keys of one format that may reach the guest. Each list is split at white space. A slash separates the levels of a
/// nested key, and `*` stands for any text within one level.
pub(super) struct Allowlist {
    pub ecosystem: Option<Ecosystem>,
    /// The keys that hold the addresses of registries.
    pub registries: &'static str,
    pub others: &'static str,
}

fn is_listed(list: &str, key: &[&str]) -> bool {
    list.split_whitespace().any(|pattern| {
        pattern.split('/').count() == key.len()
            && pattern.split('/').zip(key).all(|(pattern, level)| wildcard_matches(pattern, level))
    })
}

impl Allowlist {
    pub fn has(&self, key: &[&str]) -> bool {
        is_listed(self.registries, key) || is_listed(self.others, key)
    }
}

/// Collects the [`ToolSettings`].
pub(super) struct Reader<'a> {
    pub settings: &'a BaseSettings,
    placeholders: &'a Placeholders,
    found: ToolSettings,
    /// The file that is being read, and what has been left out of it.
    file: Option<PathBuf>,
    left_out: Vec<String>,
    /// The values of the variables that files refer to and that the guest does not get.
    withheld: Vec<&'a str>,
}

impl<'a> Reader<'a> {
    pub fn new(settings: &'a BaseSettings, placeholders: &'a Placeholders) -> Self {
        let found = ToolSettings::default();
        Self { settings, placeholders, found, file: None, left_out: Vec::new(), withheld: Vec::new() }
    }

    pub fn finish(self) -> ToolSettings {
        self.found
    }

    /// Returns a path in the home folder, which is the same on both sides.
    pub fn home(&self, path: &str) -> PathBuf {
        self.settings.user().home.join(path)
    }

    /// Returns a path in the host's config folder. The guest's is always `~/.config`.
    pub fn config_home(&self, path: &str) -> PathBuf {
        self.settings.user().config_home().join(path)
    }

    pub fn variable(&self, name: &str) -> Option<&'a str> {
        self.settings.user().env.get(name).map(String::as_str)
    }

    /// Returns the absolute path that a variable holds on the host.
    pub fn host_path(&self, variable: &str) -> Option<PathBuf> {
        self.variable(variable).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    /// Returns the absolute path that a variable holds in the guest.
    pub fn guest_path(&self, variable: &str) -> Option<PathBuf> {
        let settings = self.settings;
        let value = settings.env().path_for_guest(variable, &settings.user().env, settings.image().is_some());
        value.map(PathBuf::from).filter(|path| path.is_absolute())
    }

    /// Makes the guest's copy of `host`, if that exists. `filter` turns the text into the copy's, or returns `None` if it
    /// cannot be parsed.
    pub fn carry(&mut self, host: &Path, guest: &Path, filter: impl FnOnce(&mut Self, &str) -> Option<String>) {
        let Some(text) = self.read_trusted(host) else { return };
        self.file = Some(host.to_owned());
        let content = filter(self, text.trim_start_matches('\u{feff}')).unwrap_or_else(|| {
            self.left_out = vec!["everything, because the file cannot be parsed".to_owned()];
            String::new()
        });
        self.add_file(host, guest, &content);
        self.file = None;
    }

    /// Adds a file for the guest, unless there is nothing to write or to report.
    pub fn add_file(&mut self, host: &Path, guest: &Path, content: &str) {
        let left_out = std::mem::take(&mut self.left_out);
        if !content.is_empty() || !left_out.is_empty() {
            let content = self.placeholders.in_text(content);
            self.found.files.push(CarriedFile { host: host.to_owned(), guest: guest.to_owned(), left_out, content });
        }
    }

    /// Reads a small regular file that belongs to the user or to root, and that no guest can write or redirect.
    fn read_trusted(&self, path: &Path) -> Option<String> {
        let stat = path.metadata().ok()?;
        let is_trusted = stat.is_file()
            && stat.len() <= MAX_FILE_SIZE
            && [0, rustix::process::geteuid().as_raw()].contains(&path.symlink_metadata().ok()?.uid())
            && is_outside_guest_control(path, self.settings.guest_controlled());
        let bytes = is_trusted.then(|| std::fs::read(path))?.ok_or_trace("read a tool's settings")?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Replaces `${NAME}` with the host's variable, also in the forms `${NAME?}`, `${NAME:-DEFAULT}` and `${env.NAME}`.
    /// Returns `None` if one is not set.
    pub fn expand(&mut self, text: &str) -> Option<String> {
        let mut parts = text.split("${");
        let mut expanded = parts.next()?.to_owned();
        for part in parts {
            let (reference, rest) = part.split_once('}')?;
            let reference = reference.strip_prefix("env.").unwrap_or(reference);
            let (name, default) = match reference.split_once(['-', '?']) {
                Some((name, default)) => (name.trim_end_matches(':'), Some(default)),
                None => (reference, None),
            };
            let value = self.variable(name);
            if !self.settings.env().passes(name, &self.settings.user().env) {
                self.withheld.extend(value.filter(|value| value.len() >= MIN_WITHHELD_LENGTH));
            }
            expanded += value.or(default)?;
            expanded += rest;
        }
        Some(expanded)
    }

    /// Returns the guest's form of the setting `key`, or `None` if it is not on the allowlist or may hold a secret.
    pub fn value(&mut self, allowlist: &Allowlist, key: &[&str], text: &str) -> Option<String> {
        if !allowlist.has(key) || !key.iter().all(|level| self.is_harmless(level)) {
            return None;
        }
        let name = key.join(".");
        let registry = allowlist.ecosystem.filter(|_| is_listed(allowlist.registries, key));
        let value = self.expand(text).and_then(|text| self.checked(registry, &name, &text));
        if value.is_none() && !self.left_out.contains(&name) {
            self.left_out.push(name);
        }
        value
    }

    /// Returns `text` without credentials, and records its URLs if they are the registries of an ecosystem.
    fn checked(&mut self, registry: Option<Ecosystem>, key: &str, text: &str) -> Option<String> {
        without_credentials(text).filter(|stripped| self.is_harmless(stripped))?;
        if let Some(ecosystem) = registry {
            let is_git = ecosystem == Ecosystem::Cargo && !text.starts_with("sparse+");
            rewrite_urls(text, |url, login| {
                if ["http", "https"].contains(&url.scheme()) {
                    self.record_credential(registry, url.as_str(), &login.unwrap_or_default());
                    let file = self.file.clone();
                    self.found.registries.push(Registry { url, ecosystem, file, key: key.to_owned(), is_git });
                }
                None
            })?;
        }
        self.placeholders.in_urls(text)
    }

    /// Whether `text` can enter the guest as it is.
    pub fn is_harmless(&self, text: &str) -> bool {
        !self.settings.env().may_hold_secret(text) && !self.withheld.iter().any(|value| text.contains(value))
    }

    /// Records a token for the registry at `url`, if that is known. Returns its placeholder if it is a secret.
    pub fn token(&mut self, ecosystem: Ecosystem, url: Option<&str>, token: &str) -> Option<String> {
        let token = self.expand(token)?;
        self.record_credential(Some(ecosystem), url.unwrap_or_default(), &Login::of_token(&token));
        self.placeholders.for_token(&token)
    }

    /// Like [`Self::token`], for a login in which variables are already expanded.
    pub fn login(&mut self, ecosystem: Option<Ecosystem>, url: Option<&str>, login: &Login) -> Option<Login> {
        self.record_credential(ecosystem, url.unwrap_or_default(), login);
        self.placeholders.for_login(login)
    }

    fn record_credential(&mut self, ecosystem: Option<Ecosystem>, url: &str, login: &Login) {
        let url = without_credentials(url).and_then(|url| Url::parse(url.trim_start_matches("sparse+")).ok());
        if let Some(url) = url.filter(|_| !login.secret().is_empty()) {
            self.found.credentials.push(Credential { url, ecosystem, login: login.clone() });
        }
    }

    /// Records the registries and the credentials that variables hold. The environment's filter passes those on.
    pub fn read_variables(&mut self) {
        for (name, value) in self.settings.user().env.iter().filter(|(name, _)| is_registry_variable(name)) {
            let ecosystem = match name.to_ascii_uppercase().split('_').next() {
                Some("PIP" | "UV") => Ecosystem::Python,
                Some("CARGO") => Ecosystem::Cargo,
                Some("GOPROXY") => Ecosystem::Go,
                _ => Ecosystem::Npm,
            };
            self.checked(Some(ecosystem), name, value);
        }
    }
}
