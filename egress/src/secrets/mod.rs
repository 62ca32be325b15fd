//! Replaces placeholders with secrets in the headers of a request, and builds the scrubber that reverses this
//! in the response.

mod placeholder;
pub mod scrubber;
pub mod unused;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};

pub use placeholder::placeholder_for;

use crate::control::Secret;
use scrubber::{Replacement, Scrubber};

/// The headers in which any secret is substituted. Cookies, the path and the body are left out, because servers store
/// those and show them to others.
const CREDENTIAL_HEADERS: &str = "authorization x-api-key api-key apikey x-api-token x-auth-token x-auth-key \
    x-access-token x-goog-api-key private-token job-token deploy-token circle-token x-vault-token x-nuget-apikey \
    x-subscription-token ocp-apim-subscription-key dd-api-key dd-application-key";
/// The start of an `Authorization` value that holds Basic credentials, in any case.
const BASIC_SCHEME: &[u8] = b"basic ";

/// The result of [`substitute_secrets`].
pub struct Substitution {
    /// For each of the secrets, in their order, whether it was inserted.
    pub inserted: Vec<bool>,
    /// Whether the headers hold a secret after the substitution.
    pub has_secret: bool,
    /// The scrubber for the response. It covers every secret, since a response may repeat what an earlier request sent.
    pub scrubber: Scrubber,
}

/// Replaces placeholders with their secrets in `headers`. `secrets` must be only those that the request's
/// host may receive.
pub fn substitute_secrets(headers: &mut HeaderMap, secrets: &[Secret]) -> Substitution {
    let mut replacements: Vec<_> = secrets.iter().flat_map(replacements_for).collect();
    let mut has_secret = false;
    let mut inserted = vec![false; secrets.len()];
    for (name, value) in headers.iter_mut() {
        let mut new_value = value.as_bytes().to_vec();
        if name == AUTHORIZATION
            && let Some((scheme, encoded)) = value.as_bytes().split_at_checked(BASIC_SCHEME.len())
            && scheme.eq_ignore_ascii_case(BASIC_SCHEME)
            && let Ok(mut credentials) = STANDARD.decode(encoded.trim_ascii())
        {
            let placeholder = STANDARD.encode(&credentials).into_bytes();
            if replace_placeholders(&mut credentials, name, secrets, &mut inserted) > 0 {
                let secret = STANDARD.encode(&credentials).into_bytes();
                new_value = [scheme, &secret].concat();
                replacements.push(Replacement { secret, placeholder });
            }
        }
        replace_placeholders(&mut new_value, name, secrets, &mut inserted);
        if new_value != value.as_bytes()
            && let Ok(new_value) = HeaderValue::from_bytes(&new_value)
        {
            *value = new_value;
            // This keeps the value out of HTTP/2's header compression, where sizes would reveal a correct guess at it.
            value.set_sensitive(true);
            has_secret = true;
        }
    }
    Substitution { inserted, has_secret, scrubber: Scrubber::new(replacements) }
}

/// Replaces the placeholder of each secret that may be sent in `header`, and returns how many replacements it made.
/// It sets the flag in `inserted` of each secret that it inserts.
fn replace_placeholders(bytes: &mut [u8], header: &HeaderName, secrets: &[Secret], inserted: &mut [bool]) -> usize {
    let is_credential_header = CREDENTIAL_HEADERS.split(' ').any(|name| header == name);
    let mut count = 0;
    for (secret, is_inserted) in secrets.iter().zip(inserted) {
        if is_credential_header || secret.headers.iter().any(|name| header == name.as_str()) {
            let replaced = replace_all(bytes, secret.placeholder.as_bytes(), secret.value.as_bytes());
            *is_inserted |= replaced > 0;
            count += replaced;
        }
    }
    count
}

/// Replaces each `from` with `to`, which must have the same length, and returns how many there were.
fn replace_all(bytes: &mut [u8], from: &[u8], to: &[u8]) -> usize {
    let offsets: Vec<_> = memchr::memmem::find_iter(bytes, from).collect();
    for offset in &offsets {
        bytes[*offset..][..to.len()].copy_from_slice(to);
    }
    offsets.len()
}

/// Lists the forms in which a response is searched for a secret: base64 in each of its three alignments, and plain.
fn replacements_for(Secret { value, placeholder, .. }: &Secret) -> impl Iterator<Item = Replacement> {
    let in_base64 = (0..3).map(move |alignment| Replacement {
        secret: base64_fragment(value, alignment),
        placeholder: base64_fragment(placeholder, alignment),
    });
    in_base64.chain([Replacement { secret: value.clone().into(), placeholder: placeholder.clone().into() }])
}

/// Returns how `text` appears inside longer base64, when it starts `alignment` bytes into a group of three.
fn base64_fragment(text: &str, alignment: usize) -> Vec<u8> {
    let encoded = STANDARD.encode([&[0; 2][..alignment], text.as_bytes()].concat());
    // Leave out a character at either end that also holds bits of a neighbouring byte.
    let start = (alignment * 4).div_ceil(3);
    let end = (alignment + text.len()) * 4 / 3;
    encoded.as_bytes().get(start..end).unwrap_or_default().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "made-up-real-value";
    const PLACEHOLDER: &str = "qrst-uv-wxyz-abcde";

    fn substitute(name: &'static str, value: &str) -> (String, Substitution) {
        let secret = Secret {
            value: SECRET.into(),
            placeholder: PLACEHOLDER.into(),
            hosts: vec![],
            headers: vec!["x-own".into()],
        };
        let mut headers = HeaderMap::from_iter([(HeaderName::from_static(name), value.parse().unwrap())]);
        let substitution = substitute_secrets(&mut headers, &[secret]);
        (headers[name].to_str().unwrap().to_owned(), substitution)
    }

    #[test]
    fn only_the_named_headers_get_the_value() {
        for (name, expected) in [
            ("authorization", SECRET),
            ("x-api-key", SECRET),
            ("x-own", SECRET),
            ("cookie", PLACEHOLDER),
            ("user-agent", PLACEHOLDER),
        ] {
            let (sent, substitution) = substitute(name, &format!("token {PLACEHOLDER}"));
            assert_eq!((sent, substitution.has_secret), (format!("token {expected}"), expected == SECRET));
        }
    }

    /// User names whose lengths put the password in each of base64's three alignments.
    const USERS: [&str; 3] = ["", "x", "me"];

    fn basic(user: &str, password: &str) -> String {
        format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
    }

    #[test]
    fn basic_credentials_are_substituted_and_then_scrubbed_from_the_response() {
        for user in USERS {
            let (sent, substitution) = substitute("authorization", &basic(user, PLACEHOLDER));
            assert_eq!(sent, basic(user, SECRET));
            assert_eq!(substitution.scrubber.scrub(sent.as_bytes()), basic(user, PLACEHOLDER).into_bytes());
        }
    }

    #[test]
    fn basic_credentials_are_scrubbed_from_the_response_to_a_later_request() {
        let (_, later) = substitute("accept", "*/*");
        for user in USERS {
            let scrubbed = later.scrubber.scrub(basic(user, SECRET).as_bytes());
            let decoded = STANDARD.decode(&scrubbed[BASIC_SCHEME.len()..]).unwrap();
            assert!(String::from_utf8_lossy(&decoded).contains(&PLACEHOLDER[1..PLACEHOLDER.len() - 1]));
        }
    }
}
