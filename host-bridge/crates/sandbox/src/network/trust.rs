//! The certificates that the guest trusts: the host's, and the authority of the egress process if that terminates TLS.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base64::Engine;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::guest::Environment;
use vmtool_protocol::setup::Setup;
use vmtool_settings::Settings;
use vmtool_store::image::Image;

use crate::plan::SharePlan;

/// The guest path of all trusted certificates, as PEM. Like [`JAVA_STORE`], it is in the set-up's `TRUST_FOLDER`.
const BUNDLE: &str = "/run/vmtool/trust/ca-certificates.crt";
/// The guest path of the same certificates, as a Java key store.
const JAVA_STORE: &str = "/run/vmtool/trust/cacerts";
/// Where `update-ca-certificates` finds our authority, when installing a package makes it rebuild the system's bundle.
const LOCAL_AUTHORITY: &str = "/usr/local/share/ca-certificates/vmtool.crt";
/// The variables, separated by spaces, that name a bundle to programs which would otherwise use their own.
const VARIABLES: &str = "SSL_CERT_FILE CURL_CA_BUNDLE GIT_SSL_CAINFO REQUESTS_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS \
    CARGO_HTTP_CAINFO AWS_CA_BUNDLE NIX_SSL_CERT_FILE DENO_CERT HTTPLIB2_CA_CERTS GRPC_DEFAULT_SSL_ROOTS_FILE_PATH";
/// The distributions' bundles. Both the usual names and the files that those are symlinks to are listed, because some
/// programs are built to open the latter, and some releases have nothing else.
const SYSTEM_BUNDLES: [&str; 11] = [
    // Debian, Ubuntu, Alpine and Gentoo.
    "/etc/ssl/certs/ca-certificates.crt",
    // Fedora, RHEL and Amazon Linux.
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/ca-trust/extracted/openssl/ca-bundle.trust.crt",
    "/etc/pki/tls/cert.pem",
    // openSUSE.
    "/etc/ssl/ca-bundle.pem",
    "/var/lib/ca-certificates/ca-bundle.pem",
    // Arch.
    "/etc/ca-certificates/extracted/tls-ca-bundle.pem",
    "/etc/ca-certificates/extracted/ca-bundle.trust.crt",
    // NixOS, and images that are built with Nix.
    "/etc/ssl/certs/ca-bundle.crt",
    // LibreSSL, and OpenSSL on Alpine and Arch.
    "/etc/ssl/cert.pem",
];
const SYSTEM_JAVA_STORES: [&str; 5] = [
    "/etc/ssl/certs/java/cacerts",
    "/etc/pki/java/cacerts",
    "/etc/pki/ca-trust/extracted/java/cacerts",
    "/etc/ca-certificates/extracted/java-cacerts.jks",
    "/var/lib/ca-certificates/java-cacerts",
];
const STORES_IN_JDK: [&str; 2] = ["lib/security/cacerts", "jre/lib/security/cacerts"];

/// The host's root certificates, as the egress process and the guest need them.
#[derive(Default)]
pub struct TrustStore {
    /// The host's store, in DER, by which the egress process verifies hosts. Empty if it terminates no TLS.
    pub roots: Vec<Vec<u8>>,
    /// The certificates that replace the guest's system stores. It is `None` if those can stay as they are.
    for_guest: Option<BTreeSet<Vec<u8>>>,
}

impl TrustStore {
    /// Reads the host's certificates. Nothing is read unless TLS is terminated or the user's variables name other
    /// stores.
    pub fn load(settings: &Settings, terminates_tls: bool) -> Self {
        let named = |variable| settings.user().env.get(variable).filter(|path| !path.is_empty()).map(Path::new);
        let custom_bundles: BTreeSet<_> =
            VARIABLES.split(' ').filter_map(named).filter(|file| !is_system_store(file)).collect();
        if !terminates_tls && custom_bundles.is_empty() && named("SSL_CERT_DIR").is_none_or(is_system_store) {
            return Self::default();
        }
        let roots: Vec<_> = rustls_native_certs::load_native_certs().certs.iter().map(|root| root.to_vec()).collect();
        // With SSL_CERT_FILE set, the host's OpenSSL still has the system's folder, and Node and Java their own lists.
        let system = SYSTEM_BUNDLES.iter().map(Path::new).find(|bundle| bundle.is_file());
        let files = custom_bundles.into_iter().chain(system).filter(|file| file.is_file());
        let more = files.flat_map(|file| rustls_native_certs::load_certs_from_paths(Some(file), None).certs);
        let for_guest = roots.iter().cloned().chain(more.map(|root| root.to_vec())).collect();
        Self { roots: if terminates_tls { roots } else { Vec::new() }, for_guest: Some(for_guest) }
    }

    /// Points a command's certificate variables at the guest's bundle. A value that differs from the one in `host` is
    /// kept, because the user has chosen it for the guest.
    pub fn set_variables(&self, env: &mut Environment, host: &Environment) {
        if self.for_guest.is_none() {
            return;
        }
        for name in VARIABLES.split(' ') {
            if env.get(name).is_none_or(|file| host.get(name) == Some(file)) {
                env.insert(name.to_owned(), BUNDLE.to_owned());
            }
        }
    }

    /// Adds the bundle and the Java store to `setup`, with the list of the guest's stores that they replace.
    pub fn install(
        &self,
        authority: Option<&Vec<u8>>,
        settings: &Settings,
        plan: &SharePlan,
        image: Option<&Image>,
        setup: &mut Setup,
    ) {
        let Some(of_host) = &self.for_guest else { return };
        let certificates: Vec<_> = authority.into_iter().chain(of_host).map(Vec::as_slice).collect();
        let bundle: String = certificates.iter().copied().map(pem).collect();
        setup.files.push((BUNDLE.to_owned(), Bytes(bundle.into_bytes())));
        setup.files.push((JAVA_STORE.to_owned(), Bytes(java_key_store(&certificates))));
        setup.files.extend(authority.map(|authority| (LOCAL_AUTHORITY.to_owned(), Bytes(pem(authority).into_bytes()))));
        let bundles = SYSTEM_BUNDLES.map(|store| (store.to_owned(), BUNDLE.to_owned()));
        let java_stores = match image {
            Some(image) => java_stores_of_image(image),
            None => java_stores_of_host(settings, plan),
        };
        let java = java_stores.iter().map(|store| (store.to_string_lossy().into_owned(), JAVA_STORE.to_owned()));
        setup.network.trust_stores = bundles.into_iter().chain(java).collect();
    }
}

/// Whether `path` is one of the system's own stores, which the guest already has.
fn is_system_store(path: &Path) -> bool {
    path == Path::new("/etc/ssl/certs") || SYSTEM_BUNDLES.iter().any(|bundle| path == Path::new(bundle))
}

/// Returns the stores of the host's JDKs that are not in a share. Each one is replaced, because Java prints a line
/// whenever it takes an option from a variable.
fn java_stores_of_host(settings: &Settings, plan: &SharePlan) -> BTreeSet<PathBuf> {
    let on_path =
        settings.find_program("java").and_then(|java| Some(java.canonicalize().ok()?.ancestors().nth(2)?.to_owned()));
    let installed = std::fs::read_dir("/usr/lib/jvm").into_iter().flatten().flatten().map(|entry| entry.path());
    let of_toolchains =
        plan.tools.toolchains.iter().flat_map(|toolchain| &toolchain.paths).filter_map(|part| part.parent());
    let homes = on_path.into_iter().chain(installed).chain(of_toolchains.map(Path::to_owned));
    let homes = homes.chain(settings.user().env.get("JAVA_HOME").map(PathBuf::from));
    let stores = homes.flat_map(|home| STORES_IN_JDK.map(|store| home.join(store)));
    let real = stores.chain(SYSTEM_JAVA_STORES.map(PathBuf::from)).filter_map(|store| store.canonicalize().ok());
    let is_shared =
        |store: &Path| plan.shares.iter().flat_map(|share| &share.shown).any(|shown| store.starts_with(shown));
    real.filter(|store| !is_shared(store)).collect()
}

/// Returns the places where an image may have a Java store.
fn java_stores_of_image(image: &Image) -> BTreeSet<PathBuf> {
    let in_jdk = image
        .record
        .env
        .get("JAVA_HOME")
        .into_iter()
        .flat_map(|home| STORES_IN_JDK.map(|store| Path::new(home).join(store)));
    in_jdk.chain(SYSTEM_JAVA_STORES.map(PathBuf::from)).collect()
}

fn pem(certificate: &[u8]) -> String {
    let lines: String =
        certificate.chunks(48).map(|line| base64::prelude::BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// Builds a key store in the JKS format, which every Java version reads, with the customary password `changeit`.
fn java_key_store(certificates: &[&[u8]]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: usize = 2;
    let big_endian = |value: usize, width: usize| value.to_be_bytes()[size_of::<usize>() - width..].to_vec();
    let length_prefixed = |bytes: &[u8], width| [&big_endian(bytes.len(), width), bytes].concat();
    let mut store = [MAGIC_AND_VERSION.to_vec(), big_endian(certificates.len(), 4)].concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let alias = length_prefixed(format!("root{index}").as_bytes(), 2);
        let date = big_endian(0, 8);
        store.extend(
            [
                big_endian(TRUSTED_CERTIFICATE, 4),
                alias,
                date,
                length_prefixed(b"X.509", 2),
                length_prefixed(certificate, 4),
            ]
            .concat(),
        );
    }
    let password: Vec<_> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    // The format's fixed salt.
    let signed = [&password[..], b"Mighty Aphrodite", &store].concat();
    [&store, ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, &signed).as_ref()].concat()
}
