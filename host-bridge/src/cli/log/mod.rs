//! `vmtool log`.

mod changes;

use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde_json::Value;
use vmtool_base::text;
use vmtool_base::user::User;
use vmtool_store::audit;
use vmtool_store::audit::record::{Event, Record, Refusal, VERSION};
use vmtool_store::journal::Store;

use super::workspace::Workspace;
use super::{Exit, print, tell};
use changes::Changed;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this session, live or ended [default: the last in this workspace, and the latest changes of others]
    #[arg(long, value_name = "ID", conflicts_with = "workspace")]
    session: Option<String>,
    #[command(flatten)]
    workspace: Workspace,
    /// List the workspace's sessions instead, the newest last
    #[arg(long, conflicts_with = "session")]
    list: bool,
    /// Print JSON Lines; with --session, exactly those that are stored
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { session, workspace, list, json }: Arguments, user: User) -> Exit {
    let folder = audit::folder(&user);
    let is_one_session = session.is_some();
    let log = if let Some(id) = session {
        let file = Some(folder.join(format!("{id}.jsonl"))).filter(|file| !id.contains('/') && file.is_file());
        file.ok_or_else(|| {
            format!("there is no log of session {id:?}; 'vmtool log --list' shows those of this workspace")
        })?
    } else {
        let workspace = workspace.store(&user)?.workspace;
        let mut logs = audit::logs_of(&folder, &workspace)?;
        if list {
            logs.iter().try_for_each(|(file, heading)| show(file, [Ok(heading.clone())], json, |_, _| Vec::new()))?;
            return Ok(0);
        }
        logs.pop()
            .ok_or_else(|| {
                format!("no call has been logged in {}; name another folder with --workspace", workspace.display())
            })?
            .0
    };
    let file = File::open(&log).map_err(|error| format!("cannot read {}: {error}", log.display()))?;
    let changes_in = |session: &str, workspace: &Path| {
        let found =
            (!is_one_session || !json).then(|| changes::of(&Store::of(&user, workspace), session, !is_one_session));
        // The log is worth having without them.
        found.and_then(|found| found.inspect_err(|error| tell(&text::describe(error))).ok()).unwrap_or_default()
    };
    show(&log, BufReader::new(file).split(b'\n'), json, changes_in)?;
    Ok(0)
}

fn show(
    file: &Path,
    lines: impl IntoIterator<Item = io::Result<Vec<u8>>>,
    json: bool,
    changes_in: impl Fn(&str, &Path) -> Vec<Changed>,
) -> Result<(), Box<dyn Error>> {
    let (mut session, mut changes) = (String::new(), Vec::new());
    let (mut rows, mut row_of_call) = (Vec::<(String, String)>::new(), HashMap::new());
    for (number, line) in (1..).zip(lines) {
        let line = line?;
        let version = serde_json::from_slice::<Value>(&line).ok().and_then(|record| record["version"].as_u64());
        if let Some(newer) = version.filter(|version| *version > VERSION.into()) {
            return Err(format!(
                "{} is version {newer}, and this vmtool reads {VERSION}; upgrade vmtool",
                file.display()
            )
            .into());
        }
        let Ok(Record { time, event, .. }) = serde_json::from_slice(&line) else {
            tell(&format!("line {number} of {} is damaged, and is left out", file.display()));
            continue;
        };
        if let Event::Session { id, workspace } = &event {
            (session, changes) = (id.clone(), changes_in(id, workspace.as_ref()));
        }
        if json {
            print(&text::escape_in_json(&String::from_utf8_lossy(&line)))?;
            // Here, so that the first line and the last are still the session's own.
            changes.drain(..).try_for_each(|changed| print(&changed.json))?;
            continue;
        }
        let (what, ending) = match event {
            Event::Session { id, workspace } => (format!("session {id} in {workspace}"), ""),
            Event::Approval { path } => (format!("the user approved a change of {path}"), ""),
            Event::NetworkRefusal { rule, detail } => (format!("denied by {rule}: {detail}"), ""),
            Event::HostDecision { host, scope } => (format!("the user's word on {host}: {scope}"), ""),
            Event::Leak { probes } => (format!("the VM was destroyed, as it could {}", probes.join(", ")), ""),
            Event::Call { call, tool, arguments } => {
                row_of_call.insert(format!("{session}:{call}"), rows.len());
                (format!("#{call} {tool} {arguments}"), "\n    not finished")
            }
            Event::Result { call, outcome, exit_code, duration_ms, result_bytes, denials } => {
                let code = exit_code.map(|code| format!(", exit code {code}")).unwrap_or_default();
                let summary = format!("{outcome}{code}, {duration_ms} ms, {result_bytes} bytes");
                if let Some(row) = row_of_call.get(&format!("{session}:{call}")) {
                    rows[*row].1 = [summary]
                        .into_iter()
                        .chain(denials.iter().map(denial))
                        .map(|line| format!("\n    {}", text::one_line(&line)))
                        .collect();
                }
                continue;
            }
            Event::Unknown => continue,
        };
        rows.push((text::one_line(&format!("{time} {what}")), ending.to_owned()));
    }
    for Changed { call, time, label, line, .. } in changes {
        match row_of_call.get(&call) {
            Some(row) => rows[*row].1 += &format!("\n    {line}"),
            None => rows.push((text::one_line(&format!("{time} {call} {label}")), format!("\n    {line}"))),
        }
    }
    rows.sort_by_cached_key(|(row, _)| row.split(' ').next().map(str::to_owned));
    Ok(rows.into_iter().try_for_each(|(row, ending)| print(&(row + &ending)))?)
}

fn denial(Refusal { rule, path, detail }: &Refusal) -> String {
    let subjects: Vec<_> = path.iter().chain(detail).map(String::as_str).collect();
    format!("denied by {rule}: {}", subjects.join(": "))
}
