//! The protocol between the bridge and the egress process, over a [`Channel`](crate::channel::Channel).
//!
//! The bridge sends the trusted roots and the secrets, and then [`ToEgress::Start`]. After that it
//! only answers questions.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::rules::{Host, Pattern, RequestFilter, Target};

/// The address of the guest's router and DNS server. Every TCP connection to it is refused.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The guest's own address.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
/// The MAC address of the guest's network device.
pub const GUEST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
/// The size of the largest IP packet. It is large because a packet costs the guest about the same whatever its size.
pub const MTU: u16 = 65_520;
/// How many connections the guest may have at once.
pub const MAX_CONNECTIONS: usize = 512;
/// How many questions may be waiting for an answer: one for each connection, and some more for DNS queries and reports.
pub const MAX_QUESTIONS: usize = MAX_CONNECTIONS + 128;

/// A secret, and where it may be sent. It does not implement `Debug`, so that its value cannot reach a log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    /// The real value, which only `hosts` receive.
    pub value: String,
    /// The text that the guest holds instead. It has the same length as `value`.
    pub placeholder: String,
    /// The hosts that may receive the value.
    pub hosts: Vec<Pattern>,
    /// The lower-case names of the headers that may carry the value, in addition to the usual credential headers.
    pub headers: Vec<String>,
}

/// A message from the bridge.
#[derive(Serialize, Deserialize)]
pub enum ToEgress {
    /// A root certificate that the host trusts, in DER.
    TrustedRoot(Vec<u8>),
    /// One of the session's secrets.
    Secret(Secret),
    /// Ends the settings. It comes with the socket that carries the guest's frames.
    Start,
    /// The answer to the question with this id.
    Answer(u64, Answer),
}

/// A message from the egress process. The guest may have taken that process over, so the bridge must not trust it.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromEgress {
    /// The process is confined and ready. This holds the certificate of its certificate authority, in DER.
    Started(Vec<u8>),
    /// A question, with the id that its answer must carry.
    Question(u64, Question),
}

/// A request for something that the egress process cannot decide or do itself.
#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    /// Asks whether the guest may have an address for this name.
    Resolve(Host),
    /// Asks the bridge to connect to this target, if that is allowed.
    Connect(Target),
    /// Reports a refusal. The egress process waits for the answer before it tells the guest, so that the note about the
    /// refusal goes with the call that caused it.
    Report(Target, RefusalReason),
}

/// The bridge's answer to a [`Question`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The name or the connection is refused or unreachable, or the report was received. Telling the user is up to the
    /// bridge.
    No,
    /// The guest may have an address for the name.
    Yes,
    /// The connection is made. This answer comes with the connected socket.
    Connected(ConnectionTerms),
}

/// The conditions on which the bridge has allowed a connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectionTerms {
    /// If there are any filters, the connection may carry only HTTP requests that match one.
    pub request_filters: Vec<RequestFilter>,
    /// Whether a mapping has led the connection to the host's loopback. If so, secrets may be sent without TLS.
    pub is_mapped_to_loopback: bool,
    /// Whether TLS that is not inspected may lack a server name.
    pub allows_missing_server_name: bool,
}

/// Why the egress process has refused something. It can quote a request, so it must not be traced.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefusalReason {
    /// The TLS server name is not the host that the guest connected to. This holds the name.
    ServerNameMismatch(Host),
    /// The TLS handshake has no server name, and the rules do not allow that.
    ServerNameMissing,
    /// The TLS handshake has no server name, and the connection must be inspected.
    ServerNameNeededForInspection,
    /// An HTTP request names another host than the one that the guest connected to. This holds that host, if
    /// it is valid.
    HttpHostMismatch(Option<Host>),
    /// No rule allows a request with this method and this path.
    RequestNotAllowed(String, String),
    /// The connection must be inspected, but is not HTTP or TLS that the proxy can read.
    Uninspectable,
    /// The TLS handshake with the upstream server failed with this error.
    UpstreamTlsFailed(String),
    /// A placeholder was sent unchanged, because the connection does not use TLS.
    SecretWithoutTls,
    /// A request needed the secret that has this placeholder, and was sent without it.
    SecretNotInserted(String, SecretUse),
    /// The response to a request that held a secret is compressed, so it cannot be searched for that secret.
    CompressedResponse,
    /// The packet is not TCP, which is the only protocol that is forwarded.
    NotTcp,
    /// The guest has [`MAX_CONNECTIONS`] already.
    TooManyConnections,
}

/// A way of using a secret in which its placeholder is not replaced.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum SecretUse {
    /// The placeholder is in the request's path or query.
    Url,
    /// The placeholder is in the header of this name, which is not one for credentials.
    Header(String),
    /// The placeholder is in the request's body.
    Body,
    /// The request is signed, presumably with the placeholder as the key.
    Signature,
}
