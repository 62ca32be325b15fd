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
use vmtool_store::journal::undo::{Consent, Undoing, undo};
use vmtool_store::journal::{HistoryError, Moment};

use super::calls::Calls;

/// More than Pi shows of either.
const MAX_OBSTACLES: usize = 100;
const MAX_DIFF: usize = 256 << 10;

#[derive(Deserialize)]
struct Undo {
    /// A call, or else a time in milliseconds since 1970, or else this session's latest call.
    to: Option<String>,
    since: Option<u64>,
    /// The `calls` of an earlier answer, once the user has agreed to them.
    agreed: Option<Vec<String>>,
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize)]
struct Show {
    call: Option<String>,
}

pub fn register(module: &mut RpcModule<Calls>) -> Result<(), RegisterMethodError> {
    module.register_async_method("unstable/undo", |params, calls, _| async move {
        let (Undo { to, since, agreed, force }, store) = (params.parse()?, calls.session.journal());
        let session = calls.session.id().to_owned();
        let moment = to.map(Moment::Call).or(since.map(Moment::Time)).unwrap_or(Moment::LatestOf(session.clone()));
        off_thread(move || {
            let mut undoing =
                match undo(&store, &moment, agreed.as_deref().map(|calls| Consent { calls, is_forced: force })) {
                    Err(HistoryError::Empty(_)) => Undoing::default(),
                    undoing => undoing?,
                };
            let count = undoing.obstacles.len();
            undoing.obstacles.truncate(MAX_OBSTACLES);
            let mut answer = json!(undoing);
            let note =
                (!undoing.calls.is_empty()).then(|| Note::Undone { summary: undoing.summary.clone() }.to_string());
            answer["note"] = note.unwrap_or_default().into();
            answer["obstacleCount"] = count.into();
            answer["foreignCallCount"] = undoing.sessions.iter().filter(|other| **other != session).count().into();
            Ok(answer)
        })
        .await
    })?;
    module.register_async_method("unstable/diff", |params, calls, _| async move {
        let (Show { call }, store) = (params.parse()?, calls.session.journal());
        off_thread(move || {
            let (journal, mut text) = (store.open(false)?, String::new());
            let diff = Diff::of(&store, &journal, call.as_deref())?;
            let remarks = diff.for_people(|file| {
                text += &file.diff[..file.diff.floor_char_boundary(MAX_DIFF.saturating_sub(text.len()))];
                Ok::<_, HistoryError>(())
            })?;
            Ok(json!({"call": diff.call, "text": text, "remarks": remarks}))
        })
        .await
    })?;
    Ok(())
}

async fn off_thread(work: impl FnOnce() -> Result<Value, HistoryError> + Send + 'static) -> RpcResult<Value> {
    blocking(work).await.map_err(|error| failure(ErrorKind::Other, text::describe(&error)))
}
