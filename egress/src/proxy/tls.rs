//! Both halves of a terminated connection, and the authority whose key never leaves this process.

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

/// So that a guest whose clock has fallen behind still takes a certificate.
const BACKDATING: Duration = Duration::days(7);
/// Within what browsers accept.
const LIFETIME: Duration = Duration::days(365);

pub struct Tls {
    authority: CertifiedIssuer<'static, KeyPair>,
    toward_hosts: ClientConfig,
}

impl Tls {
    pub fn new(roots: Vec<CertificateDer<'static>>) -> io::Result<Self> {
        let mut trusted = RootCertStore::empty();
        trusted.add_parsable_certificates(roots);
        let mut params = params_for("vmtool session authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let authority = KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(params, key));
        Ok(Self { authority: authority.map_err(io::Error::other)?, toward_hosts: client_config(trusted)? })
    }

    pub fn authority(&self) -> &CertificateDer<'static> {
        self.authority.der()
    }

    /// Succeeds only if the peer proves to be `host`.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        host: &Host,
        protocols: Vec<Vec<u8>>,
    ) -> io::Result<client::TlsStream<S>> {
        let mut config = self.toward_hosts.clone();
        config.alpn_protocols = protocols;
        let name = ServerName::try_from(host.bare()).map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    }

    /// Answers the guest as `host`.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        host: &Host,
        protocol: Option<&[u8]>,
    ) -> io::Result<server::TlsStream<S>> {
        let (certificate, key) = self.issue(host).map_err(io::Error::other)?;
        let config = ServerConfig::builder_with_provider(self.toward_hosts.crypto_provider().clone())
            .with_safe_default_protocol_versions();
        let config =
            config.map_err(io::Error::other)?.with_no_client_auth().with_single_cert(vec![certificate], key.into());
        let mut config = config.map_err(io::Error::other)?;
        config.alpn_protocols.extend(protocol.map(<[u8]>::to_vec));
        // This configuration serves one connection, so nothing could be resumed.
        config.send_tls13_tickets = 0;
        TlsAcceptor::from(Arc::new(config)).accept(stream).await
    }

    /// Takes a fraction of a millisecond, so there is no cache to bound.
    fn issue(&self, host: &Host) -> Result<(CertificateDer<'static>, PrivatePkcs8KeyDer<'static>), rcgen::Error> {
        let (mut params, key) = (params_for("vmtool proxy"), KeyPair::generate()?);
        params.subject_alt_names = CertificateParams::new([host.bare()])?.subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python's strict checks demand it.
        params.use_authority_key_identifier_extension = true;
        Ok((params.signed_by(&key, &self.authority)?.into(), key.serialize_der().into()))
    }
}

fn params_for(name: &str) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), OffsetDateTime::now_utc());
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (now - BACKDATING, now + LIFETIME);
    params
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange; the alternative is a large C build")]
pub fn client_config(trusted: RootCertStore) -> io::Result<ClientConfig> {
    let config = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    Ok(config.with_root_certificates(trusted).with_no_client_auth())
}
