//! What the network has refused, and why.

use std::net::IpAddr;

use vmtool_base::text::excerpt;
use vmtool_egress::control::{RefusalReason, SecretUse};
use vmtool_egress::rules::{Host, Target};

/// A lookup, a connection or a request of the guest's that was refused.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// A host, with its port if that is known.
    pub subject: String,
    pub cause: RefusalCause,
}

/// Why the network refused something.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RefusalCause {
    /// No rule allows the host, and the user could not be asked.
    NotAllowed,
    /// The user said no.
    Declined,
    /// The user was asked, and has dismissed the question or not answered yet.
    Unanswered,
    /// The host is at this address, which is private or the host's own, and which no rule names.
    NotPublic(IpAddr),
    /// The name resolves to this address in 198.18.0.0/15, and `network.fake-ip` is off.
    FakeIp(IpAddr),
    /// The host's proxy could not be used, for this reason.
    Proxy(String),
    /// A request was sent without the secret of this name, which it used in this way.
    SecretNotInserted(String, SecretUse),
    /// The egress process refused the traffic for what it holds.
    Egress(RefusalReason),
}

impl Refusal {
    pub fn of(target: &Target, cause: RefusalCause) -> Self {
        // A packet that is not TCP may have no port.
        Self { subject: if target.port == 0 { target.host.to_string() } else { target.to_string() }, cause }
    }

    /// Returns the name of the rule behind the refusal. Programs read these names in the audit log, so they must not
    /// change.
    pub fn rule(&self) -> &'static str {
        match &self.cause {
            RefusalCause::NotAllowed | RefusalCause::Declined | RefusalCause::Unanswered => "network-host",
            RefusalCause::NotPublic(_) | RefusalCause::FakeIp(_) => "network-address",
            RefusalCause::Proxy(_) | RefusalCause::Egress(RefusalReason::UpstreamTlsFailed(_)) => "network-upstream",
            RefusalCause::Egress(
                RefusalReason::ServerNameMismatch(_)
                | RefusalReason::ServerNameMissing
                | RefusalReason::ServerNameNeededForInspection
                | RefusalReason::HttpHostMismatch(_),
            ) => "network-name",
            RefusalCause::Egress(RefusalReason::RequestNotAllowed(..)) => "network-request",
            RefusalCause::Egress(RefusalReason::Uninspectable | RefusalReason::NotTcp) => "network-protocol",
            RefusalCause::SecretNotInserted(..)
            | RefusalCause::Egress(
                RefusalReason::SecretNotInserted(..)
                | RefusalReason::SecretWithoutTls
                | RefusalReason::CompressedResponse,
            ) => "network-secret",
            RefusalCause::Egress(RefusalReason::TooManyConnections) => "network-limit",
        }
    }

    /// Describes what was refused, in text that is safe to print.
    pub fn detail(&self) -> String {
        let subject = &self.subject;
        let shown = |host: &Option<Host>| host.as_ref().map_or("none".to_owned(), ToString::to_string);
        match &self.cause {
            RefusalCause::NotPublic(address) | RefusalCause::FakeIp(address)
                if !subject.contains(&address.to_string()) =>
            {
                format!("{subject} (at {address})")
            }
            RefusalCause::Proxy(why) | RefusalCause::Egress(RefusalReason::UpstreamTlsFailed(why)) => {
                format!("{subject} ({})", excerpt(why))
            }
            RefusalCause::Egress(RefusalReason::ServerNameMismatch(name)) => {
                format!("{subject} (TLS server name: {name})")
            }
            RefusalCause::Egress(RefusalReason::ServerNameMissing | RefusalReason::ServerNameNeededForInspection) => {
                format!("{subject} (TLS server name: none)")
            }
            RefusalCause::Egress(RefusalReason::HttpHostMismatch(name)) => {
                format!("{subject} (HTTP host: {})", shown(name))
            }
            RefusalCause::Egress(RefusalReason::RequestNotAllowed(method, path)) => {
                format!("{} {subject}{}", excerpt(method), excerpt(path))
            }
            RefusalCause::SecretNotInserted(name, _) => format!("{subject} (secret: {name})"),
            _ => subject.clone(),
        }
    }
}
