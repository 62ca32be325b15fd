//! `vmtool log`.

use std::collections::HashMap;
use std::error::Error;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Exit, print, tell};
use crate::audit::record::{Event, Record, Refusal, VERSION};
use crate::config::Config;
use crate::settings::find_workspace;
use crate::user::User;
use crate::{audit, text};

#[derive(clap::Args)]
pub struct Arguments {
    /// The session, live or ended [default: the one that last made a call in this workspace]
    #[arg(long, value_name = "ID", conflicts_with = "workspace")]
    session: Option<String>,
    /// The project's folder [default: here]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// List the workspace's sessions instead, the newest last
    #[arg(long, conflicts_with = "session")]
    list: bool,
    /// Print the stored JSON Lines
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { session, workspace, list, json }: Arguments, user: User) -> Exit {
    let folder = audit::folder(&user);
    let log = if let Some(id) = session {
        let file = Some(folder.join(format!("{id}.jsonl"))).filter(|file| !id.contains('/') && file.is_file());
        file.ok_or_else(|| {
            format!("there is no log of session {id:?}; 'vmtool log --list' shows those of this workspace")
        })?
    } else {
        let configured = Config::load(&user.config_file(), &user.home)?.workspace;
        let workspace = find_workspace(workspace.or(configured).as_deref())?;
        let mut logs = logs_of(&folder, &workspace)?;
        if list {
            logs.iter().try_for_each(|(file, heading)| show(file, [Ok(heading.clone())], json))?;
            return Ok(0);
        }
        logs.pop()
            .ok_or_else(|| {
                format!("no call has been logged in {}; name another folder with --workspace", workspace.display())
            })?
            .0
    };
    let file = File::open(&log).map_err(|error| format!("cannot read {}: {error}", log.display()))?;
    show(&log, BufReader::new(file).split(b'\n'), json)?;
    Ok(0)
}

/// Each with its first line, in the order in which they were last written.
fn logs_of(folder: &Path, wanted: &Path) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let with_heading = |file: PathBuf| {
        let line = BufReader::new(File::open(&file).ok()?).split(b'\n').next()?.ok()?;
        let heading: Value = serde_json::from_slice(&line).ok()?;
        (Path::new(heading["workspace"].as_str()?) == wanted).then_some((file, line))
    };
    let mut logs: Vec<_> = entries.flatten().filter_map(|entry| with_heading(entry.path())).collect();
    logs.sort_by_cached_key(|(file, _)| file.metadata().and_then(|stat| stat.modified()).ok());
    Ok(logs)
}

fn show(file: &Path, lines: impl IntoIterator<Item = io::Result<Vec<u8>>>, json: bool) -> Result<(), Box<dyn Error>> {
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
        if json {
            print(&text::escape_in_json(&String::from_utf8_lossy(&line)))?;
            continue;
        }
        let (what, ending) = match event {
            Event::Session { id, workspace } => (format!("session {id} in {workspace}"), ""),
            Event::Approval { path } => (format!("the user approved a change of {path}"), ""),
            Event::NetworkRefusal { rule, detail } => (format!("denied by {rule}: {detail}"), ""),
            Event::HostDecision { host, scope } => (format!("the user's word on {host}: {scope}"), ""),
            Event::Leak { probes } => (format!("the VM was destroyed, as it could {}", probes.join(", ")), ""),
            Event::Call { call, tool, arguments } => {
                row_of_call.insert(call, rows.len());
                (format!("#{call} {tool} {arguments}"), "\n    not finished")
            }
            Event::Result { call, outcome, exit_code, duration_ms, result_bytes, denials } => {
                let code = exit_code.map(|code| format!(", exit code {code}")).unwrap_or_default();
                let summary = format!("{outcome}{code}, {duration_ms} ms, {result_bytes} bytes");
                if let Some(row) = row_of_call.get(&call) {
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
    Ok(rows.into_iter().try_for_each(|(row, ending)| print(&(row + &ending)))?)
}

fn denial(Refusal { rule, path, detail }: &Refusal) -> String {
    let subjects: Vec<_> = path.iter().chain(detail).map(String::as_str).collect();
    format!("denied by {rule}: {}", subjects.join(": "))
}
