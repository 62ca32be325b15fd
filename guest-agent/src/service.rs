//! Implements the agent's JSON-RPC methods, which `vmtool_protocol::guest` declares and documents.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use jsonrpsee::core::{RpcResult, async_trait};
use jsonrpsee::types::ErrorObjectOwned;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::guest::{
    AgentServer, Call, CopiedFile, ExitReason, Finished, Heartbeat, Probe, ProcessContext, Program, Refresh, Streams,
    TerminalEvent,
};
use vmtool_protocol::setup::{SHARES, Setup};
use vmtool_protocol::tool::{BashArgs, EditArgs, FindArgs, GrepArgs, LsArgs, ReadArgs, ToolResult, WriteArgs};
use vmtool_trace::OrTrace;

use crate::account::Account;
use crate::boot::{Booted, Disks};
use crate::guest_folders::GuestFolders;
use crate::memory::IdleTimer;
use crate::mutex::lock;
use crate::process::{self, ChildStdio, CommandRunner, OutputReader, Terminal};
use crate::refresh::{Refresher, RootRefresher};
use crate::scratch_trim::ScratchTrimmer;
use crate::tools::{self, BashOutcome, BashOutput, ToolContext};
use crate::{clock, copy_in, list_ahead, ports, probe, worktrees};

/// How long a shutdown waits for processes and calls to end. One that is stuck in the kernel must not keep the kept
/// disk from being flushed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a shutdown checks whether they have ended.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The state that the agent's methods share.
pub struct Service {
    setup: Setup,
    runner: CommandRunner,
    refresher: Refresher,
    root_refresher: RootRefresher,
    /// The token that cancels each running call, by the call's id.
    running_calls: Mutex<HashMap<u64, CancellationToken>>,
    /// The terminal of each running `exec` call that has one, by the call's id.
    terminals: Mutex<HashMap<u64, Arc<Terminal>>>,
    idle_timer: Mutex<IdleTimer>,
    scratch_trimmer: Mutex<ScratchTrimmer>,
    guest_folders: GuestFolders,
    disks: Disks,
}

impl Service {
    /// Mounts the guest's own folders and prepares to run commands. It must be called inside the runtime.
    pub fn new(Booted { setup, disks, root_refresher }: Booted, account: Account) -> io::Result<Self> {
        Ok(Self {
            guest_folders: GuestFolders::mount(&setup, disks.writable_root())?,
            runner: CommandRunner::new(account)?,
            refresher: Refresher::open(SHARES)?,
            root_refresher,
            running_calls: Mutex::default(),
            terminals: Mutex::default(),
            idle_timer: Mutex::default(),
            scratch_trimmer: ScratchTrimmer::new(disks.scratch_root.clone()).into(),
            setup,
            disks,
        })
    }

    /// Runs and traces one call. `work` gets a token, which the `cancel` method can trigger until the call ends.
    async fn run_call<T: CallResult>(
        &self,
        method: &'static str,
        call: Call,
        work: impl AsyncFnOnce(CancellationToken) -> io::Result<T>,
    ) -> RpcResult<T> {
        let start = Instant::now();
        clock::sync(call.now);
        tracing::debug!(id = call.id, %method, "call arrived");
        self.root_refresher.catch_up(|| self.runner.is_idle()).ok_or_trace("finish refreshing the root");
        let cancel = CancellationToken::new();
        lock(&self.running_calls).insert(call.id, cancel.clone());

        let result = work(cancel).await;

        lock(&self.running_calls).remove(&call.id);
        lock(&self.idle_timer).restart();
        tracing::debug!(
            id = call.id,
            %method,
            took = format_args!("{:.1?}", start.elapsed()),
            exit_code = result.as_ref().ok().and_then(T::exit_code),
            outcome = %result.as_ref().map_or("failed", T::outcome),
            "call ended"
        );
        result.map_err(rpc_error)
    }

    /// Runs a file tool on a blocking thread, which has the user's ids.
    async fn run_file_tool<Args: Send + 'static>(
        &self,
        method: &'static str,
        call: Call,
        target: String,
        args: Args,
        tool: fn(&ToolContext, &Args) -> ToolResult,
    ) -> RpcResult<ToolResult> {
        let workspace = self.setup.workdir.clone().into();
        let workspace_alias = self.setup.host_workspace.clone().into();
        let home = self.setup.user.home.clone().into();
        self.run_call(method, call, async move |cancel| {
            let context = ToolContext { target: target.into(), workspace, workspace_alias, home, cancel };
            Ok(tokio::task::spawn_blocking(move || tool(&context, &args)).await?)
        })
        .await
    }

    /// Runs the `bash` tool, which collects the command's merged output in the guest.
    async fn run_bash(
        &self,
        context: ProcessContext,
        args: BashArgs,
        cancel: CancellationToken,
    ) -> io::Result<Finished<ToolResult>> {
        let command_ended = CancellationToken::new();
        let (reader, stdout) = process::user_pipe(&self.runner.account)?;
        let mut reader = OutputReader::new(reader, command_ended.clone())?;
        let mut output = BashOutput::new("/tmp".into());
        let run = async {
            let _signal_end_on_drop = command_ended.drop_guard();
            let stdio = ChildStdio { stdin: None, stdout, stderr: None, terminal: None };
            self.runner.run(Program::Shell(args.command), context, stdio, args.timeout, &cancel).await
        };
        let collect = async {
            while let Some(chunk) = reader.next().await {
                output.push(chunk);
            }
        };
        let (finished, ()) = tokio::join!(run, collect);
        let Finished { result: ending, resources } = finished?;
        tokio::spawn(reader.discard_rest());

        let mut result = output.finish(match ending {
            ExitReason::Exited(code) => BashOutcome::Exited(code.into()),
            ExitReason::TimedOut => BashOutcome::TimedOut(args.timeout.unwrap_or_default()),
            ExitReason::Aborted => BashOutcome::Aborted,
        });
        result.exit_code = ending.exit_code();
        result.timed_out = ending == ExitReason::TimedOut;
        Ok(Finished { result, resources })
    }

    fn terminal(&self, id: u64) -> Option<Arc<Terminal>> {
        lock(&self.terminals).get(&id).cloned()
    }
}

/// The facts of a call's result that may be traced.
trait CallResult {
    /// Returns the exit code, if the call ran a command that exited.
    fn exit_code(&self) -> Option<u8>;
    /// Returns one word for how the call ended.
    fn outcome(&self) -> &'static str;
}

impl CallResult for ToolResult {
    fn exit_code(&self) -> Option<u8> {
        self.exit_code
    }

    fn outcome(&self) -> &'static str {
        if self.timed_out {
            "timeout"
        } else if self.is_error {
            "error"
        } else {
            "ok"
        }
    }
}

impl CallResult for ExitReason {
    fn exit_code(&self) -> Option<u8> {
        ExitReason::exit_code(*self)
    }

    fn outcome(&self) -> &'static str {
        match self {
            ExitReason::Exited(0) => "ok",
            ExitReason::Exited(_) => "error",
            ExitReason::TimedOut => "timeout",
            ExitReason::Aborted => "aborted",
        }
    }
}

impl<T: CallResult> CallResult for Finished<T> {
    fn exit_code(&self) -> Option<u8> {
        self.result.exit_code()
    }

    fn outcome(&self) -> &'static str {
        self.result.outcome()
    }
}

fn rpc_error(error: io::Error) -> ErrorObjectOwned {
    failure(ErrorKind::Other, error.to_string())
}

#[async_trait]
impl AgentServer for Service {
    async fn hello(&self, call: Call) -> RpcResult<String> {
        clock::sync(call.now);
        Ok(self.runner.shell.to_owned())
    }

    async fn probe(&self, probe: Probe) -> RpcResult<String> {
        Ok(probe::run(probe, self.setup.network.gateway).await)
    }

    async fn read(&self, call: Call, target: String, args: ReadArgs) -> RpcResult<ToolResult> {
        self.run_file_tool("read", call, target, args, tools::read).await
    }

    async fn write(&self, call: Call, target: String, args: WriteArgs) -> RpcResult<ToolResult> {
        self.run_file_tool("write", call, target, args, tools::write).await
    }

    async fn edit(&self, call: Call, target: String, args: EditArgs) -> RpcResult<ToolResult> {
        self.run_file_tool("edit", call, target, args, tools::edit).await
    }

    async fn grep(&self, call: Call, target: String, args: GrepArgs) -> RpcResult<ToolResult> {
        self.run_file_tool("grep", call, target, args, tools::grep).await
    }

    async fn find(&self, call: Call, target: String, args: FindArgs) -> RpcResult<ToolResult> {
        self.run_file_tool("find", call, target, args, tools::find).await
    }

    async fn ls(&self, call: Call, target: String, args: LsArgs) -> RpcResult<ToolResult> {
        self.run_file_tool("ls", call, target, args, tools::ls).await
    }

    async fn bash(&self, call: Call, context: ProcessContext, args: BashArgs) -> RpcResult<Finished<ToolResult>> {
        self.run_call("bash", call, async move |cancel| self.run_bash(context, args, cancel).await).await
    }

    async fn exec(
        &self,
        call: Call,
        program: Program,
        context: ProcessContext,
        timeout: Option<f64>,
        streams: Streams,
    ) -> RpcResult<Finished<ExitReason>> {
        self.run_call("exec", call, async move |cancel| {
            let command_ended = CancellationToken::new();
            let _signal_end_on_drop = command_ended.clone().drop_guard();
            let stdio = process::connect_streams(streams, &self.runner.account, &command_ended)?;
            if let Some(terminal) = &stdio.terminal {
                lock(&self.terminals).insert(call.id, terminal.clone());
            }
            let finished = self.runner.run(program, context, stdio, timeout, &cancel).await;
            lock(&self.terminals).remove(&call.id);
            finished
        })
        .await
    }

    async fn terminal_event(&self, id: u64, event: TerminalEvent) -> RpcResult<()> {
        if let Some(terminal) = self.terminal(id) {
            terminal.handle_event(event);
        }
        Ok(())
    }

    async fn await_stop(&self, id: u64) -> RpcResult<bool> {
        let Some(terminal) = self.terminal(id) else { return Ok(false) };
        Ok(terminal.wait_until_stopped().await)
    }

    async fn cancel(&self, id: u64) -> RpcResult<()> {
        if let Some(token) = lock(&self.running_calls).get(&id) {
            token.cancel();
        }
        Ok(())
    }

    async fn refresh(&self, changes: Vec<Refresh>) -> RpcResult<()> {
        self.refresher.refresh(&changes);
        // A missing mount must be reported, or commands would write the guest's own files into the host's folder.
        self.guest_folders.ensure_mounted().map_err(rpc_error)
    }

    async fn refresh_root(&self, changes: Vec<Refresh>) -> RpcResult<()> {
        self.root_refresher.refresh(&changes, self.runner.is_idle()).map_err(|errno| rpc_error(errno.into()))
    }

    async fn repoint_worktrees(&self, folders: Vec<String>, from: String, to: String) -> RpcResult<()> {
        let repoint = move || folders.iter().try_for_each(|folder| worktrees::repoint(folder.as_ref(), &from, &to));
        tokio::task::spawn_blocking(repoint).await.map_err(io::Error::other).flatten().map_err(rpc_error)
    }

    async fn list_ahead(&self, folder: Bytes, entries: usize) -> RpcResult<()> {
        list_ahead::start(Path::new(SHARES).join(OsStr::from_bytes(&folder.0)), entries);
        Ok(())
    }

    async fn copy_in(&self, files: Vec<CopiedFile>, port: u32) -> RpcResult<()> {
        copy_in::receive(&files, port).await.map_err(rpc_error)
    }

    async fn heartbeat(&self, now: SystemTime, wants_ports: bool) -> RpcResult<Heartbeat> {
        clock::catch_up(now);
        lock(&self.scratch_trimmer).trim_if_due();
        let has_no_call = lock(&self.running_calls).is_empty();
        if has_no_call {
            lock(&self.idle_timer).reclaim_if_due();
        }
        let is_idle = has_no_call && self.runner.is_idle();
        let listening = if wants_ports && !is_idle { ports::listening() } else { BTreeSet::new() };
        Ok(Heartbeat { listening, is_idle })
    }

    async fn forward(&self, port: u16, stream: u32) -> RpcResult<()> {
        ports::forward(port, stream).await.map_err(rpc_error)
    }

    async fn shut_down(&self) -> RpcResult<()> {
        // Processes must exit before the flush, because that is when their mapped pages are written back. File tools
        // must return too, so that none is cut off in the middle of a write.
        let end_calls = async {
            while !(self.runner.is_idle() && lock(&self.running_calls).is_empty()) {
                for token in lock(&self.running_calls).values() {
                    token.cancel();
                }
                process::kill_all_commands();
                tokio::time::sleep(EXIT_POLL_INTERVAL).await;
            }
        };
        tokio::time::timeout(EXIT_TIMEOUT, end_calls).await.ok_or_trace("end all commands before the shutdown");
        self.disks.close().map_err(rpc_error)
    }
}
