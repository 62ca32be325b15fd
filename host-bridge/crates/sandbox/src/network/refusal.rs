//! Why the network said no, in words for the model and for the log.

use std::collections::BTreeMap;
use std::net::IpAddr;

use vmtool_base::text::excerpt;
use vmtool_egress::control::{MAX_CONNECTIONS, Objection};
use vmtool_egress::rules::{Host, Target};

const MAX_SUBJECTS_IN_NOTE: usize = 4;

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

    /// Why, and the cure. It holds for each refusal of its kind, but takes its example from this one.
    fn explain(&self) -> String {
        let allow = |rule: &str| format!("`vmtool allow {rule}` in a live session, or --allow-host {rule}");
        let Cause::Objection(objection) = &self.cause else {
            return match &self.cause {
                Cause::Declined => "the user said no. Do not look for another way there".to_owned(),
                Cause::Unanswered => "the user was asked, and has not answered. Try again once they have".to_owned(),
                Cause::NotPublic(address) => format!(
                    "that address is not public. The user can allow it with {}, or use --map-host",
                    allow(&address.to_string())
                ),
                Cause::Proxy(_) => {
                    "the host's proxy gave no tunnel. The user can check https_proxy, http_proxy and no_proxy"
                        .to_owned()
                }
                _ => format!("the VM reaches only allowed hosts. The user can allow one with {}", allow(&self.subject)),
            };
        };
        match objection {
            Objection::ServerName(_) | Objection::HttpHost(_) => "it names another host than the one connected to. Connect to that host by its own name".to_owned(),
            Objection::Request(..) => format!("only some methods and paths are allowed there, and never CONNECT. The user can add one with {}", allow("'METHOD HOST/PATH'")),
            Objection::Unreadable => "vmtool has to check this connection, and cannot read it. Use HTTP or HTTPS, with the request sent at once".to_owned(),
            Objection::Unverified(_) => "vmtool could not verify the host. The user can add its authority to the host's store, or set SSL_CERT_FILE".to_owned(),
            Objection::SecretInClear => "a secret goes only over TLS, so its placeholder was sent unchanged. Use https".to_owned(),
            Objection::CompressedReply => "the reply is compressed, so it could hide the secret that was sent. Ask for it without the secret".to_owned(),
            Objection::NotTcp => "only TCP leaves the VM, so no ping, UDP or QUIC. Use TCP".to_owned(),
            Objection::TooManyConnections => format!("the VM has {MAX_CONNECTIONS} connections open. Close some"),
        }
    }

    fn kind(&self) -> String {
        match &self.cause {
            Cause::NotAllowed | Cause::NotPublic(_) => self.rule().to_owned(),
            _ => self.explain(),
        }
    }
}

/// One note for each kind.
pub fn notes(refusals: &[Refusal]) -> Vec<String> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    refusals.iter().for_each(|refusal| by_kind.entry(refusal.kind()).or_default().push(refusal));
    let note = |alike: Vec<&Refusal>| {
        let details: Vec<_> = alike.iter().take(MAX_SUBJECTS_IN_NOTE).map(|refusal| refusal.detail()).collect();
        let more = if alike.len() > details.len() { ", and more" } else { "" };
        format!("[vmtool: rule {} refused {}{more}: {}.]", alike[0].rule(), details.join(", "), alike[0].explain())
    };
    by_kind.into_values().map(note).collect()
}
