//! A session's network: its rules, secrets and published ports, and what it has refused. It outlives each VM.

mod broker;
mod dial;
mod gate;
pub mod ports;
mod process;
pub mod refusal;
pub mod remembered;
mod secrets;
mod trust;
mod upstream_proxy;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use vmtool_base::prompts::{Notify, Prompts};
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_egress::rules::{Policy, Rule};
use vmtool_protocol::guest::Environment;
use vmtool_protocol::session::Scope;
use vmtool_settings::Settings;
use vmtool_store::audit::AuditLog;
use vmtool_store::audit::record::Event;

pub use process::Egress;

use gate::Gate;
use ports::Ports;
use refusal::{Cause, Refusal};
use secrets::Secrets;
use trust::Trust;
use upstream_proxy::UpstreamProxies;

/// During one command, or between two, no more than this many different refusals are kept and logged.
const MAX_REFUSALS: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error(transparent)]
    Secret(#[from] secrets::SecretError),
    #[error(transparent)]
    Remembered(#[from] remembered::RememberedError),
    #[error(transparent)]
    Publish(#[from] ports::PublishError),
    #[error("cannot use {0:?}: {1}")]
    Malformed(String, String),
    #[error("this session reads no TLS, so it cannot narrow a host; start one with --allow-host '{0}'")]
    CannotNarrow(Rule),
}

pub struct Network {
    settings: Arc<Settings>,
    audit: Arc<AuditLog>,
    notify: Notify,
    gate: Mutex<Gate>,
    pub secrets: Secrets,
    pub trust: Trust,
    pub ports: Ports,
    /// Settled at the start, since a running program does not learn to trust a new authority.
    terminates_tls: bool,
    resolver: dial::Resolver,
    proxies: UpstreamProxies,
    pub prompts: Arc<Prompts>,
    refused: Mutex<Refused>,
}

/// Nothing tells which command a connection is for. So each gets the refusals that came while it ran, and those of
/// background jobs that no command has had yet.
#[derive(Default)]
struct Refused {
    /// By the running command's number.
    by_command: HashMap<u64, Vec<Refusal>>,
    /// Since a command last began or ended.
    latest: Vec<Refusal>,
    commands_begun: u64,
}

/// A command under way. What the user allowed once lasts until none is.
pub struct CommandScope<'n> {
    network: &'n Network,
    number: u64,
}

impl Network {
    pub fn new(
        settings: Arc<Settings>,
        audit: Arc<AuditLog>,
        prompts: Arc<Prompts>,
        notify: Notify,
    ) -> Result<Self, NetworkError> {
        let config = settings.network();
        let rules = [config.allow_hosts.clone(), remembered::load(settings.user(), settings.workspace())?].concat();
        let terminates_tls = !config.secrets.is_empty() || rules.iter().any(|rule| rule.requests.is_some());
        let ports = Ports::default();
        for wanted in &config.publish {
            let published = ports.publish(*wanted)?;
            if wanted.host_port == 0 {
                notify(&format!(
                    "the VM's port {} is published at 127.0.0.1:{}",
                    published.guest_port, published.host_port
                ));
            }
        }
        Ok(Self {
            gate: Gate::new(Policy { rules, mappings: config.map_hosts.clone() }).into(),
            secrets: Secrets::load(&settings)?,
            trust: Trust::load(&settings, terminates_tls),
            proxies: UpstreamProxies::new(&settings.user().env),
            resolver: Default::default(),
            prompts,
            refused: Mutex::default(),
            terminates_tls,
            ports,
            settings,
            audit,
            notify,
        })
    }

    /// Gives a command the placeholders, and the certificates.
    pub fn prepare(&self, env: &mut Environment) {
        self.trust.announce_in(env, &self.settings.user().env);
        self.secrets.disguise(env);
    }

    pub fn allowed_hosts(&self) -> Vec<String> {
        lock(&self.gate).policy.rules.iter().map(ToString::to_string).collect()
    }

    /// Applies and logs the user's decision about a host.
    pub async fn allow(&self, host: &str, scope: Scope) -> Result<(), NetworkError> {
        let rule: Rule = host.parse().map_err(|why| NetworkError::Malformed(host.to_owned(), why))?;
        if rule.requests.is_some() && !self.terminates_tls {
            return Err(NetworkError::CannotNarrow(rule));
        }
        lock(&self.gate).settle(&rule, scope);
        self.audit.write(Event::HostDecision { host: rule.to_string(), scope: vmtool_base::text::name_of(scope) });
        if scope == Scope::Project {
            let settings = self.settings.clone();
            blocking(move || remembered::add(settings.user(), settings.workspace(), &rule)).await?;
        }
        self.audit.flush().await;
        Ok(())
    }

    /// It is logged at once, as there may be no later call to log it with.
    fn record(&self, refusal: Refusal) {
        let Refused { by_command, latest, .. } = &mut *lock(&self.refused);
        let add_to = |list: &mut Vec<Refusal>| {
            let is_new = list.len() < MAX_REFUSALS && !list.contains(&refusal);
            list.extend(is_new.then(|| refusal.clone()));
            is_new
        };
        if add_to(latest) {
            tracing::debug!(
                rule = refusal.rule(),
                host = refusal.subject,
                "the network has refused a connection or a request"
            );
            self.audit.write(Event::NetworkRefusal { rule: refusal.rule().to_owned(), detail: refusal.detail() });
        }
        for list in by_command.values_mut() {
            add_to(list);
        }
    }

    pub fn begin_command(&self) -> CommandScope<'_> {
        let Refused { by_command, latest, commands_begun } = &mut *lock(&self.refused);
        let untold = Some(std::mem::take(latest)).filter(|_| by_command.is_empty());
        *commands_begun += 1;
        by_command.insert(*commands_begun, untold.unwrap_or_default());
        CommandScope { network: self, number: *commands_begun }
    }
}

impl CommandScope<'_> {
    /// Returns what the command may have met.
    pub fn end(self) -> Vec<Refusal> {
        let mut met = lock(&self.network.refused).by_command.remove(&self.number).unwrap_or_default();
        met.extend(lock(&self.network.gate).open_questions().map(|target| Refusal::of(target, Cause::Unanswered)));
        met
    }
}

impl Drop for CommandScope<'_> {
    fn drop(&mut self) {
        let mut refused = lock(&self.network.refused);
        refused.by_command.remove(&self.number);
        refused.latest.clear();
        if refused.by_command.is_empty() {
            lock(&self.network.gate).all_commands_have_ended();
        }
    }
}
