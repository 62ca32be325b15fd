//! The value of `--docker-image` and of an item of `docker-images`.

use std::fmt;
use std::str::FromStr;

use oci_client::Reference;
use serde::Serialize;

use crate::image_name::ImageName;

/// A registry's image that the host hands to the guest's Docker daemon. It has a tag, by which Docker then knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
pub struct DockerImage {
    reference: Reference,
    /// The name as the user wrote it.
    text: String,
}

impl DockerImage {
    /// Returns the image's name in vmtool's cache.
    pub fn image_name(&self) -> ImageName {
        ImageName::Registry(self.reference.clone())
    }
}

impl FromStr for DockerImage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let usage = "write [REGISTRY/]NAME[:TAG], as for docker run";
        let reference: Reference = text.parse().map_err(|why| format!("{why}; {usage}"))?;
        if reference.digest().is_some() {
            return Err(format!("Docker does not find a loaded image by its digest; {usage}"));
        }
        Ok(Self { reference, text: text.to_owned() })
    }
}

impl fmt::Display for DockerImage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl From<DockerImage> for String {
    fn from(image: DockerImage) -> Self {
        image.text
    }
}
