//! Pulls an image from a registry. The host does this, so the VM's network rules do not apply.

use std::io::{self, Read};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol, SizedStream};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, manifest};
use tokio::runtime::Runtime;
use vmtool_base::text;
use vmtool_settings::BaseSettings;

use super::documents::{self, Descriptor};
use super::{Blob, ImageContents, credentials};
use crate::image::digest::Digest;
use crate::image::malformed;

const NETWORK_TIMEOUT: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

/// A blocking client for the repository of one image.
struct RegistryClient {
    runtime: Runtime,
    client: Client,
    reference: Reference,
    auth: RegistryAuth,
}

/// Fetches the manifest and the config of `reference`. The layers are fetched when they are opened.
pub fn read(reference: &Reference, settings: &BaseSettings) -> io::Result<ImageContents> {
    let mut registry = RegistryClient {
        runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        client: new_client(ClientProtocol::Https)?,
        reference: reference.clone(),
        auth: credentials::for_registry(reference, settings)?,
    };
    let top_document = registry.fetch_top_document()?;
    if let Some(wanted) = reference.digest() {
        Digest::try_from(wanted.to_owned()).map_err(malformed)?.verify(&top_document)?;
    }

    let registry = Rc::new(registry);
    let fetch_manifest = |descriptor: &Descriptor| {
        let bytes = registry.pull_manifest(&reference.clone_with_digest(descriptor.digest.to_string()));
        documents::read_document(bytes.map_err(|error| registry.explain(&error))?.reader())
    };
    let blob = |descriptor: &Descriptor| {
        let registry = registry.clone();
        let digest = descriptor.digest.clone();
        let open = move || Ok(Box::new(BlobReader::open(registry.clone(), &digest)?) as _);
        Blob { size: descriptor.size, digest: Some(descriptor.digest.clone()), open: Box::new(open) }
    };
    documents::resolve_image(documents::parse(&top_document, "manifest")?, fetch_manifest, blob)
}

fn new_client(protocol: ClientProtocol) -> io::Result<Client> {
    // This fails if a provider is installed already, which is as good.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange; the alternative is a large C build")]
    rustls::crypto::ring::default_provider().install_default().ok();
    let config = ClientConfig {
        protocol,
        read_timeout: Some(NETWORK_TIMEOUT),
        connect_timeout: Some(NETWORK_TIMEOUT),
        user_agent: concat!("vmtool/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    config.try_into().map_err(io::Error::other)
}

/// Whether `registry`, which is a host with an optional port, is on this machine.
fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl RegistryClient {
    /// Fetches the index or manifest that the reference names. If a registry on this machine does not answer HTTPS,
    /// this client switches to plain HTTP, as Docker does.
    fn fetch_top_document(&mut self) -> io::Result<Vec<u8>> {
        let host = self.reference.registry();
        let mut result = self.pull_manifest(&self.reference);
        let is_connect_error = matches!(&result, Err(OciDistributionError::RequestError(error)) if error.is_connect());
        if is_connect_error && is_loopback(host) {
            tracing::debug!(host, "trying the local registry without TLS");
            self.client = new_client(ClientProtocol::HttpsExcept(vec![host.to_owned()]))?;
            match self.pull_manifest(&self.reference) {
                // A TLS server answers plain HTTP with 400. The user then needs to see the first error, about TLS.
                Err(OciDistributionError::ServerError { code: 400, .. }) => {}
                over_http => result = over_http,
            }
        }
        documents::read_document(result.map_err(|error| self.explain(&error))?.reader())
    }

    fn pull_manifest(&self, reference: &Reference) -> Result<Bytes, OciDistributionError> {
        let pull = self.client.pull_manifest_raw(reference, &self.auth, &MANIFEST_TYPES);
        self.runtime.block_on(pull).map(|(bytes, _)| bytes)
    }

    /// Turns an error of the OCI client into a message that says what the user can do.
    fn explain(&self, error: &OciDistributionError) -> io::Error {
        let has_code = |wanted: &[OciErrorCode]| {
            let OciDistributionError::RegistryError { envelope, .. } = error else { return false };
            envelope.errors.iter().any(|reported| wanted.contains(&reported.code))
        };
        let is_denied = matches!(
            error,
            OciDistributionError::UnauthorizedError { .. } | OciDistributionError::AuthenticationFailure(_)
        ) || has_code(&[OciErrorCode::Unauthorized, OciErrorCode::Denied]);
        let host = self.reference.registry();
        let cause = text::describe(error);
        let message = if is_denied && matches!(self.auth, RegistryAuth::Anonymous) {
            format!("{host} wants a login, or has no such image; check the name, or run 'docker login {host}'")
        } else if is_denied {
            format!(
                "{host} refused your login, or has no such image; check the name, or run 'docker login {host}' again"
            )
        } else if has_code(&[OciErrorCode::ManifestUnknown, OciErrorCode::NameUnknown]) {
            format!("{host} has no such image; check the name and the tag")
        } else if matches!(error, OciDistributionError::RequestError(_)) {
            format!("cannot reach {host} ({cause}); check the name, HTTPS_PROXY and SSL_CERT_FILE")
        } else {
            format!("{host} failed: {cause}")
        };
        io::Error::other(message)
    }
}

/// A blocking reader of a blob that is being downloaded.
struct BlobReader {
    stream: SizedStream,
    /// The bytes that have been received and not yet read.
    chunk: Bytes,
    has_ended: bool,
    registry: Rc<RegistryClient>,
}

impl BlobReader {
    /// Starts the download. The blob is requested by its digest alone, because the `urls` in a descriptor would let an
    /// image direct the host to any address.
    fn open(registry: Rc<RegistryClient>, digest: &Digest) -> io::Result<Self> {
        let digest = digest.to_string();
        let stream = registry.runtime.block_on(registry.client.pull_blob_stream(&registry.reference, &*digest));
        let stream = stream.map_err(|error| registry.explain(&error))?;
        Ok(Self { stream, chunk: Bytes::new(), has_ended: false, registry })
    }
}

impl Read for BlobReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() && !self.has_ended {
            let next = self.registry.runtime.block_on(self.stream.next());
            self.has_ended = !matches!(next, Some(Ok(_)));
            let broken = |error: io::Error| {
                io::Error::other(format!("the download failed ({}); pull it again", text::describe(&error)))
            };
            self.chunk = next.transpose().map_err(broken)?.unwrap_or_default();
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_on_this_machine_is_loopback() {
        for registry in ["localhost", "localhost:5000", "127.0.0.1:5000", "[::1]:5000"] {
            assert!(is_loopback(registry), "{registry}");
        }
    }

    #[test]
    fn other_registries_are_not_loopback() {
        for registry in ["reg.test", "localhost.reg.test:5000", "10.0.0.1:5000", "127.0.0.1.reg.test"] {
            assert!(!is_loopback(registry), "{registry}");
        }
    }
}
