//! Finds out why a request went without a secret, so that the model can be told. Nothing here changes a request.

use hyper::header::AUTHORIZATION;
use hyper::http::request::Parts;
use memchr::memmem;

use crate::control::{RefusalReason, Secret, SecretUse};

/// The most bytes of a placeholder that are searched for.
const MAX_NEEDLE_LENGTH: usize = 32;
/// The fewest bytes of a placeholder that do not occur by chance.
const MIN_NEEDLE_LENGTH: usize = 8;
/// The most bytes of a header's name that are reported.
const MAX_HEADER_NAME_LENGTH: usize = 64;
/// The starts of the `Authorization` schemes that hold a signature and do not name it as one of their parameters.
const SIGNING_SCHEMES: [&str; 4] = ["aws", "sharedkey", "hmac", "hawk"];

/// The secrets that a request's host may receive and that the request does not carry.
pub struct UnusedSecrets {
    secrets: Vec<UnusedSecret>,
    /// The last bytes of the body so far, in which a placeholder may have begun.
    body_tail: Vec<u8>,
    has_signed_header: bool,
    has_signed_url: bool,
}

struct UnusedSecret {
    placeholder: String,
    /// The part of the placeholder that is searched for.
    needle: Vec<u8>,
    found: Option<SecretUse>,
}

impl UnusedSecrets {
    /// Searches the `head` of a request for the placeholders of `secrets`, none of which it may carry.
    pub fn new<'s>(head: &Parts, secrets: impl IntoIterator<Item = &'s Secret>) -> Self {
        let url = head.uri.path_and_query().map_or("", |url| url.as_str());
        let search = |secret: &Secret| {
            let needle = needle_of(&secret.placeholder);
            let is_in = |bytes: &[u8]| memmem::find(bytes, needle).is_some();
            let header = head.headers.iter().find(|(_, value)| is_in(value.as_bytes()));
            let found = match header {
                Some((name, _)) => {
                    Some(SecretUse::Header(name.as_str().chars().take(MAX_HEADER_NAME_LENGTH).collect()))
                }
                None => is_in(url.as_bytes()).then_some(SecretUse::Url),
            };
            UnusedSecret { placeholder: secret.placeholder.clone(), needle: needle.to_vec(), found }
        };
        let authorization = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let authorization = authorization.to_ascii_lowercase();
        Self {
            secrets: secrets.into_iter().map(search).collect(),
            body_tail: Vec::new(),
            has_signed_header: authorization.contains("signature=")
                || SIGNING_SCHEMES.iter().any(|scheme| authorization.starts_with(scheme)),
            has_signed_url: head.uri.query().is_some_and(|query| query.to_ascii_lowercase().contains("signature=")),
        }
    }

    /// Searches the next bytes of the request's body.
    pub fn search_body(&mut self, bytes: &[u8]) {
        let mut missing = self.secrets.iter_mut().filter(|secret| secret.found.is_none()).peekable();
        if missing.peek().is_none() {
            return;
        }
        self.body_tail.extend_from_slice(bytes);
        for secret in missing {
            secret.found = memmem::find(&self.body_tail, &secret.needle).map(|_| SecretUse::Body);
        }
        self.body_tail.drain(..self.body_tail.len().saturating_sub(MAX_NEEDLE_LENGTH));
    }

    /// Returns a report for each secret that the request has tried to use. `is_rejected` tells whether the server has
    /// answered with a client error.
    pub fn reports(&self, is_rejected: bool) -> Vec<RefusalReason> {
        // A signed URL is often the server's own, as in a redirect to a download, and then it works.
        let is_signed = self.has_signed_header || (self.has_signed_url && is_rejected);
        let report = |secret: &UnusedSecret| {
            let how = if is_signed { Some(SecretUse::Signature) } else { secret.found.clone() };
            how.map(|how| RefusalReason::SecretNotInserted(secret.placeholder.clone(), how))
        };
        self.secrets.iter().filter_map(report).collect()
    }
}

/// Returns a part of `placeholder` that a URL, a form and JSON all leave as it is, if one is long enough.
fn needle_of(placeholder: &str) -> &[u8] {
    let longest = placeholder.split([':', '=', ' ']).max_by_key(|part| part.len());
    let needle = longest.filter(|part| part.len() >= MIN_NEEDLE_LENGTH).unwrap_or(placeholder).as_bytes();
    &needle[needle.len().saturating_sub(MAX_NEEDLE_LENGTH)..]
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACEHOLDER: &str = "12:qrstuvwxyzabcde==";

    fn search(url: &str, header: (&str, &str)) -> UnusedSecrets {
        let secret = Secret { value: String::new(), placeholder: PLACEHOLDER.into(), hosts: vec![], headers: vec![] };
        let (head, ()) = hyper::Request::get(url).header(header.0, header.1).body(()).unwrap().into_parts();
        UnusedSecrets::new(&head, [&secret])
    }

    fn report(how: SecretUse) -> [RefusalReason; 1] {
        [RefusalReason::SecretNotInserted(PLACEHOLDER.into(), how)]
    }

    #[test]
    fn a_placeholder_is_found_in_a_url_even_if_percent_encoded() {
        for url in ["/bot12:qrstuvwxyzabcde==/send", "/?key=12%3Aqrstuvwxyzabcde%3D%3D"] {
            assert_eq!(search(url, ("accept", "*/*")).reports(false), report(SecretUse::Url), "{url}");
        }
    }

    #[test]
    fn a_placeholder_is_found_in_a_body_however_that_is_cut() {
        let body = format!("{}secret={PLACEHOLDER}&more", "x".repeat(100));
        for size in 1..body.len() {
            let mut unused = search("/", ("accept", "*/*"));
            body.as_bytes().chunks(size).for_each(|chunk| unused.search_body(chunk));
            assert_eq!(unused.reports(false), report(SecretUse::Body), "{size}");
        }
    }

    #[test]
    fn a_signature_in_a_header_is_reported() {
        for value in ["AWS4-HMAC-SHA256 Credential=a, Signature=b", "SharedKey a:b", "OAuth oauth_signature=\"a\""] {
            assert_eq!(search("/", ("authorization", value)).reports(false), report(SecretUse::Signature), "{value}");
        }
    }

    #[test]
    fn a_signed_url_is_reported_only_if_the_server_rejects_it() {
        let unused = search("/file?X-Amz-Signature=a", ("accept", "*/*"));
        assert_eq!(unused.reports(false), []);
        assert_eq!(unused.reports(true), report(SecretUse::Signature));
    }

    #[test]
    fn a_request_that_does_not_try_to_use_the_secret_is_not_reported() {
        assert_eq!(search("/?key=other", ("authorization", "Bearer other")).reports(true), []);
    }
}
