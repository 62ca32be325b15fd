//! The fuzz target for the filter, and the well-formed messages that it and the tests start from.

use std::sync::LazyLock;

use signature::Signer;
use ssh_key::encoding::Encode;
use ssh_key::private::Ed25519Keypair;

use crate::message::{
    self, EXTENSION, HOST_BOUND_METHOD, SESSION_BIND, SIGN_REQUEST, SSHSIG_MAGIC, USERAUTH_REQUEST, with_length,
};
use crate::{Action, Filter, Grants, KnownHost, LoginGrant, PublicKey};

pub(crate) const SESSION: &[u8] = &[1; 32];
pub(crate) const OTHER_SESSION: &[u8] = &[2; 32];
pub(crate) const USER_KEY: u8 = 1;
pub(crate) const GRANTED_SERVER: u8 = 2;
pub(crate) const OTHER_SERVER: u8 = 3;

pub(crate) fn key_pair(seed: u8) -> Ed25519Keypair {
    Ed25519Keypair::from_seed(&[seed; 32])
}

pub(crate) fn key(seed: u8) -> PublicKey {
    PublicKey(ssh_key::PublicKey::from(key_pair(seed).public).to_bytes().expect("a key can be encoded"))
}

/// Returns grants for git signatures with [`USER_KEY`], and for logins as `git` to [`GRANTED_SERVER`].
pub(crate) fn grants() -> Grants {
    let line = format!("a.test {}", key(GRANTED_SERVER).to_line().expect("the key is well-formed"));
    let login = LoginGrant { user: Some("git".to_owned()), server: KnownHost::from_matching_lines("a.test", &line) };
    Grants { signing_key: Some(key(USER_KEY)), logins: vec![login] }
}

fn fields(values: &[&[u8]]) -> Vec<u8> {
    values.iter().flat_map(|value| with_length(value)).collect()
}

/// Returns the binding to a session that the key `signer` has signed, and in which the server presented `host_key`.
pub(crate) fn bind(host_key: &PublicKey, signer: u8, session: &[u8], is_forwarding: bool) -> Vec<u8> {
    let signature: ssh_key::Signature = key_pair(signer).sign(session);
    let signature = signature.encode_vec().expect("a signature can be encoded");
    [vec![EXTENSION], fields(&[SESSION_BIND, &host_key.0, session, &signature]), vec![is_forwarding.into()]].concat()
}

pub(crate) fn sign(signer: u8, data: &[u8]) -> Vec<u8> {
    [vec![SIGN_REQUEST], fields(&[&key(signer).0, data]), vec![0; 4]].concat()
}

pub(crate) fn sshsig(namespace: &str) -> Vec<u8> {
    [SSHSIG_MAGIC, &fields(&[namespace.as_bytes(), b"", b"sha512", &[7; 64]])].concat()
}

pub(crate) fn login(session: &[u8], user: &str, server: Option<u8>) -> Vec<u8> {
    let method = if server.is_some() { HOST_BOUND_METHOD } else { b"publickey" };
    [
        fields(&[session]),
        vec![USERAUTH_REQUEST],
        fields(&[user.as_bytes(), b"ssh-connection", method]),
        vec![1],
        fields(&[b"ssh-ed25519", &key(USER_KEY).0]),
        server.map(|server| fields(&[&key(server).0])).unwrap_or_default(),
    ]
    .concat()
}

/// Sends the filter one connection's messages. Each four bytes of `input` choose a well-formed message and damage it, or
/// take the rest of the input as a message.
///
/// It panics if anything would be signed but git's data, or a login as `git` in the one session of the granted server.
pub fn agent_requests(input: &[u8]) {
    static GRANTS: LazyLock<Grants> = LazyLock::new(grants);
    static MESSAGES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
        vec![
            bind(&key(GRANTED_SERVER), GRANTED_SERVER, SESSION, false),
            bind(&key(GRANTED_SERVER), GRANTED_SERVER, SESSION, true),
            bind(&key(GRANTED_SERVER), OTHER_SERVER, OTHER_SESSION, false),
            bind(&key(OTHER_SERVER), OTHER_SERVER, OTHER_SESSION, false),
            sign(USER_KEY, &sshsig("git")),
            sign(USER_KEY, &sshsig("gin")),
            sign(USER_KEY, &login(SESSION, "git", None)),
            sign(USER_KEY, &login(SESSION, "git", Some(GRANTED_SERVER))),
            sign(USER_KEY, &login(SESSION, "gin", None)),
            sign(USER_KEY, &login(OTHER_SESSION, "git", None)),
            message::LIST_KEYS.to_vec(),
        ]
    });
    let mut filter = Filter::default();
    let mut is_bound = false;
    let mut rest = input;
    while let Some((&[choice, offset, flipped_bits, cut], later)) = rest.split_first_chunk() {
        rest = later;
        let mut request = MESSAGES.get(usize::from(choice % 12)).map_or(rest, Vec::as_slice).to_vec();
        if let Some(byte) = request.get_mut(usize::from(offset)).filter(|_| choice & 0x80 != 0) {
            *byte ^= flipped_bits;
        }
        if choice & 0x40 != 0 && cut & 1 != 0 {
            request.truncate(cut.into());
        }
        message::parse_key_list(&request);
        // The data follows the request's type, the key and the data's own length.
        let data = request.get(1 + 4 + 51 + 4..).unwrap_or_default();
        match filter.decide(&GRANTS, &request, 0) {
            Ok(Action::Acknowledge) => is_bound = true,
            Ok(Action::SignForGit { .. }) => assert!(!is_bound && data.starts_with(b"SSHSIG\0\0\0\x03git")),
            Ok(Action::SignLogin { key, .. }) => {
                let start = [&with_length(SESSION)[..], &[USERAUTH_REQUEST], &with_length(b"git")].concat();
                assert!(is_bound && request[1 + 4 + key.0.len() + 4..].starts_with(&start));
            }
            Ok(Action::Decline | Action::ListKeys { .. }) | Err(_) => {}
        }
    }
}
