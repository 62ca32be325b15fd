//! Checks and sanitises the head of one HTTP request. Nothing here does I/O.

use hyper::Method;
use hyper::header::{ACCEPT_ENCODING, HOST, HeaderMap, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, TE, UPGRADE};
use hyper::http::request::Parts;

use crate::control::{RefusalReason, Secret};
use crate::rules::{Host, RequestFilter, Target};

/// The headers that make some servers act on another method, path or host than the one that was checked.
const OVERRIDE_HEADERS: [&str; 9] = [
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
/// The most bytes of a refused request's method and path that are reported to the bridge.
const MAX_REPORTED_LENGTH: usize = 200;

/// The conditions that apply to every request on one connection.
pub struct RequestPolicy {
    pub target: Target,
    /// If there are any filters, a request must match one.
    pub request_filters: Vec<RequestFilter>,
    /// The secrets that `target` may receive.
    pub secrets: Vec<Secret>,
    /// Whether the connection is safe for secrets, because it uses TLS or stays on the host's loopback.
    pub may_send_secrets: bool,
}

impl RequestPolicy {
    /// Refuses a request, or else removes the headers from it that could be used to evade the checks.
    pub fn apply(&self, head: &mut Parts) -> Result<(), RefusalReason> {
        self.check_host(head)?;
        self.check_method_and_path(head)?;
        self.sanitise_headers(&mut head.headers);
        Ok(())
    }

    /// Checks that every `Host` header, and the authority in the URI, names the host that the guest connected to.
    fn check_host(&self, head: &Parts) -> Result<(), RefusalReason> {
        let in_headers = head.headers.get_all(HOST).iter().map(|value| value.to_str().unwrap_or_default());
        let in_uri = head.uri.authority().map(|authority| authority.as_str());
        for authority in in_headers.chain(in_uri) {
            let host = Host::parse_with_port(authority).ok().map(|(host, _)| host);
            if host.as_ref() != Some(&self.target.host) {
                return Err(RefusalReason::HttpHostMismatch(host));
            }
        }
        Ok(())
    }

    fn check_method_and_path(&self, head: &Parts) -> Result<(), RefusalReason> {
        let method = head.method.as_str();
        let path = head.uri.path();
        let filters = &self.request_filters;
        let is_allowed = filters.is_empty() || filters.iter().any(|filter| filter.matches(method, path));
        // CONNECT is always refused, because its tunnel would carry requests that the proxy never sees.
        if !is_allowed || head.method == Method::CONNECT {
            let truncate = |text: &str| text[..text.floor_char_boundary(MAX_REPORTED_LENGTH)].to_owned();
            return Err(RefusalReason::RequestNotAllowed(truncate(method), truncate(path)));
        }
        Ok(())
    }

    fn sanitise_headers(&self, headers: &mut HeaderMap) {
        // Only a WebSocket upgrade is allowed. After an upgrade to HTTP/2, the proxy would not see the requests.
        if !headers.get_all(UPGRADE).iter().all(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket")) {
            headers.remove(UPGRADE);
        }
        if !self.request_filters.is_empty() || !self.secrets.is_empty() {
            for name in OVERRIDE_HEADERS {
                headers.remove(name);
            }
        }
        if !self.secrets.is_empty() {
            // Ask for no compression of any kind, because the scrubber cannot find a secret in a compressed response.
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            headers.remove(SEC_WEBSOCKET_EXTENSIONS);
            headers.remove("grpc-accept-encoding");
            if headers.get_all(TE).iter().any(|codings| codings != "trailers") {
                headers.remove(TE);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::Rule;

    fn check(rule: &str, method: &str, uri: &str, headers: &[(&str, &str)]) -> Result<Parts, RefusalReason> {
        let request =
            headers.iter().fold(hyper::Request::builder(), |request, (name, value)| request.header(*name, *value));
        let mut head = request.method(method).uri(uri).body(()).unwrap().into_parts().0;
        let request_filters = rule.parse::<Rule>().unwrap().request_filter.into_iter().collect();
        let policy = RequestPolicy {
            target: "a.test:443".parse().unwrap(),
            request_filters,
            secrets: vec![],
            may_send_secrets: true,
        };
        policy.apply(&mut head).map(|()| head)
    }

    #[test]
    fn the_host_may_be_spelled_differently() {
        assert!(check("a.test", "GET", "https://a.test/", &[("host", "A.test.:443")]).is_ok());
    }

    #[test]
    fn a_request_that_names_another_host_anywhere_is_refused() {
        for (uri, hosts) in [
            ("/", &["b.test"][..]),
            ("/", &["a.test", "b.test"]),
            ("/", &["a.test:1@b.test"]),
            ("/", &["a.test, b.test"]),
            ("http://b.test/", &["a.test"]),
            ("http://a.test@b.test/", &["a.test"]),
        ] {
            let headers: Vec<_> = hosts.iter().map(|host| ("host", *host)).collect();
            assert!(
                matches!(check("a.test", "GET", uri, &headers), Err(RefusalReason::HttpHostMismatch(_))),
                "{uri} {hosts:?}"
            );
        }
    }

    #[test]
    fn connect_is_refused() {
        assert!(matches!(check("a.test", "CONNECT", "a.test:443", &[]), Err(RefusalReason::RequestNotAllowed(..))));
    }

    #[test]
    fn override_headers_and_an_upgrade_to_http2_are_removed() {
        let head = check("GET a.test", "GET", "/", &[("upgrade", "h2c"), ("x-http-method-override", "PUT")]).unwrap();
        assert!(head.headers.is_empty());
    }

    #[test]
    fn an_upgrade_to_websocket_is_kept() {
        assert!(check("a.test", "GET", "/", &[("upgrade", "WebSocket")]).unwrap().headers.contains_key(UPGRADE));
    }
}
