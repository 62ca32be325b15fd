//! Pulls an image from a registry. The host does this, so the VM's network rules do not apply.

use std::io;
use std::rc::Rc;

use oci_client::Reference;
use vmtool_settings::BaseSettings;

use super::documents::{self, Descriptor};
use super::registry_client::RegistryClient;
use super::{Blob, ImageContents, credentials};
use crate::image::digest::Digest;
use crate::image::malformed;

/// Fetches the manifest and the config of `reference`. The layers are fetched when they are opened.
pub fn read(reference: &Reference, settings: &BaseSettings) -> io::Result<ImageContents> {
    let registry = Rc::new(RegistryClient::connect(reference, credentials::for_registry(reference, settings)?)?);
    let fetch_manifest = |name: &str| documents::read_document(registry.get(&format!("manifests/{name}"))?);
    let top_document = fetch_manifest(reference.digest().or(reference.tag()).unwrap_or("latest"))?;
    if let Some(wanted) = reference.digest() {
        Digest::try_from(wanted.to_owned()).map_err(malformed)?.verify(&top_document)?;
    }

    let blob = |descriptor: &Descriptor| {
        let registry = registry.clone();
        // A blob is requested by its digest alone, because the `urls` in a descriptor would let an image direct the
        // host to any address.
        let path = format!("blobs/{}", descriptor.digest);
        let open = move || Ok(Box::new(registry.get(&path)?) as _);
        Blob { size: descriptor.size, digest: Some(descriptor.digest.clone()), open: Box::new(open) }
    };
    let fetch_listed = |descriptor: &Descriptor| fetch_manifest(&descriptor.digest.to_string());
    documents::resolve_image(documents::parse(&top_document, "manifest")?, fetch_listed, blob)
}
