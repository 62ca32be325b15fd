//! The JSON documents of an image, in their OCI and Docker forms. An index lists manifests, and a manifest lists a
//! config and layers.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Blob, ImageContents, Layer};
use crate::arch::OCI_ARCHITECTURE;
use crate::image::digest::Digest;
use crate::image::malformed;

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
/// The most indexes that may lead to a manifest, since one index can list another.
const MAX_INDEX_DEPTH: usize = 4;
const MAX_LAYERS: usize = 1024;
const OS: &str = "linux";

/// An image index, which has `manifests`, or an image manifest, which has the other fields.
#[derive(Default, Deserialize)]
pub struct IndexOrManifest {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// A reference to a manifest, a config or a layer.
#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// The parts of an image's config that vmtool uses.
#[derive(Deserialize)]
struct ImageConfig {
    #[serde(flatten)]
    platform: Platform,
    config: Option<RunConfig>,
    rootfs: RootFs,
}

/// The defaults for the processes that run in an image.
#[derive(Deserialize)]
struct RunConfig {
    #[serde(rename = "Env")]
    env: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RootFs {
    /// The digest of each layer after decompression.
    diff_ids: Option<Vec<Digest>>,
}

impl Platform {
    fn is_supported(&self) -> bool {
        self.os == OS && self.architecture == OCI_ARCHITECTURE
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

/// Reads a JSON document into memory, and fails if it is too large.
pub fn read_document(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        Err(malformed("its manifest or config is larger than 4 MiB"))
    } else {
        Ok(bytes)
    }
}

/// Parses a JSON document. `what` names it in the error.
pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> io::Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| malformed(format!("its {what} is not that of a container image ({error})")))
}

fn wrong_platform(names: &[String]) -> io::Error {
    malformed(format!(
        "it is for {}, and the VM runs {OS}/{OCI_ARCHITECTURE}; use an image that is built for that platform",
        names.join(", ")
    ))
}

/// Follows `document` through any indexes to the image for the VM's platform.
///
/// `fetch_manifest` fetches a document that an index lists. `blob` locates the config or a layer that a manifest lists.
pub fn resolve_image(
    mut document: IndexOrManifest,
    fetch_manifest: impl Fn(&Descriptor) -> io::Result<Vec<u8>>,
    blob: impl Fn(&Descriptor) -> Blob,
) -> io::Result<ImageContents> {
    for _ in 0..MAX_INDEX_DEPTH {
        let Some(listed) = &document.manifests else { break };
        let chosen = choose_manifest(listed)?;
        let bytes = fetch_manifest(chosen)?;
        chosen.digest.verify(&bytes)?;
        document = parse(&bytes, "manifest")?;
    }
    let config =
        document.config.ok_or_else(|| malformed("its manifest names no config; push it again with a current tool"))?;
    read_config(&blob(&config), document.layers.unwrap_or_default().iter().map(blob).collect())
}

/// Chooses the manifest for the VM's platform. Of several variants it takes the lowest, which every processor can run.
/// A manifest that names no platform is the last resort.
fn choose_manifest(listed: &[Descriptor]) -> io::Result<&Descriptor> {
    let usable = listed.iter().filter(|manifest| manifest.platform.as_ref().is_none_or(Platform::is_supported));
    let best = usable.min_by_key(|manifest| match &manifest.platform {
        Some(platform) => (0, platform.variant.as_ref()),
        None => (1, None),
    });
    best.ok_or_else(|| {
        let names: Vec<_> =
            listed.iter().filter_map(|manifest| manifest.platform.as_ref()).map(Platform::name).collect();
        if names.is_empty() { malformed("its index lists no image") } else { wrong_platform(&names) }
    })
}

/// Reads and checks an image's config, and pairs each of `layers` with the digest that the config gives it.
pub fn read_config(config: &Blob, layers: Vec<Blob>) -> io::Result<ImageContents> {
    let bytes = read_document((config.open)()?)?;
    if let Some(digest) = &config.digest {
        digest.verify(&bytes)?;
    }
    let ImageConfig { platform, config: run_config, rootfs } = parse(&bytes, "config")?;
    if !platform.is_supported() {
        return Err(wrong_platform(&[platform.name()]));
    }
    let diff_ids = rootfs.diff_ids.unwrap_or_default();
    if diff_ids.len() != layers.len() {
        return Err(malformed("its manifest and its config disagree on the number of layers"));
    }
    if layers.len() > MAX_LAYERS {
        return Err(malformed(format!("it has more than {MAX_LAYERS} layers")));
    }
    let variables = run_config.and_then(|run_config| run_config.env).unwrap_or_default();
    Ok(ImageContents {
        id: Digest::of(&bytes),
        run_config: parse::<Value>(&bytes, "config")?
            .get("config")
            .filter(|one| one.is_object())
            .cloned()
            .unwrap_or(json!({})),
        env: variables.iter().filter_map(|variable| parse_variable(variable)).collect(),
        layers: layers.into_iter().zip(diff_ids).map(|(blob, diff_id)| Layer { blob, diff_id }).collect(),
    })
}

/// Splits `NAME=VALUE`. Returns `None` if it cannot be put in an environment.
fn parse_variable(variable: &str) -> Option<(String, String)> {
    let (name, value) = variable.split_once('=')?;
    if name.is_empty() || variable.contains('\0') {
        return None;
    }
    Some((name.to_owned(), value.to_owned()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Returns the position of the manifest that is chosen from an index of `platforms`.
    fn chosen_from(platforms: &[&str]) -> Result<u64, String> {
        let describe = |(position, platform): (usize, &&str)| {
            let parts: Vec<_> = platform.split('/').collect();
            let platform = json!({"os": parts[0], "architecture": parts[1], "variant": parts.get(2)});
            json!({"digest": Digest::of(b""), "size": position, "platform": platform})
        };
        let listed: Vec<Descriptor> =
            serde_json::from_value(platforms.iter().enumerate().map(describe).collect()).unwrap();
        choose_manifest(&listed).map(|manifest| manifest.size).map_err(|error| error.to_string())
    }

    #[test]
    fn the_lowest_variant_of_the_vms_platform_is_chosen() {
        let platforms = ["unknown/unknown", "windows/amd64", "linux/amd64/v3", "linux/amd64", "linux/arm64"];
        assert_eq!(chosen_from(&platforms), Ok(3));
    }

    #[test]
    fn an_index_without_the_vms_platform_names_those_that_it_has() {
        let message = chosen_from(&["linux/arm64/v8", "linux/riscv64"]).unwrap_err();
        assert!(message.starts_with("it is for linux/arm64, linux/riscv64,"), "{message}");
    }
}
