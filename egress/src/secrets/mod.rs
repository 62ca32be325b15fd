//! Swaps placeholders for secrets in the headers of a request, and prepares to swap them back in its reply.

mod placeholder;
pub mod scrubber;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};

pub use placeholder::placeholder_for;

use crate::control::Secret;
use scrubber::{Pair, Scrubber};

/// Not cookies, the path or the body, which hosts store and show to others.
const USUAL_HEADERS: &str = "authorization x-api-key api-key apikey x-api-token x-auth-token x-auth-key x-access-token \
    x-goog-api-key private-token job-token deploy-token circle-token x-vault-token x-nuget-apikey x-subscription-token \
    ocp-apim-subscription-key dd-api-key dd-application-key";
const BASIC: &[u8] = b"basic ";

/// The outcome of [`swap_in`].
pub struct Swapped {
    /// Whether the request now holds a secret.
    pub has_secret: bool,
    /// For its reply, which may also repeat what an earlier request sent.
    pub scrubber: Scrubber,
}

/// `secrets` are those that may go to this host.
pub fn swap_in(headers: &mut HeaderMap, secrets: &[Secret]) -> Swapped {
    let mut pairs: Vec<_> = secrets.iter().flat_map(spellings).collect();
    let mut has_secret = false;
    for (name, value) in headers.iter_mut() {
        let mut real = value.as_bytes().to_vec();
        if name == AUTHORIZATION
            && let Some((scheme, encoded)) = value.as_bytes().split_at_checked(BASIC.len())
            && scheme.eq_ignore_ascii_case(BASIC)
            && let Ok(mut credentials) = STANDARD.decode(encoded.trim_ascii())
        {
            let fake = STANDARD.encode(&credentials).into_bytes();
            if reveal(&mut credentials, name, secrets) {
                let encoded = STANDARD.encode(&credentials).into_bytes();
                real = [scheme, &encoded].concat();
                pairs.push(Pair { real: encoded, fake });
            }
        }
        reveal(&mut real, name, secrets);
        if real != value.as_bytes()
            && let Ok(real) = HeaderValue::from_bytes(&real)
        {
            *value = real;
            // Keeps it out of HTTP/2's compression, whose sizes would tell a right guess at it.
            value.set_sensitive(true);
            has_secret = true;
        }
    }
    Swapped { has_secret, scrubber: Scrubber::new(pairs) }
}

fn reveal(bytes: &mut [u8], header: &HeaderName, secrets: &[Secret]) -> bool {
    let is_usual = USUAL_HEADERS.split(' ').any(|usual| header == usual);
    let fitting = secrets.iter().filter(|secret| is_usual || secret.headers.iter().any(|own| header == own.as_str()));
    fitting.fold(false, |any, secret| replace(bytes, secret.placeholder.as_bytes(), secret.value.as_bytes()) | any)
}

/// Replaces each `from` with `to`, of the same length, and says whether there was one.
fn replace(bytes: &mut [u8], from: &[u8], to: &[u8]) -> bool {
    let places: Vec<_> = memchr::memmem::find_iter(bytes, from).collect();
    places.iter().for_each(|at| bytes[*at..][..to.len()].copy_from_slice(to));
    !places.is_empty()
}

/// As it is, and as it looks inside base64 after any number of other bytes.
fn spellings(Secret { value, placeholder, .. }: &Secret) -> impl Iterator<Item = Pair> {
    let inside_base64 = |text: &str, lead: usize| {
        let encoded = STANDARD.encode([&[0; 2][..lead], text.as_bytes()].concat());
        // A character at either end also holds bits of a neighbour.
        encoded.as_bytes().get((lead * 4).div_ceil(3)..(lead + text.len()) * 4 / 3).unwrap_or_default().to_vec()
    };
    let encoded =
        (0..3).map(move |lead| Pair { real: inside_base64(value, lead), fake: inside_base64(placeholder, lead) });
    encoded.chain([Pair { real: value.clone().into(), fake: placeholder.clone().into() }])
}

#[cfg(test)]
mod tests {
    use super::*;

    const REAL: &str = "made-up-real-value";
    const FAKE: &str = "qrst-uv-wxyz-abcde";

    fn swap(name: &'static str, value: &str) -> (String, Swapped) {
        let secret =
            Secret { value: REAL.into(), placeholder: FAKE.into(), hosts: vec![], headers: vec!["x-own".into()] };
        let mut headers = HeaderMap::from_iter([(HeaderName::from_static(name), value.parse().unwrap())]);
        let swapped = swap_in(&mut headers, &[secret]);
        (headers[name].to_str().unwrap().to_owned(), swapped)
    }

    #[test]
    fn only_the_named_headers_get_the_value() {
        for (name, expected) in
            [("authorization", REAL), ("x-api-key", REAL), ("x-own", REAL), ("cookie", FAKE), ("user-agent", FAKE)]
        {
            let (sent, swapped) = swap(name, &format!("token {FAKE}"));
            assert_eq!((sent, swapped.has_secret), (format!("token {expected}"), expected == REAL));
        }
    }

    #[test]
    fn basic_credentials_go_out_and_come_back_in_any_alignment() {
        for user in ["", "x", "me"] {
            let basic = |password| format!("Basic {}", STANDARD.encode(format!("{user}:{password}")));
            let (sent, swapped) = swap("authorization", &basic(FAKE));
            assert_eq!((&sent, swapped.scrubber.scrub(sent.as_bytes())), (&basic(REAL), basic(FAKE).into_bytes()));

            let in_a_later_reply = swap("accept", "*/*").1.scrubber.scrub(sent.as_bytes());
            let decoded = STANDARD.decode(&in_a_later_reply[BASIC.len()..]);
            assert!(decoded.is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&FAKE[1..FAKE.len() - 1])));
        }
    }
}
