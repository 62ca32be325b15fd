//! The format of an audit log's lines. Logs outlive a release, so fields and events may only be added.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The version of the format, which each line carries.
pub const VERSION: u32 = 1;

/// One line of an audit log.
#[derive(Debug, Serialize, Deserialize)]
pub struct AuditRecord {
    pub version: u32,
    /// When the event happened, as RFC 3339 in UTC.
    pub time: String,
    #[serde(flatten)]
    pub event: Event,
}

impl AuditRecord {
    /// Returns the record of an event that has just happened.
    pub fn now(event: Event) -> Self {
        Self { version: VERSION, time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(), event }
    }
}

/// What a line of an audit log records.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Event {
    /// The log's first line, which identifies the session, and the fork that it works in if it does.
    Session {
        id: String,
        workspace: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        fork: Option<String>,
    },
    /// A call has begun. This is written before the call runs, so that it is in the log even if vmtool is killed.
    Call { call: u64, tool: String, arguments: Value },
    /// The call with the number `call` has ended.
    Result {
        call: u64,
        outcome: String,
        exit_code: Option<u8>,
        duration_ms: u64,
        result_bytes: u64,
        denials: Vec<Refusal>,
    },
    /// The user has lifted the guard from a path for one call.
    Approval { path: String },
    /// The user has opened a secret for the rest of the session. `access` is `masked` or `real`.
    SecretOpened { path: String, access: String },
    /// The network has refused something, during a call or for a background job.
    NetworkRefusal { rule: String, detail: String },
    /// The user has answered whether to allow a host.
    HostDecision { host: String, scope: String },
    /// One of the user's ssh keys has made a signature for the guest. `purpose` is `git` or `login`, and `key` is the key's
    /// fingerprint. `subject` is the hash of what git has had signed, or the account and the server of the login.
    Signature { purpose: String, key: String, subject: String },
    /// These probes reached something that the guest should not be able to reach.
    Leak { probes: Vec<String> },
    /// An event that a later release has added.
    #[serde(other)]
    Unknown,
}

/// Something that a rule refused or held during a call.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Refusal {
    pub rule: String,
    pub path: Option<String>,
    pub detail: Option<String>,
    /// Whether it is a change that succeeded in the guest, and was held for the user.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
}
