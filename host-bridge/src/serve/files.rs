//! The methods that move files and folders in and out of the guest, and that manage them.

use std::io::Cursor;
use std::sync::Arc;

use jsonrpsee::core::{RegisterMethodError, RpcResult};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::either::Either;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::files::FileOperation;
use vmtool_protocol::process::OutputStream;
use vmtool_sandbox::session::FileCall;

use super::context::{Methods, RpcContext};
use super::params::invalid;
use super::streams::{Endpoints, Streams};

/// Parameters of the methods that need only a path.
#[derive(Deserialize)]
struct PathParams {
    path: String,
    user: Option<String>,
}

/// Parameters of `readFile` and `readFolder`.
#[derive(Deserialize)]
struct ReadParams {
    path: String,
    user: Option<String>,
    window: Option<u32>,
}

/// Parameters of `writeFile`.
#[derive(Deserialize)]
struct WriteParams {
    path: String,
    user: Option<String>,
    mode: Option<u32>,
    /// The whole content. Without it, the content comes from `input` requests.
    data: Option<Bytes>,
}

/// Parameters of `rename`.
#[derive(Deserialize)]
struct RenameParams {
    path: String,
    to: String,
    user: Option<String>,
}

/// Adds the methods.
pub fn register(methods: &mut Methods, streams: &Streams) -> Result<(), RegisterMethodError> {
    use FileOperation::{ListFolder, MakeFolder, ReadFile, ReadFolder, Remove, Rename, Stat, WriteFile, WriteFolder};
    for operation in [ReadFile, ReadFolder] {
        methods.add_with(operation.method(), streams, move |streams, context, ReadParams { path, user, window }| {
            access(streams, context, FileCall { operation: operation.clone(), path, user }, window, None)
        })?;
    }
    for operation in [WriteFolder, Stat, ListFolder, MakeFolder, Remove] {
        methods.add_with(operation.method(), streams, move |streams, context, PathParams { path, user }| {
            access(streams, context, FileCall { operation: operation.clone(), path, user }, None, None)
        })?;
    }
    methods.add_with("writeFile", streams, |streams, context, WriteParams { path, user, mode, data }| {
        access(streams, context, FileCall { operation: WriteFile { mode }, path, user }, None, data)
    })?;
    methods.add_with("rename", streams, |streams, context, RenameParams { path, to, user }| {
        access(streams, context, FileCall { operation: Rename { to }, path, user }, None, None)
    })
}

async fn access(
    streams: Streams,
    context: Arc<RpcContext>,
    call: FileCall,
    window: Option<u32>,
    data: Option<Bytes>,
) -> RpcResult<Value> {
    // An empty path would name the workspace, which is unlikely to be what `remove` was meant for.
    if call.path.is_empty() {
        return Err(invalid("`path` is empty; write . for the workspace"));
    }
    let mut endpoints = Endpoints::new(window, None, None);
    let input = match data {
        None if call.operation.has_input() => Either::Left(endpoints.open_input()),
        data => Either::Right(Cursor::new(data.unwrap_or_default().0)),
    };
    let open = streams.open(endpoints)?;
    let session = &context.session;
    let access = |cancel| async move {
        session.access_file(call, input, open.sink(OutputStream::Stdout, &cancel), &cancel).await
    };
    Ok(json!(context.serve(access).await?))
}
