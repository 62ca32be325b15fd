//! The HTTP proxy that the host's environment variables name, if any. Its password stays in this process.

use std::io;

use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use vmtool_egress::rules::Target;
use vmtool_protocol::guest::Environment;

const HTTP_PORT: u16 = 80;
const MAX_REPLY: usize = 16 << 10;

/// The host's `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy` settings.
pub struct UpstreamProxies {
    matcher: Matcher,
    /// Matches each host that any proxy is set for, even a proxy that `matcher` ignores because it cannot parse it.
    needs_proxy: Matcher,
}

/// How to reach a target.
pub enum Route {
    Direct,
    Through(Intercept),
    /// A proxy is set, but is not an `http://` one. Connecting directly instead would ignore the user's setting.
    UnusableProxy,
}

impl UpstreamProxies {
    pub fn new(env: &Environment) -> Self {
        let value = |name: &str| {
            let spellings = [env.get(name), env.get(&name.to_uppercase())];
            spellings.into_iter().flatten().map(|value| value.trim()).find(|value| !value.is_empty())
        };
        let [http, https] = ["http_proxy", "https_proxy"].map(|name| value(name).or(value("all_proxy")).unwrap_or(""));
        let matcher = |http: &str, https: &str| {
            Matcher::builder().http(http).https(https).no(value("no_proxy").unwrap_or("")).build()
        };
        let any_for = |proxy: &str| if proxy.is_empty() { "" } else { "any" };
        Self { matcher: matcher(http, https), needs_proxy: matcher(any_for(http), any_for(https)) }
    }

    /// Chooses the route to `target`. Port 80 uses `http_proxy`, and every other port uses `https_proxy`.
    pub fn route(&self, target: &Target) -> Route {
        let scheme = if target.port == HTTP_PORT { "http" } else { "https" };
        let Ok(uri) = format!("{scheme}://{target}").parse() else { return Route::UnusableProxy };
        match (self.needs_proxy.intercept(&uri), self.matcher.intercept(&uri)) {
            (None, _) => Route::Direct,
            (_, Some(proxy)) if proxy.uri().scheme_str() == Some("http") => Route::Through(proxy),
            _ => Route::UnusableProxy,
        }
    }
}

/// Where the proxy listens.
pub fn address_of(proxy: &Intercept) -> io::Result<Target> {
    let host = proxy.uri().host().unwrap_or_default().parse().map_err(io::Error::other)?;
    Ok(Target { host, port: proxy.uri().port_u16().unwrap_or(HTTP_PORT) })
}

/// Turns a connection to the proxy into one to `target`, with a CONNECT request.
pub async fn tunnel(stream: &mut TcpStream, proxy: &Intercept, target: &Target) -> io::Result<()> {
    let credentials = proxy.basic_auth().and_then(|value| value.to_str().ok());
    let credentials = credentials.map(|value| format!("Proxy-Authorization: {value}\r\n")).unwrap_or_default();
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n").as_bytes()).await?;
    // The reply is read byte by byte, because whatever follows it belongs to the guest.
    let mut reply = Vec::new();
    while !reply.ends_with(b"\r\n\r\n") && !reply.ends_with(b"\n\n") && reply.len() < MAX_REPLY {
        reply.push(stream.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    match response.parse(&reply).map(|status| (status.is_complete(), response.code)) {
        Ok((true, Some(200..300))) => Ok(()),
        Ok((true, Some(code))) => Err(io::Error::other(format!("it answered with status {code}"))),
        _ => Err(io::Error::other("it does not speak HTTP")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(variables: &str, target: &str) -> String {
        let env = variables
            .split(' ')
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (name.into(), value.into()));
        match UpstreamProxies::new(&env.collect()).route(&target.parse().unwrap()) {
            Route::Direct => "direct".to_owned(),
            Route::Through(proxy) => address_of(&proxy).unwrap().to_string(),
            Route::UnusableProxy => "unusable".to_owned(),
        }
    }

    #[test]
    fn the_variables_choose_the_route() {
        let both =
            "http_proxy=one.test:1 HTTPS_PROXY=http://me:pw@two.test:2 ALL_PROXY=socks5://s.test NO_PROXY=.corp.test";
        assert_eq!(route("", "a.test:443"), "direct");
        assert_eq!(route(both, "a.test:80"), "one.test:1");
        assert_eq!(route(both, "a.test:22"), "two.test:2");
        assert_eq!(route(both, "git.corp.test:443"), "direct");
    }

    #[test]
    fn an_unusable_proxy_is_not_bypassed() {
        assert_eq!(route("all_proxy=socks5://s.test", "a.test:443"), "unusable");
        assert_eq!(route("https_proxy=ftp://x", "a.test:443"), "unusable");
    }

    #[test]
    fn an_unusable_https_proxy_does_not_affect_port_80() {
        assert_eq!(route("https_proxy=ftp://x", "a.test:80"), "direct");
    }
}
