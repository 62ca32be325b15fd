//! Finds stored logs, and calls in them.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::Value;

use super::record::{Event, Record};

/// The logs of a workspace, each with its first line, in the order in which they were last written.
pub fn logs_of(folder: &Path, wanted: &Path) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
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

/// When the call `SESSION:NUMBER` began, in milliseconds since 1970.
pub fn time_of_call(folder: &Path, workspace: &Path, name: &str) -> Option<u64> {
    let (session, number) = name.split_once(':')?;
    let (log, _) =
        logs_of(folder, workspace).ok()?.into_iter().find(|(log, _)| log.file_stem() == Some(session.as_ref()))?;
    let lines = BufReader::new(File::open(log).ok()?).split(b'\n').map_while(Result::ok);
    let mut records = lines.filter_map(|line| serde_json::from_slice::<Record>(&line).ok());
    let record =
        records.find(|record| matches!(record.event, Event::Call { call, .. } if number.parse() == Ok(call)))?;
    let since = humantime::parse_rfc3339(&record.time).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    since.as_millis().try_into().ok()
}
