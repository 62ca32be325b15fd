//! The session's certificate authority, in the places where each distribution keeps its certificates.

use super::{in_home, project};

/// The real files, to which the better-known names are symlinks, in Fedora, Arch and openSUSE.
const BUNDLES: &str = "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem etc/ca-certificates/extracted/tls-ca-bundle.pem \
    var/lib/ca-certificates/ca-bundle.pem";
const JAVA_STORES: &str = "etc/pki/ca-trust/extracted/java/cacerts etc/ca-certificates/extracted/java-cacerts.jks \
    var/lib/ca-certificates/java-cacerts";

#[test]
fn each_distributions_own_store_gets_the_authority() {
    let project = project();
    project.host(&format!(
        "cd; for store in {BUNDLES} {JAVA_STORES}; do install -D -m 444 /dev/null root/$store; done
         tar -c --owner=0 --group=0 -f stores.tar -C root .; umoci raw add-layer --image layout:busybox stores.tar"
    ));
    let compare = format!(
        "cd /; for store in {BUNDLES}; do cmp $store $SSL_CERT_FILE; done
         for store in {JAVA_STORES}; do cmp $store /run/vmtool/trust/cacerts; done"
    );
    let image = in_home(&project, "layout:busybox");
    project.serve(&["--image", &image, "--allow-host", "GET api.test"]).sh(&compare);
}
