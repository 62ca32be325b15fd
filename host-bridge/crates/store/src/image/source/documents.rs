//! The JSON of an image, in its OCI and Docker forms: from an index to a manifest, and on to the config.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Blob, Contents, Layer};
use crate::image::digest::Digest;
use crate::image::malformed;

const MAX_DOCUMENT: u64 = 4 << 20;
const MAX_NESTING: usize = 4;
const MAX_LAYERS: usize = 1024;
const OS: &str = "linux";
const ARCHITECTURE: &str = "amd64";

/// An index, which has `manifests`, or a manifest, which has the others.
#[derive(Default, Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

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

#[derive(Deserialize)]
struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct Process {
    #[serde(rename = "Env")]
    env: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == OS && self.architecture == ARCHITECTURE
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

pub fn read_whole(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_DOCUMENT {
        Err(malformed("its manifest or config is larger than 4 MiB"))
    } else {
        Ok(bytes)
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> io::Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| malformed(format!("its {what} is not that of a container image ({error})")))
}

fn for_other_platforms(names: &[String]) -> io::Error {
    malformed(format!("it is for {}, and the VM runs {OS}/{ARCHITECTURE}; take a build for that", names.join(", ")))
}

/// Follows `document` to the image. `manifest` fetches what an index lists, and `blob` what a manifest does.
pub fn follow(
    mut document: Document,
    manifest: impl Fn(&Descriptor) -> io::Result<Vec<u8>>,
    blob: impl Fn(&Descriptor) -> Blob,
) -> io::Result<Contents> {
    for _ in 0..MAX_NESTING {
        let Some(listed) = &document.manifests else { break };
        let chosen = choose(listed)?;
        let bytes = manifest(chosen)?;
        chosen.digest.check(&bytes)?;
        document = parse(&bytes, "manifest")?;
    }
    let config =
        document.config.ok_or_else(|| malformed("its manifest names no config; push it again with a current tool"))?;
    assemble(&blob(&config), document.layers.unwrap_or_default().iter().map(blob).collect())
}

/// Of our platform's variants the lowest, which every processor runs.
fn choose(listed: &[Descriptor]) -> io::Result<&Descriptor> {
    let fitting = listed.iter().filter(|one| one.platform.as_ref().is_none_or(Platform::is_ours));
    fitting
        .min_by_key(|one| {
            (one.platform.is_none(), one.platform.as_ref().and_then(|platform| platform.variant.as_ref()))
        })
        .ok_or_else(|| {
            match listed.iter().filter_map(|one| one.platform.as_ref()).map(Platform::name).collect::<Vec<_>>() {
                names if names.is_empty() => malformed("its index lists no image"),
                names => for_other_platforms(&names),
            }
        })
}

pub fn assemble(config: &Blob, layers: Vec<Blob>) -> io::Result<Contents> {
    let bytes = read_whole((config.open)()?)?;
    config.digest.iter().try_for_each(|digest| digest.check(&bytes))?;
    let Config { platform, config, rootfs } = parse(&bytes, "config")?;
    if !platform.is_ours() {
        return Err(for_other_platforms(&[platform.name()]));
    }
    let digests = rootfs.diff_ids.unwrap_or_default();
    if digests.len() != layers.len() {
        return Err(malformed("its manifest and its config disagree on the number of layers"));
    }
    if layers.len() > MAX_LAYERS {
        return Err(malformed(format!("it has more than {MAX_LAYERS} layers")));
    }
    let variables = config.and_then(|process| process.env).unwrap_or_default();
    let variables = variables.iter().filter(|line| !line.contains('\0')).filter_map(|line| line.split_once('='));
    Ok(Contents {
        id: Digest::of(&bytes),
        env: variables
            .filter(|(name, _)| !name.is_empty())
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect(),
        layers: layers
            .into_iter()
            .zip(digests)
            .map(|(blob, unpacked_digest)| Layer { blob, unpacked_digest })
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_index_gives_the_plainest_build_for_our_platform() {
        let chosen = |platforms: &[&str]| {
            let describe = |(size, platform): (usize, &&str)| {
                let parts: Vec<_> = platform.split('/').collect();
                let platform = json!({"os": parts[0], "architecture": parts[1], "variant": parts.get(2)});
                json!({"digest": Digest::of(b""), "size": size, "platform": platform})
            };
            let listed: Vec<Descriptor> =
                serde_json::from_value(platforms.iter().enumerate().map(describe).collect()).unwrap();
            choose(&listed).map(|one| one.size).map_err(|error| error.to_string())
        };
        assert_eq!(
            chosen(&["unknown/unknown", "windows/amd64", "linux/amd64/v3", "linux/amd64", "linux/arm64"]),
            Ok(3)
        );
        assert!(
            chosen(&["linux/arm64/v8", "linux/riscv64"])
                .unwrap_err()
                .starts_with("it is for linux/arm64, linux/riscv64,")
        );
    }
}
