//! OCI images: their sources, the read-only disks that are built from them, and the cache of those disks.
//!
//! An image is untrusted, like the guest that boots it. It is parsed within limits, and is never unpacked onto the
//! host.

mod digest;
mod disk;
mod docker_archive;
mod limits;
mod progress;
mod source;
mod store;
mod tarball;

use std::fs::File;
use std::io;
use std::time::SystemTime;

use vmtool_base::text;
use vmtool_settings::BaseSettings;
use vmtool_settings::image_name::ImageName;

pub use progress::Progress;
pub use store::{CachedImage, ImageRecord, ImageStore};

use crate::CachePolicy;

use source::{ImageContents, ImageSource};

const MAX_ERROR_CHARS: usize = 1000;

/// Why an image cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the image {name}: {problem}")]
pub struct ImageError {
    name: String,
    /// The cause. It may quote the image or its registry, so it has been shortened and made safe to print.
    problem: String,
}

/// A cached image, with its disk open.
pub struct Image {
    pub record: ImageRecord,
    /// The image's EROFS disk. It stays readable even if the image is removed from the cache.
    pub disk: File,
}

impl Image {
    /// Returns the cached image. It is pulled first if it is not cached, if its local file has changed, or if `policy`
    /// asks for that.
    pub fn obtain(
        name: &ImageName,
        settings: &BaseSettings,
        policy: CachePolicy,
        progress: &Progress<'_>,
    ) -> Result<Self, ImageError> {
        Self::find_or_pull(name, settings, policy, progress).map_err(|error| ImageError {
            name: name.to_string(),
            problem: text::one_line(&text::describe(&error)).chars().take(MAX_ERROR_CHARS).collect(),
        })
    }

    /// Returns the cached image with the settings for its containers. An entry that lacks those gets them from the
    /// registry, which sends no layer again unless the tag has moved.
    pub fn obtain_with_config(
        name: &ImageName,
        settings: &BaseSettings,
        progress: &Progress<'_>,
    ) -> Result<Self, ImageError> {
        let image = Self::obtain(name, settings, CachePolicy::Reuse, progress)?;
        if image.record.run_config.is_some() {
            Ok(image)
        } else {
            Self::obtain(name, settings, CachePolicy::Refresh, progress)
        }
    }

    fn find_or_pull(
        name: &ImageName,
        settings: &BaseSettings,
        policy: CachePolicy,
        progress: &Progress<'_>,
    ) -> io::Result<Self> {
        let store = ImageStore::of(settings.user());
        let source = ImageSource::find(name, settings)?;
        let name = source.canonical_name();
        let stamp = source.stamp()?;
        if let Some(image) = store.open(&name)?
            && policy == CachePolicy::Reuse
            && image.record.stamp == stamp
        {
            tracing::debug!(id = %image.record.id, "using the cached image");
            return Ok(image);
        }
        progress.begin_stage(&format!("pulling {name}"), 0);
        let ImageContents { id, env, run_config, layers } = source.read(settings)?;
        tracing::debug!(%id, layers = layers.len(), "pulling an image");
        let record = ImageRecord { name, id, env, run_config: Some(run_config), stamp, pulled: SystemTime::now() };
        store.add(record, progress, |file| disk::build(&layers, file, limits::LIMITS, progress))
    }
}

/// Returns the error for invalid data from an image or its registry.
fn malformed(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}
