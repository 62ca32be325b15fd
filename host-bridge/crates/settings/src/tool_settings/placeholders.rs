//! Replaces the session's secrets with their placeholders in the forms that settings give them.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::env::{Login, rewrite_urls};

const ESCAPED_IN_USERINFO: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Pairs of a secret's value and its placeholder. The type has no `Debug`, so that they cannot reach a log.
#[derive(Clone, Default)]
pub struct Placeholders(pub Vec<(String, String)>);

impl Placeholders {
    /// Returns the placeholder for `token`, if that is a secret. The token may have its scheme before it, as Cargo's do.
    pub(super) fn for_token(&self, token: &str) -> Option<String> {
        self.0.iter().find_map(|(value, placeholder)| {
            let scheme = token.strip_suffix(value).filter(|scheme| ["", "Bearer "].contains(scheme))?;
            Some(format!("{scheme}{placeholder}"))
        })
    }

    /// Returns `login` with a placeholder, if it holds a secret.
    pub(super) fn for_login(&self, login: &Login) -> Option<Login> {
        Some(login.with_placeholder(&self.for_token(login.secret())?))
    }

    /// Returns `text` with a placeholder in each URL whose login holds a secret, and with no other login.
    pub fn in_urls(&self, text: &str) -> Option<String> {
        rewrite_urls(text, |_, login| {
            let Login { user, password } = self.for_login(&login?)?;
            let [user, password] = [&user, &password].map(|part| utf8_percent_encode(part, ESCAPED_IN_USERINFO));
            Some(format!("{user}:{password}"))
        })
    }

    /// Replaces each secret wherever it occurs in `text`.
    pub fn in_text(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, (value, placeholder)| text.replace(value, placeholder))
    }
}
