//! The methods behind `/vmtool undo` and `/vmtool diff`.

use jsonrpsee::RpcModule;
use jsonrpsee::core::{RegisterMethodError, RpcResult};
use serde::Deserialize;
use serde_json::{Value, json};
use vmtool_base::task::blocking;
use vmtool_base::text;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_sandbox::note::Note;
use vmtool_store::journal::diff::Diff;
use vmtool_store::journal::undo::{Consent, UndoReport, undo};
use vmtool_store::journal::{HistoryError, JournalStore, Moment};

use super::context::RpcContext;

/// The most conflicts in a response. It is more than Pi shows.
const MAX_OBSTACLES: usize = 100;
/// The most bytes of a diff in a response. It is more than Pi shows.
const MAX_DIFF: usize = 256 << 10;

/// Parameters of `unstable/undo`. With neither `to` nor `since`, it undoes this session's latest call.
#[derive(Deserialize)]
struct UndoParams {
    /// Go back to before this call.
    to: Option<String>,
    /// Go back to this time, in milliseconds since 1970.
    since: Option<u64>,
    /// The `calls` of an earlier response, once the user has agreed to them. Without it, the undo is only planned.
    agreed: Option<Vec<String>>,
    #[serde(default)]
    force: bool,
}

/// Parameters of `unstable/diff`.
#[derive(Deserialize)]
struct DiffParams {
    call: Option<String>,
}

/// Adds the two methods to `module`.
pub fn register(module: &mut RpcModule<RpcContext>) -> Result<(), RegisterMethodError> {
    module.register_async_method("unstable/undo", |params, context, _| async move {
        let params = params.parse()?;
        let store = context.session.journal();
        let session_id = context.session.id().to_owned();
        run_blocking(move || answer_undo(&store, &session_id, params)).await
    })?;
    module.register_async_method("unstable/diff", |params, context, _| async move {
        let params = params.parse()?;
        let store = context.session.journal();
        run_blocking(move || answer_diff(&store, params)).await
    })?;
    Ok(())
}

fn answer_undo(store: &JournalStore, session_id: &str, params: UndoParams) -> Result<Value, HistoryError> {
    let UndoParams { to, since, agreed, force } = params;
    let moment = match (to, since) {
        (Some(call), _) => Moment::Call(call),
        (None, Some(time)) => Moment::Time(time),
        (None, None) => Moment::LatestOf(session_id.to_owned()),
    };
    let consent = agreed.as_deref().map(|calls| Consent { calls, is_forced: force });
    let mut undoing = match undo(store, &moment, consent) {
        Err(HistoryError::Empty(_)) => UndoReport::default(),
        undoing => undoing?,
    };
    let obstacle_count = undoing.obstacles.len();
    undoing.obstacles.truncate(MAX_OBSTACLES);
    let note = if undoing.calls.is_empty() {
        String::new()
    } else {
        Note::Undone { summary: undoing.summary.clone() }.to_string()
    };
    let mut answer = json!(undoing);
    answer["note"] = note.into();
    answer["obstacleCount"] = obstacle_count.into();
    answer["foreignCallCount"] = undoing.sessions.iter().filter(|other| *other != session_id).count().into();
    Ok(answer)
}

fn answer_diff(store: &JournalStore, DiffParams { call }: DiffParams) -> Result<Value, HistoryError> {
    let journal = store.open()?;
    let diff = Diff::of(store, &journal, call.as_deref())?;
    let mut text = String::new();
    let remarks = diff.show_files(|file| {
        let room = MAX_DIFF.saturating_sub(text.len());
        text += &file.diff[..file.diff.floor_char_boundary(room)];
        Ok::<_, HistoryError>(())
    })?;
    Ok(json!({"call": diff.call, "text": text, "remarks": remarks}))
}

async fn run_blocking(work: impl FnOnce() -> Result<Value, HistoryError> + Send + 'static) -> RpcResult<Value> {
    blocking(work).await.map_err(|error| failure(ErrorKind::Other, text::describe(&error)))
}
