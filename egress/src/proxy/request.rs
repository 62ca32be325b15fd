//! The rules for one HTTP request, as a plain function of its head.

use hyper::Method;
use hyper::header::{ACCEPT_ENCODING, HOST, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, TE, UPGRADE};
use hyper::http::request::Parts;

use crate::control::{Objection, Secret};
use crate::rules::{Host, Requests, Target};

/// With these some servers would act on another method, path or host than the one that we checked.
const OVERRIDES: [&str; 9] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
    "x-forwarded-prefix",
    "x-host",
    "forwarded",
];
const MAX_REPORTED: usize = 200;

/// What holds for each request on one connection.
pub struct Checks {
    pub target: Target,
    /// Unless this is empty, only these pass.
    pub requests: Vec<Requests>,
    /// Those that are for this host.
    pub secrets: Vec<Secret>,
    pub may_send_secrets: bool,
}

impl Checks {
    /// Refuses a request, or takes out of it whatever would get round the checks.
    pub fn apply(&self, head: &mut Parts) -> Result<(), Objection> {
        let in_headers = head.headers.get_all(HOST).iter().map(|value| value.to_str().unwrap_or_default());
        for named in in_headers.chain(head.uri.authority().map(|authority| authority.as_str())) {
            let host = Host::with_port(named).ok().map(|(host, _)| host);
            if host.as_ref() != Some(&self.target.host) {
                return Err(Objection::HttpHost(host));
            }
        }
        let (method, path) = (head.method.as_str(), head.uri.path());
        let is_covered = self.requests.is_empty() || self.requests.iter().any(|some| some.cover(method, path));
        // A tunnel would carry requests that we never see.
        if !is_covered || head.method == Method::CONNECT {
            let short = |text: &str| text[..text.floor_char_boundary(MAX_REPORTED)].to_owned();
            return Err(Objection::Request(short(method), short(path)));
        }

        let headers = &mut head.headers;
        // So would an upgrade to HTTP/2.
        if !headers.get_all(UPGRADE).iter().all(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket")) {
            headers.remove(UPGRADE);
        }
        if !self.requests.is_empty() || !self.secrets.is_empty() {
            OVERRIDES.into_iter().for_each(|name| drop(headers.remove(name)));
        }
        if !self.secrets.is_empty() {
            // A secret cannot be found in a compressed reply.
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            headers.remove(SEC_WEBSOCKET_EXTENSIONS);
            headers.remove("grpc-accept-encoding");
            if headers.get_all(TE).iter().any(|codings| codings != "trailers") {
                headers.remove(TE);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::Rule;

    fn check(rule: &str, method: &str, uri: &str, headers: &[(&str, &str)]) -> Result<Parts, Objection> {
        let request =
            headers.iter().fold(hyper::Request::builder(), |request, (name, value)| request.header(*name, *value));
        let mut head = request.method(method).uri(uri).body(()).unwrap().into_parts().0;
        let requests = rule.parse::<Rule>().unwrap().requests.into_iter().collect();
        let checks =
            Checks { target: "a.test:443".parse().unwrap(), requests, secrets: vec![], may_send_secrets: true };
        checks.apply(&mut head).map(|()| head)
    }

    #[test]
    fn every_place_that_names_a_host_must_name_ours() {
        assert!(check("a.test", "GET", "https://a.test/", &[("host", "A.test.:443")]).is_ok());
        for (uri, hosts) in [
            ("/", &["b.test"][..]),
            ("/", &["a.test", "b.test"]),
            ("/", &["a.test:1@b.test"]),
            ("/", &["a.test, b.test"]),
            ("http://b.test/", &["a.test"]),
            ("http://a.test@b.test/", &["a.test"]),
        ] {
            let headers: Vec<_> = hosts.iter().map(|host| ("host", *host)).collect();
            assert!(matches!(check("a.test", "GET", uri, &headers), Err(Objection::HttpHost(_))), "{uri} {hosts:?}");
        }
    }

    #[test]
    fn no_tunnel_or_override_gets_round_a_rule() {
        assert!(matches!(check("a.test", "CONNECT", "a.test:443", &[]), Err(Objection::Request(..))));
        let head = check("GET a.test", "GET", "/", &[("upgrade", "h2c"), ("x-http-method-override", "PUT")]).unwrap();
        assert!(head.headers.is_empty());
        assert!(check("a.test", "GET", "/", &[("upgrade", "WebSocket")]).unwrap().headers.contains_key(UPGRADE));
    }
}
