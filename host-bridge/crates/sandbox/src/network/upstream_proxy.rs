//! The proxy that the host's variables name, if any. Its password stays in this process.

use std::io;

use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use vmtool_egress::rules::Target;
use vmtool_protocol::guest::Environment;

const HTTP_PORT: u16 = 80;
const MAX_REPLY: usize = 16 << 10;

pub struct UpstreamProxies {
    matcher: Matcher,
    /// Takes each host that a proxy is set for, even one that `matcher` could not read and so ignores.
    demands: Matcher,
}

pub enum Route {
    Direct,
    Through(Intercept),
    /// Going direct instead would ignore the user's setting.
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
        Self { matcher: matcher(http, https), demands: matcher(any_for(http), any_for(https)) }
    }

    pub fn route(&self, target: &Target) -> Route {
        let scheme = if target.port == HTTP_PORT { "http" } else { "https" };
        let Ok(uri) = format!("{scheme}://{target}").parse() else { return Route::UnusableProxy };
        match (self.demands.intercept(&uri), self.matcher.intercept(&uri)) {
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

/// Turns a connection to the proxy into one to `target`.
pub async fn tunnel(stream: &mut TcpStream, proxy: &Intercept, target: &Target) -> io::Result<()> {
    let credentials = proxy.basic_auth().and_then(|value| value.to_str().ok());
    let credentials = credentials.map(|value| format!("Proxy-Authorization: {value}\r\n")).unwrap_or_default();
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n").as_bytes()).await?;
    // Byte by byte, as what follows the reply is the guest's.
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

    #[test]
    fn the_variables_choose_the_route_and_a_bad_one_never_means_direct() {
        let route = |variables: &str, target: &str| {
            let env = variables
                .split(' ')
                .filter_map(|pair| pair.split_once('='))
                .map(|(name, value)| (name.into(), value.into()));
            match UpstreamProxies::new(&env.collect()).route(&target.parse().unwrap()) {
                Route::Direct => "direct".to_owned(),
                Route::Through(proxy) => address_of(&proxy).unwrap().to_string(),
                Route::UnusableProxy => "unusable".to_owned(),
            }
        };
        let both =
            "http_proxy=one.test:1 HTTPS_PROXY=http://me:pw@two.test:2 ALL_PROXY=socks5://s.test NO_PROXY=.corp.test";
        for (variables, target, expected) in [
            ("", "a.test:443", "direct"),
            (both, "a.test:80", "one.test:1"),
            (both, "a.test:22", "two.test:2"),
            (both, "git.corp.test:443", "direct"),
            ("all_proxy=socks5://s.test", "a.test:443", "unusable"),
            ("https_proxy=ftp://x", "a.test:443", "unusable"),
            ("https_proxy=ftp://x", "a.test:80", "direct"),
        ] {
            assert_eq!(route(variables, target), expected, "{variables} {target}");
        }
    }
}
