//! Finds an image's config and layers, in a registry or in local files.

mod credentials;
mod documents;
mod local;
mod local_files;
mod rate_limit;
mod registry;
mod registry_client;

use std::collections::BTreeMap;
use std::io::{self, Read};

use oci_client::Reference;
use vmtool_settings::BaseSettings;
use vmtool_settings::image_name::ImageName;

use super::digest::Digest;
use local::LocalImage;

/// Where an image is read from.
pub enum ImageSource {
    Registry(Reference),
    Local(LocalImage),
}

/// An image for the VM's platform, with its config parsed and its layers not yet read.
pub struct ImageContents {
    /// The digest of the image's config.
    pub id: Digest,
    /// The variables that the config sets.
    pub env: BTreeMap<String, String>,
    /// The defaults for its containers, as the config has them.
    pub run_config: serde_json::Value,
    /// The layers, starting with the lowest.
    pub layers: Vec<Layer>,
}

/// One layer of an image: a tar archive, which may be compressed.
pub struct Layer {
    pub blob: Blob,
    /// The digest of the tar archive after decompression.
    pub diff_id: Digest,
}

/// A layer or a config, which is fetched only when it is opened.
pub struct Blob {
    pub size: u64,
    /// The digest of the blob as it is stored. `docker save` records none for a layer.
    pub digest: Option<Digest>,
    pub open: Box<dyn Fn() -> io::Result<Box<dyn Read>>>,
}

impl ImageSource {
    /// Locates the source of `name`, without contacting a registry.
    pub fn find(name: &ImageName, settings: &BaseSettings) -> io::Result<Self> {
        match name {
            ImageName::Registry(reference) => Ok(Self::Registry(reference.clone())),
            ImageName::Local(path) => LocalImage::find(path, settings).map(Self::Local),
        }
    }

    /// Returns a name that is the same however the user has written it.
    pub fn canonical_name(&self) -> String {
        match self {
            Self::Registry(reference) => reference.whole(),
            Self::Local(local) => local.canonical_name(),
        }
    }

    /// For a local image, returns a text that changes when its file does.
    pub fn stamp(&self) -> io::Result<Option<String>> {
        match self {
            Self::Registry(_) => Ok(None),
            Self::Local(local) => local.stamp().map(Some),
        }
    }

    /// Reads the image's manifest and config. It blocks, so it must not be called on an async runtime's thread.
    pub fn read(&self, settings: &BaseSettings) -> io::Result<ImageContents> {
        match self {
            Self::Registry(reference) => registry::read(reference, settings),
            Self::Local(local) => local.read(settings),
        }
    }
}
