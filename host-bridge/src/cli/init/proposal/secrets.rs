//! Decides which secrets to propose. Each is a credential that the user holds for exactly that host, or has named.

use url::Url;
use vmtool_egress::rules::{Pattern, Target};
use vmtool_sandbox::git_credential;
use vmtool_settings::config::{NewSecret, SecretSource, check_secret_value, target_of};
use vmtool_settings::env::without_credentials;
use vmtool_settings::tool_settings::Ecosystem;

use super::Planner;
use crate::cli::init::servers::{Role, Server};

/// A server that cannot exist. A credential helper that has a login for it has the same one for every host.
const NO_SERVER: &str = "https://vmtool.invalid";

impl Planner<'_> {
    fn add_secret(&mut self, secret: NewSecret, reason: String) {
        self.proposal.reasons.push(["  secret".to_owned(), secret.name.clone(), reason]);
        self.proposal.additions.secrets.push(secret);
    }

    /// Proposes a variable that `--secret` names.
    pub(super) fn add_named_secret(&mut self, name: &str, hosts: &[Pattern], servers: &[(Server, Target)]) {
        let is_for = |target: &Target| hosts.iter().any(|pattern| pattern.matches(target));
        let git = servers.iter().find(|(server, target)| server.role == Role::Git && is_for(target));
        if self.has_name(name) {
            let lacks = |known: &[Pattern]| hosts.iter().any(|pattern| !known.contains(pattern));
            let existing = self.existing.secrets.get(name);
            if existing.is_none_or(|secret| lacks(&secret.hosts) || (git.is_some() && secret.git.is_none())) {
                self.advise(format!("there is a secret {name} already; edit its `hosts` and `git` keys yourself"));
            }
            return;
        }
        let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
        let reason = format!("your variable, for {} (from --secret)", hosts.join(", "));
        let git = git.map(|(server, _)| server.origin());
        self.add_secret(NewSecret { name: name.to_owned(), hosts, git, registry: None }, reason);
    }

    /// Proposes the login that the user's credential helper holds for exactly this server.
    pub(super) fn add_git_secret(&mut self, server: &Server, target: &Target) {
        let existing = self.existing.secrets.values().filter_map(|secret| secret.git.clone());
        let proposed = self.proposal.additions.secrets.iter().filter_map(|secret| secret.git.as_ref()?.parse().ok());
        if existing.chain(proposed).any(|url| target_of(&url).as_ref() == Some(target)) {
            return;
        }
        let find = |url: &str| git_credential::find(self.settings, &self.git, &url.parse::<Url>().ok()?);
        // Some helpers keep a login for each repository.
        let urls = [Some(server.origin()), without_credentials(server.url.as_str())];
        let found = urls.into_iter().flatten().find_map(|url| Some((find(&url)?, url)));
        let problem = match found {
            None => "git's credential helper holds no login for it".to_owned(),
            Some((login, _)) if find(NO_SERVER).is_some_and(|other| other.secret() == login.secret()) => {
                "git's credential helper gives the same login to every host".to_owned()
            }
            Some((login, url)) => match check_secret_value(login.secret()) {
                Err(problem) => format!("your password cannot be a secret ({problem})"),
                Ok(()) => {
                    let secret =
                        NewSecret { name: self.new_name("GIT", target), git: Some(url), ..NewSecret::default() };
                    let reason = format!("your git login for {target}, which ssh remotes then use too");
                    return self.add_secret(secret, reason);
                }
            },
        };
        self.advise(format!(
            "the VM cannot log in to {target}, because {problem}. If it needs to, put a token into a variable and run \
             'vmtool init --secret NAME={}'",
            target.host
        ));
    }

    /// Proposes the credentials that the user's tools hold for exactly this server's host.
    pub(super) fn add_registry_secrets(&mut self, server: &Server, target: &Target, ecosystem: Ecosystem) {
        let held = self.tools.credentials.iter().filter(|credential| {
            credential.is_for_host_of(&server.url) && credential.ecosystem.is_none_or(|other| other == ecosystem)
        });
        let urls: Vec<_> = held.map(|credential| format!("{}{}", server.origin(), credential.url.path())).collect();
        for url in urls {
            let Some(value) = self.registry_value(&url) else { continue };
            if self.has_secret_with(&value, target) {
                continue;
            }
            if let Err(problem) = check_secret_value(&value) {
                self.advise(format!("your password for {target} cannot be a secret: {problem}"));
                continue;
            }
            let secret =
                NewSecret { name: self.new_name("REGISTRY", target), registry: Some(url), ..NewSecret::default() };
            self.add_secret(secret, format!("your token for {target}, from your tools' settings"));
        }
    }

    fn registry_value(&self, url: &str) -> Option<String> {
        Some(self.tools.credential_for(&url.parse().ok()?)?.login.secret().to_owned())
    }

    /// Whether an existing or a proposed secret sends `value` to `target`.
    fn has_secret_with(&self, value: &str, target: &Target) -> bool {
        let variable = |name: &str| self.settings.user().env.get(name).cloned();
        let existing =
            self.existing.secrets.iter().filter(|(_, secret)| secret.hosts.iter().any(|one| one.matches(target)));
        let existing = existing.filter_map(|(name, secret)| match &secret.source {
            SecretSource::Registry(url) => self.registry_value(url.as_str()),
            _ => variable(name),
        });
        let proposed = self.proposal.additions.secrets.iter().filter_map(|secret| match &secret.registry {
            Some(url) => self.registry_value(url).filter(|_| target_of_text(url).as_ref() == Some(target)),
            None => {
                let is_for_target = |host: &String| host.parse().is_ok_and(|pattern: Pattern| pattern.matches(target));
                variable(&secret.name).filter(|_| secret.hosts.iter().any(is_for_target))
            }
        });
        existing.chain(proposed).any(|other| other == value)
    }

    fn has_name(&self, name: &str) -> bool {
        self.existing.secrets.contains_key(name) || self.proposal.additions.secrets.iter().any(|one| one.name == name)
    }

    /// Returns a name for a secret, such as `GIT_TOKEN_EXAMPLE_COM`. It is never that of a variable which is set, because
    /// the variable would become the value, and the project chooses the host.
    fn new_name(&self, kind: &str, target: &Target) -> String {
        let host = target.host.to_unbracketed_string().to_ascii_uppercase().replace('-', "__").replace(['.', ':'], "_");
        let base = format!("{kind}_TOKEN_{host}");
        let mut names = [base.clone()].into_iter().chain((2..=u32::MAX).map(|number| format!("{base}_{number}")));
        names.find(|name| !self.has_name(name) && !self.settings.user().env.contains_key(name)).unwrap_or_default()
    }
}

fn target_of_text(url: &str) -> Option<Target> {
    target_of(&url.parse().ok()?)
}
