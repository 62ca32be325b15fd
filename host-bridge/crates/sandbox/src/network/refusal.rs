//! What the network has refused, and why.

use std::net::IpAddr;

use vmtool_base::text::excerpt;
use vmtool_egress::control::Objection;
use vmtool_egress::rules::{Host, Target};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// A host, with its port if that is known.
    pub subject: String,
    pub cause: Cause,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    NotAllowed,
    Declined,
    Unanswered,
    NotPublic(IpAddr),
    /// The host's proxy failed so.
    Proxy(String),
    Objection(Objection),
}

impl Refusal {
    pub fn of(target: &Target, cause: Cause) -> Self {
        // A packet that is not TCP may have no port.
        Self { subject: if target.port == 0 { target.host.to_string() } else { target.to_string() }, cause }
    }

    /// Programs read it in the log.
    pub fn rule(&self) -> &'static str {
        match &self.cause {
            Cause::NotAllowed | Cause::Declined | Cause::Unanswered => "network-host",
            Cause::NotPublic(_) => "network-address",
            Cause::Proxy(_) | Cause::Objection(Objection::Unverified(_)) => "network-upstream",
            Cause::Objection(Objection::ServerName(_) | Objection::HttpHost(_)) => "network-name",
            Cause::Objection(Objection::Request(..)) => "network-request",
            Cause::Objection(Objection::Unreadable | Objection::NotTcp) => "network-protocol",
            Cause::Objection(Objection::SecretInClear | Objection::CompressedReply) => "network-secret",
            Cause::Objection(Objection::TooManyConnections) => "network-limit",
        }
    }

    /// What was refused.
    pub fn detail(&self) -> String {
        let subject = &self.subject;
        let shown = |host: &Option<Host>| host.as_ref().map_or("none".to_owned(), ToString::to_string);
        match &self.cause {
            Cause::NotPublic(address) if !subject.contains(&address.to_string()) => format!("{subject} (at {address})"),
            Cause::Proxy(why) | Cause::Objection(Objection::Unverified(why)) => format!("{subject} ({})", excerpt(why)),
            Cause::Objection(Objection::ServerName(name)) => format!("{subject} (TLS server name: {})", shown(name)),
            Cause::Objection(Objection::HttpHost(name)) => format!("{subject} (HTTP host: {})", shown(name)),
            Cause::Objection(Objection::Request(method, path)) => {
                format!("{} {subject}{}", excerpt(method), excerpt(path))
            }
            _ => subject.clone(),
        }
    }
}
