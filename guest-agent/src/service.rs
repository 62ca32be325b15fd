//! The agent's JSON-RPC methods.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use jsonrpsee::core::{RpcResult, async_trait};
use tokio_util::sync::CancellationToken;
use vmtool_protocol::bytes::Bytes;
use vmtool_protocol::guest::{
    AgentServer, Call, CopiedFile, Ending, Environment, Finished, Probe, Program, Pulse, Refresh, Streams,
    TerminalEvent,
};
use vmtool_protocol::error::{ErrorKind, failure};
use vmtool_protocol::setup::{SHARES, Setup, WORKSPACE};
use vmtool_protocol::tool::{BashArgs, EditArgs, FindArgs, GrepArgs, LsArgs, ReadArgs, ToolResult, WriteArgs};

use crate::account::Account;
use crate::boot::Disks;
use crate::memory::Idleness;
use crate::own_folders::OwnFolders;
use crate::process::{self, Output, Pipes, Processes, Terminal, lock};
use crate::refresh::Shares;
use crate::tools::{self, BashOutput, Context};
use crate::{clock, copy_in, list_ahead, ports, probe};

/// After this long, a process that is stuck in the kernel no longer holds up the flush of the kept disk.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

pub struct Service {
    setup: Setup,
    processes: Processes,
    shares: Shares,
    running: Mutex<HashMap<u64, CancellationToken>>,
    terminals: Mutex<HashMap<u64, Arc<Terminal>>>,
    idleness: Mutex<Idleness>,
    own_folders: OwnFolders,
    disks: Disks,
}

impl Service {
    pub fn new(setup: Setup, disks: Disks, account: Account) -> io::Result<Self> {
        Ok(Self {
            own_folders: OwnFolders::mount(&setup, disks.for_state())?,
            processes: Processes::new(account)?,
            shares: Shares::open()?,
            running: Mutex::default(),
            terminals: Mutex::default(),
            idleness: Mutex::default(),
            setup,
            disks,
        })
    }

    /// Does the work of a call, which `cancel` can reach meanwhile.
    async fn serve<T>(&self, call: Call, work: impl AsyncFnOnce(CancellationToken) -> io::Result<T>) -> RpcResult<T> {
        clock::follow(call.now);
        let cancel = CancellationToken::new();
        lock(&self.running).insert(call.id, cancel.clone());
        let result = work(cancel).await;
        lock(&self.running).remove(&call.id);
        lock(&self.idleness).begin();
        result.map_err(|error| failure(ErrorKind::Other, error.to_string()))
    }

    async fn file_tool<A: Send + 'static>(
        &self,
        call: Call,
        target: String,
        args: A,
        tool: fn(&Context, &A) -> ToolResult,
    ) -> RpcResult<ToolResult> {
        let (workspace_alias, home) = (self.setup.host_workspace.clone().into(), self.setup.user.home.clone().into());
        self.serve(call, async move |cancel| {
            let context = Context { target: target.into(), workspace: WORKSPACE.into(), workspace_alias, home, cancel };
            Ok(tokio::task::spawn_blocking(move || tool(&context, &args)).await?)
        })
        .await
    }

    async fn run_bash(
        &self,
        env: Environment,
        args: BashArgs,
        cancel: CancellationToken,
    ) -> io::Result<Finished<ToolResult>> {
        let ended = CancellationToken::new();
        let (reader, stdout) = self.processes.pipe()?;
        let (mut output, mut collected) = (Output::new(reader, ended.clone())?, BashOutput::new("/tmp".into()));
        let run = async {
            let _ended = ended.drop_guard();
            let pipes = Pipes { stdin: None, stdout, stderr: None, terminal: None };
            self.processes.run(Program::Shell(args.command), env, pipes, args.timeout, &cancel).await
        };
        let collect = async {
            while let Some(chunk) = output.next().await {
                collected.push(chunk);
            }
        };
        let Finished { result, aftermath } = tokio::join!(run, collect).0?;
        tokio::spawn(output.discard_rest());
        let text = collected.finish(match result {
            Ending::Exited(code) => tools::Ending::Exited(code.into()),
            Ending::TimedOut => tools::Ending::TimedOut(args.timeout.unwrap_or_default()),
            Ending::Aborted => tools::Ending::Aborted,
        });
        let result = ToolResult { exit_code: result.exit_code(), timed_out: result == Ending::TimedOut, ..text };
        Ok(Finished { result, aftermath })
    }

    fn terminal(&self, id: u64) -> Option<Arc<Terminal>> {
        lock(&self.terminals).get(&id).cloned()
    }
}

#[async_trait]
impl AgentServer for Service {
    async fn hello(&self, call: Call) -> RpcResult<String> {
        clock::follow(call.now);
        Ok(self.processes.shell.to_owned())
    }

    async fn probe(&self, probe: Probe) -> RpcResult<String> {
        Ok(probe::run(probe, self.setup.network.gateway).await)
    }

    async fn read(&self, call: Call, target: String, args: ReadArgs) -> RpcResult<ToolResult> {
        self.file_tool(call, target, args, tools::read).await
    }

    async fn write(&self, call: Call, target: String, args: WriteArgs) -> RpcResult<ToolResult> {
        self.file_tool(call, target, args, tools::write).await
    }

    async fn edit(&self, call: Call, target: String, args: EditArgs) -> RpcResult<ToolResult> {
        self.file_tool(call, target, args, tools::edit).await
    }

    async fn grep(&self, call: Call, target: String, args: GrepArgs) -> RpcResult<ToolResult> {
        self.file_tool(call, target, args, tools::grep).await
    }

    async fn find(&self, call: Call, target: String, args: FindArgs) -> RpcResult<ToolResult> {
        self.file_tool(call, target, args, tools::find).await
    }

    async fn ls(&self, call: Call, target: String, args: LsArgs) -> RpcResult<ToolResult> {
        self.file_tool(call, target, args, tools::ls).await
    }

    async fn bash(&self, call: Call, env: Environment, args: BashArgs) -> RpcResult<Finished<ToolResult>> {
        self.serve(call, async move |cancel| self.run_bash(env, args, cancel).await).await
    }

    async fn exec(
        &self,
        call: Call,
        program: Program,
        env: Environment,
        timeout: Option<f64>,
        streams: Streams,
    ) -> RpcResult<Finished<Ending>> {
        self.serve(call, async move |cancel| {
            let ended = CancellationToken::new();
            let _ended = ended.clone().drop_guard();
            let pipes = self.processes.connect(streams, &ended)?;
            lock(&self.terminals).extend(pipes.terminal.clone().map(|terminal| (call.id, terminal)));
            let finished = self.processes.run(program, env, pipes, timeout, &cancel).await;
            lock(&self.terminals).remove(&call.id);
            finished
        })
        .await
    }

    async fn tell_terminal(&self, id: u64, event: TerminalEvent) -> RpcResult<()> {
        self.terminal(id).inspect(|terminal| terminal.take(event));
        Ok(())
    }

    async fn await_stop(&self, id: u64) -> RpcResult<bool> {
        let Some(terminal) = self.terminal(id) else { return Ok(false) };
        Ok(terminal.next_stop().await)
    }

    async fn cancel(&self, id: u64) -> RpcResult<()> {
        lock(&self.running).get(&id).inspect(|cancel| cancel.cancel());
        Ok(())
    }

    async fn refresh(&self, changes: Vec<Refresh>) -> RpcResult<()> {
        self.shares.refresh(&changes);
        // Going on would put the guest's files into the host's folder.
        if let Err(error) = self.own_folders.cover() {
            return Err(failure(ErrorKind::Other, error.to_string()));
        }
        Ok(())
    }

    async fn list_ahead(&self, folder: Bytes, entries: usize) -> RpcResult<()> {
        list_ahead::start(Path::new(SHARES).join(OsStr::from_bytes(&folder.0)), entries);
        Ok(())
    }

    async fn copy_in(&self, files: Vec<CopiedFile>, port: u32) -> RpcResult<()> {
        copy_in::receive(&files, port).await.map_err(|error| failure(ErrorKind::Other, error.to_string()))
    }

    async fn pulse(&self, now: SystemTime, wants_ports: bool) -> RpcResult<Pulse> {
        clock::catch_up(now);
        let has_no_call = lock(&self.running).is_empty();
        if has_no_call {
            lock(&self.idleness).trim_if_due();
        }
        let is_idle = has_no_call && self.processes.none_runs();
        Ok(Pulse { listening: if wants_ports && !is_idle { ports::listening() } else { BTreeSet::new() }, is_idle })
    }

    async fn forward(&self, port: u16, stream: u32) -> RpcResult<()> {
        ports::forward(port, stream).await.map_err(|error| failure(ErrorKind::Other, error.to_string()))
    }

    async fn shut_down(&self) -> RpcResult<()> {
        // A process writes its mapped pages back as it exits, and a file tool must not be cut off in the middle of a write.
        let end_calls = async {
            while !(self.processes.none_runs() && lock(&self.running).is_empty()) {
                lock(&self.running).values().for_each(CancellationToken::cancel);
                process::kill_all();
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::time::timeout(EXIT_DEADLINE, end_calls).await.ok();
        self.disks.close().map_err(|error| failure(ErrorKind::Other, error.to_string()))
    }
}
