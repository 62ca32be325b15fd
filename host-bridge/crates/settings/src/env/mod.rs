//! Decides, on the host, which environment variables a command in the guest gets.
//!
//! It trusts the user's flags and config, and treats every other variable as a possible secret.

mod for_image;
mod for_remote;
mod git_config;
mod known_secrets;
mod names;
mod redaction;
#[cfg(test)]
mod tests;
mod urls;
mod values;

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use vmtool_base::names::is_valid_variable_name;

use known_secrets::KnownSecrets;
pub use known_secrets::has_random_run;
use names::Patterns;
pub use names::is_registry_variable;
pub use redaction::Redactor;
pub use urls::{Login, rewrite_urls, without_credentials};
pub use values::secret_in;

use crate::config::{EnvConfig, EnvMode};

/// The variable that the probes set to test the filter. It is always denied, so that no `allow` pattern lets it
/// through.
pub const CANARY: &str = "VMTOOL_CANARY";

/// An environment, split into what the guest gets and what it does not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FilteredEnv {
    /// The variables for the guest.
    pub kept: BTreeMap<String, String>,
    /// The variables that stay on the host, sorted by name.
    pub dropped: Vec<DroppedVariable>,
}

/// A variable that stays on the host. Its value is never recorded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DroppedVariable {
    /// The variable's name.
    pub name: String,
    /// The first rule that matched it.
    pub reason: DropReason,
}

/// Why a variable stays on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum DropReason {
    /// Its name or value cannot be put in an environment.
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
    /// Its value holds the value of a variable that is dropped as a secret.
    CopyOfSecret,
    /// It is the key or the value of a git setting whose other half is missing or was dropped.
    IncompleteGitSetting,
}

impl fmt::Display for DropReason {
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

/// One session's rules for which variables reach the guest.
#[derive(Clone)]
pub struct EnvPolicy {
    mode: EnvMode,
    allow: Patterns,
    deny: Patterns,
    /// The variables that `--env` and `[env.set]` pass.
    explicit: BTreeMap<String, String>,
    /// The variables that `--env` alone passes.
    flags: BTreeMap<String, String>,
    /// The values of the secrets that are dropped from vmtool's own environment.
    host_secrets: KnownSecrets,
}

impl EnvPolicy {
    /// Builds the rules from the config and the `--env NAME[=VALUE]` flags in `explicit`, which always pass.
    ///
    /// `host` is vmtool's own environment. A flag without a value takes the value from there. The secrets in it are
    /// remembered, so that every [`Self::apply`] drops copies of them.
    pub fn new(config: &EnvConfig, explicit: &[(String, Option<String>)], host: &BTreeMap<String, String>) -> Self {
        let flags = values_of_flags(explicit, host);
        let mut policy = Self {
            mode: config.mode,
            allow: Patterns::new(config.allow.iter().map(String::as_str)),
            deny: Patterns::new(config.deny.iter().map(String::as_str).chain([CANARY])),
            explicit: config.set.clone().into_iter().chain(flags.clone()).collect(),
            flags,
            host_secrets: KnownSecrets::default(),
        };
        policy.host_secrets = policy.secrets_with(host);
        policy
    }

    /// The variables that `--env` passes.
    pub fn flag_variables(&self) -> &BTreeMap<String, String> {
        &self.flags
    }

    /// Filters one command's environment and adds the explicit variables.
    pub fn apply(&self, env: &BTreeMap<String, String>) -> FilteredEnv {
        let secrets = self.secrets_with(env);
        let inherited = env.iter().filter(|(name, _)| !self.explicit.contains_key(*name));
        let mut filtered = FilteredEnv::default();
        for (name, value) in inherited.chain(&self.explicit) {
            let stripped = self.stripped_registry(name, value);
            let value = stripped.as_ref().unwrap_or(value);
            match self.reason_to_drop(name, value, env, &secrets) {
                Some(reason) => filtered.dropped.push(DroppedVariable { name: without_value(name), reason }),
                None => {
                    filtered.kept.insert(name.clone(), value.clone());
                }
            }
        }
        let halves = git_config::remove_incomplete_pairs(&mut filtered.kept);
        filtered
            .dropped
            .extend(halves.into_iter().map(|name| DroppedVariable { name, reason: DropReason::IncompleteGitSetting }));
        filtered.dropped.sort_by(|left, right| left.name.cmp(&right.name));
        tracing::trace!(kept = filtered.kept.len(), dropped = filtered.dropped.len(), "filtered an environment");
        filtered
    }

    /// Filters variables that a client adds for one command. They are meant for the guest, so one that would only mean
    /// something on the host if it were inherited, such as `TMPDIR`, passes unless it holds a secret.
    pub fn apply_to_added(&self, added: &BTreeMap<String, String>) -> FilteredEnv {
        let secrets = self.secrets_with(added);
        let mut filtered = FilteredEnv::default();
        for (name, value) in added {
            let reason = match self.reason_to_drop(name, value, added, &secrets) {
                Some(DropReason::HostOnly) if self.mode == EnvMode::Allowlist => Some(DropReason::NotAllowed),
                Some(DropReason::HostOnly) if is_named_secret(name, added) => Some(DropReason::SecretName),
                Some(DropReason::HostOnly) => {
                    secret_in(value).or(secrets.is_copied_in(name, value).then_some(DropReason::CopyOfSecret))
                }
                reason => reason,
            };
            match reason {
                Some(reason) => filtered.dropped.push(DroppedVariable { name: without_value(name), reason }),
                None => drop(filtered.kept.insert(name.clone(), value.clone())),
            }
        }
        filtered
    }

    /// Returns the value without its credentials, if the variable holds the addresses of registries and the user does not
    /// pass it as it is.
    pub fn stripped_registry(&self, name: &str, value: &str) -> Option<String> {
        let has_login = value.contains('@') && is_registry_variable(name) && !self.is_passed_by_user(name, value);
        has_login.then(|| without_credentials(value))?
    }

    /// Whether the guest gets the variable `name` of `host`, which is vmtool's own environment, as it is.
    pub fn passes(&self, name: &str, host: &BTreeMap<String, String>) -> bool {
        host.get(name).is_some_and(|value| self.reason_to_drop(name, value, host, &self.host_secrets).is_none())
    }

    /// Returns the guest's value of a variable that names a path. An image inherits no such variable unless it is allowed.
    pub fn path_for_guest(&self, name: &str, host: &BTreeMap<String, String>, has_image: bool) -> Option<String> {
        let is_inherited = self.passes(name, host) && (!has_image || self.allow.matches(name));
        self.explicit.get(name).or(host.get(name).filter(|_| is_inherited)).cloned()
    }

    /// Whether a setting's `text` holds a recognisable secret, a URL with a login, or a copy of a secret variable.
    pub fn may_hold_secret(&self, text: &str) -> bool {
        without_credentials(text).is_none_or(|stripped| stripped != text) || self.host_secrets.is_copied_in("", text)
    }

    /// Returns a redactor for the secrets in `env`, in `others` and on the host, including those that the user lets
    /// through to the guest.
    pub fn redactor(&self, env: &BTreeMap<String, String>, others: &[&BTreeMap<String, String>]) -> Redactor {
        let mut secrets = self.host_secrets.clone();
        for env in [env, &self.explicit].iter().chain(others) {
            for (name, value) in *env {
                self.collect_secret(&mut secrets, name, value, env);
            }
        }
        Redactor { values: secrets.into_values() }
    }

    /// Applies the rules to one variable of `env`, in their order of precedence. `None` means that it passes.
    fn reason_to_drop(
        &self,
        name: &str,
        value: &str,
        env: &BTreeMap<String, String>,
        secrets: &KnownSecrets,
    ) -> Option<DropReason> {
        if !is_valid_variable_name(name) || value.contains('\0') {
            Some(DropReason::Invalid)
        } else if self.is_passed_by_user(name, value) {
            None
        } else if self.deny.matches(name) {
            Some(DropReason::DeniedByConfig)
        } else if names::is_host_only(name) {
            Some(DropReason::HostOnly)
        } else if names::is_provider(name) {
            Some(DropReason::Provider)
        } else if is_named_secret(name, env) {
            Some(DropReason::SecretName)
        } else if self.mode == EnvMode::Allowlist && !names::is_base(name) {
            Some(DropReason::NotAllowed)
        } else if let Some(reason) = secret_in(value) {
            Some(reason)
        } else if secrets.is_copied_in(name, value) {
            Some(DropReason::CopyOfSecret)
        } else {
            None
        }
    }

    /// Whether `--env`, `[env.set]` or `env.allow` lets this variable through.
    ///
    /// The value is compared too, because `--env NAME=dummy` must not release the host's own value of NAME.
    fn is_passed_by_user(&self, name: &str, value: &str) -> bool {
        match self.explicit.get(name) {
            Some(explicit) => explicit == value,
            None => self.allow.matches(name) && !self.deny.matches(name),
        }
    }

    /// Returns the host's secrets, together with those in `env` that the user does not let through.
    fn secrets_with(&self, env: &BTreeMap<String, String>) -> KnownSecrets {
        let mut secrets = self.host_secrets.clone();
        for (name, value) in env.iter().filter(|(name, value)| !self.is_passed_by_user(name, value)) {
            self.collect_secret(&mut secrets, name, value, env);
        }
        secrets
    }

    /// Adds to `secrets` whatever in this variable of `env` is secret: its whole value, or the passwords of URLs in it.
    fn collect_secret(&self, secrets: &mut KnownSecrets, name: &str, value: &str, env: &BTreeMap<String, String>) {
        if self.deny.matches(name) || is_named_secret(name, env) {
            secrets.add(value);
        } else if names::is_provider(name) {
            secrets.add_if_random(value);
        }
        for password in values::url_passwords(value) {
            secrets.add(password);
        }
    }
}

/// Returns the variables that `--env NAME[=VALUE]` flags pass. A flag without a value takes the `host`'s, if it has one.
pub fn values_of_flags(
    flags: &[(String, Option<String>)],
    host: &BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    flags.iter().filter_map(|(name, value)| Some((name.clone(), value.as_ref().or(host.get(name))?.clone()))).collect()
}

/// Whether the variable's name marks it as a secret. For the value of a git setting, the setting's key in `env`
/// decides.
fn is_named_secret(name: &str, env: &BTreeMap<String, String>) -> bool {
    (names::is_secret(name) && !git_config::is_key(name)) || git_config::is_secret_value(name, env)
}

/// Cuts `name` after its first `=`, because an invalid name may be a whole `NAME=value`.
fn without_value(name: &str) -> String {
    name.split_inclusive('=').next().unwrap_or_default().to_owned()
}
