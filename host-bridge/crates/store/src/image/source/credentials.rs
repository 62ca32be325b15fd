//! The login for a registry, from Docker's `config.json` or the helper that it names. No error quotes any of it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Stdio;

use base64::Engine;
use oci_client::Reference;
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;
use vmtool_settings::BaseSettings;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Login>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

/// As the file has it, or as a helper prints it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    /// The next two with a colon between them, in base64.
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
}

pub fn for_registry(reference: &Reference, settings: &BaseSettings) -> io::Result<RegistryAuth> {
    let folder = settings.user().env.get("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
    let file = folder.map_or(settings.user().home.join(".docker"), PathBuf::from).join("config.json");
    let unusable = |why: String| io::Error::other(format!("cannot use {}: {why}", file.display()));
    let mut config: DockerConfig = match std::fs::read_to_string(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => DockerConfig::default(),
        Ok(text) if text.trim().is_empty() => DockerConfig::default(),
        text => serde_json::from_str(text.map_err(|error| unusable(error.to_string()))?.trim_start_matches('\u{feff}'))
            .map_err(|error| unusable(format!("mend its JSON at line {}", error.line())))?,
    };
    let (named, resolved) = (reference.registry(), reference.resolve_registry());
    let is_ours = |key: &&String| {
        key.rsplit("://")
            .next()
            .and_then(|place| place.split('/').next())
            .is_some_and(|host| host == named || host == resolved)
    };
    let key = config.auths.keys().find(is_ours).cloned();
    let helper = config.cred_helpers.iter().find(|(key, _)| is_ours(key)).map(|(_, helper)| helper);
    let from_helper = match helper.or(config.creds_store.as_ref()).filter(|helper| !helper.is_empty()) {
        Some(helper) => {
            // The default registry goes by an old address there.
            let server = if named == resolved { named.to_owned() } else { format!("https://{resolved}/v1/") };
            ask_helper(helper, key.as_ref().unwrap_or(&server), settings).map_err(unusable)?
        }
        None => None,
    };
    let Login { auth, username, password } = from_helper.or_else(|| config.auths.remove(&key?)).unwrap_or_default();
    if auth.is_empty() {
        return Ok(if username.is_empty() { RegistryAuth::Anonymous } else { RegistryAuth::Basic(username, password) });
    }
    let decoded = base64::prelude::BASE64_STANDARD.decode(auth).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let login = decoded.as_ref().and_then(|text| text.split_once(':'));
    login
        .map(|(name, password)| RegistryAuth::Basic(name.to_owned(), password.to_owned()))
        .ok_or_else(|| unusable(format!("its entry is malformed; run 'docker login {named}' again")))
}

fn ask_helper(helper: &str, server: &str, settings: &BaseSettings) -> Result<Option<Login>, String> {
    let name = format!("docker-credential-{helper}");
    let program = settings
        .find_program(&name)
        .ok_or_else(|| format!("it names {name}, which is not on PATH; install that, or take it out"))?;
    let ask = || {
        let mut child =
            settings.host_command(&program).arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        // One that knows its answer anyway may have gone already.
        child.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
        child.wait_with_output()
    };
    let output = ask().map_err(|error| format!("cannot run {name}: {error}"))?;
    match serde_json::from_slice(&output.stdout) {
        Ok(login) if output.status.success() => Ok(Some(login)),
        _ if String::from_utf8_lossy(&output.stdout).contains("credentials not found") => Ok(None),
        _ => Err(format!("{name} gave no login ({}); run 'echo {server} | {name} get' to see why", output.status)),
    }
}
