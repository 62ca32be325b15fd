//! Pulls from a registry, as the host: the VM's network rules do not apply.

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
use super::{Blob, Contents, credentials};
use crate::image::digest::Digest;
use crate::image::malformed;

const PATIENCE: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

struct Registry {
    runtime: Runtime,
    client: Client,
    reference: Reference,
    auth: RegistryAuth,
}

pub fn read(reference: &Reference, settings: &BaseSettings) -> io::Result<Contents> {
    let mut registry = Registry {
        runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        client: client(ClientProtocol::Https)?,
        reference: reference.clone(),
        auth: credentials::for_registry(reference, settings)?,
    };
    let mut top = registry.manifest(reference);
    // As with Docker, only a registry on this machine may do without TLS.
    if is_loopback(reference.registry())
        && matches!(&top, Err(OciDistributionError::RequestError(error)) if error.is_connect())
    {
        registry.client = client(ClientProtocol::HttpsExcept(vec![reference.registry().to_owned()]))?;
        // If it does speak TLS, the trouble with that is what the user needs to hear of.
        top = match registry.manifest(reference) {
            Err(OciDistributionError::ServerError { code: 400, .. }) => top,
            plain => plain,
        };
    }
    let top = documents::read_whole(top.map_err(|error| registry.explain(&error))?.reader())?;
    if let Some(wanted) = reference.digest() {
        Digest::try_from(wanted.to_owned()).map_err(malformed)?.check(&top)?;
    }

    let registry = Rc::new(registry);
    let manifest = |one: &Descriptor| {
        let bytes = registry.manifest(&reference.clone_with_digest(one.digest.to_string()));
        documents::read_whole(bytes.map_err(|error| registry.explain(&error))?.reader())
    };
    let blob = |one: &Descriptor| {
        let (registry, digest) = (registry.clone(), one.digest.to_string());
        let open = move || {
            // By its digest alone, since a descriptor's own addresses would let an image send us anywhere.
            let stream = registry.runtime.block_on(registry.client.pull_blob_stream(&registry.reference, &*digest));
            let stream = stream.map_err(|error| registry.explain(&error))?;
            Ok(Box::new(Download { stream, chunk: Bytes::new(), has_ended: false, registry: registry.clone() }) as _)
        };
        Blob { size: one.size, digest: Some(one.digest.clone()), open: Box::new(open) }
    };
    documents::follow(documents::parse(&top, "manifest")?, manifest, blob)
}

fn client(protocol: ClientProtocol) -> io::Result<Client> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange; the alternative is a large C build")]
    rustls::crypto::ring::default_provider().install_default().ok();
    let config = ClientConfig {
        protocol,
        read_timeout: Some(PATIENCE),
        connect_timeout: Some(PATIENCE),
        user_agent: concat!("vmtool/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    config.try_into().map_err(io::Error::other)
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Registry {
    fn manifest(&self, reference: &Reference) -> Result<Bytes, OciDistributionError> {
        let pull = self.client.pull_manifest_raw(reference, &self.auth, &MANIFEST_TYPES);
        self.runtime.block_on(pull).map(|(bytes, _)| bytes)
    }

    fn explain(&self, error: &OciDistributionError) -> io::Error {
        let has_code = |wanted: &[OciErrorCode]| matches!(error, OciDistributionError::RegistryError { envelope, .. } if envelope.errors.iter().any(|one| wanted.contains(&one.code)));
        let (host, cause) = (self.reference.registry(), text::describe(error));
        let is_denied = matches!(
            error,
            OciDistributionError::UnauthorizedError { .. } | OciDistributionError::AuthenticationFailure(_)
        ) || has_code(&[OciErrorCode::Unauthorized, OciErrorCode::Denied]);
        io::Error::other(match (error, &self.auth) {
            (_, RegistryAuth::Anonymous) if is_denied => {
                format!("{host} wants a login, or has no such image; check the name, or run 'docker login {host}'")
            }
            _ if is_denied => format!(
                "{host} refused your login, or has no such image; check the name, or run 'docker login {host}' again"
            ),
            _ if has_code(&[OciErrorCode::ManifestUnknown, OciErrorCode::NameUnknown]) => {
                format!("{host} has no such image; check the name and the tag")
            }
            (OciDistributionError::RequestError(_), _) => {
                format!("cannot reach {host} ({cause}); check the name, HTTPS_PROXY and SSL_CERT_FILE")
            }
            _ => format!("{host} failed: {cause}"),
        })
    }
}

struct Download {
    stream: SizedStream,
    chunk: Bytes,
    has_ended: bool,
    registry: Rc<Registry>,
}

impl Read for Download {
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
    fn only_this_machine_may_do_without_tls() {
        assert!(["localhost", "localhost:5000", "127.0.0.1:5000", "[::1]:5000"].into_iter().all(is_loopback));
        assert!(
            !["reg.test", "localhost.reg.test:5000", "10.0.0.1:5000", "127.0.0.1.reg.test"]
                .into_iter()
                .any(is_loopback)
        );
    }
}
