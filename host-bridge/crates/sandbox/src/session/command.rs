//! Commands whose bytes flow on streams of their own. Each stream is read only as fast as its sink takes it.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{AgentClient, Ending, Environment, Program, Streams};

use super::lease::Reach;
use super::{Audience, Session, SessionError, TerminalLink};
use crate::vm::{GRACE, VmError, new_call};

/// The exit code of a command that the policy blocks: a shell's for one that cannot be executed.
pub const BLOCKED: u8 = 126;
const CHUNK: usize = 64 << 10;
/// What can still arrive after a command has ended is a pipe's content and a second of its jobs' output.
const MAX_AFTERMATH: usize = 1 << 30;

#[derive(Debug, Serialize, Deserialize)]
pub struct Command {
    pub program: Program,
    /// The environment to filter, instead of the session's.
    pub env: Option<Environment>,
    /// Variables that the user has named, which are not filtered.
    pub explicit_env: Environment,
    pub timeout: Option<f64>,
    /// The session's time limit is meant for single commands, and not for a shell or an agent.
    #[serde(default)]
    pub is_open_ended: bool,
    /// Its errors go where its output does.
    #[serde(default)]
    pub merges_errors: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub ending: Ending,
    pub notes: Vec<String>,
}

/// Where a command's output goes.
pub trait Sink: Send {
    fn accept(&mut self, bytes: &[u8]) -> impl Future<Output = io::Result<()>> + Send;
}

impl<W: AsyncWrite + Send + Unpin + ?Sized> Sink for Box<W> {
    async fn accept(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes).await?;
        self.flush().await
    }
}

pub struct Stdio<S> {
    pub stdin: Option<Box<dyn AsyncRead + Send + Unpin>>,
    pub stdout: S,
    /// Without one, errors are merged into the output.
    pub stderr: Option<S>,
    /// If given, the command has a terminal for its input and output.
    pub terminal: Option<Arc<TerminalLink>>,
}

impl Session {
    pub async fn run(
        &self,
        command: Command,
        mut stdio: Stdio<impl Sink>,
        cancel: &CancellationToken,
    ) -> Result<Outcome, SessionError> {
        let timeout = self.timeout(command.timeout)?.filter(|_| command.timeout.is_some() || !command.is_open_ended);
        stdio.stderr.take_if(|_| command.merges_errors);
        let mentions = match &command.program {
            Program::Shell(script) => script.clone(),
            Program::Direct(words) => words.join(" ".as_ref()).to_string_lossy().into_owned(),
            Program::Interactive => "shell".to_owned(),
        };
        let envs: Vec<_> = command.env.iter().chain([&command.explicit_env]).collect();
        let arguments = serde_json::json!({"command": mentions, "timeout": timeout});
        let mut entry = self.audit.begin("exec", arguments, self.redactor(&envs));
        if let Err(blocked) = self.settings.policy.check_command(&mentions) {
            return Ok(Outcome { ending: Ending::Exited(BLOCKED), notes: vec![Self::block(&blocked, &mut entry)] });
        }
        let Some(lease) = self.lease(&entry, Reach::Runs, &mentions, cancel).await? else {
            entry.outcome = "aborted";
            return Ok(Outcome { ending: Ending::Aborted, notes: Vec::new() });
        };
        let vm = &lease.vm;
        let offer_if = async |wanted: bool| {
            if wanted { vm.offer_stream().await.map(Some).map_err(VmError::from) } else { Ok(None) }
        };
        let (stdout_port, stdout) = vm.offer_stream().await.map_err(VmError::from)?;
        let (stdin_port, stdin) = offer_if(stdio.stdin.is_some()).await?.unzip();
        let (stderr_port, stderr) = offer_if(stdio.stderr.is_some()).await?.unzip();
        let terminal = stdio.terminal.as_ref().map(|terminal| terminal.size());
        let streams = Streams { stdin: stdin_port, stdout: stdout_port, stderr: stderr_port, terminal };
        let env = self.environment(vm, command.env.as_ref(), command.explicit_env);

        let (call, ended) = (new_call(), CancellationToken::new());
        let run = async {
            let _ended = ended.clone().drop_guard();
            vm.supervise(call, timeout, cancel, vm.agent.exec(call, command.program, env, timeout, streams)).await
        };
        let feed = async {
            if let Some((mut source, mut guest)) = stdio.stdin.zip(stdin) {
                ended.run_until_cancelled(tokio::io::copy(&mut source, &mut guest)).await;
                // Closing it would withdraw the offer, which the guest may not have taken up yet.
                guest.shutdown().await.ok();
                ended.cancelled().await;
            }
        };
        let relay_errors = async {
            match stderr.zip(stdio.stderr) {
                Some((guest, sink)) => relay(guest, sink, &ended).await,
                None => Some(0),
            }
        };
        let attend = async {
            if let Some(terminal) = &stdio.terminal {
                ended.run_until_cancelled(terminal.attend(&vm.agent, call.id)).await;
            }
        };
        let carry = async { Ok(tokio::join!(feed, attend, relay(stdout, stdio.stdout, &ended), relay_errors)) };
        // The call must be on its way before any word about its terminal is.
        let (finished, ((), (), output, errors)) = tokio::try_join!(biased; run, carry)?;
        let Some((output, errors)) = output.zip(errors) else { return Err(vm.give_up().await.into()) };
        (entry.exit_code, entry.result_bytes) = (finished.result.exit_code(), output + errors);
        entry.outcome = match finished.result {
            Ending::Exited(0) => "ok",
            Ending::Exited(_) => "error",
            Ending::TimedOut => "timed-out",
            Ending::Aborted => "aborted",
        };
        let notes = self.conclude(lease, finished.aftermath, Audience::Command, &mut entry).await;
        Ok(Outcome { ending: finished.result, notes })
    }
}

/// Returns how many bytes it carried, if the guest ended the stream as it should, soon after the command.
async fn relay(mut guest: UnixStream, mut sink: impl Sink, ended: &CancellationToken) -> Option<u64> {
    let (mut chunk, mut aftermath, mut total) = (vec![0; CHUNK], 0, 0);
    loop {
        let count = tokio::select! {
            biased;
            count = guest.read(&mut chunk) => count.unwrap_or(0),
            () = async { ended.cancelled().await; tokio::time::sleep(GRACE).await } => return None,
        };
        // If the sink has closed, so does the stream, and the command gets SIGPIPE as it would on the host.
        if count == 0 || sink.accept(&chunk[..count]).await.is_err() {
            return Some(total);
        }
        total += count as u64;
        aftermath += if ended.is_cancelled() { count } else { 0 };
        if aftermath > MAX_AFTERMATH {
            return None;
        }
    }
}
