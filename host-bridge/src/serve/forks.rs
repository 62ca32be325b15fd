//! The stable methods for the forks of a session's workspace.

use std::path::PathBuf;

use jsonrpsee::core::{RegisterMethodError, RpcResult};
use jsonrpsee::types::ErrorObjectOwned;
use serde::Deserialize;
use serde_json::{Value, json};
use vmtool_base::text;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_sandbox::destination;
use vmtool_sandbox::session::Session;
use vmtool_store::fork::{Fork, ForkError, ForkName, ForkStore};
use vmtool_store::merge::{self, Merge, MergeError, MergeRequest};

use super::context::Methods;
use super::journal::MAX_DIFF_BYTES;
use super::params::{NoParams, invalid};
use crate::reports::forks::{self, ListedFork};

/// The most lines with which `removeFork` describes unmerged work.
const MAX_LISTED: usize = 8;

/// Parameters of `createFork`.
#[derive(Deserialize)]
struct CreateParams {
    name: String,
    from: Option<String>,
}

/// Parameters of `diffFork`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct DiffParams {
    name: Option<String>,
    paths: Vec<PathBuf>,
    stat: bool,
}

/// Parameters of `mergeFork`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MergeParams {
    name: Option<String>,
    paths: Vec<PathBuf>,
    branches: bool,
    dry_run: bool,
    digest: Option<String>,
}

/// Parameters of `removeFork`.
#[derive(Deserialize)]
struct RemoveParams {
    name: String,
    #[serde(default)]
    force: bool,
}

/// Adds the methods.
pub fn register(methods: &mut Methods) -> Result<(), RegisterMethodError> {
    methods.add_blocking("listForks", |session, NoParams {}| {
        let store = store_of(session);
        let mut listed = Vec::new();
        for fork in store.list().map_err(fork_error)? {
            match fork.and_then(|fork| ListedFork::of(fork, &store)) {
                Ok(fork) => listed.push(fork),
                Err(ForkError::Missing(..)) => {}
                Err(error) => session.notify(&text::describe(&error)),
            }
        }
        Ok(json!({"forks": listed}))
    })?;
    methods.add_blocking("createFork", |session, CreateParams { name, from }| {
        let origin = from.map(|name| open(session, Some(name))).transpose()?;
        store_of(session).create(&parse_name(&name)?, origin.as_ref()).map_err(fork_error)?;
        Ok(Value::Null)
    })?;
    methods.add_blocking("diffFork", diff)?;
    methods.add_blocking("mergeFork", |session, MergeParams { name, paths, branches, dry_run, digest }| {
        let is_only_branches = branches && paths.is_empty();
        let request = MergeRequest { paths, with_branches: branches, is_only_branches, is_dry_run: dry_run, digest };
        let report = merge::merge(&open(session, name)?, &destination(session.settings()), &request);
        Ok(json!(report.map_err(merge_error)?))
    })?;
    methods.add_blocking("removeFork", |session, RemoveParams { name, force }| {
        let parsed = parse_name(&name)?;
        if !force {
            let fork = open(session, Some(name))?;
            let work = forks::unmerged_work(&fork, session.settings(), MAX_LISTED).map_err(merge_error)?;
            if !work.is_empty() {
                let message = format!(
                    "the fork {parsed} has work that is not merged ({}); merge it, or pass `force`",
                    work.join(", ")
                );
                return Err(failure(ErrorKind::Other, message));
            }
        }
        store_of(session).remove(&parsed).map_err(fork_error)?;
        Ok(Value::Null)
    })
}

fn store_of(session: &Session) -> ForkStore {
    ForkStore::of(session.settings().user(), session.settings().workspace())
}

fn parse_name(name: &str) -> RpcResult<ForkName> {
    name.parse().map_err(invalid)
}

/// Opens the fork `name`, or else the one that the session works in.
fn open(session: &Session, name: Option<String>) -> RpcResult<Fork> {
    let opened = match (name, session.settings().fork()) {
        (Some(name), _) => store_of(session).open(&parse_name(&name)?),
        (None, Some(own)) => store_of(session).open_or_create(own),
        (None, None) => return Err(invalid("this session works in no fork, so `name` is needed")),
    };
    opened.map_err(fork_error)
}

fn fork_error(error: ForkError) -> ErrorObjectOwned {
    let kind = match error {
        ForkError::Missing(..) => ErrorKind::NotFound,
        ForkError::Exists(_) => ErrorKind::AlreadyExists,
        _ => ErrorKind::Other,
    };
    failure(kind, text::describe(&error))
}

fn merge_error(error: MergeError) -> ErrorObjectOwned {
    failure(ErrorKind::Other, text::describe(&error))
}

fn diff(session: &Session, DiffParams { name, paths, stat }: DiffParams) -> RpcResult<Value> {
    let (fork, request) = (open(session, name)?, MergeRequest { paths, ..MergeRequest::default() });
    let destination = destination(session.settings());
    let mut merge = Merge::preview(&fork, &destination, &request).map_err(merge_error)?;
    let review = merge.review();
    let (mut files, mut size) = (Vec::new(), 0);
    for patch in merge.patches(review.files.iter()) {
        let mut file = json!(patch);
        size += if stat { 0 } else { patch.heading.len() + patch.hunks.len() };
        if !stat && size <= MAX_DIFF_BYTES {
            file["diff"] = json!(patch.heading + &String::from_utf8_lossy(&patch.hunks));
        }
        files.push(file);
    }
    Ok(json!({
        "files": files,
        "branches": review.branches,
        "leftBehind": review.left_behind,
        "digest": review.digest,
        "truncated": size > MAX_DIFF_BYTES,
    }))
}
