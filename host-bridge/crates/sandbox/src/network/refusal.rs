//! What the network has refused, and why.

use std::net::IpAddr;

use vmtool_base::text::excerpt;
use vmtool_egress::control::{RefusalReason, SecretUse};
use vmtool_egress::rules::{Host, Target};
use vmtool_ssh_filter::Refusal as FilterRefusal;

use crate::ssh::keyring::SignFailure;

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
    /// A request to the guest's ssh agent was refused. The subject says what it asked for.
    Ssh(SshRefusal),
}

/// Why the guest's ssh agent refused a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SshRefusal {
    Filter(FilterRefusal),
    /// The request is allowed, but the key with this fingerprint did not sign.
    Keyring(SignFailure, String),
    /// The user has no usable key for a granted server.
    NoLoginKeys,
    /// The session has made as many signatures as it may.
    TooMany,
}

impl SshRefusal {
    /// Describes the request, in text that is safe to print.
    pub fn subject(&self) -> String {
        match self {
            Self::Filter(FilterRefusal::Malformed) => "a malformed request".to_owned(),
            Self::Filter(FilterRefusal::KeyChange) => "adding or removing a key".to_owned(),
            Self::Filter(FilterRefusal::OtherRequest) => "a request that is not for a signature".to_owned(),
            Self::Filter(FilterRefusal::Forwarding) => "forwarding the agent".to_owned(),
            Self::Filter(FilterRefusal::ServerNotGranted | FilterRefusal::UnboundLogin) | Self::NoLoginKeys => {
                "a login".to_owned()
            }
            Self::Filter(FilterRefusal::UserNotGranted(user)) => format!("a login as {}", excerpt(user)),
            Self::Filter(FilterRefusal::SigningNotGranted | FilterRefusal::NotTheSigningKey) => {
                "a signature for git".to_owned()
            }
            Self::Filter(FilterRefusal::Namespace(name)) => format!("a signature in the namespace {}", excerpt(name)),
            Self::Filter(FilterRefusal::UnknownData) | Self::TooMany => "a signature".to_owned(),
            Self::Keyring(_, key) => format!("a signature with the key {key}"),
        }
    }

    /// Drops the text that the guest has chosen, which may be long. [`Self::subject`] has an excerpt of it.
    pub fn without_text(self) -> Self {
        match self {
            Self::Filter(FilterRefusal::UserNotGranted(_)) => {
                Self::Filter(FilterRefusal::UserNotGranted(String::new()))
            }
            Self::Filter(FilterRefusal::Namespace(_)) => Self::Filter(FilterRefusal::Namespace(String::new())),
            other => other,
        }
    }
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
            RefusalCause::Ssh(_) => "ssh-agent",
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
