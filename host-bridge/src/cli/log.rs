//! `vmtool log`.

use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde_json::Value;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_store::audit;
use vmtool_store::audit::record::{AuditRecord, Event, Refusal, VERSION};
use vmtool_store::fork::ForkStore;
use vmtool_store::journal::JournalStore;

use super::workspace::HistoryArguments;
use super::{Exit, print, print_notice};
use crate::remote::task::{self, Task};
use crate::reports::changes::{self, CallChanges};

#[derive(clap::Args)]
pub struct LogArguments {
    /// Show only this session, whether it is live or has ended [default: this workspace's last session, with the
    /// latest changes of other sessions]
    #[arg(long, value_name = "ID", conflicts_with_all = ["workspace", "fork"])]
    session: Option<String>,
    #[command(flatten)]
    history: HistoryArguments,
    /// List the workspace's sessions instead, oldest first
    #[arg(long, conflicts_with = "session")]
    list: bool,
    /// Print JSON Lines. With --session, these are exactly the lines of the stored log
    #[arg(long)]
    json: bool,
}

pub fn run(LogArguments { session, history, list, json }: LogArguments, user: User) -> Exit {
    let query = task::Log { session, list, json };
    if history.remote.are_given() {
        return history.target(user)?.print(Task::Log(query), tokio::io::empty());
    }
    run_here(query, history, user)
}

/// Shows a log of this machine.
pub fn run_here(task::Log { session, list, json }: task::Log, history: HistoryArguments, user: User) -> Exit {
    let folder = audit::folder(&user);
    let is_one_session = session.is_some();
    let log = if let Some(id) = session {
        let file = folder.join(format!("{id}.jsonl"));
        if id.contains('/') || !file.is_file() {
            return Err(format!(
                "there is no log of session {id:?}; 'vmtool log --list' shows those of this workspace"
            )
            .into());
        }
        file
    } else {
        let (store, _fork) = history.store(&user)?;
        let mut logs = store.logs()?;
        if list {
            for log in logs {
                show(&log.path, [Ok(log.first_line)], json, |_, _, _| Vec::new())?;
            }
            return Ok(0);
        }
        let Some(latest) = logs.pop() else {
            if let Some(name) = &store.fork {
                return Err(format!("no call has been logged in the fork {name}").into());
            }
            let workspace = store.workspace.display();
            let cure = "name another folder with --workspace, or a fork with --fork, or a machine with --remote";
            return Err(format!("no call has been logged in {workspace}; {cure}").into());
        };
        latest.path
    };
    let file = File::open(&log).map_err(|error| format!("cannot read {}: {error}", log.display()))?;
    let changes_in = |session: &str, workspace: &Path, fork: Option<&str>| {
        if is_one_session && json {
            return Vec::new();
        }
        let Some(store) = journal_of(&user, workspace, fork) else { return Vec::new() };
        changes::of(&store, session, !is_one_session, &print_notice).unwrap_or_else(|error| {
            // The log is worth showing without the changes.
            print_notice(&text::describe(&error));
            Vec::new()
        })
    };
    show(&log, BufReader::new(file).split(b'\n'), json, changes_in)?;
    Ok(0)
}

/// Returns the journal that a logged session has written, unless it has been removed with its fork.
fn journal_of(user: &User, workspace: &Path, fork: Option<&str>) -> Option<JournalStore> {
    match fork {
        Some(name) => Some(ForkStore::of(user, workspace).open(&name.parse().ok()?).ok()?.journal(user)),
        None => Some(JournalStore::of(user, workspace)),
    }
}

/// Prints the `lines` of the audit log `file`. `changes_in` returns the journal's changes for a session, its workspace and
/// its fork.
fn show(
    file: &Path,
    lines: impl IntoIterator<Item = io::Result<Vec<u8>>>,
    json: bool,
    changes_in: impl Fn(&str, &Path, Option<&str>) -> Vec<CallChanges>,
) -> Result<(), Box<dyn Error>> {
    let mut changes = Vec::new();
    let mut timeline = Timeline::default();
    for (number, line) in (1..).zip(lines) {
        let line = line?;
        check_version(file, &line)?;
        let Ok(AuditRecord { time, event, .. }) = serde_json::from_slice(&line) else {
            print_notice(&format!("line {number} of {} is damaged, and is left out", file.display()));
            continue;
        };
        if let Event::Session { id, workspace, fork } = &event {
            changes = changes_in(id, workspace.as_ref(), fork.as_deref());
        }
        if json {
            print(&text::escape_in_json(&String::from_utf8_lossy(&line)))?;
            // The changes follow the session's first line, so that the output still begins and ends with its own lines.
            for call in changes.drain(..) {
                print(&text::escape_in_json(&call.json.to_string()))?;
            }
        } else {
            timeline.add_event(&time, event);
        }
    }
    for call in changes {
        timeline.add_changes(call);
    }
    Ok(timeline.print()?)
}

/// Refuses a line that a later release has written in a newer format.
fn check_version(file: &Path, line: &[u8]) -> Result<(), String> {
    match serde_json::from_slice::<Value>(line).ok().and_then(|record| record["version"].as_u64()) {
        Some(newer) if newer > VERSION.into() => {
            Err(format!("{} is version {newer}, and this vmtool reads {VERSION}; upgrade vmtool", file.display()))
        }
        _ => Ok(()),
    }
}

/// The log as text for people. A call's result and its changes are shown below the call.
#[derive(Default)]
struct Timeline {
    session: String,
    rows: Vec<Row>,
    /// The index in `rows` of each call, by its full name.
    row_of_call: HashMap<String, usize>,
}

struct Row {
    /// One line, which starts with the time.
    heading: String,
    details: Vec<String>,
}

impl Timeline {
    fn add_event(&mut self, time: &str, event: Event) {
        let mut details = Vec::new();
        let what = match event {
            Event::Session { id, workspace, fork } => {
                let fork = fork.map(|name| format!("the fork {name} of ")).unwrap_or_default();
                let what = format!("session {id} in {fork}{workspace}");
                self.session = id;
                what
            }
            Event::Approval { path } => format!("the user approved a change of {path}"),
            Event::SecretOpened { path, access } => format!("the user opened the secret {path} ({access})"),
            Event::NetworkRefusal { rule, detail } => format!("denied by {rule}: {detail}"),
            Event::HostDecision { host, scope } => describe_decision(&host, &scope),
            Event::Signature { purpose, key, subject } => match purpose.as_str() {
                "login" => format!("signed a login as {subject} with the key {key}"),
                _ => format!("signed {} for {purpose} with the key {key}", text::excerpt(&subject)),
            },
            Event::Leak { probes } => format!("the VM was destroyed, as it could {}", probes.join(", ")),
            Event::Call { call, tool, arguments } => {
                self.row_of_call.insert(format!("{}:{call}", self.session), self.rows.len());
                details.push("not finished".to_owned());
                format!("#{call} {tool} {arguments}")
            }
            Event::Result { call, outcome, exit_code, duration_ms, result_bytes, denials } => {
                if let Some(row) = self.row_of_call.get(&format!("{}:{call}", self.session)) {
                    let code = exit_code.map(|code| format!(", exit code {code}")).unwrap_or_default();
                    details.push(format!("{outcome}{code}, {duration_ms} ms, {result_bytes} bytes"));
                    details.extend(denials.iter().map(describe_denial));
                    self.rows[*row].details = details.iter().map(|line| text::one_line(line)).collect();
                }
                return;
            }
            Event::Unknown => return,
        };
        self.rows.push(Row { heading: text::one_line(&format!("{time} {what}")), details });
    }

    /// Adds a call's changes below it. A call of another session gets a row of its own.
    fn add_changes(&mut self, CallChanges { call, time, label, line, .. }: CallChanges) {
        match self.row_of_call.get(&call) {
            Some(row) => self.rows[*row].details.push(line),
            None => {
                self.rows.push(Row { heading: text::one_line(&format!("{time} {call} {label}")), details: vec![line] })
            }
        }
    }

    /// Prints the rows in the order of their times.
    fn print(mut self) -> io::Result<()> {
        self.rows.sort_by_cached_key(|row| row.heading.split(' ').next().map(str::to_owned));
        for Row { heading, details } in self.rows {
            let details: String = details.iter().map(|line| format!("\n    {line}")).collect();
            print(&(heading + &details))?;
        }
        Ok(())
    }
}

/// `scope` is the name under which the audit log stores the decision.
fn describe_decision(host: &str, scope: &str) -> String {
    match scope {
        "once" => format!("the user allowed {host} once"),
        "session" => format!("the user allowed {host} for this session"),
        "project" => format!("the user allowed {host} for this project"),
        "no" => format!("the user refused {host}"),
        "dismissed" => format!("the user dismissed the question about {host}"),
        _ => format!("the user's decision on {host}: {scope}"),
    }
}

fn describe_denial(Refusal { rule, path, detail, held }: &Refusal) -> String {
    let subjects: Vec<_> = path.iter().chain(detail).map(String::as_str).collect();
    format!("{} by {rule}: {}", if *held { "held" } else { "denied" }, subjects.join(": "))
}
