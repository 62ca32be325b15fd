//! The JSON-RPC methods of `vmtool serve`.

use std::io;

use jsonrpsee::RpcModule;
use jsonrpsee::core::{RegisterMethodError, RpcResult};
use jsonrpsee::types::{ErrorCode, ErrorObjectOwned};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::guest::{Ending, Program};
use vmtool_protocol::server::{Outbox, request_id};
use vmtool_protocol::session::{
    Approve, Cancel, Exec, Executed, Expose, Initialize, Initialized, Output, PROVIDE, Prompt, Publish, Published,
    VERSION,
};
use vmtool_protocol::tool::ToolCall;
use vmtool_sandbox::session::{Command, Outcome, Sink, Stdio};

use super::calls::Calls;

struct Notifications {
    outbox: Outbox,
    id: Value,
}

impl Sink for Notifications {
    async fn accept(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.outbox.notify("output", Output { id: self.id.clone(), data: Bytes(bytes.to_vec()) }).await
    }
}

pub fn all(calls: Calls, outbox: Outbox) -> Result<RpcModule<Calls>, RegisterMethodError> {
    let mut module = RpcModule::new(calls);
    let for_prompts = outbox.clone();
    module.register_method("initialize", move |params, calls, _| -> RpcResult<Value> {
        let Initialize { protocol_version, interactive } = params.parse()?;
        if protocol_version == 0 {
            return Err(failure(
                ErrorKind::InvalidRequest,
                format!("there is no protocol version 0; ask for {VERSION}"),
            ));
        }
        if interactive {
            let waiting = calls.session.network().prompts.attach();
            tokio::spawn(
                calls.connection.clone().run_until_cancelled_owned(send_prompts(waiting, for_prompts.clone())),
            );
        }
        Ok(json!(Initialized { protocol_version: VERSION, version: env!("CARGO_PKG_VERSION").to_owned() }))
    })?;
    module.register_async_method("info", |_, calls, _| async move {
        let session = &calls.session;
        calls
            .serve(|_| async {
                session.ready().await?;
                Ok(session.info().await)
            })
            .await
    })?;
    for name in ToolCall::NAMES {
        module.register_async_method(name, move |params, calls, _| async move {
            let invalid = |error: serde_json::Error| {
                ErrorObjectOwned::owned(ErrorCode::InvalidParams.code(), error.to_string(), None::<()>)
            };
            let tool = ToolCall::parse(name, params.parse::<Option<Value>>()?.unwrap_or_else(|| json!({})))
                .map_err(invalid)?;
            let session = &calls.session;
            calls.serve(|cancel| async move { session.call_tool(tool, &cancel).await }).await
        })?;
    }
    module.register_async_method("exec", move |params, calls, _| {
        let outbox = outbox.clone();
        async move { exec(&calls, params.parse()?, outbox).await }
    })?;
    module.register_method("cancel", |params, calls, _| params.parse().map(|Cancel { id }| calls.cancel(&id)))?;
    module.register_method("expose", |params, calls, _| {
        params.parse().map(|Expose { paths }| calls.session.exposed().add(paths.into_iter().map(Into::into)))
    })?;
    module.register_method(PROVIDE, |params, calls, _| {
        params.parse().map(|piece| calls.session.exposed().provide(piece))
    })?;
    module.register_async_method("approve", |params, calls, _| async move {
        let Approve { paths } = params.parse()?;
        calls.serve(|_| calls.session.approve(paths)).await
    })?;
    module.register_async_method(
        "allowHost",
        |params, calls, _| async move { calls.allow_host(params.parse()?).await },
    )?;
    module.register_method("publish", |params, calls, _| -> RpcResult<Published> {
        let Publish { port } = params.parse()?;
        let wanted = port
            .parse()
            .map_err(|why| failure(ErrorKind::InvalidRequest, format!("cannot publish {port:?}: {why}")))?;
        calls.session.network().ports.publish(wanted).map_err(|error| failure(ErrorKind::Other, error.to_string()))
    })?;
    module.register_async_method("unstable/requestCounts", |_, calls, _| async move {
        calls.serve(|_| calls.session.request_counts()).await
    })?;
    super::history::register(&mut module)?;
    Ok(module)
}

async fn send_prompts(mut waiting: mpsc::UnboundedReceiver<Prompt>, outbox: Outbox) {
    while let Some(prompt) = waiting.recv().await {
        outbox.notify(prompt.method(), prompt).await.ok();
    }
}

async fn exec(calls: &Calls, Exec { command, timeout, env }: Exec, outbox: Outbox) -> RpcResult<Value> {
    let command = Command {
        program: Program::Shell(command),
        env,
        explicit_env: Default::default(),
        timeout,
        is_open_ended: false,
        merges_errors: true,
    };
    let stdio = Stdio { stdin: None, stdout: Notifications { outbox, id: request_id() }, stderr: None, terminal: None };
    let Outcome { ending, notes } =
        calls.serve(|cancel| async move { calls.session.run(command, stdio, &cancel).await }).await?;
    Ok(json!(Executed {
        exit_code: ending.exit_code(),
        timed_out: ending == Ending::TimedOut,
        aborted: ending == Ending::Aborted,
        notes
    }))
}
