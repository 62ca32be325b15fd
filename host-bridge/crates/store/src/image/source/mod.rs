//! Finds an image's config and layers, in a registry or in local files.

mod credentials;
mod documents;
mod local;
mod registry;

use std::collections::BTreeMap;
use std::io::{self, Read};

use oci_client::Reference;
use vmtool_settings::BaseSettings;
use vmtool_settings::image_name::ImageName;

use super::digest::Digest;
use local::Local;

pub enum Source {
    Registry(Reference),
    Local(Local),
}

/// One image, for our platform.
pub struct Contents {
    pub id: Digest,
    pub env: BTreeMap<String, String>,
    /// The lowest first.
    pub layers: Vec<Layer>,
}

pub struct Layer {
    pub blob: Blob,
    /// Of the tar archive in it.
    pub unpacked_digest: Digest,
}

pub struct Blob {
    pub size: u64,
    /// `docker save` gives none.
    pub digest: Option<Digest>,
    pub open: Box<dyn Fn() -> io::Result<Box<dyn Read>>>,
}

impl Source {
    /// Asks no registry yet.
    pub fn find(name: &ImageName, settings: &BaseSettings) -> io::Result<Self> {
        match name {
            ImageName::Registry(reference) => Ok(Self::Registry(reference.clone())),
            ImageName::Local(path) => Local::find(path, settings).map(Self::Local),
        }
    }

    /// The same for each spelling.
    pub fn name(&self) -> String {
        match self {
            Self::Registry(reference) => reference.whole(),
            Self::Local(local) => local.name(),
        }
    }

    pub fn stamp(&self) -> io::Result<Option<String>> {
        match self {
            Self::Registry(_) => Ok(None),
            Self::Local(local) => local.stamp().map(Some),
        }
    }

    /// It blocks, and so must not be called on a runtime's own thread.
    pub fn read(&self, settings: &BaseSettings) -> io::Result<Contents> {
        match self {
            Self::Registry(reference) => registry::read(reference, settings),
            Self::Local(local) => local.read(settings),
        }
    }
}
