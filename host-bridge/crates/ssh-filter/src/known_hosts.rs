//! What the user's `known_hosts` says about one server, and whether a session binding comes from that server.

use signature::Verifier;
use ssh_key::public::KeyData;
use ssh_key::{Certificate, HashAlg, Signature};

const AUTHORITY_MARKER: &str = "@cert-authority";
const REVOKED_MARKER: &str = "@revoked";

/// The keys by which the user knows one server.
#[derive(Debug, Clone, Default)]
pub struct KnownHost {
    /// The name that a certificate must list.
    name: String,
    keys: Vec<KeyData>,
    authorities: Vec<KeyData>,
    revoked: Vec<KeyData>,
}

impl KnownHost {
    /// Takes the `lines` of `known_hosts` that match the server `name`, as `ssh-keygen -F` prints them.
    pub fn from_matching_lines(name: &str, lines: &str) -> Self {
        let mut host = Self { name: name.to_owned(), ..Self::default() };
        for line in lines.lines().filter(|line| !line.starts_with('#')) {
            let (list, kind, key) = match line.split_whitespace().collect::<Vec<_>>()[..] {
                [AUTHORITY_MARKER, _hosts, kind, key, ..] => (&mut host.authorities, kind, key),
                [REVOKED_MARKER, _hosts, kind, key, ..] => (&mut host.revoked, kind, key),
                [_hosts, kind, key, ..] => (&mut host.keys, kind, key),
                _ => continue,
            };
            list.extend(ssh_key::PublicKey::from_openssh(&format!("{kind} {key}")).map(KeyData::from));
        }
        host
    }

    /// Whether no server could prove to be this one.
    pub fn is_unknown(&self) -> bool {
        self.keys.iter().chain(&self.authorities).all(|key| self.revoked.contains(key))
    }

    /// The name under which [`Self::to_lines`] lists the keys.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the same facts as lines of `known_hosts`, which name no other host and have no comment.
    pub fn to_lines(&self) -> String {
        let lists = [("", &self.keys), (AUTHORITY_MARKER, &self.authorities), (REVOKED_MARKER, &self.revoked)];
        let line = |marker: &str, key: &KeyData| {
            let key = ssh_key::PublicKey::from(key.clone()).to_openssh().ok()?;
            Some(format!("{marker} {} {key}\n", self.name).trim_start().to_owned())
        };
        lists.into_iter().flat_map(|(marker, keys)| keys.iter().filter_map(move |key| line(marker, key))).collect()
    }

    /// Whether `host_key` is this server's at the Unix time `now`, and has signed `session_id`.
    pub(crate) fn has_signed(&self, host_key: &[u8], session_id: &[u8], signature: &[u8], now: u64) -> bool {
        let (Ok(presented), Ok(signature)) = (ssh_key::PublicKey::from_bytes(host_key), Signature::try_from(signature))
        else {
            return false;
        };
        let certificate = presented.key_data().certificate();
        let key = certificate.map_or(presented.key_data(), Certificate::public_key);
        let is_revoked = self.revoked.contains(key)
            || certificate.is_some_and(|certificate| self.revoked.contains(certificate.signature_key()));
        let is_known = self.keys.contains(key) || certificate.is_some_and(|one| self.is_certified_by(one, now));
        is_known && !is_revoked && key.verify(session_id, &signature).is_ok()
    }

    fn is_certified_by(&self, certificate: &Certificate, now: u64) -> bool {
        let authority = certificate.signature_key();
        // The authority is compared first, so that no arithmetic is done with a key that the guest has chosen.
        self.authorities.contains(authority)
            && certificate.cert_type().is_host()
            && certificate.valid_principals().contains(&self.name)
            && certificate.critical_options().is_empty()
            && certificate.validate_at(now, [&authority.fingerprint(HashAlg::Sha256)]).is_ok()
    }
}
