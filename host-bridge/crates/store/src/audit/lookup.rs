//! Finds the stored audit logs of a workspace, and the calls in them.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::Value;
use vmtool_settings::ForkName;

use super::record::{AuditRecord, Event};

/// The audit log of one session.
pub struct StoredLog {
    pub path: PathBuf,
    /// The log's first line, which names the session and its workspace, without the line break.
    pub first_line: Vec<u8>,
}

impl StoredLog {
    /// The id of the session, which is the file's name.
    pub fn session_id(&self) -> Option<&str> {
        self.path.file_stem()?.to_str()
    }

    /// Returns the log at `path`, if it can be read and belongs to `workspace` and `fork`.
    fn read_if_of(path: PathBuf, workspace: &Path, fork: Option<&ForkName>) -> Option<Self> {
        let first_line = BufReader::new(File::open(&path).ok()?).split(b'\n').next()?.ok()?;
        let heading: Value = serde_json::from_slice(&first_line).ok()?;
        let is_wanted = Path::new(heading["workspace"].as_str()?) == workspace
            && heading["fork"].as_str() == fork.map(ForkName::as_str);
        is_wanted.then_some(Self { path, first_line })
    }
}

/// Returns the logs in `folder` of the sessions in one fork of `workspace`, or else in the workspace itself. The most
/// recently written one comes last.
pub fn logs_of(folder: &Path, workspace: &Path, fork: Option<&ForkName>) -> io::Result<Vec<StoredLog>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut logs: Vec<_> =
        entries.flatten().filter_map(|entry| StoredLog::read_if_of(entry.path(), workspace, fork)).collect();
    logs.sort_by_cached_key(|log| log.path.metadata().and_then(|stat| stat.modified()).ok());
    Ok(logs)
}

/// Returns when the call with the id `SESSION:NUMBER` began, in milliseconds since 1970, or `None` if none of
/// `logs` has it.
pub fn time_of_call(logs: &[StoredLog], call_id: &str) -> Option<u64> {
    let (session, number) = call_id.split_once(':')?;
    let number: u64 = number.parse().ok()?;
    let log = logs.iter().find(|log| log.session_id() == Some(session))?;
    let lines = BufReader::new(File::open(&log.path).ok()?).split(b'\n').map_while(Result::ok);
    let mut records = lines.filter_map(|line| serde_json::from_slice::<AuditRecord>(&line).ok());
    let record = records.find(|record| matches!(record.event, Event::Call { call, .. } if call == number))?;
    let since_epoch = humantime::parse_rfc3339(&record.time).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    since_epoch.as_millis().try_into().ok()
}
