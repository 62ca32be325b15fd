//! What the bridge and the egress process say to each other, over a [`Channel`](crate::channel::Channel).
//!
//! The bridge sends roots and secrets, then [`ToEgress::Start`]. From then on it only answers.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::rules::{Host, Pattern, Requests, Target};

/// The guest's router and name server. No connection to it leads anywhere.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The guest's own address.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
/// The address of its device.
pub const GUEST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
/// The largest packet. One costs the guest much the same whatever its size.
pub const MTU: u16 = 65_520;
/// How many connections the guest may have at once.
pub const MAX_CONNECTIONS: usize = 512;
/// How many questions may be waiting for an answer: one for each connection, and some about names.
pub const MAX_QUESTIONS: usize = MAX_CONNECTIONS + 128;

/// A secret, and where it may go. It has no `Debug`, so that the value cannot reach a log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    /// What the hosts get.
    pub value: String,
    /// What the guest has: of the same length.
    pub placeholder: String,
    /// The hosts.
    pub hosts: Vec<Pattern>,
    /// Headers to swap it in besides the usual ones, in lower case.
    pub headers: Vec<String>,
}

/// A message from the bridge.
#[derive(Serialize, Deserialize)]
pub enum ToEgress {
    /// A certificate, in DER, that the host trusts.
    Root(Vec<u8>),
    /// One of the session's secrets.
    Secret(Secret),
    /// Comes with the socket that carries the guest's frames.
    Start,
    /// The answer to the question of this number.
    Answer(u64, Answer),
}

/// A message from the egress process, which the guest may have taken over.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromEgress {
    /// It is confined, and this is the certificate of its authority, in DER.
    Started(Vec<u8>),
    /// A question and its number.
    Question(u64, Question),
}

/// What the egress process cannot do itself.
#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    /// May the guest have an address for this name?
    Resolve(Host),
    /// May it connect there?
    Connect(Target),
    /// Asked before the guest learns of it, so that the call which meets it gets the note.
    Report(Target, Objection),
}

/// See [`Question`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The bridge has dealt with telling the user.
    No,
    /// The name exists.
    Yes,
    /// Comes with the connected socket.
    Connected(Terms),
}

/// What holds for one connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct Terms {
    /// Unless this is empty, it may carry only these.
    pub requests: Vec<Requests>,
    /// If so, secrets may go without TLS.
    pub is_mapped_to_loopback: bool,
}

/// Why the egress process has refused something.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Objection {
    /// The TLS server name was this, or missing.
    ServerName(Option<Host>),
    /// The request was for this host, or for none that we could read.
    HttpHost(Option<Host>),
    /// No rule covers this method and path.
    Request(String, String),
    /// It must be checked, and is not HTTP or TLS that we can read.
    Unreadable,
    /// TLS with the host failed, for this reason.
    Unverified(String),
    /// A placeholder was not swapped, for want of TLS.
    SecretInClear,
    /// The reply to a request with a secret could not be searched for it.
    CompressedReply,
    /// Only TCP is carried.
    NotTcp,
    /// The guest has [`MAX_CONNECTIONS`] already.
    TooManyConnections,
}
