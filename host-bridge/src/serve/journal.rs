//! The stable methods for the audit log, diffs and undo.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};

use jsonrpsee::core::{RegisterMethodError, RpcResult};
use jsonrpsee::types::ErrorObjectOwned;
use serde::Deserialize;
use serde_json::{Value, json};
use vmtool_base::text;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_sandbox::note::Note;
use vmtool_sandbox::session::Session;
use vmtool_store::audit;
use vmtool_store::journal::diff::Diff;
use vmtool_store::journal::undo::{Consent, UndoReport, undo};
use vmtool_store::journal::{HistoryError, Moment};

use super::context::Methods;
use super::params::NoParams;
use crate::reports::changes;

/// About how many bytes of the log one response holds.
const LOG_PAGE_SIZE: u64 = 1 << 20;
/// The most bytes of diffs in one response. Later files have only their counts of lines.
pub const MAX_DIFF_BYTES: usize = 8 << 20;

/// Parameters of `log`.
#[derive(Deserialize)]
struct LogParams {
    /// The `cursor` of an earlier response.
    #[serde(default)]
    cursor: u64,
}

/// Parameters of `diff`.
#[derive(Deserialize)]
struct DiffParams {
    call: Option<String>,
    #[serde(default)]
    stat: bool,
}

/// Parameters of `undo`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct UndoParams {
    to: Option<String>,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    dry_run: bool,
}

/// Adds the methods.
pub fn register(methods: &mut Methods) -> Result<(), RegisterMethodError> {
    methods.add_blocking("log", |session, LogParams { cursor }| {
        read_log(session, cursor)
            .map_err(|error| failure(ErrorKind::Other, format!("cannot read the audit log: {error}")))
    })?;
    methods.add_blocking("changes", |session, NoParams {}| {
        let calls = changes::of(&session.journal(), session.id(), false, &|damage| session.notify(damage));
        Ok(json!({"calls": Vec::from_iter(calls.map_err(to_rpc_error)?.into_iter().map(|call| call.json))}))
    })?;
    methods.add_blocking("diff", |session, params| answer_diff(session, params).map_err(to_rpc_error))?;
    methods.add_blocking("undo", answer_undo)
}

fn to_rpc_error(error: HistoryError) -> ErrorObjectOwned {
    let kind = if matches!(error, HistoryError::NoCall(_)) { ErrorKind::NotFound } else { ErrorKind::Other };
    failure(kind, text::describe(&error))
}

fn read_log(session: &Session, start: u64) -> io::Result<Value> {
    let path = audit::folder(session.settings().user()).join(format!("{}.jsonl", session.id()));
    let mut log = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(json!({"events": [], "cursor": start})),
        file => BufReader::new(file?),
    };
    let mut cursor = log.seek(SeekFrom::Start(start))?;
    let (mut events, mut line) = (Vec::<Value>::new(), Vec::new());
    // A line without its end is still being written.
    while cursor - start < LOG_PAGE_SIZE && log.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        events.push(serde_json::from_slice(&line)?);
        cursor += line.len() as u64;
        line.clear();
    }
    Ok(json!({"events": events, "cursor": cursor}))
}

fn answer_diff(session: &Session, DiffParams { call, stat }: DiffParams) -> Result<Value, HistoryError> {
    let store = session.journal();
    let journal = match store.open() {
        Err(HistoryError::Empty(_)) if session.settings().undo().is_enabled() => {
            return Ok(json!({"call": call, "label": null, "files": [], "blurred": [], "truncated": false}));
        }
        journal => journal?,
    };
    let diff = Diff::of(&store, &journal, call.as_deref())?;
    let (mut files, mut size) = (Vec::new(), 0);
    for file in diff.files() {
        let mut file = file?;
        size += if stat { 0 } else { file.diff.len() };
        if stat || size > MAX_DIFF_BYTES {
            file.diff.clear();
        }
        files.push(file);
    }
    let truncated = size > MAX_DIFF_BYTES;
    Ok(
        json!({"call": diff.call, "label": diff.label, "files": files, "blurred": diff.changed_since, "truncated": truncated}),
    )
}

fn answer_undo(session: &Session, UndoParams { to, force, dry_run }: UndoParams) -> RpcResult<Value> {
    if !session.settings().undo().is_enabled() {
        return Err(failure(ErrorKind::Other, "this session keeps no journal; start one without --no-undo"));
    }
    let store = session.journal();
    let moment = to.map_or_else(|| Moment::LatestOf(session.id().to_owned()), Moment::Call);
    let mut report = match undo(&store, &moment, None) {
        Err(HistoryError::Empty(_)) => UndoReport::default(),
        planned => planned.map_err(to_rpc_error)?,
    };
    if !dry_run && !report.calls.is_empty() {
        let consent = Consent { calls: &report.calls, is_forced: force };
        report = undo(&store, &moment, Some(consent)).map_err(to_rpc_error)?;
    }
    if report.redo_call.is_some() {
        session.add_note(Note::Undone { summary: report.summary.clone() });
    }
    let UndoReport { call_names, summary, actions, obstacles, redo_call, .. } = report;
    Ok(json!({"calls": call_names, "summary": summary, "actions": actions, "conflicts": obstacles, "call": redo_call}))
}
