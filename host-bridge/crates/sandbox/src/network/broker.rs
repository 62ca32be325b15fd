//! Answers the egress process. Only here is a name looked up or a connection made, and only if the gate allows it.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use vmtool_base::sync::lock;
use vmtool_egress::control::{Answer, Question, Terms};
use vmtool_egress::rules::{Host, Leave, Target};
use vmtool_protocol::session::{Prompt, Scope};

use super::gate::Verdict;
use super::refusal::{Cause, Refusal};
use super::upstream_proxy::{self, Route};
use super::{Network, dial};

/// About when the guest's kernel gives up on a connection anyway.
const ANSWER_PATIENCE: Duration = Duration::from_secs(120);
const CONNECT_PATIENCE: Duration = Duration::from_secs(60);
/// Behind a proxy the resolver often knows no outside name, and may be slow to say so.
const LOOKUP_PATIENCE_BEHIND_PROXY: Duration = Duration::from_secs(2);

enum Failure {
    Refused(Cause),
    /// As it would have on the host, so there is nothing to explain.
    Unreachable,
}

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::Unreachable
    }
}

impl Network {
    pub(super) async fn answer(&self, question: Question) -> (Answer, Option<TcpStream>) {
        match question {
            Question::Resolve(name) if self.resolves(name.clone()).await => return (Answer::Yes, None),
            Question::Resolve(_) => {}
            Question::Connect(target) => match self.connect(&target).await {
                Ok((stream, terms)) => return (Answer::Connected(terms), Some(stream)),
                Err(Failure::Refused(cause)) => self.record(Refusal::of(&target, cause)),
                Err(Failure::Unreachable) => {}
            },
            Question::Report(target, objection) => self.record(Refusal::of(&target, Cause::Objection(objection))),
        }
        (Answer::No, None)
    }

    /// Where the host cannot or may not tell, the connection will.
    async fn resolves(&self, host: Host) -> bool {
        let (objection, may_look_up) = {
            let gate = lock(&self.gate);
            (
                gate.objection_to_name(&host, self.prompts.has_user()),
                gate.policy.has_rule_for(&host) && !gate.policy.maps(&host),
            )
        };
        if let Some(cause) = objection {
            self.record(Refusal { subject: host.to_string(), cause });
            return false;
        }
        let web = [80, 443].map(|port| Target { host: host.clone(), port });
        let is_direct = web.iter().all(|target| matches!(self.proxies.route(target), Route::Direct));
        !may_look_up || !is_direct || self.resolver.addresses(&web[0]).await.is_ok()
    }

    async fn connect(&self, target: &Target) -> Result<(TcpStream, Terms), Failure> {
        let Leave { mapped_to, requests } = self.get_leave(target).await.map_err(Failure::Refused)?;
        let connect = async {
            match &mapped_to {
                Some(service) => Ok(dial::connect(self.resolver.addresses(service).await?).await?),
                None => self.reach(target).await,
            }
        };
        let stream = tokio::time::timeout(CONNECT_PATIENCE, connect).await.map_err(io::Error::from)??;
        let is_mapped_to_loopback = mapped_to.is_some() && stream.peer_addr()?.ip().is_loopback();
        Ok((stream, Terms { requests, is_mapped_to_loopback }))
    }

    async fn get_leave(&self, target: &Target) -> Result<Leave, Cause> {
        loop {
            let verdict = lock(&self.gate).judge(target, self.prompts.has_user());
            match verdict {
                Verdict::Allow(leave) => return Ok(leave),
                Verdict::Refuse(cause) => return Err(cause),
                Verdict::Wait { answered, is_new } => {
                    if is_new {
                        self.prompts.send(Prompt::AskHost { host: target.to_string() });
                    }
                    if tokio::time::timeout(ANSWER_PATIENCE, answered.cancelled()).await.is_err() {
                        lock(&self.gate).settle(&target.clone().into(), Scope::Dismissed);
                    }
                }
            }
        }
    }

    async fn reach(&self, target: &Target) -> Result<TcpStream, Failure> {
        let of_proxy = |error: io::Error| Failure::Refused(Cause::Proxy(error.to_string()));
        let proxy = match self.proxies.route(target) {
            // The very addresses that were checked, so that a name cannot change its mind.
            Route::Direct => return Ok(dial::connect(self.admitted(self.resolver.addresses(target).await?)?).await?),
            Route::UnusableProxy => return Err(of_proxy(io::Error::other("only an http:// proxy can be used"))),
            Route::Through(proxy) => proxy,
        };
        if let Ok(Ok(addresses)) =
            tokio::time::timeout(LOOKUP_PATIENCE_BEHIND_PROXY, self.resolver.addresses(target)).await
        {
            // The proxy may choose any of them.
            addresses.into_iter().try_for_each(|address| self.admitted(vec![address]).map(drop))?;
        } else if target.host.is_loopback() {
            return Err(Failure::Unreachable);
        }
        let tunnel = async {
            let mut stream =
                dial::connect(self.resolver.addresses(&upstream_proxy::address_of(&proxy)?).await?).await?;
            upstream_proxy::tunnel(&mut stream, &proxy, target).await.map(|()| stream)
        };
        tunnel.await.map_err(of_proxy)
    }

    fn admitted(&self, mut addresses: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, Failure> {
        let (first, gate) = (addresses.first().ok_or(Failure::Unreachable)?.ip(), lock(&self.gate));
        addresses.retain(|address| gate.policy.admits(*address, dial::is_own));
        if addresses.is_empty() { Err(Failure::Refused(Cause::NotPublic(first))) } else { Ok(addresses) }
    }
}
