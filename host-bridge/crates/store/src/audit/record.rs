//! The lines of an audit log. Users keep these: fields and events may only be added.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// RFC 3339, in UTC.
    pub time: String,
    #[serde(flatten)]
    pub event: Event,
}

impl Record {
    /// Returns the record of an event that has just happened.
    pub fn now(event: Event) -> Self {
        Self { version: VERSION, time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(), event }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Event {
    /// The first line.
    Session { id: String, workspace: String },
    /// Written before the call runs, so that it is there even if we are killed.
    Call { call: u64, tool: String, arguments: Value },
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
    /// The network has refused something, during a call or for a background job.
    NetworkRefusal { rule: String, detail: String },
    /// The user has allowed a host, or answered that they do not.
    HostDecision { host: String, scope: String },
    /// A probe got through.
    Leak { probes: Vec<String> },
    /// One of a later vmtool's.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Refusal {
    pub rule: String,
    pub path: Option<String>,
    pub detail: Option<String>,
}
