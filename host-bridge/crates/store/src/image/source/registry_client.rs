//! Logs in to a registry and downloads from it. The registry is untrusted, so all that is held in memory is bounded.
//!
//! `oci_client` has such a client too, but it hides the failures of a token service and the headers of an error.

use std::cell::RefCell;
use std::io::{self, Read};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use bytes::{Buf, Bytes};
use oci_client::errors::{OciEnvelope, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Reference, manifest};
use reqwest::header::{ACCEPT, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::{RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use tokio::runtime::Runtime;
use vmtool_base::text;

use super::rate_limit;

const NETWORK_TIMEOUT: Duration = Duration::from_secs(60);
/// The most bytes that are read of an error or a token.
const MAX_MESSAGE_BYTES: u64 = 1 << 20;
const MANIFEST_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

/// A blocking client for the repository of one image.
pub struct RegistryClient {
    runtime: Rc<Runtime>,
    http: reqwest::Client,
    reference: Reference,
    /// The URL of the registry's API, which ends in `/v2/`.
    api: String,
    login: RegistryAuth,
    /// The `WWW-Authenticate` headers with which the registry says how to log in.
    challenges: Vec<String>,
    /// What requests are sent with: a token, the login itself, or nothing.
    authorization: RefCell<RegistryAuth>,
}

/// A token service's answer. It may have either field or both.
#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

impl RegistryClient {
    /// Asks the registry of `reference` how to log in, and does so.
    pub fn connect(reference: &Reference, login: RegistryAuth) -> io::Result<Self> {
        // This fails if a provider is installed already, which is as good.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange; the alternative is a large C build")]
        rustls::crypto::ring::default_provider().install_default().ok();
        let http = reqwest::Client::builder()
            .read_timeout(NETWORK_TIMEOUT)
            .connect_timeout(NETWORK_TIMEOUT)
            .user_agent(concat!("vmtool/", env!("CARGO_PKG_VERSION")));
        let mut client = Self {
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?.into(),
            http: http.build().map_err(io::Error::other)?,
            reference: reference.clone(),
            api: format!("https://{}/v2/", reference.resolve_registry()),
            login,
            challenges: Vec::new(),
            authorization: RegistryAuth::Anonymous.into(),
        };
        let greeting = client.find_api().map_err(|error| client.unreachable(&error))?;
        if greeting.status() == StatusCode::TOO_MANY_REQUESTS {
            return Err(client.explain(greeting));
        }
        let challenges = greeting.headers().get_all(WWW_AUTHENTICATE).iter();
        client.challenges = challenges.filter_map(|value| value.to_str().ok()).map(str::to_owned).collect();
        client.log_in()?;
        Ok(client)
    }

    /// Starts to download `path`, which is relative to the repository.
    pub fn get(&self, path: &str) -> io::Result<Download> {
        let url = format!("{}{}/{path}", self.api, self.reference.repository());
        let request =
            || authorize(self.http.get(&url), &self.authorization.borrow()).header(ACCEPT, MANIFEST_TYPES.join(", "));
        let send = || self.send(request).map_err(|error| self.unreachable(&error));
        let mut response = send()?;
        // A token can expire during a long pull.
        if response.status() == StatusCode::UNAUTHORIZED
            && matches!(*self.authorization.borrow(), RegistryAuth::Bearer(_))
        {
            self.log_in()?;
            response = send()?;
        }
        if response.status() == StatusCode::OK { Ok(self.download(response)) } else { Err(self.explain(response)) }
    }

    /// Requests the root of the API. If a registry on this machine does not answer HTTPS, this client switches to plain
    /// HTTP, as Docker does.
    fn find_api(&mut self) -> reqwest::Result<Response> {
        let over_tls = self.send(|| self.http.get(&self.api));
        let host = self.reference.registry();
        if !over_tls.as_ref().is_err_and(reqwest::Error::is_connect) || !is_loopback(host) {
            return over_tls;
        }
        tracing::debug!(host, "trying the local registry without TLS");
        self.api = format!("http://{host}/v2/");
        match self.send(|| self.http.get(&self.api)) {
            // A TLS server answers plain HTTP with 400. The user then needs to see the first error, about TLS.
            Ok(response) if response.status() == StatusCode::BAD_REQUEST => over_tls,
            over_http => over_http,
        }
    }

    /// Answers the registry's challenge, if it has one.
    fn log_in(&self) -> io::Result<()> {
        let authorization = match token_service(&self.challenges) {
            Some((realm, service)) => self.fetch_token(&realm, service)?,
            None if self.challenges.is_empty() => RegistryAuth::Anonymous,
            None => self.login.clone(),
        };
        self.authorization.replace(authorization);
        Ok(())
    }

    /// Asks the token service at `realm` for a token. If it refuses, the image may still be public.
    fn fetch_token(&self, realm: &str, service: Option<String>) -> io::Result<RegistryAuth> {
        let mut query = vec![("scope", format!("repository:{}:pull", self.reference.repository()))];
        query.extend(service.map(|service| ("service", service)));
        let response = self.send(|| authorize(self.http.get(realm).query(&query), &self.login));
        let response = response.map_err(|error| self.unreachable(&error))?;
        let status = response.status();
        if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
            return Err(self.explain(response));
        }
        let answer = serde_json::from_slice::<TokenResponse>(&self.read_message(response)?).ok();
        let token = answer.filter(|_| status.is_success()).and_then(|answer| answer.token.or(answer.access_token));
        Ok(token.map_or(RegistryAuth::Anonymous, RegistryAuth::Bearer))
    }

    /// Sends a request, and repeats it a few times while the server answers that there are too many.
    fn send(&self, request: impl Fn() -> RequestBuilder) -> reqwest::Result<Response> {
        let mut retries = 0;
        loop {
            let response = self.runtime.block_on(async { request().send().await })?;
            let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
            let Some(wait) = rate_limit::wait_before_retry(retries, retry_after(&response)).filter(|_| is_limited)
            else {
                return Ok(response);
            };
            tracing::debug!(?wait, "waiting for the registry's rate limit");
            drop(response);
            // The runtime keeps running, so that it notices a connection that the server closes meanwhile.
            self.runtime.block_on(async { tokio::time::sleep(wait).await });
            retries += 1;
        }
    }

    fn download(&self, response: Response) -> Download {
        Download { runtime: self.runtime.clone(), response: Some(response), chunk: Bytes::new() }
    }

    fn read_message(&self, response: Response) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.download(response).take(MAX_MESSAGE_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn unreachable(&self, error: &reqwest::Error) -> io::Error {
        let (host, cause) = (self.reference.registry(), text::describe(error));
        io::Error::other(format!("cannot reach {host} ({cause}); check the name, HTTPS_PROXY and SSL_CERT_FILE"))
    }

    /// Turns a response that is not a success into a message that says what the user can do.
    fn explain(&self, response: Response) -> io::Error {
        let host = self.reference.registry();
        let status = response.status();
        let wait = retry_after(&response).filter(|wait| !wait.is_zero());
        let body = self.read_message(response).unwrap_or_default();
        let errors = serde_json::from_slice::<OciEnvelope>(&body).map(|envelope| envelope.errors).unwrap_or_default();
        let has_code = |wanted: &[OciErrorCode]| errors.iter().any(|error| wanted.contains(&error.code));
        let is_denied =
            status == StatusCode::UNAUTHORIZED || has_code(&[OciErrorCode::Unauthorized, OciErrorCode::Denied]);
        let is_anonymous = matches!(self.login, RegistryAuth::Anonymous);
        io::Error::other(if status == StatusCode::TOO_MANY_REQUESTS {
            let in_seconds = |wait: Duration| humantime::format_duration(Duration::from_secs(wait.as_secs()));
            let when = wait.map_or("later".to_owned(), |wait| format!("in {}", in_seconds(wait)));
            let or_log_in =
                if is_anonymous { format!(", or run 'docker login {host}' for a higher limit") } else { String::new() };
            format!("{host} has had too many requests (status 429, its rate limit); try again {when}{or_log_in}")
        } else if is_denied && is_anonymous {
            format!("{host} wants a login, or has no such image; check the name, or run 'docker login {host}'")
        } else if is_denied {
            format!(
                "{host} refused your login, or has no such image; check the name, or run 'docker login {host}' again"
            )
        } else if has_code(&[OciErrorCode::ManifestUnknown, OciErrorCode::NameUnknown]) {
            format!("{host} has no such image; check the name and the tag")
        } else {
            format!("{host} failed with status {status}: {}", text::excerpt(&String::from_utf8_lossy(&body)))
        })
    }
}

/// Adds credentials to a request. `reqwest` removes them if it follows a redirect to another host or port.
fn authorize(request: RequestBuilder, credentials: &RegistryAuth) -> RequestBuilder {
    match credentials {
        RegistryAuth::Anonymous => request,
        RegistryAuth::Basic(user, password) => request.basic_auth(user, Some(password)),
        RegistryAuth::Bearer(token) => request.bearer_auth(token),
    }
}

/// Returns the URL of the token service and the registry's name there, if one of `challenges` asks for a token.
fn token_service(challenges: &[String]) -> Option<(String, Option<String>)> {
    let mut parsed = challenges.iter().flat_map(|header| http_auth::ChallengeParser::new(header).flatten());
    let bearer = parsed.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
    let parameter = |wanted: &str| {
        bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.to_unescaped())
    };
    Some((parameter("realm")?, parameter("service")))
}

fn retry_after(response: &Response) -> Option<Duration> {
    rate_limit::parse_retry_after(response.headers().get(RETRY_AFTER)?.to_str().ok()?, SystemTime::now())
}

/// Whether `registry`, which is a host with an optional port, is on this machine.
fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A blocking reader of a response's body.
pub struct Download {
    /// The response, until its body has ended.
    response: Option<Response>,
    /// The bytes that have been received and not yet read.
    chunk: Bytes,
    runtime: Rc<Runtime>,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty()
            && let Some(mut response) = self.response.take()
        {
            let next = self.runtime.block_on(response.chunk()).map_err(|error| {
                io::Error::other(format!("the download failed ({}); pull it again", text::describe(&error)))
            })?;
            if let Some(chunk) = next {
                self.chunk = chunk;
                self.response = Some(response);
            }
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_on_this_machine_is_loopback() {
        for registry in ["localhost", "localhost:5000", "127.0.0.1:5000", "[::1]:5000"] {
            assert!(is_loopback(registry), "{registry}");
        }
    }

    #[test]
    fn other_registries_are_not_loopback() {
        for registry in ["reg.test", "localhost.reg.test:5000", "10.0.0.1:5000", "127.0.0.1.reg.test"] {
            assert!(!is_loopback(registry), "{registry}");
        }
    }
}
