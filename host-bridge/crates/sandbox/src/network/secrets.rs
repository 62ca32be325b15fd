//! The values of the session's secrets, read once, and the placeholders that the guest gets for them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::Stdio;

use vmtool_base::user::expand_home;
use vmtool_egress::control::Secret;
use vmtool_protocol::guest::Environment;
use vmtool_settings::Settings;
use vmtool_settings::config::{SecretConfig, Source};
use vmtool_settings::host_tools;

/// A shorter one would turn up in replies by chance, and be replaced there.
const SHORTEST: usize = 8;
const LONGEST: usize = 8 << 10;

#[derive(Debug, thiserror::Error)]
#[error("cannot use the secret {name}: {problem}")]
pub struct SecretError {
    name: String,
    problem: String,
}

/// Each with the name of its variable.
pub struct Secrets(pub Vec<(String, Secret)>);

impl Secrets {
    pub fn load(settings: &Settings) -> Result<Self, SecretError> {
        let load = |(name, config): (&String, &SecretConfig)| {
            let secret =
                load_one(name, config, settings).map_err(|problem| SecretError { name: name.clone(), problem });
            Ok((name.clone(), secret?))
        };
        settings.network().secrets.iter().map(load).collect::<Result<_, _>>().map(Self)
    }

    /// Wherever a value is, even in a variable that the user has passed by name, its placeholder goes.
    pub fn disguise(&self, env: &mut Environment) {
        for (name, Secret { value, placeholder, .. }) in &self.0 {
            env.values_mut().for_each(|text| *text = text.replace(value, placeholder));
            env.insert(name.clone(), placeholder.clone());
        }
    }

    pub fn values(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(_, secret)| secret.value.clone())
    }
}

fn load_one(name: &str, config: &SecretConfig, settings: &Settings) -> Result<Secret, String> {
    let value = match &config.source {
        Source::Variable => settings.user().env.get(name).ok_or("that variable is not set; export it first")?.clone(),
        Source::File(file) => from_file(file, settings)?,
        Source::Command(words) => from_command(words, settings)?,
    };
    let value = value.trim_start_matches('\u{feff}').trim();
    if !(SHORTEST..=LONGEST).contains(&value.len())
        || !value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())
    {
        return Err(format!(
            "its value must be one line of {SHORTEST} to {LONGEST} ASCII characters, as a header takes"
        ));
    }
    Ok(Secret {
        value: value.to_owned(),
        placeholder: vmtool_egress::placeholder_for(value).map_err(|error| error.to_string())?,
        hosts: config.hosts.clone(),
        headers: config.headers.clone(),
    })
}

fn from_file(file: &Path, settings: &Settings) -> Result<String, String> {
    let unreadable = |error| format!("cannot read {}: {error}; check `file` in the config", file.display());
    let real = file.canonicalize().map_err(unreadable)?;
    let is_private = settings.user().private_folders().iter().any(|folder| real.starts_with(folder));
    if (settings.shared_paths().any(|share| real.starts_with(share)) && !is_private)
        || settings.leads_through_guest_link(file)
    {
        return Err(format!(
            "{} is within the VM's reach; move it out of the workspace and the mounts",
            file.display()
        ));
    }
    File::open(real).and_then(|file| io::read_to_string(file.take(2 * LONGEST as u64))).map_err(unreadable)
}

/// It runs on the host, so nothing that the guest can write may decide what it is.
fn from_command(words: &[String], settings: &Settings) -> Result<String, String> {
    let (name, arguments) = words.split_first().ok_or("its `command` is empty; name a program")?;
    let controlled = settings.guest_controlled();
    let path = expand_home(name, &settings.user().home);
    let program = match path.is_absolute() {
        true => Some(path).filter(|path| host_tools::is_beyond_reach(path, controlled)),
        false => settings.find_program(name),
    };
    let program = program
        .ok_or_else(|| format!("there is no program {name:?} outside the workspace; check `command` in the config"))?;
    let mut command = settings.host_command(&program);
    // Its errors go where ours do, and so into no message that we store or show to the model.
    command.args(arguments).stderr(Stdio::inherit());
    let output = command.output().map_err(|error| format!("cannot run {name}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{name} failed ({}); run it yourself to see why", output.status));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
