//! The JSON-RPC methods of `vmtool serve`.

use std::io;

use jsonrpsee::RpcModule;
use jsonrpsee::core::{RegisterMethodError, RpcResult};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::guest::{ExitReason, Program};
use vmtool_protocol::server::{Outbox, request_id};
use vmtool_protocol::session::{
    Approve, Cancel, DESCRIBE_GUEST, Exec, Executed, Expose, GuestDescription, Initialize, Initialized, Output,
    PROVIDE, Prompt, Publish, STRICT_VERSION, VERSION,
};
use vmtool_protocol::tool::ToolCall;
use vmtool_sandbox::session::{CommandOutcome, CommandRequest, CommandStdio, OutputSink};
use vmtool_settings::workdir::Caller;
use vmtool_share_fs::SecretAccess;
use vmtool_trace::OrTrace;

use super::context::{Methods, RpcContext};
use super::params::{self, NoParams};
use super::streams::Streams;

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
    let mut methods = Methods(RpcModule::new(context));
    register_session_methods(&mut methods, &outbox)?;
    register_tools(&mut methods.0)?;
    register_unstable_methods(&mut methods.0)?;
    let streams = Streams::new(outbox);
    methods.add_with("input", &streams, |streams, _, input| async move { Ok(streams.input(input).await) })?;
    methods.add_with("acknowledge", &streams, |streams, _, acknowledgement| async move {
        streams.acknowledge(&acknowledgement);
        Ok(())
    })?;
    super::processes::register(&mut methods, &streams)?;
    super::files::register(&mut methods, &streams)?;
    super::journal::register(&mut methods)?;
    super::forks::register(&mut methods)?;
    super::history::register(&mut methods.0)?;
    super::review::register(&mut methods.0)?;
    Ok(methods.0)
}

fn register_session_methods(methods: &mut Methods, outbox: &Outbox) -> Result<(), RegisterMethodError> {
    let for_prompts = outbox.clone();
    methods.0.register_method("initialize", move |params, context, _| -> RpcResult<Value> {
        let (Initialize { protocol_version, interactive }, unknown) = params::parse(&params)?;
        if protocol_version == 0 {
            return Err(failure(
                ErrorKind::InvalidRequest,
                format!("there is no protocol version 0; ask for {VERSION}"),
            ));
        }
        // A client that was written for version 1 may name any higher number, and must not get stricter rules by that.
        let is_strict = protocol_version == STRICT_VERSION;
        context.unknown_params.make_errors(is_strict);
        context.check_unknown("initialize", &unknown)?;
        if interactive {
            let prompts = context.session.network().prompts.attach();
            tokio::spawn(
                context.connection.clone().run_until_cancelled_owned(send_prompts(prompts, for_prompts.clone())),
            );
        }
        let protocol_version = if is_strict { STRICT_VERSION } else { VERSION };
        Ok(json!(Initialized { protocol_version, version: env!("CARGO_PKG_VERSION").to_owned() }))
    })?;
    methods.0.register_async_method("info", |params, context, _| async move {
        // Positional parameters have always been ignored here.
        if let Ok((NoParams {}, unknown)) = params::parse(&params) {
            context.check_unknown("info", &unknown)?;
        }
        let session = &context.session;
        context.serve(|_| session.ready()).await?;
        RpcResult::Ok(session.info().await)
    })?;
    methods.add_with("exec", outbox, |outbox, context, params| async move { exec(&context, params, outbox).await })?;
    methods.add("cancel", |context, Cancel { id }| async move {
        context.cancel(&id);
        Ok(())
    })?;
    methods.add("expose", |context, Expose { paths }| async move {
        context.session.exposed().add(paths.into_iter().map(Into::into));
        Ok(())
    })?;
    methods.add("approve", |context, Approve { paths }| async move {
        context.serve(|_| context.session.approve(paths)).await
    })?;
    methods.add("allowHost", |context, decision| async move { context.allow_host(decision).await })?;
    methods.add("publish", |context, Publish { port }| async move {
        let wanted = port
            .parse()
            .map_err(|why| failure(ErrorKind::InvalidRequest, format!("cannot publish {port:?}: {why}")))?;
        context.session.network().ports.publish(wanted).map_err(|error| failure(ErrorKind::Other, error.to_string()))
    })
}

fn register_tools(module: &mut RpcModule<RpcContext>) -> Result<(), RegisterMethodError> {
    for name in ToolCall::NAMES {
        module.register_async_method(name, move |params, context, _| async move {
            let arguments = params.parse::<Option<Value>>()?.unwrap_or_else(|| json!({}));
            let mut unknown = Vec::new();
            let tool = ToolCall::parse_noting_unknown(name, arguments, &mut unknown).map_err(params::invalid)?;
            context.check_unknown(name, &unknown)?;
            let session = &context.session;
            context.serve(|cancel| async move { session.call_tool(Caller::Session, tool, &cancel).await }).await
        })?;
    }
    Ok(())
}

fn register_unstable_methods(module: &mut RpcModule<RpcContext>) -> Result<(), RegisterMethodError> {
    module.register_method(DESCRIBE_GUEST, |_, context, _| {
        let settings = context.session.settings();
        let workdir = settings.workdir(Caller::Session).to_owned();
        let fork = settings.fork().map(ToString::to_string);
        json!(GuestDescription { workdir, can_be_root: settings.as_root() || settings.allows_sudo(), fork })
    })?;
    module.register_method(PROVIDE, |params, context, _| -> RpcResult<()> {
        context.session.exposed().provide(params.parse()?);
        Ok(())
    })?;
    module.register_async_method("unstable/inspectSecret", |params, context, _| async move {
        let InspectSecret { path } = params.parse()?;
        context.serve(|_| context.session.inspect_secret(path)).await
    })?;
    module.register_async_method("unstable/openSecret", |params, context, _| async move {
        let OpenSecret { path, access } = params.parse()?;
        context.serve(|_| context.session.open_secret(path, access)).await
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
    Ok(())
}

async fn send_prompts(mut prompts: mpsc::UnboundedReceiver<Prompt>, outbox: Outbox) {
    while let Some(prompt) = prompts.recv().await {
        outbox.notify(prompt.method(), prompt).await.ok_or_trace("send a prompt to the client");
    }
}

async fn exec(context: &RpcContext, Exec { command, timeout, env }: Exec, outbox: Outbox) -> RpcResult<Value> {
    let command = CommandRequest { env, timeout, merges_errors: true, ..CommandRequest::new(Program::Shell(command)) };
    let stdout = OutputNotifier { outbox, id: request_id() };
    let stdio = CommandStdio { stdin: None, stdout, stderr: None, terminal: None, signals: None };
    let CommandOutcome { exit_reason, notes, .. } = context
        .serve(|cancel| async move { context.session.run(Caller::Session, command, stdio, &cancel).await })
        .await?;
    Ok(json!(Executed {
        exit_code: exit_reason.exit_code(),
        timed_out: exit_reason == ExitReason::TimedOut,
        aborted: exit_reason == ExitReason::Aborted,
        notes
    }))
}
