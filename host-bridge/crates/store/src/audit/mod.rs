//! A session's audit log: JSON Lines in vmtool's state folder, which only the user can read.

mod lookup;
pub mod record;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::Instant;

use serde::Serialize;
use serde_json::Value;
use tokio::sync::oneshot;
use vmtool_base::prompts::Notify;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_settings::ForkName;
use vmtool_settings::env::Redactor;
use vmtool_trace::OrTrace;

pub use lookup::{StoredLog, logs_of, time_of_call};
use record::{AuditRecord, Event, Refusal};
use writer::Job;

/// How many bytes are kept of a text that is not a command, such as a file's content.
const MAX_TEXT: usize = 2048;
/// How many more bytes are searched for secrets, so that one which the cut divides is still found.
const MARGIN: usize = 16 << 10;

/// The folder that holds the logs of all sessions.
pub fn folder(user: &User) -> PathBuf {
    user.state().join("log")
}

/// One session's log. Events are written in order by a thread of its own, so flush it before the process exits.
pub struct AuditLog {
    writer: mpsc::Sender<Job>,
    next_call: AtomicU64,
}

/// How a call ended. Programs read these names in the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallOutcome {
    Ok,
    /// The tool or the command ran, and reported a failure.
    Error,
    /// The policy kept it from running.
    Blocked,
    TimedOut,
    Aborted,
    /// vmtool could not run it to its end.
    Failed,
}

/// The log's record of a call that is running. Its result is written when it is dropped.
pub struct CallRecord<'a> {
    log: &'a AuditLog,
    /// The call's number within the session, from 1.
    pub number: u64,
    /// The tool and its main argument, redacted and shortened.
    pub label: String,
    start: Instant,
    redactor: Redactor,
    pub outcome: CallOutcome,
    pub exit_code: Option<u8>,
    pub result_bytes: u64,
    denials: Vec<Refusal>,
}

impl AuditLog {
    /// Prepares the log of the session `id`. The file is made when the first event is written.
    pub fn new(user: &User, id: &str, workspace: &Path, fork: Option<&ForkName>, notify: Notify) -> Self {
        let workspace = workspace.to_string_lossy().into_owned();
        let heading = Event::Session { id: id.to_owned(), workspace, fork: fork.map(ToString::to_string) };
        Self { writer: writer::start(folder(user).join(format!("{id}.jsonl")), heading, notify), next_call: 1.into() }
    }

    /// Queues an event to be written.
    pub fn write(&self, event: Event) {
        self.writer.send(Job::Append(AuditRecord::now(event))).ok_or_trace("queue an event for the audit log");
    }

    /// Waits until the events so far have been written.
    pub async fn flush(&self) {
        self.request_flush().await.ok_or_trace("flush the audit log");
    }

    /// Like [`Self::flush`], for a caller outside the async runtime.
    pub fn flush_blocking(&self) {
        self.request_flush().blocking_recv().ok_or_trace("flush the audit log");
    }

    fn request_flush(&self) -> oneshot::Receiver<()> {
        let (done, receiver) = oneshot::channel();
        // If the thread has gone, the receiver reports it.
        self.writer.send(Job::Flush(done)).ok();
        receiver
    }

    /// Logs the start of a call, with its arguments redacted and shortened.
    pub fn begin_call(&self, tool: &str, mut arguments: Value, redactor: Redactor) -> CallRecord<'_> {
        let number = self.next_call.fetch_add(1, Ordering::Relaxed);
        redact_and_shorten(&mut arguments, &redactor, MAX_TEXT);
        let subject = arguments["command"].as_str().or(arguments["path"].as_str()).unwrap_or_default();
        let label = format!("{tool} {}", text::excerpt(subject));
        self.write(Event::Call { call: number, tool: tool.to_owned(), arguments });
        CallRecord {
            log: self,
            number,
            label,
            start: Instant::now(),
            redactor,
            outcome: CallOutcome::Failed,
            exit_code: None,
            result_bytes: 0,
            denials: Vec::new(),
        }
    }
}

/// Redacts every string in `value`, and cuts it to `limit` bytes.
fn redact_and_shorten(value: &mut Value, redactor: &Redactor, limit: usize) {
    match value {
        Value::String(text) => {
            let length = text.len();
            *text = redactor.redact(&text[..text.floor_char_boundary(limit.saturating_add(MARGIN))]);
            if length > limit {
                text.truncate(text.floor_char_boundary(limit));
                *text += &format!("[... {length} bytes in all]");
            }
        }
        Value::Array(items) => {
            for item in items {
                redact_and_shorten(item, redactor, limit);
            }
        }
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for (name, field) in fields {
                // The end of a command matters as much as its start.
                redact_and_shorten(field, redactor, if name == "command" { usize::MAX } else { limit });
            }
        }
        _ => {}
    }
}

impl CallRecord<'_> {
    /// Records that a rule refused something during the call.
    pub fn add_denial(&mut self, rule: &str, path: Option<&str>, detail: Option<&str>) {
        let redact = |text: Option<&str>| text.map(|text| self.redactor.redact(text));
        self.denials.push(Refusal { rule: rule.to_owned(), path: redact(path), detail: redact(detail), held: false });
    }

    /// Records that `rule` has had a change to `path` held for the user.
    pub fn add_held_change(&mut self, rule: &str, path: &str) {
        let path = Some(self.redactor.redact(path));
        self.denials.push(Refusal { rule: rule.to_owned(), path, detail: None, held: true });
    }
}

impl Drop for CallRecord<'_> {
    fn drop(&mut self) {
        let took = self.start.elapsed();
        tracing::debug!(outcome = ?self.outcome, exit_code = self.exit_code, bytes = self.result_bytes, ?took, "the call has ended");
        self.log.write(Event::Result {
            call: self.number,
            outcome: text::variant_name(self.outcome),
            exit_code: self.exit_code,
            duration_ms: took.as_millis().try_into().unwrap_or(u64::MAX),
            result_bytes: self.result_bytes,
            denials: std::mem::take(&mut self.denials),
        });
    }
}
