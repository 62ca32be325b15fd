//! A public key or a certificate, as agents name it.

use ssh_key::HashAlg;

/// A public key or a certificate in the wire format. It may be of any type, and may be malformed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublicKey(pub Vec<u8>);

impl PublicKey {
    /// Parses a line such as `ssh-ed25519 AAAA... comment`.
    pub fn from_line(line: &str) -> Option<Self> {
        let words: Vec<_> = line.trim_start_matches('\u{feff}').split_whitespace().take(2).collect();
        ssh_key::PublicKey::from_openssh(&words.join(" ")).ok()?.to_bytes().ok().map(Self)
    }

    /// Returns the key as the line of a `.pub` file, without a comment or a line break.
    pub fn to_line(&self) -> Option<String> {
        ssh_key::PublicKey::from_bytes(&self.0).ok()?.to_openssh().ok()
    }

    /// Returns the fingerprint that `ssh-add -l` prints.
    pub fn fingerprint(&self) -> String {
        match self.plain() {
            Some(key) => key.fingerprint(HashAlg::Sha256).to_string(),
            None => "a malformed key".to_owned(),
        }
    }

    /// Whether both have the same private key, as a key and its certificate do.
    pub fn has_same_private_key(&self, other: &Self) -> bool {
        self.plain().is_some_and(|key| Some(key) == other.plain())
    }

    /// Returns the key itself, without the certificate around it.
    fn plain(&self) -> Option<ssh_key::public::KeyData> {
        let parsed = ssh_key::PublicKey::from_bytes(&self.0).ok()?;
        let key = parsed.key_data();
        Some(key.certificate().map_or(key, |certificate| certificate.public_key()).clone())
    }
}
