//! `vmtool mcp`: the seven tools for any MCP client. It is a client of `vmtool serve`, whose session applies all the
//! rules.

mod catalog;

use std::error::Error;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};
use tokio::sync::{Mutex, oneshot};
use vmtool_base::prompts::Notify;
use vmtool_base::task::blocking;
use vmtool_base::{output, shutdown};
use vmtool_protocol::session::{DESCRIBE_GUEST, GuestDescription};
use vmtool_protocol::setup::WORKSPACE;
use vmtool_protocol::tool::{Content, ToolCall, ToolResult};
use vmtool_sandbox::note::Note;
use vmtool_settings::policy::Policy;
use vmtool_settings::workdir;
use vmtool_trace::OrTrace;

use crate::client::Connection;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// The MCP server, which passes each call on to its `vmtool serve` process.
struct Server {
    serve_options: Vec<String>,
    instructions: String,
    tools: Vec<Tool>,
    /// Locked while a dead process is replaced. The lock is fair, so calls keep their order.
    connection: Mutex<Arc<Connection>>,
    notify: Notify,
}

/// Serves on standard input and output, for as long as that input is open.
pub async fn serve(serve_options: Vec<String>, policy: &Policy, notify: Notify) -> Result<(), Box<dyn Error>> {
    let _deferral = shutdown::defer_signals()?;
    let connection = connect(serve_options.clone(), notify.clone()).await?;
    let described = shutdown::unless_requested(describe_guest(&connection)).await.ok().flatten();
    // An older remote end has no such method. If the process has failed, the first call reports why.
    let guest =
        described.unwrap_or_else(|| GuestDescription { workdir: WORKSPACE.to_owned(), can_be_root: false, fork: None });
    let tools =
        catalog::tools(&guest.workdir)?.into_iter().filter(|tool| policy.check_tool(&tool.name).is_ok()).collect();
    let instructions = catalog::instructions(&guest);
    let server = Arc::new(Server { serve_options, instructions, tools, connection: connection.into(), notify });
    let serving = async {
        match server.clone().serve((tokio::io::stdin(), output::stdout())).await {
            // The client has gone without initialising, which is no failure.
            Err(ServerInitializeError::ConnectionClosed(_)) => {}
            running => {
                running?.waiting().await?;
            }
        }
        Ok(())
    };
    let result = tokio::select! {
        result = serving => result,
        () = shutdown::requested() => Ok(()),
        () = output::failed() => Ok(()),
    };
    let connection = server.connection.lock().await.clone();
    // If the process has failed, the client has had the cause with its calls' results.
    blocking(move || connection.terminate()).await.ok_or_trace("end vmtool serve cleanly");
    result
}

/// Starts this binary as `vmtool serve`.
async fn connect(options: Vec<String>, notify: Notify) -> Result<Arc<Connection>, String> {
    blocking(move || {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("vmtool").arg("serve").args(options).env(workdir::DEFAULT_VARIABLE, "auto");
        vmtool_trace::request_relay(&mut command);
        Connection::start(command, notify).map(Arc::new).map_err(|error| error.to_string())
    })
    .await
}

async fn describe_guest(connection: &Connection) -> Option<GuestDescription> {
    let (sender, answer) = oneshot::channel();
    connection.begin(DESCRIBE_GUEST, json!({}), move |result| {
        // The receiver has gone if a shutdown was requested.
        sender.send(result).ok();
    });
    serde_json::from_value(answer.await.ok()?.ok_or_trace("ask for the guest's description")?).ok()
}

impl Server {
    /// Returns the connection, after starting a new process if the last one has ended. Also returns whether it did that.
    async fn live_connection(&self) -> Result<(Arc<Connection>, bool), String> {
        let mut connection = self.connection.lock().await;
        let has_ended = connection.has_ended();
        if has_ended {
            tracing::debug!("vmtool serve has ended, so a new one is started");
            let new = connect(self.serve_options.clone(), self.notify.clone()).await?;
            let old = std::mem::replace(&mut *connection, new);
            // Dropping a connection joins its reader thread.
            blocking(move || drop(old)).await;
        }
        Ok((connection.clone(), has_ended))
    }

    /// Calls a tool, and reports progress until it ends or the client cancels it.
    async fn call(
        &self,
        name: &str,
        arguments: Value,
        context: &RequestContext<RoleServer>,
    ) -> Result<ToolResult, String> {
        let (connection, was_restarted) = self.live_connection().await?;
        let (sender, answer) = oneshot::channel();
        let id = connection.begin(name, arguments, move |result| {
            // The receiver has gone if the call was cancelled.
            sender.send(result).ok();
        });
        let answer = tokio::select! {
            answer = answer => answer.map_err(|error| error.to_string())?.map_err(|error| error.to_string())?,
            () = report_progress(name, context) => {
                connection.cancel(id);
                return Err("the call was cancelled".to_owned());
            }
        };
        let mut result: ToolResult = serde_json::from_value(answer).map_err(|error| error.to_string())?;
        if was_restarted {
            result.append_paragraph(&Note::SessionRestarted.to_string());
        }
        Ok(result)
    }
}

/// Sends progress reports, which keep a client from timing out a long command. It returns when the call is cancelled.
async fn report_progress(name: &str, context: &RequestContext<RoleServer>) {
    let mut seconds = 0.0;
    while tokio::time::timeout(PROGRESS_INTERVAL, context.ct.cancelled()).await.is_err() {
        seconds += PROGRESS_INTERVAL.as_secs_f64();
        if let Some(token) = context.meta.get_progress_token() {
            let report =
                ProgressNotificationParam::new(token, seconds).with_message(format!("{name} has run for {seconds} s"));
            context.peer.notify_progress(report).await.ok_or_trace("report progress");
        }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("vmtool", env!("CARGO_PKG_VERSION")))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.clone()))
    }

    async fn call_tool(
        &self,
        CallToolRequestParams { name, arguments, .. }: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if !ToolCall::NAMES.contains(&&*name) {
            return Err(ErrorData::invalid_params(format!("the tools are {}", ToolCall::NAMES.join(", ")), None));
        }
        // A failure is returned as a result, because a client need not show the model a protocol error.
        let called = self.call(&name, arguments.unwrap_or_default().into(), &context).await;
        let result = called.unwrap_or_else(|cause| {
            ToolResult::error(Note::CallFailed { cause: cause.trim_start_matches("vmtool: ").to_owned() }.to_string())
        });
        let block = |content| match content {
            Content::Text { text } => ContentBlock::text(text),
            Content::Image { mime_type, .. } if mime_type == "image/bmp" => {
                ContentBlock::text(Note::UnsupportedBitmap.to_string())
            }
            Content::Image { data, mime_type } => ContentBlock::image(data, mime_type),
        };
        let content = result.content.into_iter().map(block).collect();
        Ok(if result.is_error { CallToolResult::error(content) } else { CallToolResult::success(content) }.into())
    }
}
