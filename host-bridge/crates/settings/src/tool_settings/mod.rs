//! Reads the user's settings for package managers and version managers, and makes copies for the guest that hold no
//! secret.
//!
//! A copy is generated from an allowlist of keys, so an unknown key never reaches the guest. A credential becomes a
//! placeholder if it is one of the session's secrets, and is left out otherwise. This runs at every start, so it starts
//! no process. No file that a guest could have written is read.

mod bun;
mod cargo;
mod go;
mod maven;
mod netrc;
mod npm;
mod pip;
mod placeholders;
mod reader;
#[cfg(test)]
mod tests;
mod tree;
mod uv;
mod versions;
pub(crate) mod yaml;
mod yarn;

use std::path::PathBuf;

use serde::Serialize;
use url::Url;

pub use placeholders::Placeholders;

use crate::BaseSettings;
use crate::env::Login;
use reader::Reader;

/// A family of package managers that use the same registries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ecosystem {
    Npm,
    Python,
    Cargo,
    Go,
    Maven,
}

/// The guest's copy of one settings file.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CarriedFile {
    /// The file on the host that it was made from.
    pub host: PathBuf,
    pub guest: PathBuf,
    /// The settings that are on the allowlist but were left out, because their values may hold a secret.
    pub left_out: Vec<String>,
    #[serde(skip)]
    pub content: String,
}

/// A registry that the user's settings name.
#[derive(Clone, Debug)]
pub struct Registry {
    /// Its address, without credentials.
    pub url: Url,
    pub ecosystem: Ecosystem,
    /// The file that names it, unless a variable does.
    pub file: Option<PathBuf>,
    /// The key or the variable that names it.
    pub key: String,
    /// Whether it is a git repository, as an older Cargo index is.
    pub is_git: bool,
}

/// A token or a password in the user's settings. The type has no `Debug`, so that it cannot reach a log.
pub struct Credential {
    /// The address that it is for. The scheme means nothing, because npm and `.netrc` name none.
    pub url: Url,
    /// The tools that use it, unless any may.
    pub ecosystem: Option<Ecosystem>,
    pub login: Login,
}

impl Credential {
    /// Whether it is for exactly the host and the port of `url`.
    pub fn is_for_host_of(&self, url: &Url) -> bool {
        self.url.host() == url.host() && self.url.port() == url.port()
    }
}

/// What the user's tool settings hold.
#[derive(Default)]
pub struct ToolSettings {
    /// The files for the guest. If several have the same guest path, the guest gets them joined in this order.
    pub files: Vec<CarriedFile>,
    pub registries: Vec<Registry>,
    /// The credentials. Of two for the same address, the later one counts.
    pub credentials: Vec<Credential>,
}

impl ToolSettings {
    /// Reads the user's files and variables. It blocks.
    pub fn read(settings: &BaseSettings, placeholders: &Placeholders) -> Self {
        let mut reader = Reader::new(settings, placeholders);
        let formats =
            [netrc::read, bun::read, yarn::read, npm::read, uv::read, pip::read, cargo::read, go::read, maven::read];
        for read in formats {
            read(&mut reader);
        }
        // An image has none of the host's installed versions.
        if settings.image().is_none() {
            versions::read(&mut reader);
        }
        reader.read_variables();
        reader.finish()
    }

    /// Returns the credential for the registry at `url`: the one for the longest path that `url` lies under.
    pub fn credential_for(&self, url: &Url) -> Option<&Credential> {
        let folder = |url: &Url| format!("{}/", url.path().trim_end_matches('/'));
        let covers = |one: &&Credential| one.is_for_host_of(url) && folder(url).starts_with(&folder(&one.url));
        self.credentials.iter().filter(covers).max_by_key(|one| folder(&one.url).len())
    }
}
