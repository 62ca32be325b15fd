//! The values of the session's secrets, read once, and the placeholders that the guest gets for them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::Stdio;

use vmtool_base::user::expand_home;
use vmtool_egress::control::Secret;
use vmtool_protocol::guest::Environment;
use vmtool_settings::Settings;
use vmtool_settings::config::{SecretConfig, SecretSource};
use vmtool_settings::host_tools;

/// The shortest value of a secret. A shorter one would turn up in replies by chance, and be replaced there.
const MIN_LENGTH: usize = 8;
const MAX_LENGTH: usize = 8 << 10;

/// A secret's value could not be read, or is not usable.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the secret {name}: {problem}")]
pub struct SecretError {
    name: String,
    problem: String,
}

/// The session's secrets, each with the name of its environment variable.
pub struct Secrets(Vec<(String, Secret)>);

impl Secrets {
    /// Reads each secret from its variable, file or command. It blocks.
    pub fn load(settings: &Settings) -> Result<Self, SecretError> {
        let mut secrets = Vec::new();
        for (name, config) in &settings.network().secrets {
            let secret =
                load_one(name, config, settings).map_err(|problem| SecretError { name: name.clone(), problem })?;
            secrets.push((name.clone(), secret));
        }
        Ok(Self(secrets))
    }

    /// Sets each secret's variable to its placeholder. The value is also replaced wherever else it occurs, even in a
    /// variable that the user has passed by name.
    pub fn insert_placeholders(&self, env: &mut Environment) {
        for (name, Secret { value, placeholder, .. }) in &self.0 {
            for text in env.values_mut() {
                *text = text.replace(value, placeholder);
            }
            env.insert(name.clone(), placeholder.clone());
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Secret> {
        self.0.iter().map(|(_, secret)| secret)
    }

    pub fn values(&self) -> impl Iterator<Item = String> {
        self.iter().map(|secret| secret.value.clone())
    }
}

fn load_one(name: &str, config: &SecretConfig, settings: &Settings) -> Result<Secret, String> {
    let value = match &config.source {
        SecretSource::Variable => {
            settings.user().env.get(name).ok_or("that variable is not set; export it first")?.clone()
        }
        SecretSource::File(file) => from_file(file, settings)?,
        SecretSource::Command(words) => from_command(words, settings)?,
    };
    let value = value.trim_start_matches('\u{feff}').trim();
    if !(MIN_LENGTH..=MAX_LENGTH).contains(&value.len())
        || !value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())
    {
        return Err(format!(
            "its value must be one line of {MIN_LENGTH} to {MAX_LENGTH} ASCII characters, to fit in an HTTP header"
        ));
    }
    Ok(Secret {
        value: value.to_owned(),
        placeholder: vmtool_egress::placeholder_for(value).map_err(|error| error.to_string())?,
        hosts: config.hosts.clone(),
        headers: config.headers.clone(),
    })
}

/// Reads a secret from a file, unless the guest could read that file or choose where its path leads.
fn from_file(file: &Path, settings: &Settings) -> Result<String, String> {
    let unreadable = |error| format!("cannot read {}: {error}; check `file` in the config", file.display());
    let real = file.canonicalize().map_err(unreadable)?;
    let is_private = settings.user().canonical_private_paths().iter().any(|folder| real.starts_with(folder));
    let is_shared = settings.shared_paths().any(|share| real.starts_with(share)) && !is_private;
    if is_shared || settings.leads_through_guest_link(file) {
        return Err(format!(
            "{} is within the VM's reach; move it out of the workspace and the mounts",
            file.display()
        ));
    }
    File::open(real).and_then(|file| io::read_to_string(file.take(2 * MAX_LENGTH as u64))).map_err(unreadable)
}

/// Reads a secret from a program's output. The program runs on the host, so it must not be one that the guest could
/// replace.
fn from_command(words: &[String], settings: &Settings) -> Result<String, String> {
    let (name, arguments) = words.split_first().ok_or("its `command` is empty; name a program")?;
    let controlled = settings.guest_controlled();
    let path = expand_home(name, &settings.user().home);
    let program = if path.is_absolute() {
        host_tools::is_outside_guest_control(&path, controlled).then_some(path)
    } else {
        settings.find_program(name)
    };
    let program = program
        .ok_or_else(|| format!("there is no program {name:?} outside the workspace; check `command` in the config"))?;
    let mut command = settings.host_command(&program);
    // Its errors go straight to our standard error, so that they end up in no message that we store or show to the
    // model.
    command.args(arguments).stderr(Stdio::inherit());
    let output = command.output().map_err(|error| format!("cannot run {name}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{name} failed ({}); run it yourself to see why", output.status));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
