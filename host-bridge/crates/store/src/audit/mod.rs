//! A session's audit log: JSON Lines in our state folder, which only the user can read.

mod reading;
pub mod record;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use serde_json::Value;
use vmtool_base::prompts::Notify;
use vmtool_base::stored::make_private_folder;
use vmtool_base::sync::lock;
use vmtool_base::user::User;
use vmtool_settings::env::Redactor;

pub use reading::{logs_of, time_of_call};
use record::{Event, Record, Refusal, VERSION};

/// Of a text that is no command, such as a file's content, only so many bytes are kept.
const MAX_TEXT: usize = 2048;
/// Redacted with the part that is kept, so that no secret is cut in two and missed.
const MARGIN: usize = 16 << 10;
/// While the log cannot be written, lines are held for another try, up to about so many bytes.
const MAX_BACKLOG: usize = 16 << 20;

pub fn folder(user: &User) -> PathBuf {
    user.state().join("log")
}

pub struct AuditLog {
    path: PathBuf,
    state: Mutex<State>,
    calls: AtomicU64,
    notify: Notify,
}

struct State {
    /// Goes first, but only once there is something else to write.
    heading: Event,
    /// Whole lines that have yet to be written.
    backlog: String,
    file: Option<File>,
    has_failed: bool,
}

/// A call under way. Its result is written when it is dropped.
pub struct Entry<'a> {
    log: &'a AuditLog,
    pub call: u64,
    /// What the call is, in a few words.
    pub label: String,
    start: Instant,
    redactor: Redactor,
    pub outcome: &'static str,
    pub exit_code: Option<u8>,
    pub result_bytes: u64,
    denials: Vec<Refusal>,
}

impl AuditLog {
    pub fn new(user: &User, id: &str, workspace: String, notify: Notify) -> Self {
        let state = State {
            heading: Event::Session { id: id.to_owned(), workspace },
            backlog: String::new(),
            file: None,
            has_failed: false,
        };
        Self { path: folder(user).join(format!("{id}.jsonl")), state: state.into(), calls: 1.into(), notify }
    }

    pub fn write(&self, event: Event) {
        let mut state = lock(&self.state);
        if let Err(error) = self.append(&mut state, event)
            && !std::mem::replace(&mut state.has_failed, true)
        {
            (self.notify)(&format!(
                "cannot write the audit log {}: {error}; make room there, or set XDG_STATE_HOME. It is tried again with each call",
                self.path.display()
            ));
        }
    }

    /// Writes `event` after whatever earlier tries have left. A failure leaves no partial line in the file.
    fn append(&self, state: &mut State, event: Event) -> io::Result<()> {
        let line = to_line(event)?;
        if state.backlog.len() < MAX_BACKLOG {
            state.backlog += &line;
        }
        // After a failure it is opened again, as the user may have deleted it to make room.
        let mut file = match state.file.take() {
            Some(file) => file,
            None => {
                self.path.parent().map(make_private_folder).transpose()?;
                File::options().append(true).create(true).mode(0o600).open(&self.path)?
            }
        };
        let length = file.metadata()?.len();
        let heading = if length == 0 { to_line(state.heading.clone())? } else { String::new() };
        if let Err(error) = file.write_all((heading + &state.backlog).as_bytes()) {
            file.set_len(length).ok();
            return Err(error);
        }
        (state.file, state.backlog, state.has_failed) = (Some(file), String::new(), false);
        Ok(())
    }

    pub fn begin(&self, tool: &str, mut arguments: Value, redactor: Redactor) -> Entry<'_> {
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        clean(&mut arguments, &redactor, MAX_TEXT);
        let subject = arguments["command"].as_str().or(arguments["path"].as_str()).unwrap_or_default();
        let label = format!("{tool} {}", vmtool_base::text::excerpt(subject));
        self.write(Event::Call { call, tool: tool.to_owned(), arguments });
        Entry {
            log: self,
            call,
            label,
            start: Instant::now(),
            redactor,
            outcome: "failed",
            exit_code: None,
            result_bytes: 0,
            denials: Vec::new(),
        }
    }
}

fn to_line(event: Event) -> io::Result<String> {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    Ok(vmtool_base::text::escape_in_json(&serde_json::to_string(&Record { version: VERSION, time, event })?) + "\n")
}

fn clean(value: &mut Value, redactor: &Redactor, limit: usize) {
    match value {
        Value::String(text) => {
            let length = text.len();
            *text = redactor.redact(&text[..text.floor_char_boundary(limit.saturating_add(MARGIN))]);
            if length > limit {
                text.truncate(text.floor_char_boundary(limit));
                *text += &format!("[... {length} bytes in all]");
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| clean(item, redactor, limit)),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for (name, field) in fields {
                // The end of a command matters as much as its start.
                clean(field, redactor, if name == "command" { usize::MAX } else { limit });
            }
        }
        _ => {}
    }
}

impl Entry<'_> {
    pub fn add_denial(&mut self, rule: &str, path: Option<&str>, detail: Option<&str>) {
        let redact = |text: Option<&str>| text.map(|text| self.redactor.redact(text));
        self.denials.push(Refusal { rule: rule.to_owned(), path: redact(path), detail: redact(detail) });
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.log.write(Event::Result {
            call: self.call,
            outcome: self.outcome.to_owned(),
            exit_code: self.exit_code,
            duration_ms: self.start.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            result_bytes: self.result_bytes,
            denials: std::mem::take(&mut self.denials),
        });
    }
}
