//! The methods behind `/vmtool held` and `/vmtool fork`. Their texts are safe to print.
//!
//! Each review has a digest, which the client passes back with the user's decision. So a decision never covers a change
//! that the guest has made since.

use std::error::Error;
use std::path::PathBuf;

use jsonrpsee::RpcModule;
use jsonrpsee::core::RegisterMethodError;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use vmtool_base::task::blocking;
use vmtool_base::text;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_sandbox::destination;
use vmtool_sandbox::note::Note;
use vmtool_sandbox::session::held_changes;
use vmtool_settings::Settings;
use vmtool_store::fork::{Fork, ForkStore};
use vmtool_store::held;
use vmtool_store::merge::{self, Diff, FileEntry, MergeError, MergeReport, MergeRequest, Outcome, Review};

use super::context::RpcContext;

/// The most bytes of a diff in a response. A longer one is left out, since a part of it could mislead its reader.
const MAX_DIFF: usize = 256 << 10;
/// The most paths in one list of a text. More would not fit a dialog.
const MAX_LISTED: usize = 8;
/// Above this many changes, a fork's fullest folders are each reviewed as a whole.
const MAX_SINGLE_FILES: usize = 100;

type Answer = Result<Value, Box<dyn Error>>;

/// Parameters of `unstable/settleHeld`.
#[derive(Deserialize)]
struct SettleHeld {
    digest: String,
    /// Whether the changes are accepted, or else dropped.
    accept: bool,
}

/// Parameters of `unstable/diffFork`.
#[derive(Deserialize)]
struct DiffFork {
    path: PathBuf,
}

/// Parameters of `unstable/mergeFork`.
#[derive(Deserialize)]
struct MergeFork {
    /// The files and folders to merge. Without it, all of them and the branches are merged.
    paths: Option<Vec<PathBuf>>,
    #[serde(default)]
    branches: bool,
    /// The reviews on which the user has decided.
    seen: Vec<SeenReview>,
}

/// The digest of `unstable/diffFork` for a path, or of `unstable/reviewFork` if there is no path.
#[derive(Deserialize)]
struct SeenReview {
    path: Option<PathBuf>,
    digest: String,
}

/// Adds the methods to `module`.
pub fn register(module: &mut RpcModule<RpcContext>) -> Result<(), RegisterMethodError> {
    register_blocking(module, "unstable/reviewHeld", review_held)?;
    register_blocking(module, "unstable/settleHeld", settle_held)?;
    register_blocking(module, "unstable/reviewFork", review_fork)?;
    register_blocking(module, "unstable/diffFork", diff_fork)?;
    register_blocking(module, "unstable/mergeFork", merge_fork)
}

fn register_blocking<P: DeserializeOwned + Send + 'static>(
    module: &mut RpcModule<RpcContext>,
    name: &'static str,
    answer: fn(&Settings, P) -> Answer,
) -> Result<(), RegisterMethodError> {
    module.register_async_method(name, move |params, context, _| async move {
        let params = params.parse()?;
        let session = context.session.clone();
        let answered = blocking(move || answer(session.settings(), params).map_err(|error| text::describe(&*error)));
        answered.await.map_err(|message| failure(ErrorKind::Other, message))
    })?;
    Ok(())
}

fn review_held(settings: &Settings, _: IgnoredAny) -> Answer {
    let Diff { review, text } = held_changes::diff(settings)?;
    let files: Vec<_> = review.files.iter().take(MAX_LISTED).map(label).collect();
    Ok(json!({
        "count": review.files.len(),
        "files": files,
        "remarks": review.exceptions(MAX_LISTED),
        "diff": if_showable(text),
        "digest": review.digest,
    }))
}

fn settle_held(settings: &Settings, SettleHeld { digest, accept }: SettleHeld) -> Answer {
    let to = destination(settings);
    let message = if accept {
        let report = held::accept(&to, &[], &digest)?;
        if !report.done || report.review.has(Outcome::Refused) {
            return Err(report.describe().into());
        }
        with_undo_hint(&report)
    } else {
        if held::list(&to)?.digest != digest {
            return Err(MergeError::Changed.into());
        }
        format!("Dropped {}.", text::count(held::drop(&to, &[])?.files.len(), "held change"))
    };
    Ok(json!({"message": message, "note": Note::HeldSettled { is_accepted: accept }.to_string()}))
}

fn review_fork(settings: &Settings, _: IgnoredAny) -> Answer {
    let fork = fork_of(settings)?;
    let review = merge::review(&fork, &destination(settings))?;
    let branches: Vec<_> = review.branches.iter().map(ToString::to_string).collect();
    Ok(json!({
        "name": fork.name.as_str(),
        "choices": choices(&review),
        "branches": branches,
        "remarks": review.exceptions(MAX_LISTED),
        "hasConflicts": review.has_conflicts(),
        "digest": review.digest,
    }))
}

/// Returns the files and folders that the user can choose to merge, each with its path and a label.
fn choices(review: &Review) -> Vec<Value> {
    let is_offered = |file: &&FileEntry| file.outcome.arrives() || file.outcome == Outcome::Held;
    let offered = || review.files.iter().filter(is_offered);
    let mut folded = merge::folders_to_fold(offered().map(|file| &*file.path), MAX_SINGLE_FILES);
    // A folder's path would select the conflict in it too.
    for conflict in review.files.iter().filter(|file| file.outcome == Outcome::Conflict) {
        folded.remove(merge::top_folder(&conflict.path));
    }
    let files = offered().filter(|file| !folded.contains_key(merge::top_folder(&file.path)));
    let files = files.map(|file| json!({"path": file.path, "label": label(file)}));
    let folder = |(path, count): (&&str, &usize)| json!({"path": path, "label": format!("{} in {path}/", text::count(*count, "change"))});
    files.chain(folded.iter().map(folder)).collect()
}

fn diff_fork(settings: &Settings, DiffFork { path }: DiffFork) -> Answer {
    let Diff { review, text } = merge::diff(&fork_of(settings)?, &destination(settings), &[path])?;
    Ok(json!({"diff": if_showable(text), "digest": review.digest}))
}

fn merge_fork(settings: &Settings, MergeFork { paths, branches, seen }: MergeFork) -> Answer {
    let (fork, to) = (fork_of(settings)?, destination(settings));
    let is_only_branches = paths.as_ref().is_some_and(Vec::is_empty);
    if is_only_branches && !branches {
        return Err("nothing was chosen; name a path, or the branches".into());
    }
    let paths = paths.unwrap_or_default();
    let request = MergeRequest { paths, with_branches: branches, is_only_branches, ..MergeRequest::default() };
    let digest_of = |request| {
        merge::merge(&fork, &to, &MergeRequest { is_dry_run: true, ..request }).map(|planned| planned.review.digest)
    };
    // This comes first, so that the merge fails if a file changes after it has been checked.
    let digest = Some(digest_of(request.clone())?);
    for SeenReview { path, digest } in seen {
        if digest_of(MergeRequest { paths: path.into_iter().collect(), ..MergeRequest::default() })? != digest {
            return Err(MergeError::Changed.into());
        }
    }
    let report = merge::merge(&fork, &to, &MergeRequest { digest, ..request })?;
    if !report.done {
        return Err(report.describe().into());
    }
    Ok(json!({"message": with_undo_hint(&report), "hasHeld": report.review.has(Outcome::Held)}))
}

fn fork_of(settings: &Settings) -> Result<Fork, Box<dyn Error>> {
    let name = settings.fork().ok_or("this session works in no fork; start one with 'vmtool pi --fork NAME'")?;
    Ok(ForkStore::of(settings.user(), settings.workspace()).open_or_create(name)?)
}

fn label(file: &FileEntry) -> String {
    let remark = if file.outcome == Outcome::Combined { " (combined with your changes)" } else { "" };
    format!("{} {}{remark}", file.change, file.name())
}

fn if_showable(diff: String) -> Option<String> {
    (diff.len() <= MAX_DIFF).then_some(diff)
}

/// The call is in the workspace's journal, which `/vmtool undo` does not reach from a fork. So this names the command.
fn with_undo_hint(report: &MergeReport) -> String {
    let hint =
        report.call.as_ref().map(|call| format!("\nTo take this back, run on the host: vmtool undo --to {call}"));
    report.describe() + &hint.unwrap_or_default()
}
