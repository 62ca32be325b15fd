//! A session's network: its rules, secrets and published ports, and what it has refused. It outlives each VM.

mod access;
mod broker;
mod dial;
pub mod ports;
mod process;
pub mod refusal;
pub mod remembered;
mod secret_names;
mod secrets;
mod ssh_agent;
mod trust;
mod upstream_proxy;

use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use vmtool_base::prompts::{Notify, Prompts};
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_egress::rules::{Policy, Rule};
use vmtool_protocol::guest::Environment;
use vmtool_protocol::session::DecisionScope;
use vmtool_protocol::setup::{SSH_AGENT_SOCKET, Setup};
use vmtool_settings::Settings;
use vmtool_store::audit::AuditLog;
use vmtool_store::audit::record::Event;
use vmtool_store::image::Image;

pub use process::EgressProcess;

use crate::plan::{GuestCredentials, SharePlan};
use crate::ssh::{SshAccess, SshError};
use access::HostAccess;
use ports::PublishedPorts;
use refusal::{Refusal, RefusalCause};
use secrets::Secrets;
use trust::TrustStore;
use upstream_proxy::UpstreamProxies;

/// During one command, or between two, no more than this many different refusals are kept and logged.
const MAX_REFUSALS: usize = 256;

/// Why a session's network could not be set up or changed.
#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error(transparent)]
    Secret(#[from] secrets::SecretError),
    #[error(transparent)]
    Remembered(#[from] remembered::RememberedError),
    #[error(transparent)]
    Publish(#[from] ports::PublishError),
    #[error(transparent)]
    Ssh(#[from] SshError),
    #[error("cannot use {0:?}: {1}")]
    Malformed(String, String),
    #[error(
        "a rule with a method or a path needs HTTPS inspection, which this session was started without; start a new one with --allow-host '{0}'"
    )]
    NeedsTlsInspection(Rule),
}

/// The network state of one session.
pub struct Network {
    settings: Arc<Settings>,
    audit: Arc<AuditLog>,
    notify: Notify,
    access: Mutex<HostAccess>,
    pub secrets: Secrets,
    /// The names of the secrets that are JSON Web Tokens, until a note has mentioned them.
    unmentioned_tokens: Mutex<Vec<String>>,
    pub trust: TrustStore,
    pub ssh: SshAccess,
    /// How many signatures the user's ssh keys have made.
    signature_count: AtomicU32,
    pub ports: PublishedPorts,
    /// Whether the egress process decrypts TLS, to insert secrets or to check methods and paths. It is fixed at the
    /// start, because a running program would not pick up a new certificate authority.
    terminates_tls: bool,
    resolver: dial::Resolver,
    proxies: UpstreamProxies,
    pub prompts: Arc<Prompts>,
    refusals: Mutex<RefusalLog>,
}

/// Attributes refusals to commands.
///
/// Nothing tells which command a connection belongs to. So each command gets the refusals that came while it ran, and
/// those of background jobs that no command has reported yet.
#[derive(Default)]
struct RefusalLog {
    /// The refusals for each running command, by its number.
    by_command: HashMap<u64, Vec<Refusal>>,
    /// The refusals since a command last began or ended.
    latest: Vec<Refusal>,
    commands_begun: u64,
}

/// Stands for a running command. The hosts that the user has allowed once stay allowed until no such scope exists.
pub struct CommandScope<'n> {
    network: &'n Network,
    number: u64,
}

impl Network {
    /// Reads the secrets, the certificates and the remembered hosts, and binds the published ports. It blocks.
    pub fn new(
        settings: Arc<Settings>,
        audit: Arc<AuditLog>,
        prompts: Arc<Prompts>,
        notify: Notify,
    ) -> Result<Self, NetworkError> {
        let config = settings.network();
        let rules = [config.allow_hosts.clone(), remembered::load(settings.user(), settings.workspace())?].concat();
        let terminates_tls = !config.secrets.is_empty() || rules.iter().any(|rule| rule.request_filter.is_some());
        let ports = PublishedPorts::default();
        for wanted in &config.publish {
            let published = ports.publish(*wanted)?;
            if wanted.host_port == 0 {
                notify(&format!(
                    "the VM's port {} is published at 127.0.0.1:{}",
                    published.guest_port, published.host_port
                ));
            }
        }
        let ssh = SshAccess::load(&settings)?;
        if let Some(notice) = ssh.notice() {
            notify(&notice);
        }
        let mappings = config.map_hosts.iter().cloned().chain(ssh.mappings()).collect();
        let policy = Policy { rules, mappings, allows_fake_ip: config.fake_ip == Some(true) };
        let secrets = Secrets::load(&settings)?;
        Ok(Self {
            access: HostAccess::new(policy).into(),
            unmentioned_tokens: secret_names::json_web_tokens(&secrets).into(),
            secrets,
            ssh,
            signature_count: AtomicU32::new(0),
            trust: TrustStore::load(&settings, terminates_tls),
            proxies: UpstreamProxies::new(&settings.user().env),
            resolver: Default::default(),
            prompts,
            refusals: Mutex::default(),
            terminates_tls,
            ports,
            settings,
            audit,
            notify,
        })
    }

    /// Adds the certificates and the ssh settings to the agent's instructions. `authority` is that of the egress
    /// process. It blocks.
    pub fn install(&self, authority: Option<&Vec<u8>>, plan: &SharePlan, image: Option<&Image>, setup: &mut Setup) {
        self.ssh.install(&self.settings, setup);
        self.trust.install(authority, &self.settings, plan, image, setup);
    }

    /// Returns what the guest's settings files get in the place of secrets and keys.
    pub fn guest_credentials(&self) -> GuestCredentials {
        GuestCredentials { ssh: self.ssh.for_git(), ..self.secrets.credentials().clone() }
    }

    /// Adds the secrets' placeholders, the certificate variables and the ssh agent to a command's environment.
    pub fn prepare_environment(&self, env: &mut Environment) {
        self.trust.set_variables(env, &self.settings.user().env);
        self.secrets.insert_placeholders(env);
        if self.ssh.has_agent() {
            env.insert("SSH_AUTH_SOCK".to_owned(), SSH_AGENT_SOCKET.to_owned());
        }
    }

    /// Returns the names of the secrets that are JSON Web Tokens, on the first call only.
    pub fn take_unmentioned_tokens(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.unmentioned_tokens))
    }

    /// Returns the rules that are in force, as `--allow-host` takes them.
    pub fn allowed_hosts(&self) -> Vec<String> {
        lock(&self.access).policy.rules.iter().map(ToString::to_string).collect()
    }

    /// Applies and logs the user's decision about a host.
    pub async fn allow(&self, host: &str, scope: DecisionScope) -> Result<(), NetworkError> {
        let rule: Rule = host.parse().map_err(|why| NetworkError::Malformed(host.to_owned(), why))?;
        if rule.request_filter.is_some() && !self.terminates_tls {
            return Err(NetworkError::NeedsTlsInspection(rule));
        }
        lock(&self.access).apply_decision(&rule, scope);
        self.audit.write(Event::HostDecision { host: rule.to_string(), scope: vmtool_base::text::variant_name(scope) });
        if scope == DecisionScope::Project {
            let settings = self.settings.clone();
            blocking(move || remembered::add(settings.user(), settings.workspace(), &rule)).await?;
        }
        self.audit.flush().await;
        Ok(())
    }

    /// Keeps a refusal for the running commands' notes. It is logged at once, as there may be no later call to log it with.
    fn record(&self, refusal: Refusal) {
        let RefusalLog { by_command, latest, .. } = &mut *lock(&self.refusals);
        if add_if_new(latest, &refusal) {
            tracing::debug!(
                rule = refusal.rule(),
                host = refusal.subject,
                "the network has refused a connection or a request"
            );
            self.audit.write(Event::NetworkRefusal { rule: refusal.rule().to_owned(), detail: refusal.detail() });
        }
        for list in by_command.values_mut() {
            add_if_new(list, &refusal);
        }
    }

    /// Starts to collect refusals for a command.
    pub fn begin_command(&self) -> CommandScope<'_> {
        let RefusalLog { by_command, latest, commands_begun } = &mut *lock(&self.refusals);
        let mut unreported = std::mem::take(latest);
        // A command that is already running has these, and will report them.
        if !by_command.is_empty() {
            unreported.clear();
        }
        *commands_begun += 1;
        by_command.insert(*commands_begun, unreported);
        CommandScope { network: self, number: *commands_begun }
    }
}

/// Adds `refusal` unless `list` has it or is full, and returns whether it was added.
fn add_if_new(list: &mut Vec<Refusal>, refusal: &Refusal) -> bool {
    let is_new = list.len() < MAX_REFUSALS && !list.contains(refusal);
    if is_new {
        list.push(refusal.clone());
    }
    is_new
}

impl CommandScope<'_> {
    /// Returns the refusals that the command may have met, including the connections that still wait for the user.
    pub fn end(self) -> Vec<Refusal> {
        let mut refusals = lock(&self.network.refusals).by_command.remove(&self.number).unwrap_or_default();
        let access = lock(&self.network.access);
        refusals.extend(access.open_questions().map(|target| Refusal::of(target, RefusalCause::Unanswered)));
        refusals
    }
}

impl Drop for CommandScope<'_> {
    fn drop(&mut self) {
        let mut refusals = lock(&self.network.refusals);
        refusals.by_command.remove(&self.number);
        refusals.latest.clear();
        if refusals.by_command.is_empty() {
            lock(&self.network.access).expire_temporary_decisions();
        }
    }
}
