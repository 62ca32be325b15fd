//! Recognises a secret file by its name and, for some names, by its content.

use std::path::Path;

use memchr::memmem;

use super::folded_path::FoldedPath;
use super::rules::{Patterns, Rules};

/// Files that are secrets whatever they contain.
#[rustfmt::skip]
const BY_NAME: &[&str] = &[
    "*.env", ".env[._~-]*", "[#].env*", "*.env~", "*.env.{local,bak,backup,old,orig}", ".envrc.*", ".dev.vars", ".dev.vars.*",
    "id_{rsa,dsa,ecdsa,ed25519,ecdsa_sk,ed25519_sk}", "*.{p12,pfx,ppk,jks,keystore}",
    ".netrc", ".git-credentials", ".pgpass", ".pypirc", ".vault-token", "**/.aws/credentials",
];
/// Files that are secrets unless they contain only a certificate or a public key.
const UNLESS_PUBLIC: &[&str] = &["*.{pem,key,p8}"];
/// Files that are secrets if they contain a private key or a token.
const IF_PRIVATE: &[&str] = &[
    "id_{rsa,dsa,ecdsa,ed25519}*",
    "*_{rsa,ecdsa,ed25519,key}",
    "*.asc",
    "*{credential,service?account,serviceaccount}*.json",
    ".npmrc",
];
/// Exceptions from the lists above.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "*[._-]{example,sample,template,dist,defaults,schema,tpl,tmpl}", ".env.{example,sample,template}.*", "*.d.ts",
    "{example,sample,template,defaults}.env", "*[._-]{example,sample,template,defaults}.env",
    "debug.keystore",
];
/// The places in which neither the lists above nor the user's `mask` patterns apply.
///
/// Packages ship keys and `.env` files for their tests, and must stay removable.
/// In `.git`, a branch may be called `api.key`.
const EXEMPT_PLACES: &[&str] = &["**/{node_modules,site-packages,.git}/**"];
/// Texts that give away a private key or a token.
const PRIVATE_MARKS: [&str; 5] = ["PRIVATE KEY", "AGE-SECRET-KEY-", "_authToken=", "_password=", "_auth="];

/// What a file's name says about whether it is a secret.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Secrecy {
    /// A `deny-read` pattern matches. There is no exception from those.
    Denied,
    /// A `mask` pattern matches.
    Masked,
    Always,
    UnlessPublic,
    IfPrivate,
}

impl Secrecy {
    /// Returns whether a file with such a name is a secret. `read` returns its content, if that can be read.
    pub fn applies(self, read: impl FnOnce() -> Option<Vec<u8>>) -> bool {
        match self {
            Self::Denied | Self::Masked | Self::Always => true,
            Self::UnlessPublic => read().is_none_or(|content| !is_public(&content)),
            Self::IfPrivate => read().is_none_or(|content| is_private(&content)),
        }
    }

    pub fn depends_on_content(self) -> bool {
        matches!(self, Self::UnlessPublic | Self::IfPrivate)
    }
}

/// The built-in patterns for secrets, and the user's.
pub(super) struct SecretPatterns {
    denied: Patterns,
    masked: Patterns,
    allowed: Patterns,
    harmless: Patterns,
    exempt_places: Patterns,
    built_in: [(Patterns, Secrecy); 3],
}

impl SecretPatterns {
    pub fn new(rules: &Rules, roots: &[FoldedPath]) -> Result<Self, ignore::Error> {
        Ok(Self {
            denied: Patterns::new(&rules.deny_read, roots)?,
            masked: Patterns::new(&rules.mask, roots)?,
            allowed: Patterns::new(&rules.allow_read, roots)?,
            harmless: Patterns::new(HARMLESS, roots)?,
            exempt_places: Patterns::new(EXEMPT_PLACES, roots)?,
            built_in: [
                (Patterns::new(BY_NAME, roots)?, Secrecy::Always),
                (Patterns::new(UNLESS_PUBLIC, roots)?, Secrecy::UnlessPublic),
                (Patterns::new(IF_PRIVATE, roots)?, Secrecy::IfPrivate),
            ],
        })
    }

    /// Classifies `path` by its name alone. Returns `None` if that is not a secret's.
    pub fn secrecy(&self, path: &Path) -> Option<Secrecy> {
        let folded = FoldedPath::new(path);
        if self.denied.matches_path_or_parent(&folded) {
            return Some(Secrecy::Denied);
        }
        let secrecy = if self.masked.matches_path_or_parent(&folded) {
            Secrecy::Masked
        } else {
            let (_, secrecy) = self.built_in.iter().find(|(patterns, _)| patterns.matches_file(&folded))?;
            if self.harmless.matches_file(&folded) || self.allowed.matches_path_or_parent(&folded) {
                return None;
            }
            *secrecy
        };
        (!self.exempt_places.matches_file(&folded)).then_some(secrecy)
    }

    /// Returns whether an `allow-read` pattern matches.
    pub fn is_allowed(&self, path: &Path) -> bool {
        self.allowed.matches_path_or_parent(&FoldedPath::new(path))
    }
}

/// Returns whether `content` contains a private key or a token.
fn is_private(content: &[u8]) -> bool {
    // `_authToken=${TOKEN}` only names a variable.
    let has = |mark: &str| memmem::find_iter(content, mark).any(|at| content.get(at + mark.len()) != Some(&b'$'));
    PRIVATE_MARKS.into_iter().any(has)
}

/// Returns whether `content` contains a public PEM block and nothing private.
fn is_public(content: &[u8]) -> bool {
    let blocks = [
        "CERTIFICATE",
        "TRUSTED CERTIFICATE",
        "PUBLIC KEY",
        "RSA PUBLIC KEY",
        "PGP PUBLIC KEY",
        "DH PARAMETERS",
        "X509 CRL",
    ];
    !is_private(content)
        && blocks.iter().any(|block| memmem::find(content, format!("-----BEGIN {block}").as_bytes()).is_some())
}
