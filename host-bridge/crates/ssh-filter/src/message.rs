//! The messages of the agent protocol (draft-ietf-sshm-ssh-agent), without the length that precedes each on a socket.

use ssh_key::encoding::{Decode, Decoder, Error, Reader};

use crate::PublicKey;

/// The longest request that is read. One that holds two certificates of large RSA keys takes a quarter of this.
pub const MAX_REQUEST_SIZE: usize = 32 << 10;
/// The reply to a request that is refused.
pub const FAILURE: &[u8] = &[5];
/// The reply to a session binding that is accepted.
pub const SUCCESS: &[u8] = &[6];
/// The request for the list of keys.
pub const LIST_KEYS: &[u8] = &[REQUEST_IDENTITIES];

const REQUEST_IDENTITIES: u8 = 11;
const IDENTITIES_ANSWER: u8 = 12;
pub(crate) const SIGN_REQUEST: u8 = 13;
const SIGN_RESPONSE: u8 = 14;
pub(crate) const EXTENSION: u8 = 27;
/// The requests that add or remove keys, of any kind.
const KEY_CHANGES: [u8; 7] = [17, 18, 19, 20, 21, 25, 26];
pub(crate) const SESSION_BIND: &[u8] = b"session-bind@openssh.com";
pub(crate) const SSHSIG_MAGIC: &[u8] = b"SSHSIG";
pub(crate) const USERAUTH_REQUEST: u8 = 50;
pub(crate) const HOST_BOUND_METHOD: &[u8] = b"publickey-hostbound-v00@openssh.com";

/// A request from the guest.
pub(crate) enum Request {
    ListKeys,
    Sign {
        key: Vec<u8>,
        data: Vec<u8>,
    },
    BindSession {
        host_key: Vec<u8>,
        session_id: Vec<u8>,
        signature: Vec<u8>,
        is_forwarding: bool,
    },
    /// The question which extensions the agent has.
    Query,
    ChangeKeys,
    Other,
}

impl Request {
    pub fn parse(message: &[u8]) -> Result<Self, Error> {
        let mut fields = Decoder::from_bytes(message)?;
        let request = match u8::decode(&mut fields)? {
            REQUEST_IDENTITIES => Self::ListKeys,
            SIGN_REQUEST => {
                let (key, data) = (bytes(&mut fields)?, bytes(&mut fields)?);
                // The flags only choose the hash of an RSA signature.
                u32::decode(&mut fields)?;
                Self::Sign { key, data }
            }
            EXTENSION => match bytes(&mut fields)?.as_slice() {
                SESSION_BIND => Self::BindSession {
                    host_key: bytes(&mut fields)?,
                    session_id: bytes(&mut fields)?,
                    signature: bytes(&mut fields)?,
                    is_forwarding: u8::decode(&mut fields)? != 0,
                },
                b"query" => Self::Query,
                _ => return Ok(Self::Other),
            },
            kind if KEY_CHANGES.contains(&kind) => return Ok(Self::ChangeKeys),
            _ => return Ok(Self::Other),
        };
        fields.finish(request)
    }
}

/// The data that a request asks to have signed.
pub(crate) enum SignedData {
    /// What `ssh-keygen -Y sign` signs, as OpenSSH's `PROTOCOL.sshsig` defines it.
    SshSig { namespace: Vec<u8>, hash: &'static str, digest: Vec<u8> },
    /// A login with a public key, as in section 7 of RFC 4252. OpenSSH's host-bound method adds `host_key`.
    Login { session_id: Vec<u8>, user: String, key: Vec<u8>, host_key: Option<Vec<u8>> },
}

impl SignedData {
    /// Returns `None` unless `data` has exactly one of the two forms.
    pub fn parse(data: &[u8]) -> Option<Self> {
        match data.strip_prefix(SSHSIG_MAGIC) {
            Some(rest) => Self::parse_sshsig(rest),
            None => Self::parse_login(data),
        }
    }

    fn parse_sshsig(data: &[u8]) -> Option<Self> {
        let mut fields = Decoder::from_bytes(data).ok()?;
        let mut next = || bytes(&mut fields).ok();
        let (namespace, reserved, hash, digest) = (next()?, next()?, next()?, next()?);
        let hash = match (&reserved[..], &hash[..], digest.len()) {
            (b"", b"sha256", 32) => "sha256",
            (b"", b"sha512", 64) => "sha512",
            _ => return None,
        };
        fields.finish(Self::SshSig { namespace, hash, digest }).ok()
    }

    fn parse_login(data: &[u8]) -> Option<Self> {
        let mut fields = Decoder::from_bytes(data).ok()?;
        let session_id = bytes(&mut fields).ok()?;
        let kind = u8::decode(&mut fields).ok()?;
        let user = String::decode(&mut fields).ok()?;
        let (service, method) = (bytes(&mut fields).ok()?, bytes(&mut fields).ok()?);
        let has_signature = u8::decode(&mut fields).ok()?;
        let (_algorithm, key) = (bytes(&mut fields).ok()?, bytes(&mut fields).ok()?);
        let host_key = match (kind, &service[..], &method[..], has_signature) {
            (USERAUTH_REQUEST, b"ssh-connection", b"publickey", 1) => None,
            (USERAUTH_REQUEST, b"ssh-connection", HOST_BOUND_METHOD, 1) => Some(bytes(&mut fields).ok()?),
            _ => return None,
        };
        fields.finish(Self::Login { session_id, user, key, host_key }).ok()
    }
}

/// Reads a field that has its length before it.
fn bytes(fields: &mut Decoder<impl Reader>) -> Result<Vec<u8>, Error> {
    Vec::decode(fields)
}

/// Returns `bytes` after their length, as a field of a message or as a whole message on a socket.
pub fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes(), bytes].concat()
}

/// Returns the reply that lists `keys`. It has none of their comments, which often name the user's files and machines.
pub fn key_list(keys: &[PublicKey]) -> Vec<u8> {
    let mut reply = vec![IDENTITIES_ANSWER];
    reply.extend(u32::try_from(keys.len()).unwrap_or(u32::MAX).to_be_bytes());
    reply.extend(keys.iter().flat_map(|key| [with_length(&key.0), with_length(b"vmtool")].concat()));
    reply
}

/// Parses an agent's reply to [`LIST_KEYS`].
pub fn parse_key_list(reply: &[u8]) -> Option<Vec<PublicKey>> {
    let mut fields = Decoder::from_bytes(reply.strip_prefix(&[IDENTITIES_ANSWER])?).ok()?;
    let count = u32::decode(&mut fields).ok()?;
    let next_key = |_| {
        let (key, _comment) = (bytes(&mut fields).ok()?, bytes(&mut fields).ok()?);
        Some(PublicKey(key))
    };
    (0..count).map(next_key).collect()
}

/// Whether an agent's reply holds a signature.
pub fn is_signature(reply: &[u8]) -> bool {
    reply.first() == Some(&SIGN_RESPONSE)
}
