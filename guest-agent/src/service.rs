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
use rustix::process::{Signal, getpgid, kill_process_group};
use tokio_util::sync::CancellationToken;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::error::{ErrorKind, failure, kind_of_io};
use vmtool_protocol::files::{FileFailure, FileRequest, FileResult};
use vmtool_protocol::guest::{
    AgentServer, Call, CopiedFile, DockerSetup, ExitReason, Finished, Heartbeat, Probe, ProcessContext, Program,
    Refresh, StalePath, Streams, TerminalEvent,
};
use vmtool_protocol::setup::{SHARES, Setup};
use vmtool_protocol::tool::{BashArgs, ToolResult};
use vmtool_trace::OrTrace;

use crate::account::Account;
use crate::boot::{Booted, Disks};
use crate::call_result::CallResult;
use crate::calls::Calls;
use crate::guest_folders::GuestFolders;
use crate::mutex::lock;
use crate::process::{self, ChildStdio, CommandRunner, Launch, OutputReader, Terminal};
use crate::refresh::{Refresher, RootRefresher};
use crate::scratch_trim::ScratchTrimmer;
use crate::tool_stream::ToolServer;
use crate::tools::{BashOutcome, BashOutput};
use crate::{clock, containers, copy_in, files, host_services, list_ahead, ports, probe, sys, worktrees};

/// How long a shutdown waits for processes and calls to end. One that is stuck in the kernel must not keep the kept
/// disk from being flushed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a shutdown checks whether they have ended.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The state that the agent's methods share.
pub struct Service {
    setup: Setup,
    runner: Arc<CommandRunner>,
    refresher: Refresher,
    root_refresher: Arc<RootRefresher>,
    calls: Arc<Calls>,
    tool_server: Arc<ToolServer>,
    /// The terminal of each running `exec` call that has one, by the call's id.
    terminals: Mutex<HashMap<u64, Arc<Terminal>>>,
    scratch_trimmer: Mutex<ScratchTrimmer>,
    guest_folders: GuestFolders,
    disks: Disks,
}

impl Service {
    /// Mounts the guest's own folders and prepares to run commands. It must be called inside the runtime.
    pub fn new(Booted { setup, disks, cgroups, root_refresher }: Booted, account: Account) -> io::Result<Self> {
        let guest_folders = GuestFolders::mount(&setup, disks.writable_root())?;
        if setup.has_ssh_agent {
            host_services::relay_ssh_agent()?;
        }
        let runner = Arc::new(CommandRunner::new(account, cgroups)?);
        let root_refresher = Arc::new(root_refresher);
        let calls = Arc::<Calls>::default();
        let prepare = prepare_from_tool_thread(root_refresher.clone(), runner.clone());
        Ok(Self {
            tool_server: ToolServer::new(&setup, calls.clone(), prepare).into(),
            guest_folders,
            runner,
            refresher: Refresher::open(SHARES)?,
            root_refresher,
            calls,
            terminals: Mutex::default(),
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
        tracing::debug!(id = call.id, %method, "call arrived");
        prepare_for_call(call.now, &self.root_refresher, &self.runner);
        let running = self.calls.begin(call.id);
        let result = work(running.cancel.clone()).await;
        drop(running);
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

    /// Runs the `bash` tool, which collects the command's merged output in the guest.
    async fn run_bash(
        &self,
        id: u64,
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
            let account = self.runner.account.clone();
            self.runner
                .run(
                    Launch { id, program: Program::Shell(args.command), context, account },
                    stdio,
                    args.timeout,
                    &cancel,
                )
                .await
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

    /// Fails if a folder that the client has chosen is none. Starting the program would report that as a missing program.
    fn check_workdir(&self, workdir: &str) -> RpcResult<()> {
        if workdir == self.setup.workdir {
            return Ok(());
        }
        let refuse = |error: io::Error| failure(kind_of_io(&error), format!("cannot start in {workdir}: {error}"));
        std::fs::metadata(format!("{workdir}/.")).map(drop).map_err(refuse)
    }

    fn terminal(&self, id: u64) -> Option<Arc<Terminal>> {
        lock(&self.terminals).get(&id).cloned()
    }
}

/// Brings the guest's clock and root up to date. Only root may call this.
fn prepare_for_call(host_time: SystemTime, root_refresher: &RootRefresher, runner: &CommandRunner) {
    clock::sync(host_time);
    root_refresher.catch_up(|| runner.is_idle()).ok_or_trace("finish refreshing the root");
}

/// Returns [`prepare_for_call`] for a thread that has the user's ids. In the rare case that there is anything to do, it has
/// the runtime's thread do that.
fn prepare_from_tool_thread(root_refresher: Arc<RootRefresher>, runner: Arc<CommandRunner>) -> impl Fn(SystemTime) {
    let runtime = tokio::runtime::Handle::current();
    move |host_time| {
        if clock::is_far_from(host_time) || root_refresher.is_behind() {
            let (root_refresher, runner) = (root_refresher.clone(), runner.clone());
            let prepared = runtime.spawn(async move { prepare_for_call(host_time, &root_refresher, &runner) });
            runtime.block_on(prepared).ok_or_trace("prepare for a file tool");
        }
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

    async fn serve_tools(&self, port: u32) -> RpcResult<()> {
        let stream = sys::connect_to_host(port).and_then(|stream| stream.into_std()).map_err(rpc_error)?;
        let server = self.tool_server.clone();
        // The blocking threads have the user's ids.
        tokio::task::spawn_blocking(move || server.serve(&stream).ok_or_trace("serve the file tools"));
        Ok(())
    }

    async fn bash(&self, call: Call, context: ProcessContext, args: BashArgs) -> RpcResult<Finished<ToolResult>> {
        self.run_call("bash", call, async move |cancel| self.run_bash(call.id, context, args, cancel).await).await
    }

    async fn exec(
        &self,
        call: Call,
        program: Program,
        mut context: ProcessContext,
        timeout: Option<f64>,
        streams: Streams,
    ) -> RpcResult<Finished<ExitReason>> {
        let (account, variables) =
            self.runner.account.or_other(context.user.as_deref()).map_err(|why| failure(why.kind, why.message))?;
        for (name, value) in variables {
            context.env.entry(name).or_insert(value);
        }
        self.check_workdir(&context.workdir)?;
        self.run_call("exec", call, async move |cancel| {
            let command_ended = CancellationToken::new();
            let _signal_end_on_drop = command_ended.clone().drop_guard();
            let stdio = process::connect_streams(streams, &account, &command_ended)?;
            if let Some(terminal) = &stdio.terminal {
                lock(&self.terminals).insert(call.id, terminal.clone());
            }
            let finished =
                self.runner.run(Launch { id: call.id, program, context, account }, stdio, timeout, &cancel).await;
            lock(&self.terminals).remove(&call.id);
            finished
        })
        .await
    }

    async fn process_id(&self, id: u64) -> RpcResult<Option<u32>> {
        Ok(self.runner.process_id(id).map(|pid| pid.as_raw_pid().unsigned_abs()))
    }

    async fn signal(&self, id: u64, signal: u8) -> RpcResult<()> {
        let (Some(pid), Some(signal)) = (self.runner.process_id(id), Signal::from_named_raw(signal.into())) else {
            return Ok(());
        };
        getpgid(Some(pid)).and_then(|group| kill_process_group(group, signal)).ok_or_trace("signal a command");
        // A terminal's session leader stops along with its program, and could not report that program's end.
        if let Some(terminal) = self.terminal(id).filter(|_| ![Signal::STOP, Signal::TSTP].contains(&signal)) {
            terminal.handle_event(TerminalEvent::Continued);
        }
        Ok(())
    }

    async fn access_file(&self, call: Call, request: FileRequest) -> RpcResult<Result<FileResult, FileFailure>> {
        let access =
            async move |cancel| files::access(request, &self.runner.account, &self.setup.workdir, cancel).await;
        self.run_call("accessFile", call, access).await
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
        self.calls.cancel(id);
        Ok(())
    }

    async fn refresh(&self, changes: Vec<Refresh>) -> RpcResult<()> {
        self.refresher.refresh(&changes);
        // A missing mount must be reported, or commands would write the guest's own files into the host's folder.
        self.guest_folders.ensure_mounted().map_err(rpc_error)
    }

    async fn invalidate(&self, paths: Vec<StalePath>) -> RpcResult<bool> {
        let is_enough = self.refresher.invalidate_unless_watched(&paths);
        self.guest_folders.ensure_mounted().map_err(rpc_error)?;
        Ok(is_enough)
    }

    async fn refresh_root(&self, paths: Vec<StalePath>) -> RpcResult<()> {
        self.root_refresher.refresh(&paths, self.runner.is_idle()).map_err(|errno| rpc_error(errno.into()))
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
        self.calls.reclaim_memory_if_idle();
        let is_idle = self.calls.is_empty() && self.runner.is_idle();
        let listening = if wants_ports && !is_idle { ports::listening() } else { BTreeSet::new() };
        Ok(Heartbeat { listening, is_idle })
    }

    async fn forward(&self, port: u16, stream: u32) -> RpcResult<()> {
        ports::forward(port, stream).await.map_err(rpc_error)
    }

    async fn enable_docker(&self, setup: DockerSetup) -> RpcResult<Vec<String>> {
        let disk_root = self.disks.writable_root().try_clone_to_owned();
        disk_root
            .and_then(|disk_root| containers::enable_docker(setup, self.runner.clone(), disk_root))
            .map_err(rpc_error)
    }

    async fn shut_down(&self) -> RpcResult<()> {
        // Processes must exit before the flush, because that is when their mapped pages are written back. File tools
        // must return too, so that none is cut off in the middle of a write.
        self.calls.cancel_all();
        let end_calls = async {
            while !(self.runner.is_idle() && self.calls.is_empty()) {
                process::kill_all_commands();
                tokio::time::sleep(EXIT_POLL_INTERVAL).await;
            }
        };
        tokio::time::timeout(EXIT_TIMEOUT, end_calls).await.ok_or_trace("end all commands before the shutdown");
        self.disks.close().map_err(rpc_error)
    }
}
