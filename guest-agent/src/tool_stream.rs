//! Serves the six file tools, one call after another, on a stream of their own.
//!
//! One thread waits for the request, runs the tool and writes the result. Going through the runtime instead would add two
//! switches between threads and a dozen system calls, which cost more than most calls do.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use vmtool_protocol::frame::{FrameError, MAX_FRAME};
use vmtool_protocol::guest::{ToolReply, ToolRequest};
use vmtool_protocol::setup::Setup;
use vmtool_protocol::tool::{ToolCall, ToolResult};

use crate::calls::Calls;
use crate::tools::{self, ToolContext};

/// What the threads of all tool streams share.
pub struct ToolServer {
    calls: Arc<Calls>,
    /// Brings the guest's clock and root up to date before a call. It gets the host's time.
    prepare: Box<dyn Fn(SystemTime) + Send + Sync>,
    workspace: PathBuf,
    workspace_alias: PathBuf,
    home: PathBuf,
}

impl ToolServer {
    pub fn new(setup: &Setup, calls: Arc<Calls>, prepare: impl Fn(SystemTime) + Send + Sync + 'static) -> Self {
        Self {
            calls,
            prepare: Box::new(prepare),
            workspace: setup.workdir.clone().into(),
            workspace_alias: setup.host_workspace.clone().into(),
            home: setup.user.home.clone().into(),
        }
    }

    /// Answers requests until the bridge closes the stream. The tools have the permissions of the calling thread.
    pub fn serve(&self, mut stream: &UnixStream) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        let mut requests = BufReader::with_capacity(1 << 16, stream);
        loop {
            let mut line = Vec::new();
            if requests.read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            let request = serde_json::from_slice(&line)?;
            drop(line);
            let reply = catch_unwind(AssertUnwindSafe(|| self.answer(request)));
            stream.write_all(&encode(&reply.unwrap_or_else(|_| Err("the tool has panicked".to_owned())))?)?;
        }
    }

    fn answer(&self, request: ToolRequest) -> ToolReply {
        let ToolRequest::Run { call, target, tool } = request else { return Ok(ToolResult::default()) };
        let start = Instant::now();
        let running = self.calls.begin(call.id);
        let method = tool.name();
        tracing::debug!(id = call.id, %method, "call arrived");
        (self.prepare)(call.now);
        let context = ToolContext {
            target: target.into(),
            workspace: self.workspace.clone(),
            workspace_alias: self.workspace_alias.clone(),
            home: self.home.clone(),
            cancel: running.cancel.clone(),
        };
        let result = match &tool {
            ToolCall::Read(args) => tools::read(&context, args),
            ToolCall::Write(args) => tools::write(&context, args),
            ToolCall::Edit(args) => tools::edit(&context, args),
            ToolCall::Grep(args) => tools::grep(&context, args),
            ToolCall::Find(args) => tools::find(&context, args),
            ToolCall::Ls(args) => tools::ls(&context, args),
            ToolCall::Bash(_) => return Err("bash is not a file tool".to_owned()),
        };
        let outcome = if result.is_error { "error" } else { "ok" };
        tracing::debug!(id = call.id, %method, took = format_args!("{:.1?}", start.elapsed()), %outcome, "call ended");
        Ok(result)
    }
}

/// Returns the reply as a line, or a refusal in its place if the bridge would take that line for a breach of the protocol.
fn encode(reply: &ToolReply) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(reply)?;
    if line.len() >= MAX_FRAME {
        return encode(&Err(FrameError::TooLong.to_string()));
    }
    line.push(b'\n');
    Ok(line)
}
