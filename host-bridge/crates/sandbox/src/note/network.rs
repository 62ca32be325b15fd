//! The wording of the notes about what the network has refused.

use std::collections::BTreeMap;

use vmtool_base::text::excerpt;
use vmtool_egress::control::{MAX_CONNECTIONS, RefusalReason, SecretUse};

use super::Note;
use crate::network::refusal::{Refusal, RefusalCause};

const MAX_SUBJECTS_IN_NOTE: usize = 4;
const SEND_SERVER_NAME: &str = "Make it send the host's name (SNI), as with `servername` in Node's tls.connect";

/// Returns one note for each group of refusals that share an explanation.
pub fn for_refusals(refusals: Vec<Refusal>) -> Vec<Note> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for refusal in refusals {
        let key = match &refusal.cause {
            // These explanations differ only in their example.
            RefusalCause::NotAllowed | RefusalCause::NotPublic(_) => refusal.rule().to_owned(),
            // The guest could send a placeholder in any number of headers.
            RefusalCause::SecretNotInserted(name, SecretUse::Header(_)) => format!("header {name}"),
            _ => explain(&refusal),
        };
        groups.entry(key).or_default().push(refusal);
    }
    groups.into_values().map(Note::NetworkRefused).collect()
}

/// `group` must not be empty.
pub fn describe(group: &[Refusal]) -> String {
    let mut details: Vec<_> = group.iter().map(Refusal::detail).collect();
    details.dedup();
    let more = if details.len() > MAX_SUBJECTS_IN_NOTE { ", and more" } else { "" };
    details.truncate(MAX_SUBJECTS_IN_NOTE);
    format!("rule {} refused {}{more}: {}.", group[0].rule(), details.join(", "), explain(&group[0]))
}

/// Returns the cause of a refusal and its cure.
fn explain(refusal: &Refusal) -> String {
    match &refusal.cause {
        RefusalCause::NotAllowed if refusal.subject.ends_with(":22") => format!(
            "the VM reaches only allowed hosts. The user can allow one with {}, or with --ssh-host [USER@]HOST to log in \
             with their keys",
            how_to_allow(&refusal.subject)
        ),
        RefusalCause::NotAllowed => {
            format!("the VM reaches only allowed hosts. The user can allow one with {}", how_to_allow(&refusal.subject))
        }
        RefusalCause::Declined => "the user said no. Do not look for another way to reach that host".to_owned(),
        RefusalCause::Unanswered => "the user was asked, and has not answered. Try again once they have".to_owned(),
        RefusalCause::NotPublic(address) => format!(
            "that address is not public. The user can allow it with {}, or use --map-host",
            how_to_allow(&address.to_string())
        ),
        RefusalCause::FakeIp(_) => {
            "that address is in 198.18.0.0/15, from which some proxies and VPNs answer every name. If the host uses one, the user can set `fake-ip = true` under [network] in vmtool's config (network.fake-ip), and start a new session"
                .to_owned()
        }
        RefusalCause::Proxy(_) => {
            "the connection through the host's proxy failed. The user can check https_proxy, http_proxy and no_proxy"
                .to_owned()
        }
        RefusalCause::SecretNotInserted(name, how) => explain_secret_use(name, how),
        RefusalCause::Egress(reason) => explain_egress_refusal(reason, &refusal.subject),
        RefusalCause::Ssh(refusal) => super::ssh::explain(refusal),
    }
}

fn explain_egress_refusal(reason: &RefusalReason, subject: &str) -> String {
    match reason {
        RefusalReason::ServerNameMismatch(_) | RefusalReason::HttpHostMismatch(_) => {
            "it names a different host from the one that it is connected to. Connect to that host by its own name".to_owned()
        }
        RefusalReason::ServerNameMissing => format!(
            "the client sent no server name. {SEND_SERVER_NAME}. Or the user can allow that by naming the port, with {}",
            how_to_allow(subject)
        ),
        RefusalReason::ServerNameNeededForInspection => {
            format!("the client sent no server name, which a host with a secret or a narrow rule needs. {SEND_SERVER_NAME}")
        }
        RefusalReason::RequestNotAllowed(..) => format!(
            "only some methods and paths are allowed there, and never CONNECT. The user can add one with {}",
            how_to_allow("'METHOD HOST/PATH'")
        ),
        RefusalReason::Uninspectable => {
            "vmtool has to check this connection, and cannot read it. Use HTTP or HTTPS, and send the request right after connecting"
                .to_owned()
        }
        RefusalReason::UpstreamTlsFailed(_) => {
            "vmtool could not verify the server's certificate. The user can add its certificate authority to the host's trust store, or set SSL_CERT_FILE"
                .to_owned()
        }
        RefusalReason::SecretWithoutTls => {
            "a secret goes only over TLS, so its placeholder was sent unchanged. Use https".to_owned()
        }
        RefusalReason::SecretNotInserted(_, how) => explain_secret_use("NAME", how),
        RefusalReason::CompressedResponse => {
            "the reply is compressed, so vmtool cannot check that it does not reveal the secret. Send the request without the secret"
                .to_owned()
        }
        RefusalReason::NotTcp => "only TCP leaves the VM, so ping, UDP and QUIC do not work. Use TCP".to_owned(),
        RefusalReason::TooManyConnections => format!("the VM has {MAX_CONNECTIONS} connections open. Close some"),
    }
}

/// Explains why the secret `name` is not inserted when it is used as `how` says.
fn explain_secret_use(name: &str, how: &SecretUse) -> String {
    let outside_headers = |place| {
        format!(
            "its placeholder is in the {place}, and was sent unchanged, as a secret is inserted only in credential headers. Send it in a header such as Authorization. If the host takes it nowhere else, {}",
            how_to_pass_value(name)
        )
    };
    match how {
        SecretUse::Url => outside_headers("URL"),
        SecretUse::Body => outside_headers("request's body"),
        SecretUse::Header(header) => format!(
            "its placeholder is in the header {0}, and was sent unchanged. If the host expects it there, the user can add `headers = [\"{0}\"]` under [secrets.{name}] in vmtool's config, and start a new session",
            excerpt(header)
        ),
        SecretUse::Signature => format!(
            "the request is signed, as AWS clients do, and a signature that is made with a placeholder is wrong. Use a bearer token if the host takes one. Otherwise {}",
            how_to_pass_value(name)
        ),
    }
}

/// Words the hint that a command may have failed because it decoded the placeholder of the secret `name`.
pub fn describe_undecodable_token(name: &str) -> String {
    format!(
        "{name} is a JSON Web Token (JWT), and the VM has only a random placeholder for it, which works in a request's header but cannot be decoded. If that is why this command failed, send it without decoding it. If the client must decode it, {}.",
        how_to_pass_value(name)
    )
}

fn how_to_pass_value(name: &str) -> String {
    format!(
        "the user can stop declaring it as a secret and pass a short-lived value with --env {name}, which the VM can then read"
    )
}

fn how_to_allow(rule: &str) -> String {
    format!("`vmtool allow {rule}` in a live session, or --allow-host {rule}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_with_fake_addresses_share_one_note_that_names_the_setting() {
        let refusal = |(subject, address): (&str, &str)| Refusal {
            subject: subject.to_owned(),
            cause: RefusalCause::FakeIp(address.parse().unwrap()),
        };
        let notes = for_refusals([("a.test:443", "198.18.0.7"), ("b.test:443", "198.18.0.8")].map(refusal).into());
        let [note] = &notes[..] else { panic!("{notes:?}") };
        let note = note.to_string();
        assert!(note.contains("network-address refused a.test:443 (at 198.18.0.7), b.test:443"), "{note}");
        assert!(note.contains("`fake-ip = true` under [network]"), "{note}");
    }
}
