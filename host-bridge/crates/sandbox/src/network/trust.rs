//! The certificates that the guest trusts: the host's, and the authority of the egress process if it has work to do.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base64::Engine;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::guest::Environment;
use vmtool_protocol::setup::Setup;
use vmtool_settings::Settings;
use vmtool_store::image::Image;

use crate::plan::Plan;

const BUNDLE: &str = "/run/vmtool/trust/ca-certificates.crt";
const JAVA_STORE: &str = "/run/vmtool/trust/cacerts";
/// Each names a bundle to a program that would otherwise use its own.
const VARIABLES: &str = "SSL_CERT_FILE CURL_CA_BUNDLE GIT_SSL_CAINFO REQUESTS_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS \
    CARGO_HTTP_CAINFO AWS_CA_BUNDLE NIX_SSL_CERT_FILE DENO_CERT HTTPLIB2_CA_CERTS GRPC_DEFAULT_SSL_ROOTS_FILE_PATH";
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const SYSTEM_JAVA_STORES: [&str; 2] = ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
const STORES_IN_JDK: [&str; 2] = ["lib/security/cacerts", "jre/lib/security/cacerts"];

#[derive(Default)]
pub struct Trust {
    /// The host's store, in DER, by which the egress process verifies hosts. Empty if it terminates no TLS.
    pub roots: Vec<Vec<u8>>,
    /// What the guest gets in place of the system's stores, unless those will do.
    for_guest: Option<BTreeSet<Vec<u8>>>,
}

impl Trust {
    pub fn load(settings: &Settings, terminates_tls: bool) -> Self {
        let named = |variable| settings.user().env.get(variable).filter(|path| !path.is_empty()).map(Path::new);
        let own_files: BTreeSet<_> =
            VARIABLES.split(' ').filter_map(named).filter(|file| !is_system_store(file)).collect();
        if !terminates_tls && own_files.is_empty() && named("SSL_CERT_DIR").is_none_or(is_system_store) {
            return Self::default();
        }
        let roots: Vec<_> = rustls_native_certs::load_native_certs().certs.iter().map(|root| root.to_vec()).collect();
        // With SSL_CERT_FILE set, the host's OpenSSL still has the system's folder, and Node and Java their own lists.
        let system = SYSTEM_BUNDLES.iter().map(Path::new).find(|bundle| bundle.is_file());
        let files = own_files.into_iter().chain(system).filter(|file| file.is_file());
        let more = files.flat_map(|file| rustls_native_certs::load_certs_from_paths(Some(file), None).certs);
        let for_guest = roots.iter().cloned().chain(more.map(|root| root.to_vec())).collect();
        Self { roots: if terminates_tls { roots } else { Vec::new() }, for_guest: Some(for_guest) }
    }

    /// A file that the user has chosen for the guest, and not for the `host`, stays.
    pub fn announce_in(&self, env: &mut Environment, host: &Environment) {
        for name in VARIABLES.split(' ').filter(|_| self.for_guest.is_some()) {
            if env.get(name).is_none_or(|file| host.get(name) == Some(file)) {
                env.insert(name.to_owned(), BUNDLE.to_owned());
            }
        }
    }

    pub fn install(
        &self,
        authority: Option<&Vec<u8>>,
        settings: &Settings,
        plan: &Plan,
        image: Option<&Image>,
        setup: &mut Setup,
    ) {
        let Some(of_host) = &self.for_guest else { return };
        let certificates: Vec<_> = authority.into_iter().chain(of_host).map(Vec::as_slice).collect();
        let bundle: String = certificates.iter().copied().map(pem).collect();
        setup.files.push((BUNDLE.to_owned(), Bytes(bundle.into_bytes())));
        setup.files.push((JAVA_STORE.to_owned(), Bytes(java_key_store(&certificates))));
        let bundles = SYSTEM_BUNDLES.map(|store| (store.to_owned(), BUNDLE.to_owned()));
        let java = image
            .map_or_else(|| java_stores(settings, plan), java_stores_in)
            .into_iter()
            .map(|store| (store.to_string_lossy().into_owned(), JAVA_STORE.to_owned()));
        setup.network.trust_stores = bundles.into_iter().chain(java).collect();
    }
}

/// The guest has these as they are.
fn is_system_store(path: &Path) -> bool {
    path == Path::new("/etc/ssl/certs") || SYSTEM_BUNDLES.iter().any(|bundle| path == Path::new(bundle))
}

/// Java takes no variable without printing a line about it, so each JDK's own store is replaced.
fn java_stores(settings: &Settings, plan: &Plan) -> BTreeSet<PathBuf> {
    let on_path =
        settings.find_program("java").and_then(|java| Some(java.canonicalize().ok()?.ancestors().nth(2)?.to_owned()));
    let installed = std::fs::read_dir("/usr/lib/jvm").into_iter().flatten().flatten().map(|entry| entry.path());
    let of_toolchains =
        plan.tools.toolchains.iter().flat_map(|toolchain| &toolchain.paths).filter_map(|part| part.parent());
    let homes = on_path.into_iter().chain(installed).chain(of_toolchains.map(Path::to_owned));
    let homes = homes.chain(settings.user().env.get("JAVA_HOME").map(PathBuf::from));
    let stores = homes.flat_map(|home| STORES_IN_JDK.map(|store| home.join(store)));
    let real = stores.chain(SYSTEM_JAVA_STORES.map(PathBuf::from)).filter_map(|store| store.canonicalize().ok());
    real.filter(|store| !plan.shares.iter().any(|share| share.shown.iter().any(|shown| store.starts_with(shown))))
        .collect()
}

fn java_stores_in(image: &Image) -> BTreeSet<PathBuf> {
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

/// A JKS file, which every Java reads, with the customary password.
fn java_key_store(certificates: &[&[u8]]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: usize = 2;
    let number = |value: usize, width: usize| value.to_be_bytes()[size_of::<usize>() - width..].to_vec();
    let sized = |bytes: &[u8], width| [&number(bytes.len(), width), bytes].concat();
    let mut store = [MAGIC_AND_VERSION.to_vec(), number(certificates.len(), 4)].concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let (alias, date) = (sized(format!("root{index}").as_bytes(), 2), number(0, 8));
        store.extend([number(TRUSTED_CERTIFICATE, 4), alias, date, sized(b"X.509", 2), sized(certificate, 4)].concat());
    }
    let password: Vec<_> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    // The format's fixed salt.
    let signed = [&password[..], b"Mighty Aphrodite", &store].concat();
    [&store, ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, &signed).as_ref()].concat()
}
