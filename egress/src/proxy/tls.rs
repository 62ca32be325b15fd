//! Terminates TLS: it connects to the real server as a client, and poses as that server to the guest.
//!
//! The guest's certificates come from a certificate authority (CA) whose key never leaves this process.

use std::io;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use time::{Duration, OffsetDateTime};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::rules::Host;

/// How long before its creation a certificate becomes valid, so that a guest whose clock is behind still accepts it.
const BACKDATING: Duration = Duration::days(7);
/// How long a certificate stays valid. Browsers refuse one whose validity is much longer.
const LIFETIME: Duration = Duration::days(365);

/// This VM's CA, and the settings for verifying upstream servers.
pub struct TlsContext {
    authority: CertifiedIssuer<'static, KeyPair>,
    upstream_config: ClientConfig,
}

impl TlsContext {
    /// Creates a new CA. Upstream servers are verified against `roots`.
    pub fn new(roots: Vec<CertificateDer<'static>>) -> io::Result<Self> {
        let mut trusted = RootCertStore::empty();
        trusted.add_parsable_certificates(roots);
        let mut params = certificate_params("vmtool session authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let authority = KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(params, key));
        Ok(Self { authority: authority.map_err(io::Error::other)?, upstream_config: client_config(trusted)? })
    }

    /// Returns the CA's certificate, which the guest must trust.
    pub fn ca_certificate(&self) -> &CertificateDer<'static> {
        self.authority.der()
    }

    /// Makes a TLS connection as the client. It succeeds only if the server proves that it is `host`.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        host: &Host,
        alpn_protocols: Vec<Vec<u8>>,
    ) -> io::Result<client::TlsStream<S>> {
        let mut config = self.upstream_config.clone();
        config.alpn_protocols = alpn_protocols;
        let name = ServerName::try_from(host.to_unbracketed_string()).map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    }

    /// Accepts a TLS connection from the guest, with a new certificate for `host`.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        host: &Host,
        alpn_protocol: Option<&[u8]>,
    ) -> io::Result<server::TlsStream<S>> {
        let (certificate, key) = self.issue_certificate(host).map_err(io::Error::other)?;
        let mut config = ServerConfig::builder_with_provider(self.upstream_config.crypto_provider().clone())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key.into())
            .map_err(io::Error::other)?;
        config.alpn_protocols.extend(alpn_protocol.map(<[u8]>::to_vec));
        // This configuration serves one connection, so nothing could be resumed.
        config.send_tls13_tickets = 0;
        TlsAcceptor::from(Arc::new(config)).accept(stream).await
    }

    /// Creates a key and a certificate for `host`. That takes a fraction of a millisecond, so they are not cached.
    fn issue_certificate(
        &self,
        host: &Host,
    ) -> Result<(CertificateDer<'static>, PrivatePkcs8KeyDer<'static>), rcgen::Error> {
        let key = KeyPair::generate()?;
        let mut params = certificate_params("vmtool proxy");
        params.subject_alt_names = CertificateParams::new([host.to_unbracketed_string()])?.subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python's strict certificate checks require this extension.
        params.use_authority_key_identifier_extension = true;
        Ok((params.signed_by(&key, &self.authority)?.into(), key.serialize_der().into()))
    }
}

/// Returns the parameters that the CA's and the servers' certificates have in common.
fn certificate_params(common_name: &str) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = now - BACKDATING;
    params.not_after = now + LIFETIME;
    params
}

/// Builds the settings of a TLS client that trusts the roots in `trusted`.
#[allow(deprecated, reason = "ring has no post-quantum key exchange; the alternative is a large C build")]
pub fn client_config(trusted: RootCertStore) -> io::Result<ClientConfig> {
    let config = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    Ok(config.with_root_certificates(trusted).with_no_client_auth())
}
