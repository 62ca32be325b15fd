//! Finds the login for a registry, in Docker's `config.json`, in Podman's `auth.json`, or through a credential helper
//! that one of them names. No error quotes a credential.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use base64::Engine;
use oci_client::Reference;
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;
use vmtool_base::user::User;
use vmtool_settings::BaseSettings;

/// The parts of Docker's `config.json` that concern logins. Podman's `auth.json` has the same format.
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

/// The program whose `login` command writes a file of logins.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Program {
    Docker,
    Podman,
}

/// Returns the user's login for the repository of `reference`, or anonymous access if they have none.
pub fn for_registry(reference: &Reference, settings: &BaseSettings) -> io::Result<RegistryAuth> {
    for (file, program) in login_files(settings.user()) {
        let unusable = |problem: String| io::Error::other(format!("cannot use {}: {problem}", file.display()));
        let config = read_config(&file).map_err(unusable)?;
        let login = find_login(config, program, reference, settings).map_err(unusable)?;
        match login.unwrap_or_default().into_auth() {
            Some(RegistryAuth::Anonymous) => {}
            Some(auth) => return Ok(auth),
            None => {
                let name = if program == Program::Docker { "docker" } else { "podman" };
                return Err(unusable(format!(
                    "its entry is malformed; run '{name} login {}' again",
                    reference.registry()
                )));
            }
        }
    }
    Ok(RegistryAuth::Anonymous)
}

/// Lists the files that may hold logins, in the order in which they are tried.
fn login_files(user: &User) -> Vec<(PathBuf, Program)> {
    let named = |variable| user.env.get(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let docker = named("DOCKER_CONFIG").unwrap_or_else(|| user.home.join(".docker")).join("config.json");
    let uid = rustix::process::getuid().as_raw();
    let runtime_folder = named("XDG_RUNTIME_DIR").unwrap_or_else(|| format!("/run/user/{uid}").into());
    let podman = [
        runtime_folder.join("containers/auth.json"),
        format!("/run/containers/{uid}/auth.json").into(),
        user.config_home().join("containers/auth.json"),
    ];
    let mut files = Vec::from_iter(named("REGISTRY_AUTH_FILE").map(|file| (file, Program::Podman)));
    files.push((docker, Program::Docker));
    // A folder on the way may be root's, and closed to this user.
    files.extend(podman.into_iter().filter(|file| file.exists()).map(|file| (file, Program::Podman)));
    files
}

/// Reads a file of logins. A file that is missing or empty gives the default.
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
    program: Program,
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
    let keys = config.auths.keys().filter(|key| is_this_registry(key));
    let auths_key = match program {
        Program::Docker => keys.min(),
        Program::Podman => most_specific_key(keys, reference.repository()),
    }
    .cloned();
    let own_helper = config.cred_helpers.iter().find(|(key, _)| is_this_registry(key)).map(|(_, helper)| helper);
    if let Some(helper) = own_helper.or(config.creds_store.as_ref()).filter(|helper| !helper.is_empty()) {
        // Docker stores the default registry's login under the URL of its legacy API.
        let server = if named == resolved || program == Program::Podman {
            named.to_owned()
        } else {
            format!("https://{resolved}/v1/")
        };
        if let Some(login) = ask_helper(helper, auths_key.as_ref().unwrap_or(&server), settings)? {
            return Ok(Some(login));
        }
    }
    Ok(auths_key.and_then(|key| config.auths.remove(&key)))
}

/// Chooses among the keys for one registry in Podman's file, where `HOST/NAMESPACE` is for the repositories in that
/// namespace only. The path of a URL is no namespace.
fn most_specific_key<'k>(keys: impl Iterator<Item = &'k String>, repository: &str) -> Option<&'k String> {
    let namespace = |key: &'k String| key.split_once('/').filter(|_| !key.contains("://")).map_or("", |(_, path)| path);
    let covering = keys.filter(|key| Path::new(repository).starts_with(namespace(key)));
    covering.max_by_key(|key| namespace(key).len())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_login_for_the_longest_namespace_of_a_repository_is_chosen() {
        let keys = ["https://reg.test/v1/", "reg.test/team", "reg.test/team/app"].map(String::from);
        for (repository, expected) in [("team/app", 2), ("team/apple", 1), ("teams/app", 0)] {
            assert_eq!(most_specific_key(keys.iter(), repository), Some(&keys[expected]), "{repository}");
        }
        assert_eq!(most_specific_key(keys[1..].iter(), "other/app"), None);
    }
}
