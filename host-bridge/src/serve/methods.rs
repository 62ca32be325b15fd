//! The JSON-RPC methods of `vmtool serve`.

use std::io;

use jsonrpsee::RpcModule;
use jsonrpsee::core::{RegisterMethodError, RpcResult};
use jsonrpsee::types::{ErrorCode, ErrorObjectOwned};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::guest::{ExitReason, Program};
use vmtool_protocol::server::{Outbox, request_id};
use vmtool_protocol::session::{
    Approve, Cancel, DESCRIBE_GUEST, Exec, Executed, Expose, GuestDescription, Initialize, Initialized, Output,
    PROVIDE, Prompt, Publish, Published, VERSION,
};
use vmtool_protocol::tool::ToolCall;
use vmtool_sandbox::session::{CommandOutcome, CommandRequest, CommandStdio, OutputSink};
use vmtool_settings::workdir::Caller;
use vmtool_share_fs::SecretAccess;
use vmtool_trace::OrTrace;

use super::context::RpcContext;

/// Parameters of `unstable/inspectSecret`.
#[derive(Deserialize)]
struct InspectSecret {
    path: String,
}

/// Parameters of `unstable/openSecret`.
#[derive(Deserialize)]
struct OpenSecret {
    path: String,
    access: SecretAccess,
}

/// Sends a command's output to the client as `output` notifications.
struct OutputNotifier {
    outbox: Outbox,
    /// The id of the `exec` request.
    id: Value,
}

impl OutputSink for OutputNotifier {
    async fn accept(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.outbox.notify("output", Output { id: self.id.clone(), data: Bytes(bytes.to_vec()) }).await
    }
}

/// Returns all the methods. `outbox` carries their notifications.
pub fn all(context: RpcContext, outbox: Outbox) -> Result<RpcModule<RpcContext>, RegisterMethodError> {
    let mut module = RpcModule::new(context);
    let for_prompts = outbox.clone();
    module.register_method("initialize", move |params, context, _| -> RpcResult<Value> {
        let Initialize { protocol_version, interactive } = params.parse()?;
        if protocol_version == 0 {
            return Err(failure(
                ErrorKind::InvalidRequest,
                format!("there is no protocol version 0; ask for {VERSION}"),
            ));
        }
        if interactive {
            let prompts = context.session.network().prompts.attach();
            tokio::spawn(
                context.connection.clone().run_until_cancelled_owned(send_prompts(prompts, for_prompts.clone())),
            );
        }
        Ok(json!(Initialized { protocol_version: VERSION, version: env!("CARGO_PKG_VERSION").to_owned() }))
    })?;
    module.register_async_method("info", |_, context, _| async move {
        let session = &context.session;
        context
            .serve(|_| async {
                session.ready().await?;
                Ok(session.info().await)
            })
            .await
    })?;
    module.register_method(DESCRIBE_GUEST, |_, context, _| {
        let settings = context.session.settings();
        let workdir = settings.workdir(Caller::Session).to_owned();
        let fork = settings.fork().map(ToString::to_string);
        json!(GuestDescription { workdir, can_be_root: settings.as_root() || settings.allows_sudo(), fork })
    })?;
    for name in ToolCall::NAMES {
        module.register_async_method(name, move |params, context, _| async move {
            let invalid = |error: serde_json::Error| {
                ErrorObjectOwned::owned(ErrorCode::InvalidParams.code(), error.to_string(), None::<()>)
            };
            let arguments = params.parse::<Option<Value>>()?.unwrap_or_else(|| json!({}));
            let tool = ToolCall::parse(name, arguments).map_err(invalid)?;
            let session = &context.session;
            context.serve(|cancel| async move { session.call_tool(Caller::Session, tool, &cancel).await }).await
        })?;
    }
    module.register_async_method("exec", move |params, context, _| {
        let outbox = outbox.clone();
        async move { exec(&context, params.parse()?, outbox).await }
    })?;
    module.register_method("cancel", |params, context, _| -> RpcResult<()> {
        let Cancel { id } = params.parse()?;
        context.cancel(&id);
        Ok(())
    })?;
    module.register_method("expose", |params, context, _| -> RpcResult<()> {
        let Expose { paths } = params.parse()?;
        context.session.exposed().add(paths.into_iter().map(Into::into));
        Ok(())
    })?;
    module.register_method(PROVIDE, |params, context, _| -> RpcResult<()> {
        context.session.exposed().provide(params.parse()?);
        Ok(())
    })?;
    module.register_async_method("approve", |params, context, _| async move {
        let Approve { paths } = params.parse()?;
        context.serve(|_| context.session.approve(paths)).await
    })?;
    module.register_async_method("unstable/inspectSecret", |params, context, _| async move {
        let InspectSecret { path } = params.parse()?;
        context.serve(|_| context.session.inspect_secret(path)).await
    })?;
    module.register_async_method("unstable/openSecret", |params, context, _| async move {
        let OpenSecret { path, access } = params.parse()?;
        context.serve(|_| context.session.open_secret(path, access)).await
    })?;
    module.register_async_method("allowHost", |params, context, _| async move {
        context.allow_host(params.parse()?).await
    })?;
    module.register_method("publish", |params, context, _| -> RpcResult<Published> {
        let Publish { port } = params.parse()?;
        let wanted = port
            .parse()
            .map_err(|why| failure(ErrorKind::InvalidRequest, format!("cannot publish {port:?}: {why}")))?;
        context.session.network().ports.publish(wanted).map_err(|error| failure(ErrorKind::Other, error.to_string()))
    })?;
    module.register_async_method("unstable/requestCounts", |_, context, _| async move {
        context.serve(|_| context.session.request_counts()).await
    })?;
    module.register_async_method("unstable/ping", |_, context, _| async move {
        let session = &context.session;
        context.serve(|cancel| async move { session.ping(&cancel).await }).await
    })?;
    module.register_async_method("unstable/exitCounts", |_, context, _| async move {
        context.serve(|_| context.session.exit_counts()).await
    })?;
    super::history::register(&mut module)?;
    super::review::register(&mut module)?;
    Ok(module)
}

async fn send_prompts(mut prompts: mpsc::UnboundedReceiver<Prompt>, outbox: Outbox) {
    while let Some(prompt) = prompts.recv().await {
        outbox.notify(prompt.method(), prompt).await.ok_or_trace("send a prompt to the client");
    }
}

async fn exec(context: &RpcContext, Exec { command, timeout, env }: Exec, outbox: Outbox) -> RpcResult<Value> {
    let command = CommandRequest {
        program: Program::Shell(command),
        env,
        explicit_env: Default::default(),
        timeout,
        is_open_ended: false,
        merges_errors: true,
    };
    let stdio =
        CommandStdio { stdin: None, stdout: OutputNotifier { outbox, id: request_id() }, stderr: None, terminal: None };
    let CommandOutcome { exit_reason, notes } = context
        .serve(|cancel| async move { context.session.run(Caller::Session, command, stdio, &cancel).await })
        .await?;
    Ok(json!(Executed {
        exit_code: exit_reason.exit_code(),
        timed_out: exit_reason == ExitReason::TimedOut,
        aborted: exit_reason == ExitReason::Aborted,
        notes
    }))
}
