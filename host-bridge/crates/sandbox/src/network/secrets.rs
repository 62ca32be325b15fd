//! The values of the session's secrets, read once, and the placeholders that the guest gets for them.

use std::cell::LazyCell;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::Stdio;

use vmtool_base::user::{canonical_so_far, expand_home};
use vmtool_egress::control::Secret;
use vmtool_protocol::guest::Environment;
use vmtool_settings::Settings;
use vmtool_settings::config::{SecretConfig, SecretSource, check_secret_value};
use vmtool_settings::host_tools;
use vmtool_settings::pod::SECRET_PREFIX;
use vmtool_settings::tool_settings::{Placeholders, ToolSettings};

use crate::git_credential;
use crate::plan::git_settings::GitSettings;
use crate::plan::{GitLogin, GuestCredentials};

/// How much of a secret's file is read. It is more than any usable value.
const MAX_FILE_SIZE: u64 = 16 << 10;
/// A shorter value of an unusable secret is not searched for in other variables, where it could occur by chance.
const MIN_SEARCHED_LENGTH: usize = 6;

/// A secret's value could not be read, or is not usable.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the secret {name}: {problem}")]
pub struct SecretError {
    name: String,
    problem: String,
}

/// The session's secrets.
#[derive(Default)]
pub struct Secrets {
    /// The secrets that can be used, each with the name of its environment variable.
    usable: Vec<(String, Secret)>,
    /// The secrets of the config files that the session goes without.
    missing: Vec<SecretError>,
    /// What their variables and sources hold, which must not reach the guest either.
    withheld: Vec<String>,
    credentials: GuestCredentials,
    registry_variables: Vec<RegistryVariable>,
}

/// A variable that holds the address of a registry with a secret in it.
struct RegistryVariable {
    name: String,
    /// The value as the environment's filter leaves it.
    stripped: String,
    with_placeholders: String,
}

impl Secrets {
    /// Reads each secret from its source. It fails if a flag names one that cannot be used. It blocks.
    pub fn load(settings: &Settings) -> Result<Self, SecretError> {
        let mut secrets = Self::default();
        let git = LazyCell::new(|| GitSettings::read(settings));
        for (name, config) in &settings.network().secrets {
            let error = |problem| SecretError { name: name.clone(), problem };
            if let SecretSource::File(file) = &config.source {
                check_out_of_reach(file, settings).map_err(error)?;
            }
            match secrets.add(name, config, settings, &git) {
                Ok(()) => {}
                Err(problem) if config.is_required => return Err(error(problem)),
                Err(problem) => {
                    secrets.missing.push(error(problem));
                    secrets.withheld.extend(settings.user().env.get(name).map(|value| value.trim().to_owned()));
                }
            }
        }
        secrets.withheld.retain(|value| value.len() >= MIN_SEARCHED_LENGTH);
        for (name, value) in &settings.user().env {
            if let Some(stripped) = settings.env().stripped_registry(name, value)
                && let Some(with_placeholders) = secrets.credentials.placeholders.in_urls(value)
            {
                secrets.registry_variables.push(RegistryVariable { name: name.clone(), stripped, with_placeholders });
            }
        }
        Ok(secrets)
    }

    /// Reads one secret, and makes its placeholder.
    fn add(
        &mut self,
        name: &str,
        config: &SecretConfig,
        settings: &Settings,
        git: &LazyCell<GitSettings, impl FnOnce() -> GitSettings>,
    ) -> Result<(), String> {
        let mut from_helper = None;
        let variable = settings.user().env.get(name).filter(|value| !value.is_empty());
        let value = match (&config.source, variable, &config.git) {
            (SecretSource::File(file), ..) => from_file(file)?,
            (SecretSource::Command(words), ..) => from_command(words, settings)?,
            (_, Some(value), _) => value.clone(),
            _ if settings.user().pod_name().is_some() => {
                return Err(format!(
                    "the pod has no value for it; add {name} = \"SECRET/KEY\" to [kubernetes.secrets], or the variable {SECRET_PREFIX}{name} to your pool's template"
                ));
            }
            (SecretSource::Registry(url), None, _) => {
                let tools = ToolSettings::read(settings, &Placeholders::default());
                let missing =
                    || format!("your tools' settings hold no token for {url}; log in there, or export {name}");
                tools.credential_for(url).ok_or_else(missing)?.login.secret().to_owned()
            }
            (SecretSource::Variable, None, Some(url)) => {
                let missing =
                    || format!("git's credential helper holds no login for {url}; store one, or export {name}");
                from_helper.insert(git_credential::find(settings, git, url).ok_or_else(missing)?).secret().to_owned()
            }
            (SecretSource::Variable, None, None) => return Err("that variable is not set; export it first".to_owned()),
        };
        let value = value.trim_start_matches('\u{feff}').trim().to_owned();
        check_secret_value(&value).inspect_err(|_| self.withheld.push(value.clone()))?;
        // Two secrets with one value share a placeholder, because a settings file can hold only one for that value.
        let placeholder = match self.iter().find(|other| other.value == value) {
            Some(other) => other.placeholder.clone(),
            None => vmtool_egress::placeholder_for(&value).map_err(|error| error.to_string())?,
        };
        if let Some(server) = config.git.clone() {
            let login = from_helper.unwrap_or_else(|| git_credential::with_token(settings, git, &server, &value));
            self.credentials.git_logins.push(GitLogin { server, login: login.with_placeholder(&placeholder) });
        }
        self.credentials.placeholders.0.push((value.clone(), placeholder.clone()));
        let secret = Secret { value, placeholder, hosts: config.hosts.clone(), headers: config.headers.clone() };
        self.usable.push((name.to_owned(), secret));
        Ok(())
    }

    /// Returns a notice for each secret that the session goes without.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        self.missing
            .iter()
            .map(|SecretError { name, problem }| format!("the VM does not get the secret {name}: {problem}"))
    }

    /// Sets each secret's variable to its placeholder. The value is also replaced wherever else it occurs, even in a
    /// variable that the user has passed by name. A secret that has no placeholder is removed instead.
    pub fn insert_placeholders(&self, env: &mut Environment) {
        for text in env.values_mut() {
            *text = self.credentials.placeholders.in_text(text);
        }
        for RegistryVariable { name, stripped, with_placeholders } in &self.registry_variables {
            if let Some(text) = env.get_mut(name).filter(|text| *text == stripped) {
                text.clone_from(with_placeholders);
            }
        }
        env.retain(|name, text| {
            self.missing.iter().all(|secret| secret.name != *name)
                && (name == "PATH" || !self.withheld.iter().any(|value| text.contains(value)))
        });
        for (name, secret) in &self.usable {
            env.insert(name.clone(), secret.placeholder.clone());
        }
    }

    /// What the guest's settings files get in the place of the secrets.
    pub fn credentials(&self) -> &GuestCredentials {
        &self.credentials
    }

    pub fn iter(&self) -> impl Iterator<Item = &Secret> {
        self.usable.iter().map(|(_, secret)| secret)
    }

    /// Returns the values that no log may hold.
    pub fn values(&self) -> impl Iterator<Item = String> {
        self.iter().map(|secret| &secret.value).chain(&self.withheld).cloned()
    }
}

/// Fails if a guest could read a secret's file, or choose where its path leads.
fn check_out_of_reach(file: &Path, settings: &Settings) -> Result<(), String> {
    let real = canonical_so_far(file);
    let is_private = settings.user().canonical_private_paths().iter().any(|folder| real.starts_with(folder));
    let is_shared = settings.shared_paths().any(|share| real.starts_with(share)) && !is_private;
    if is_shared || settings.leads_through_guest_link(file) {
        return Err(format!(
            "{} is within the VM's reach; move it out of the workspace and the mounts",
            file.display()
        ));
    }
    Ok(())
}

fn from_file(file: &Path) -> Result<String, String> {
    let text = File::open(file).and_then(|file| io::read_to_string(file.take(MAX_FILE_SIZE)));
    text.map_err(|error| format!("cannot read {}: {error}; check `file` in the config", file.display()))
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
