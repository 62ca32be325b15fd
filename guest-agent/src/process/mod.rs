//! Starts commands as the user, each in its own cgroup, and sees them to their end.

mod cgroups;
mod exit_status;
mod output;
mod reaper;
mod streams;
mod terminal;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::pipe::{PipeFlags, pipe_with};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::guest::{Aftermath, Ending, Environment, Finished, Program};
use vmtool_protocol::setup::WORKSPACE;

pub use cgroups::{all_commands, kill_all};
pub use output::Output;
pub use terminal::Terminal;

use crate::account::Account;
use crate::sys;
use cgroups::{Cgroup, Cgroups};
use reaper::Reaper;

/// The shells' codes for a program that cannot be started.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const CULL_INTERVAL: Duration = Duration::from_millis(500);

pub fn shell() -> &'static str {
    ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", "/usr/bin/sh", "/busybox/sh"]
        .into_iter()
        .find(|shell| Path::new(shell).exists())
        .unwrap_or("/bin/sh")
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Processes {
    account: Account,
    pub shell: &'static str,
    cgroups: Mutex<Cgroups>,
    reaper: Reaper,
}

/// The command's own ends of its pipes.
pub struct Pipes {
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: Option<OwnedFd>,
    /// If `stdin` is its inner end.
    pub terminal: Option<Arc<Terminal>>,
}

impl Processes {
    pub fn new(account: Account) -> io::Result<Self> {
        Ok(Self { account, shell: shell(), cgroups: Mutex::new(Cgroups::new()?), reaper: Reaper::start()? })
    }

    /// Whether every command and background job has ended.
    pub fn none_runs(&self) -> bool {
        lock(&self.cgroups).are_empty()
    }

    /// The reading and the writing end. The user owns it, so that `/dev/stdout` can be opened.
    pub fn pipe(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        rustix::fs::fchown(&reader, Some(self.account.uid), Some(self.account.gid))?;
        Ok((reader, writer))
    }

    /// Runs a command to its end. A timeout or `cancel` kills its whole tree; a normal end leaves its jobs running.
    pub async fn run(
        &self,
        program: Program,
        env: Environment,
        pipes: Pipes,
        timeout: Option<f64>,
        cancel: &CancellationToken,
    ) -> io::Result<Finished<Ending>> {
        lock(&self.cgroups).cull();
        let mut cgroup = lock(&self.cgroups).acquire()?;
        let mut exit = self.start(program, env, pipes, &cgroup)?;
        let limit = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(Duration::MAX);
        let keep_culling = async {
            loop {
                tokio::time::sleep(CULL_INTERVAL).await;
                lock(&self.cgroups).cull();
            }
        };
        let result = tokio::select! {
            biased;
            code = &mut exit => Ending::Exited(code.unwrap_or(u8::MAX)),
            () = cancel.cancelled() => Ending::Aborted,
            () = tokio::time::sleep(limit) => Ending::TimedOut,
            never = keep_culling => never,
        };
        if !matches!(result, Ending::Exited(_)) {
            cgroup.kill();
            exit.await.ok();
        }
        let has_jobs = matches!(result, Ending::Exited(_)) && !cgroup.is_empty();
        let mut cgroups = lock(&self.cgroups);
        let aftermath = Aftermath { memory: cgroup.ran_out_of_memory(), processes: cgroups.take_cull(), has_jobs };
        cgroups.release(cgroup);
        Ok(Finished { result, aftermath })
    }

    fn start(
        &self,
        program: Program,
        mut env: Environment,
        pipes: Pipes,
        cgroup: &Cgroup,
    ) -> io::Result<oneshot::Receiver<u8>> {
        let words = match program {
            Program::Shell(script) => [self.shell, "-c", &script].map(OsString::from).into(),
            Program::Direct(words) => words,
            Program::Interactive => {
                let prompt = if self.shell.ends_with("bash") { r"\u@\h:\w\$ " } else { "vmtool:$PWD$ " };
                env.insert("PS1".to_owned(), prompt.to_owned());
                vec![self.shell.into()]
            }
        };
        let (name, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut errors = io::PipeWriter::from(pipes.stderr.map_or_else(|| pipes.stdout.try_clone(), Ok)?);
        let mut command = Command::new(name);
        command.args(arguments).env_clear().env("SHELL", self.shell).envs(env).current_dir(WORKSPACE);
        command
            .stdin(pipes.stdin.map_or_else(Stdio::null, Stdio::from))
            .stdout(pipes.stdout)
            .stderr(errors.try_clone()?);
        let (entrance, account) = (cgroup.entrance()?, self.account.clone());
        let has_terminal = pipes.terminal.is_some();
        sys::before_exec(&mut command, move || {
            rustix::io::write(&entrance, b"0")?;
            rustix::process::setsid()?;
            account.assume()?;
            if has_terminal { terminal::become_job() } else { Ok(()) }
        });
        match command.spawn() {
            Ok(child) => Ok(self.reaper.exit_of(child.id(), pipes.terminal)),
            Err(error) => {
                // Cut short so that it fits in the pipe, which nobody reads yet.
                writeln!(errors, "vmtool: cannot run {:.1000} in the VM: {error}", name.to_string_lossy())?;
                let (sender, exit) = oneshot::channel();
                sender.send(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }).ok();
                Ok(exit)
            }
        }
    }
}
