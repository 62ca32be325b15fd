//! Finds the login for a registry, in Docker's `config.json` or through the credential helper that it names. No error
//! quotes a credential.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use base64::Engine;
use oci_client::Reference;
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;
use vmtool_settings::BaseSettings;

/// The parts of Docker's `config.json` that concern logins.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Login>,
    /// The credential helper for each registry.
    cred_helpers: BTreeMap<String, String>,
    /// The credential helper for all other registries.
    creds_store: Option<String>,
}

/// A login, as an entry of `auths` holds it or as a credential helper prints it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    /// `USERNAME:PASSWORD` in base64. If it is set, the other two fields are not used.
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
}

impl Login {
    /// Returns `None` if the `auth` field is malformed.
    fn into_auth(self) -> Option<RegistryAuth> {
        if !self.auth.is_empty() {
            let decoded = String::from_utf8(base64::prelude::BASE64_STANDARD.decode(self.auth).ok()?).ok()?;
            let (username, password) = decoded.split_once(':')?;
            Some(RegistryAuth::Basic(username.to_owned(), password.to_owned()))
        } else if !self.username.is_empty() {
            Some(RegistryAuth::Basic(self.username, self.password))
        } else {
            Some(RegistryAuth::Anonymous)
        }
    }
}

/// Returns the user's login for the registry of `reference`, or anonymous access if they have none.
pub fn for_registry(reference: &Reference, settings: &BaseSettings) -> io::Result<RegistryAuth> {
    let folder = settings.user().env.get("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
    let file = folder.map_or(settings.user().home.join(".docker"), PathBuf::from).join("config.json");
    let unusable = |problem: String| io::Error::other(format!("cannot use {}: {problem}", file.display()));
    let config = read_config(&file).map_err(unusable)?;
    let login = find_login(config, reference, settings).map_err(unusable)?;
    let auth = login.unwrap_or_default().into_auth();
    auth.ok_or_else(|| unusable(format!("its entry is malformed; run 'docker login {}' again", reference.registry())))
}

/// Reads Docker's config. A file that is missing or empty gives the default.
fn read_config(file: &Path) -> Result<DockerConfig, String> {
    match std::fs::read_to_string(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(DockerConfig::default()),
        Err(error) => Err(error.to_string()),
        Ok(text) if text.trim().is_empty() => Ok(DockerConfig::default()),
        // serde's own message could quote a password.
        Ok(text) => serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("fix its JSON at line {}", error.line())),
    }
}

/// Asks the registry's credential helper, if it has one, and falls back on its entry in `auths`.
fn find_login(
    mut config: DockerConfig,
    reference: &Reference,
    settings: &BaseSettings,
) -> Result<Option<Login>, String> {
    // These differ only for the default registry, whose API is on another host than its name says.
    let named = reference.registry();
    let resolved = reference.resolve_registry();
    // A key is a host or a URL.
    let is_this_registry = |key: &str| {
        let host = key.rsplit("://").next().and_then(|location| location.split('/').next());
        host.is_some_and(|host| host == named || host == resolved)
    };
    let auths_key = config.auths.keys().find(|key| is_this_registry(key)).cloned();
    let own_helper = config.cred_helpers.iter().find(|(key, _)| is_this_registry(key)).map(|(_, helper)| helper);
    if let Some(helper) = own_helper.or(config.creds_store.as_ref()).filter(|helper| !helper.is_empty()) {
        // Helpers store the default registry's login under the URL of its legacy API.
        let server = if named == resolved { named.to_owned() } else { format!("https://{resolved}/v1/") };
        if let Some(login) = ask_helper(helper, auths_key.as_ref().unwrap_or(&server), settings)? {
            return Ok(Some(login));
        }
    }
    Ok(auths_key.and_then(|key| config.auths.remove(&key)))
}

/// Runs `docker-credential-HELPER get`. Returns `None` if the helper has no login for `server`.
fn ask_helper(helper: &str, server: &str, settings: &BaseSettings) -> Result<Option<Login>, String> {
    tracing::debug!(helper, "asking a credential helper");
    let name = format!("docker-credential-{helper}");
    let program = settings.find_program(&name).ok_or_else(|| {
        format!("it names {name}, which is not on PATH; install that program, or remove it from this file")
    })?;
    let ask = || {
        let mut child =
            settings.host_command(&program).arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        if let Some(mut input) = child.stdin.take() {
            // A helper that ignores its input may have exited already.
            input.write_all(server.as_bytes()).ok();
        }
        child.wait_with_output()
    };
    let output = ask().map_err(|error| format!("cannot run {name}: {error}"))?;
    match serde_json::from_slice(&output.stdout) {
        Ok(login) if output.status.success() => Ok(Some(login)),
        _ if String::from_utf8_lossy(&output.stdout).contains("credentials not found") => Ok(None),
        _ => Err(format!("{name} gave no login ({}); run 'echo {server} | {name} get' to see why", output.status)),
    }
}
