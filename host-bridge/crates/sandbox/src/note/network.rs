//! The wording of the notes about what the network has refused.

use std::collections::BTreeMap;

use vmtool_egress::control::{MAX_CONNECTIONS, Objection};

use super::Note;
use crate::network::refusal::{Cause, Refusal};

const MAX_SUBJECTS_IN_NOTE: usize = 4;

/// Returns one note for each group of refusals that share an explanation.
pub fn for_refusals(refusals: Vec<Refusal>) -> Vec<Note> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for refusal in refusals {
        let key = match &refusal.cause {
            // These explanations differ only in their example.
            Cause::NotAllowed | Cause::NotPublic(_) => refusal.rule().to_owned(),
            _ => explain(&refusal),
        };
        groups.entry(key).or_default().push(refusal);
    }
    groups.into_values().map(Note::NetworkRefused).collect()
}

/// `group` must not be empty.
pub fn describe(group: &[Refusal]) -> String {
    let details: Vec<_> = group.iter().take(MAX_SUBJECTS_IN_NOTE).map(Refusal::detail).collect();
    let more = if group.len() > details.len() { ", and more" } else { "" };
    format!("rule {} refused {}{more}: {}.", group[0].rule(), details.join(", "), explain(&group[0]))
}

/// Returns the cause of a refusal and its cure.
fn explain(refusal: &Refusal) -> String {
    match &refusal.cause {
        Cause::NotAllowed => {
            format!("the VM reaches only allowed hosts. The user can allow one with {}", how_to_allow(&refusal.subject))
        }
        Cause::Declined => "the user said no. Do not look for another way there".to_owned(),
        Cause::Unanswered => "the user was asked, and has not answered. Try again once they have".to_owned(),
        Cause::NotPublic(address) => format!(
            "that address is not public. The user can allow it with {}, or use --map-host",
            how_to_allow(&address.to_string())
        ),
        Cause::Proxy(_) => {
            "the host's proxy gave no tunnel. The user can check https_proxy, http_proxy and no_proxy".to_owned()
        }
        Cause::Objection(objection) => explain_objection(objection),
    }
}

fn explain_objection(objection: &Objection) -> String {
    match objection {
        Objection::ServerName(_) | Objection::HttpHost(_) => {
            "it names another host than the one connected to. Connect to that host by its own name".to_owned()
        }
        Objection::Request(..) => format!(
            "only some methods and paths are allowed there, and never CONNECT. The user can add one with {}",
            how_to_allow("'METHOD HOST/PATH'")
        ),
        Objection::Unreadable => {
            "vmtool has to check this connection, and cannot read it. Use HTTP or HTTPS, with the request sent at once"
                .to_owned()
        }
        Objection::Unverified(_) => {
            "vmtool could not verify the host. The user can add its authority to the host's store, or set SSL_CERT_FILE"
                .to_owned()
        }
        Objection::SecretInClear => {
            "a secret goes only over TLS, so its placeholder was sent unchanged. Use https".to_owned()
        }
        Objection::CompressedReply => {
            "the reply is compressed, so it could hide the secret that was sent. Ask for it without the secret"
                .to_owned()
        }
        Objection::NotTcp => "only TCP leaves the VM, so no ping, UDP or QUIC. Use TCP".to_owned(),
        Objection::TooManyConnections => format!("the VM has {MAX_CONNECTIONS} connections open. Close some"),
    }
}

fn how_to_allow(rule: &str) -> String {
    format!("`vmtool allow {rule}` in a live session, or --allow-host {rule}")
}
