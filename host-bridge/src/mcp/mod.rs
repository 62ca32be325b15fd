//! `vmtool mcp`: the seven tools for any MCP client. It is a client of `vmtool serve`, so all rules are that session's.

mod catalog;

use std::error::Error;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::Value;
use tokio::sync::oneshot;
use vmtool_base::prompts::Notify;
use vmtool_base::sync::lock;
use vmtool_base::task::blocking;
use vmtool_base::{output, shutdown};
use vmtool_protocol::tool::{Content, ToolCall, ToolResult};
use vmtool_sandbox::note::Note;
use vmtool_settings::policy::Policy;
use vmtool_trace::OrTrace;

use crate::client::Connection;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

struct Server {
    serve_options: Vec<String>,
    tools: Vec<Tool>,
    connection: Mutex<Arc<Connection>>,
    notify: Notify,
}

/// Serves on standard input and output, for as long as that input is open.
pub async fn serve(serve_options: Vec<String>, policy: &Policy, notify: Notify) -> Result<(), Box<dyn Error>> {
    let tools = catalog::tools()?.into_iter().filter(|tool| policy.check_tool(&tool.name).is_ok()).collect();
    let _deferral = shutdown::defer_signals()?;
    let connection = Mutex::new(connect(&serve_options, &notify)?);
    let server = Arc::new(Server { serve_options, tools, connection, notify });
    let attend = async {
        match server.clone().serve((tokio::io::stdin(), output::stdout())).await {
            Err(ServerInitializeError::ConnectionClosed(_)) => {}
            running => drop(running?.waiting().await?),
        }
        Ok(())
    };
    let result = tokio::select! {
        result = attend => result,
        () = shutdown::requested() => Ok(()),
        () = output::failed() => Ok(()),
    };
    let connection = lock(&server.connection).clone();
    // If the process has failed, the client has had the cause with its calls' results.
    blocking(move || connection.terminate()).await.ok_or_trace("end vmtool serve in order");
    result
}

fn connect(options: &[String], notify: &Notify) -> Result<Arc<Connection>, String> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("vmtool").arg("serve").args(options);
    vmtool_trace::request_relay(&mut command);
    Connection::start(command, notify.clone()).map(Arc::new).map_err(|error| error.to_string())
}

impl Server {
    /// Also says whether it had to be replaced.
    fn live_connection(&self) -> Result<(Arc<Connection>, bool), String> {
        let mut connection = lock(&self.connection);
        let has_ended = connection.has_ended();
        if has_ended {
            *connection = connect(&self.serve_options, &self.notify)?;
        }
        Ok((connection.clone(), has_ended))
    }

    async fn call(
        &self,
        name: &str,
        arguments: Value,
        context: &RequestContext<RoleServer>,
    ) -> Result<ToolResult, String> {
        let (connection, is_new) = self.live_connection()?;
        let (sender, answer) = oneshot::channel();
        let id = connection.begin(name, arguments, move |result| drop(sender.send(result)));
        let answer = tokio::select! {
            answer = answer => answer.map_err(|error| error.to_string())?.map_err(|error| error.to_string())?,
            () = report_progress(name, context) => {
                connection.cancel(id);
                return Err("the call was cancelled".to_owned());
            }
        };
        let mut result: ToolResult = serde_json::from_value(answer).map_err(|error| error.to_string())?;
        if is_new {
            result.append_paragraph(&Note::SessionRestarted.to_string());
        }
        Ok(result)
    }
}

/// Returns when the call is cancelled. The reports keep a client from timing a long command out.
async fn report_progress(name: &str, context: &RequestContext<RoleServer>) {
    let mut seconds = 0.0;
    while tokio::time::timeout(PROGRESS_INTERVAL, context.ct.cancelled()).await.is_err() {
        seconds += PROGRESS_INTERVAL.as_secs_f64();
        if let Some(token) = context.meta.get_progress_token() {
            let report =
                ProgressNotificationParam::new(token, seconds).with_message(format!("{name} has run for {seconds} s"));
            context.peer.notify_progress(report).await.ok();
        }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("vmtool", env!("CARGO_PKG_VERSION")))
            .with_instructions(catalog::INSTRUCTIONS)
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
        // As a result, since a client need not show the model a protocol's error.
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
