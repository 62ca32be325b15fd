//! OCI images: where they come from, the read-only disks that are made of them, and the cache of those.
//!
//! An image is hostile like the guest that it becomes. It is parsed within limits, and never unpacked onto the host.

mod digest;
mod disk;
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
pub use store::{Record, Store};

use source::Source;

#[derive(Debug, thiserror::Error)]
#[error("cannot use the image {name}: {problem}")]
pub struct ImageError {
    name: String,
    /// It may quote the image or its registry.
    problem: String,
}

pub struct Image {
    pub record: Record,
    /// Stays readable even if the image is removed from the cache.
    pub disk: File,
}

impl Image {
    /// The cached image. It is pulled if there is none, if its file has changed, or if `afresh`.
    pub fn obtain(
        name: &ImageName,
        settings: &BaseSettings,
        afresh: bool,
        progress: &Progress<'_>,
    ) -> Result<Self, ImageError> {
        Self::find_or_pull(name, settings, afresh, progress).map_err(|error| ImageError {
            name: name.to_string(),
            problem: text::one_line(&text::describe(&error)).chars().take(1000).collect(),
        })
    }

    fn find_or_pull(name: &ImageName, settings: &BaseSettings, afresh: bool, progress: &Progress<'_>) -> io::Result<Self> {
        let (store, source) = (Store::of(settings.user()), Source::find(name, settings)?);
        let (name, stamp) = (source.name(), source.stamp()?);
        if let Some(image) = store.open(&name)?.filter(|image| !afresh && image.record.stamp == stamp) {
            return Ok(image);
        }
        progress.begin(&format!("pulling {name}"), 0);
        let contents = source.read(settings)?;
        let record =
            Record { name, id: contents.id.clone(), env: contents.env.clone(), stamp, pulled: SystemTime::now() };
        store.add(record, progress, |file| disk::build(&contents.layers, file, limits::LIMITS, progress))
    }
}

/// For what an image or its registry has got wrong.
fn malformed(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}
