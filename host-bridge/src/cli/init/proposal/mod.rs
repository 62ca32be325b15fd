//! Decides which rules and secrets to propose for the servers that a project needs.

mod containers;
mod secrets;

use std::collections::BTreeSet;

use vmtool_egress::rules::{Host, HostPattern, Pattern, Policy, Rule, Target};
use vmtool_sandbox::plan::git_settings::GitSettings;
use vmtool_settings::Settings;
use vmtool_settings::config::{Additions, NetworkConfig, target_of};
use vmtool_settings::env::without_credentials;
use vmtool_settings::tool_settings::{Ecosystem, Placeholders, ToolSettings};

use super::project::ProjectFacts;
use super::servers::{Role, Server};
use super::tools;

/// The most hosts that are taken from a project. Nobody would review more.
const MAX_PROJECT_HOSTS: usize = 40;

/// What `vmtool init` would add, and why.
#[derive(Default)]
pub struct Proposal {
    pub additions: Additions,
    /// A row for each addition: its kind, its text and its reason.
    pub reasons: Vec<[String; 3]>,
    /// What the user has to set up themselves.
    pub advice: Vec<String>,
}

/// A proposal that is being made.
struct Planner<'a> {
    settings: &'a Settings,
    /// The rules and secrets that the user has already.
    existing: NetworkConfig,
    git: GitSettings,
    tools: ToolSettings,
    proposal: Proposal,
}

impl Proposal {
    /// Works out what `existing` lacks. `named_secrets` are the variables that the user has offered, with their hosts.
    pub fn new(settings: &Settings, existing: NetworkConfig, named_secrets: &[(String, Vec<Pattern>)]) -> Self {
        let (git, tools) = (GitSettings::read(settings), ToolSettings::read(settings, &Placeholders::default()));
        let mut planner = Planner { settings, existing, git, tools, proposal: Self::default() };
        let servers = planner.find_servers();
        for (name, hosts) in named_secrets {
            planner.add_named_secret(name, hosts, &servers);
        }
        let mut asked = BTreeSet::new();
        for (server, target) in &servers {
            planner.allow(server, target);
            match server.role {
                // A secret is never sent in the clear, except to a service of the user's own.
                _ if server.url.scheme() != "https" && !planner.policy().has_mapping_for(&target.host) => {}
                Role::Git if asked.insert(target) => planner.add_git_secret(server, target),
                Role::Registry(ecosystem) | Role::Downloads(Some(ecosystem)) => {
                    planner.add_registry_secrets(server, target, ecosystem);
                }
                Role::Git | Role::Downloads(None) => {}
            }
        }
        for pattern in named_secrets.iter().flat_map(|(_, hosts)| hosts) {
            planner.allow_named_host(pattern);
        }
        planner.proposal
    }
}

impl Planner<'_> {
    /// Returns the servers to consider. Those for git come first, because they need the widest rule.
    fn find_servers(&mut self) -> Vec<(Server, Target)> {
        let project = ProjectFacts::find(self.settings.workspace());
        let remotes = self.git.remotes.iter().map(|address| self.git.rewritten(address));
        let mut servers: Vec<_> = remotes.filter_map(|at| Server::at(&at, Role::Git, "git's remotes", true)).collect();
        servers.extend(project.ecosystems.iter().flat_map(|one| tools::servers(self.settings, &self.tools, *one)));
        servers.extend(project.servers);
        servers.sort_by_key(|server| server.role != Role::Git);

        let mut from_project = BTreeSet::new();
        let mut accepted = Vec::new();
        for server in servers {
            let Some(target) = target_of(&server.url) else { continue };
            let source = &server.source;
            if target.host.is_loopback() {
                let flag = format!("--map-host NAME:{}={target}", target.port);
                self.advise(format!(
                    "{target} (from {source}) is on this machine; give it a name in the VM with {flag}"
                ));
            } else if server.is_from_project && matches!(target.host, Host::Address(_)) {
                // A rule that names an address opens it even if it is private.
                if self.policy().grant_for(&target).is_some() {
                    accepted.push((server, target));
                } else {
                    self.advise(format!(
                        "{target} (from {source}) is a bare address; allow it yourself if you trust it"
                    ));
                }
            } else if server.is_from_project
                && from_project.len() == MAX_PROJECT_HOSTS
                && !from_project.contains(&target)
            {
                self.advise(format!(
                    "the project names more than {MAX_PROJECT_HOSTS} hosts, and the rest are left out"
                ));
            } else {
                from_project.extend(server.is_from_project.then(|| target.clone()));
                accepted.push((server, target));
            }
        }
        accepted
    }

    /// Returns the rules with the additions so far.
    fn policy(&self) -> Policy {
        let rules = [&self.existing.allow_hosts[..], &self.proposal.additions.allow_hosts].concat();
        Policy { rules, mappings: self.existing.map_hosts.clone(), ..Policy::default() }
    }

    fn advise(&mut self, advice: String) {
        if !self.proposal.advice.contains(&advice) {
            self.proposal.advice.push(advice);
        }
    }

    fn add_rule(&mut self, rule: Rule, reason: String) {
        self.proposal.reasons.push(["  host".to_owned(), rule.to_string(), reason]);
        self.proposal.additions.allow_hosts.push(rule);
    }

    /// Allows all requests to a git server, and only downloads from any other, so that the VM cannot publish a package.
    fn allow(&mut self, server: &Server, target: &Target) {
        let policy = self.policy();
        let whose = if server.is_from_project { "the project: " } else { "" };
        let reason = |purpose| format!("{purpose} (from {whose}{})", server.source);
        match (server.role, policy.grant_for(target)) {
            (Role::Git, Some(grant)) if grant.request_filters.is_empty() => {}
            (Role::Git, _) => {
                let is_exact = |rule: &Rule| matches!(rule.pattern.hosts, HostPattern::Exact(_));
                if policy.rules.iter().any(|rule| is_exact(rule) && rule.pattern.matches(target)) {
                    self.advise(format!("your rules allow only some requests to {target}, and git needs GET and POST"));
                } else {
                    self.add_rule(target.clone().into(), reason("to fetch and push"));
                }
            }
            (_, Some(_)) => {}
            (role, None) => {
                let mut rules = vec![(format!("GET {target}"), "to download packages")];
                // npm asks about known vulnerabilities in every install.
                if role == Role::Registry(Ecosystem::Npm) && without_credentials(server.url.as_str()).is_some() {
                    let path = server.url.path().trim_end_matches('/');
                    rules.push((format!("POST {target}{path}/-/npm/v1/security"), "to audit packages"));
                }
                for (rule, purpose) in rules.iter().filter_map(|(rule, purpose)| Some((rule.parse().ok()?, purpose))) {
                    self.add_rule(rule, reason(purpose));
                }
            }
        }
    }

    /// Allows a host that `--secret` names, unless a rule covers it.
    fn allow_named_host(&mut self, pattern: &Pattern) {
        let rules = self.policy().rules;
        let mut network = NetworkConfig { allow_hosts: rules.clone(), ..self.existing.clone() };
        network.allow_unless_covered(vec![pattern.clone()]);
        if let Some(rule) = network.allow_hosts.pop().filter(|rule| !rules.contains(rule)) {
            self.add_rule(rule, "to use a secret (from --secret)".to_owned());
        }
    }
}
