//! Answers the egress process's requests. This is the only place where a name is looked up or a connection is made for
//! the guest, and only if the session's rules allow it.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use vmtool_base::sync::lock;
use vmtool_egress::control::{Answer, ConnectionTerms, Question, RefusalReason};
use vmtool_egress::rules::{Grant, Host, Target};
use vmtool_protocol::session::{DecisionScope, Prompt};

use super::access::Verdict;
use super::refusal::{Refusal, RefusalCause};
use super::secret_names::secret_name;
use super::upstream_proxy::{self, Route};
use super::{Network, dial};

/// How long a connection waits for the user's decision. The guest's kernel gives up at about the same time.
const DECISION_TIMEOUT: Duration = Duration::from_secs(120);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// Behind a proxy the resolver often knows no outside name, and may be slow to say so.
const LOOKUP_TIMEOUT_BEHIND_PROXY: Duration = Duration::from_secs(2);

/// Why no connection was made.
enum ConnectFailure {
    Refused(RefusalCause),
    /// It failed as it would have on the host, so the model needs no note.
    Unreachable(io::Error),
}

impl From<io::Error> for ConnectFailure {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

impl Network {
    /// Answers one request. The answer to a successful `Connect` comes with the connected socket.
    pub(super) async fn answer(&self, question: Question) -> (Answer, Option<TcpStream>) {
        match question {
            Question::Resolve(name) => {
                if self.resolves(name).await {
                    return (Answer::Yes, None);
                }
            }
            Question::Connect(target) => match self.connect(&target).await {
                Ok((stream, terms)) => {
                    tracing::trace!(%target, "connected for the guest");
                    return (Answer::Connected(terms), Some(stream));
                }
                Err(ConnectFailure::Refused(cause)) => self.record(Refusal::of(&target, cause)),
                Err(ConnectFailure::Unreachable(error)) => tracing::debug!(%target, "cannot connect: {error}"),
            },
            Question::Report(target, RefusalReason::SecretNotInserted(placeholder, how)) => {
                if let Some(name) = secret_name(&self.secrets, &placeholder) {
                    self.record(Refusal::of(&target, RefusalCause::SecretNotInserted(name, how)));
                }
            }
            Question::Report(target, reason) => self.record(Refusal::of(&target, RefusalCause::Egress(reason))),
        }
        (Answer::No, None)
    }

    /// Whether the guest's lookup of `host` should succeed.
    ///
    /// The host's resolver is asked only about a name that a rule allows and that needs no proxy. Any other name that
    /// could still be allowed succeeds, and the guest learns the truth when it connects.
    async fn resolves(&self, host: Host) -> bool {
        let (checked, may_look_up) = {
            let access = lock(&self.access);
            let may_look_up = access.policy.has_rule_for(&host) && !access.policy.has_mapping_for(&host);
            (access.check_name(&host, self.prompts.has_user()), may_look_up)
        };
        if let Err(cause) = checked {
            self.record(Refusal { subject: host.to_string(), cause });
            return false;
        }
        let web = [80, 443].map(|port| Target { host: host.clone(), port });
        let is_direct = web.iter().all(|target| matches!(self.proxies.route(target), Route::Direct));
        !may_look_up || !is_direct || self.resolver.addresses(&web[0]).await.is_ok()
    }

    async fn connect(&self, target: &Target) -> Result<(TcpStream, ConnectionTerms), ConnectFailure> {
        let Grant { mapped_to, request_filters, allows_missing_server_name } =
            self.authorise(target).await.map_err(ConnectFailure::Refused)?;
        let connect = async {
            match &mapped_to {
                Some(service) => Ok(dial::connect(self.resolver.addresses(service).await?).await?),
                None => self.connect_unmapped(target).await,
            }
        };
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, connect).await.map_err(io::Error::from)??;
        let is_mapped_to_loopback = mapped_to.is_some() && stream.peer_addr()?.ip().is_loopback();
        Ok((stream, ConnectionTerms { request_filters, is_mapped_to_loopback, allows_missing_server_name }))
    }

    /// Applies the rules to `target`, and waits for the user's decision if none covers it.
    async fn authorise(&self, target: &Target) -> Result<Grant, RefusalCause> {
        loop {
            let verdict = lock(&self.access).decide(target, self.prompts.has_user());
            match verdict {
                Verdict::Allow(grant) => return Ok(grant),
                Verdict::Refuse(cause) => return Err(cause),
                Verdict::Wait { answered, is_new } => {
                    if is_new {
                        self.prompts.send(Prompt::AskHost { host: target.to_string() });
                    }
                    if tokio::time::timeout(DECISION_TIMEOUT, answered.cancelled()).await.is_err() {
                        lock(&self.access).apply_decision(&target.clone().into(), DecisionScope::Dismissed);
                    }
                }
            }
        }
    }

    /// Connects to an allowed target, directly or through the host's proxy, unless it resolves to a forbidden address.
    async fn connect_unmapped(&self, target: &Target) -> Result<TcpStream, ConnectFailure> {
        let proxy = match self.proxies.route(target) {
            Route::Direct => {
                // It connects to the very addresses that were checked, which defeats DNS rebinding.
                let addresses = self.permitted_addresses(&target.host, self.resolver.addresses(target).await?)?;
                return Ok(dial::connect(addresses).await?);
            }
            Route::UnusableProxy => return Err(proxy_failure("only an http:// proxy can be used")),
            Route::Through(proxy) => proxy,
        };
        let lookup = tokio::time::timeout(LOOKUP_TIMEOUT_BEHIND_PROXY, self.resolver.addresses(target)).await;
        if let Ok(Ok(addresses)) = lookup {
            // The proxy may choose any of them, so each one must be permitted.
            for address in addresses {
                self.permitted_addresses(&target.host, vec![address])?;
            }
        } else if target.host.is_loopback() {
            return Err(ConnectFailure::Unreachable(io::ErrorKind::HostUnreachable.into()));
        }
        let tunnel = async {
            let addresses = self.resolver.addresses(&upstream_proxy::address_of(&proxy)?).await?;
            let mut stream = dial::connect(addresses).await?;
            upstream_proxy::tunnel(&mut stream, &proxy, target).await?;
            io::Result::Ok(stream)
        };
        tunnel.await.map_err(proxy_failure)
    }

    /// Keeps those of `host`'s addresses that the rules permit, and fails if there is none.
    fn permitted_addresses(&self, host: &Host, addresses: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, ConnectFailure> {
        lock(&self.access).permitted_addresses(host, addresses, dial::is_own).map_err(ConnectFailure::Refused)
    }
}

fn proxy_failure(why: impl ToString) -> ConnectFailure {
    ConnectFailure::Refused(RefusalCause::Proxy(why.to_string()))
}
