//! Separates the URLs in a setting from the credentials in them.

use percent_encoding::percent_decode_str;
use url::Url;

use super::known_secrets::{has_random_run, is_uuid, looks_random};
use super::values::secret_in;

/// The password that some forges expect beside a token that is given as the user name.
const DUMMY_PASSWORD: &str = "x-oauth-basic";

/// A user name and a password. The type has no `Debug`, so that they cannot reach a log.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Login {
    pub user: String,
    pub password: String,
}

impl Login {
    /// Returns the login of a token that goes with no user name.
    pub fn of_token(token: &str) -> Self {
        Self { user: String::new(), password: token.to_owned() }
    }

    /// Parses the percent-encoded `USER[:PASSWORD]` of a URL.
    fn from_userinfo(userinfo: &str) -> Self {
        let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Self { user: decode(user), password: decode(password) }
    }

    fn has_token_as_user(&self) -> bool {
        let is_token = || looks_random(&self.user) || secret_in(&self.user).is_some();
        self.password == DUMMY_PASSWORD || (self.password.is_empty() && is_token())
    }

    /// The part that must stay on the host. It is the password, unless a token is given as the user name.
    pub fn secret(&self) -> &str {
        if self.has_token_as_user() { &self.user } else { &self.password }
    }

    /// Returns the login with `placeholder` in the place of its secret.
    pub fn with_placeholder(&self, placeholder: &str) -> Self {
        if self.has_token_as_user() {
            return Self { user: placeholder.to_owned(), password: self.password.clone() };
        }
        // Some services take the same token in both places.
        let user = if self.user == self.password { placeholder } else { &self.user };
        Self { user: user.to_owned(), password: placeholder.to_owned() }
    }
}

/// Returns `text` without the credentials of its URLs, or `None` if a secret may remain in it.
pub fn without_credentials(text: &str) -> Option<String> {
    rewrite_urls(text, |_, _| None).filter(|stripped| secret_in(stripped).is_none())
}

/// Calls `userinfo_for` with each URL in `text` and with its login, and replaces that login with the result. Returns
/// `None` if a URL is malformed or may have a token in its path or query.
///
/// The URLs may be separated by white space, commas or bars. Their spelling is kept, because caches are keyed by it.
pub fn rewrite_urls(text: &str, mut userinfo_for: impl FnMut(Url, Option<Login>) -> Option<String>) -> Option<String> {
    let mut parts = text.split("://");
    let mut rewritten = parts.next()?.to_owned();
    for part in parts {
        let scheme = rewritten.rsplit(|c: char| !c.is_ascii_alphanumeric()).next()?.to_owned();
        let authority = part.split(|c: char| c == '/' || c.is_whitespace()).next()?;
        // The account of an ssh URL is no secret, and is part of the address.
        let userinfo = authority.rsplit_once('@').map(|(userinfo, _)| userinfo);
        let userinfo = userinfo.filter(|userinfo| scheme != "ssh" || userinfo.contains(':'));
        let rest = &part[userinfo.map_or(0, |userinfo| userinfo.len() + 1)..];
        let address = rest.split(|c: char| matches!(c, ',' | '|') || c.is_whitespace()).next()?;
        let url = Url::parse(&format!("{scheme}://{address}")).ok()?;
        // Any `@` but that of an npm scope may end a password that has an unescaped slash or space.
        let may_end_password = scheme != "ssh" && rest.replace("/@", "").contains('@');
        if may_end_password || may_hold_token(&url) {
            return None;
        }
        rewritten += "://";
        if let Some(userinfo) = userinfo_for(url, userinfo.map(Login::from_userinfo)) {
            rewritten += &(userinfo + "@");
        }
        rewritten += rest;
    }
    Some(rewritten)
}

/// Whether `url` has a query or a random-looking folder, which is how some registries take a token.
fn may_hold_token(url: &Url) -> bool {
    // An Azure Artifacts feed is named by ids, and takes no token in its path.
    let has_ids = url.path().contains("/_packaging/");
    let is_random =
        |folder: &str| has_random_run(folder) || is_mixed_case_code(folder) || (is_uuid(folder) && !has_ids);
    url.query().is_some() || url.path().split('/').any(is_random)
}

/// Whether `text` is long, and mixes upper and lower case as no name does.
fn is_mixed_case_code(text: &str) -> bool {
    let count = |test: fn(&u8) -> bool| text.bytes().filter(test).count();
    text.len() >= 16 && count(u8::is_ascii_uppercase).min(count(u8::is_ascii_lowercase)) * 4 >= text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_are_removed_and_the_spelling_is_kept() {
        for (text, expected) in [
            ("https://me:made-up@Reg.test:443/a", "https://Reg.test:443/a"),
            ("https://made-up@reg.test", "https://reg.test"),
            ("https://me@corp.test:made@up@reg.test/@scope/", "https://reg.test/@scope/"),
            ("https://a.test,https://me:made-up@b.test|direct", "https://a.test,https://b.test|direct"),
            ("own=https://me:made-up@a.test/ https://b.test/", "own=https://a.test/ https://b.test/"),
            ("sparse+https://me:made-up@a.test/", "sparse+https://a.test/"),
            ("ssh://git@a.test/index.git", "ssh://git@a.test/index.git"),
            ("off", "off"),
        ] {
            assert_eq!(without_credentials(text).as_deref(), Some(expected));
        }
    }

    #[test]
    fn a_url_in_which_a_secret_may_remain_is_refused() {
        for text in [
            "https://me:made/up@reg.test/",
            "https://me:12/made-up@reg.test/",
            "https://me:made up@reg.test/",
            "https://made/up@reg.test/",
            "https://reg.test/?auth=made-up",
            "https://reg.test/0123456789madeup0123/simple",
            "https://reg.test/mAdE-uPmaDeUpMADeup/simple",
            "https://reg.test/auth/0f3a5c7e-1111-4222-8333-abcdefabcdef/npm",
        ] {
            assert_eq!(without_credentials(text), None, "{text}");
        }
    }

    #[test]
    fn the_secret_is_the_password_unless_the_user_name_is_a_token() {
        for (userinfo, secret) in [
            ("me:made%2Fup", "made/up"),
            ("me", ""),
            ("made-up:x-oauth-basic", "made-up"),
            ("0123456789madeup", "0123456789madeup"),
        ] {
            let login = Login::from_userinfo(userinfo);
            assert_eq!(login.secret(), secret);
        }
    }
}
