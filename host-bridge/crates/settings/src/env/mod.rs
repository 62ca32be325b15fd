//! Decides, on the host, which environment variables a command in the guest gets.
//!
//! It trusts the user's flags and config, and takes every other variable for a possible secret.

mod copies;
mod for_far_side;
mod for_image;
mod git_config;
mod names;
mod redaction;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::fmt;

use vmtool_base::names::is_valid_name;

use copies::Secrets;
use names::Patterns;
pub use redaction::Redactor;
use serde::Serialize;
pub use values::secret_in;

use crate::config::{EnvConfig, EnvMode};

/// The variable that the probes plant. It is denied, so that no `allow` pattern lets it through.
pub const CANARY: &str = "VMTOOL_CANARY";

/// An environment, split into what the guest gets and what it does not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filtered {
    /// The variables for the guest.
    pub kept: BTreeMap<String, String>,
    /// The others, sorted by name.
    pub dropped: Vec<Dropped>,
}

/// A variable that stays on the host. Its value is never recorded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Dropped {
    /// The variable's name.
    pub name: String,
    /// The first rule that it met.
    pub reason: Reason,
}

/// Why a variable stays on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// No environment can hold its name or value.
    Invalid,
    /// `env.deny` matches it.
    DeniedByConfig,
    /// It only means something on the host.
    HostOnly,
    /// It belongs to a model provider, a cloud or a secret store.
    Provider,
    /// Its name holds a word such as TOKEN.
    SecretName,
    /// The mode is allowlist, and nothing allows it.
    NotAllowed,
    /// Its value holds a private key.
    PrivateKey,
    /// Its value holds a URL with a password.
    UrlPassword,
    /// Its value holds a well-known kind of token.
    Token,
    /// Its value holds the secret of a denied variable.
    CopyOfSecret,
    /// It is half of a git setting whose other half is gone.
    IncompleteGitSetting,
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Invalid => "not a valid variable",
            Self::DeniedByConfig => "denied by env.deny",
            Self::HostOnly => "only means something on the host",
            Self::Provider => "belongs to a provider or cloud",
            Self::SecretName => "named like a secret",
            Self::NotAllowed => "not in env.allow",
            Self::PrivateKey => "holds a private key",
            Self::UrlPassword => "holds a URL with a password",
            Self::Token => "holds a token",
            Self::CopyOfSecret => "holds a copy of a denied secret",
            Self::IncompleteGitSetting => "half of a dropped git setting",
        })
    }
}

/// The rules of one session.
#[derive(Clone)]
pub struct EnvPolicy {
    mode: EnvMode,
    allow: Patterns,
    deny: Patterns,
    /// What `--env` and `[env.set]` pass.
    explicit: BTreeMap<String, String>,
    /// What `--env` alone passes.
    flags: BTreeMap<String, String>,
    host_secrets: Secrets,
}

impl EnvPolicy {
    /// `explicit` is `--env NAME[=VALUE]`, which always passes; without a value it takes `host`'s, if there is one.
    /// `host` is vmtool's own environment: copies of the secrets denied in it are dropped by every [`Self::apply`].
    pub fn new(config: &EnvConfig, explicit: &[(String, Option<String>)], host: &BTreeMap<String, String>) -> Self {
        let flags = values_of_flags(explicit, host);
        let mut policy = Self {
            mode: config.mode,
            allow: Patterns::new(config.allow.iter().map(String::as_str)),
            deny: Patterns::new(config.deny.iter().map(String::as_str).chain([CANARY])),
            explicit: config.set.clone().into_iter().chain(flags.clone()).collect(),
            flags,
            host_secrets: Secrets::default(),
        };
        policy.host_secrets = policy.secrets_with(host);
        policy
    }

    /// The variables that `--env` passes.
    pub fn flag_variables(&self) -> &BTreeMap<String, String> {
        &self.flags
    }

    /// Filters one command's environment and adds the explicit variables.
    pub fn apply(&self, env: &BTreeMap<String, String>) -> Filtered {
        let secrets = self.secrets_with(env);
        let inherited = env.iter().filter(|(name, _)| !self.explicit.contains_key(*name));
        let mut filtered = Filtered::default();
        for (name, value) in inherited.chain(&self.explicit) {
            match self.reason_to_drop(name, value, env, &secrets) {
                Some(reason) => filtered.dropped.push(Dropped { name: without_value(name), reason }),
                None => drop(filtered.kept.insert(name.clone(), value.clone())),
            }
        }
        let halves = git_config::close_gaps(&mut filtered.kept);
        filtered.dropped.extend(halves.into_iter().map(|name| Dropped { name, reason: Reason::IncompleteGitSetting }));
        filtered.dropped.sort_by(|left, right| left.name.cmp(&right.name));
        filtered
    }

    /// Knows the secrets in `env` and in `others`, also those that the user lets through.
    pub fn redactor(&self, env: &BTreeMap<String, String>, others: &[&BTreeMap<String, String>]) -> Redactor {
        let mut secrets = self.host_secrets.clone();
        for env in [env, &self.explicit].iter().chain(others) {
            env.iter().for_each(|(name, value)| self.note_secret(&mut secrets, name, value, env));
        }
        Redactor { values: secrets.into_values() }
    }

    fn reason_to_drop(
        &self,
        name: &str,
        value: &str,
        env: &BTreeMap<String, String>,
        secrets: &Secrets,
    ) -> Option<Reason> {
        if !is_valid_name(name) || value.contains('\0') {
            Some(Reason::Invalid)
        } else if self.user_passes(name, value) {
            None
        } else if self.deny.matches(name) {
            Some(Reason::DeniedByConfig)
        } else if names::is_host_only(name) {
            Some(Reason::HostOnly)
        } else if names::is_provider(name) {
            Some(Reason::Provider)
        } else if is_named_secret(name, env) {
            Some(Reason::SecretName)
        } else if self.mode == EnvMode::Allowlist && !names::is_base(name) {
            Some(Reason::NotAllowed)
        } else {
            secret_in(value).or_else(|| secrets.copied_in(value, names::is_base(name)).then_some(Reason::CopyOfSecret))
        }
    }

    /// The value counts because `--env NAME=dummy` does not release the host's own value of NAME.
    fn user_passes(&self, name: &str, value: &str) -> bool {
        match self.explicit.get(name) {
            Some(explicit) => explicit == value,
            None => self.allow.matches(name) && !self.deny.matches(name),
        }
    }

    /// The host's secrets, and those denied in `env`.
    fn secrets_with(&self, env: &BTreeMap<String, String>) -> Secrets {
        let mut secrets = self.host_secrets.clone();
        for (name, value) in env.iter().filter(|(name, value)| !self.user_passes(name, value)) {
            self.note_secret(&mut secrets, name, value, env);
        }
        secrets
    }

    fn note_secret(&self, secrets: &mut Secrets, name: &str, value: &str, env: &BTreeMap<String, String>) {
        if self.deny.matches(name) || is_named_secret(name, env) {
            secrets.add(value);
        } else if names::is_provider(name) {
            secrets.add_if_random(value);
        }
        values::url_passwords(value).for_each(|password| secrets.add(password));
    }
}

/// Returns the variables that `--env NAME[=VALUE]` flags pass. A flag without a value takes the `host`'s, if it has one.
pub fn values_of_flags(flags: &[(String, Option<String>)], host: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    flags.iter().filter_map(|(name, value)| Some((name.clone(), value.as_ref().or(host.get(name))?.clone()))).collect()
}

fn is_named_secret(name: &str, env: &BTreeMap<String, String>) -> bool {
    (names::is_secret(name) && !git_config::is_key(name)) || git_config::is_secret_value(name, env)
}

/// An invalid name may be a whole `NAME=value`.
fn without_value(name: &str) -> String {
    name.split_inclusive('=').next().unwrap_or_default().to_owned()
}
