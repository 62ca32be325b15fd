//! Starts a command and waits until it exits, times out or is cancelled.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::Pid;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use vmtool_protocol::error::{ErrorKind, kind_of_io};
use vmtool_protocol::guest::{ExitReason, Finished, ProcessContext, Program, ResourceReport};

use super::cgroup::{self, Cgroup, CgroupPool};
use super::reaper::Reaper;
use super::streams::ChildStdio;
use super::terminal;
use crate::account::Account;
use crate::mutex::lock;
use crate::sys;

/// The exit code that shells give for a program that exists but cannot be started.
const EXIT_NOT_EXECUTABLE: u8 = 126;
/// The exit code that shells give for a program that does not exist.
const EXIT_NOT_FOUND: u8 = 127;
/// How often the number of processes is checked while a command runs.
const PROCESS_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Returns the path of the guest's shell, which is bash if there is one.
pub fn find_shell() -> &'static str {
    ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", "/usr/bin/sh", "/busybox/sh"]
        .into_iter()
        .find(|shell| Path::new(shell).exists())
        .unwrap_or("/bin/sh")
}

/// Runs all of the guest's commands.
pub struct CommandRunner {
    pub account: Account,
    pub shell: &'static str,
    cgroups: Mutex<CgroupPool>,
    reaper: Reaper,
    /// The first process of each running command, by the id of its call.
    running: Mutex<HashMap<u64, RunningProcess>>,
}

/// A command to start.
pub struct Launch {
    /// The id of its call.
    pub id: u64,
    pub program: Program,
    pub context: ProcessContext,
    pub account: Account,
}

#[derive(Clone, Copy)]
struct RunningProcess {
    pid: u32,
    has_terminal: bool,
}

struct Started {
    exit: oneshot::Receiver<u8>,
    /// The process's id, or why there is no process.
    pid: Result<u32, ErrorKind>,
}

impl CommandRunner {
    /// Starts reaping. It must be called inside the runtime.
    pub fn new(account: Account, cgroups: CgroupPool) -> io::Result<Self> {
        Ok(Self {
            account,
            shell: find_shell(),
            cgroups: Mutex::new(cgroups),
            reaper: Reaper::start()?,
            running: Mutex::default(),
        })
    }

    /// Whether every command and background job has ended.
    pub fn is_idle(&self) -> bool {
        lock(&self.cgroups).all_are_empty()
    }

    /// Returns the id of the program that the call `id` runs, unless that has ended.
    pub fn process_id(&self, id: u64) -> Option<Pid> {
        let RunningProcess { mut pid, has_terminal } = *lock(&self.running).get(&id)?;
        // In a terminal, the program is the only child of the session's leader.
        if has_terminal {
            pid = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok()?.trim().parse().ok()?;
        }
        Pid::from_raw(pid.try_into().ok()?)
    }

    /// Runs a command to its end.
    ///
    /// A timeout or `cancel` kills its whole process tree. A normal exit leaves its background jobs running.
    pub async fn run(
        &self,
        launch: Launch,
        stdio: ChildStdio,
        timeout_seconds: Option<f64>,
        cancel: &CancellationToken,
    ) -> io::Result<Finished<ExitReason>> {
        lock(&self.cgroups).enforce_process_limit();
        let mut cgroup = lock(&self.cgroups).acquire()?;
        let earlier_oom_kills = lock(&self.cgroups).oom_kills();
        let (id, has_terminal) = (launch.id, stdio.terminal.is_some());
        let Started { mut exit, pid } = self.spawn(launch, stdio, &cgroup)?;
        lock(&self.running).extend(pid.map(|pid| (id, RunningProcess { pid, has_terminal })));
        let timeout =
            timeout_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(Duration::MAX);
        let watch_process_count = async {
            loop {
                tokio::time::sleep(PROCESS_CHECK_INTERVAL).await;
                lock(&self.cgroups).enforce_process_limit();
            }
        };
        let result = tokio::select! {
            biased;
            code = &mut exit => ExitReason::Exited(code.unwrap_or(u8::MAX)),
            () = cancel.cancelled() => ExitReason::Aborted,
            () = tokio::time::sleep(timeout) => ExitReason::TimedOut,
            never = watch_process_count => never,
        };
        lock(&self.running).remove(&id);
        let has_exited = matches!(result, ExitReason::Exited(_));
        if !has_exited {
            cgroup.kill();
            // This only waits until the command is reaped. Its exit code is that of the kill.
            exit.await.ok();
        }
        let has_jobs = has_exited && (!cgroup.is_empty() || (!self.is_idle() && cgroup::has_containers()));
        let mut cgroups = lock(&self.cgroups);
        // A container is in no command's cgroup.
        let has_lost_container =
            cgroups.oom_kills() > earlier_oom_kills && cgroup::has_had_containers() && !cgroups.has_met_inner_limit();
        let resources = ResourceReport {
            out_of_memory: cgroup.ran_out_of_memory() || has_lost_container,
            out_of_processes: cgroups.take_limit_kill(),
            has_jobs,
            start_failure: pid.err(),
        };
        cgroups.release(cgroup);
        Ok(Finished { result, resources })
    }

    /// Starts a daemon as root, in a cgroup that no command's timeout kills. Returns a future that ends when it has exited,
    /// and has then killed whatever else is in that cgroup.
    pub fn spawn_daemon(&self, mut command: Command) -> io::Result<impl Future<Output = ()> + use<>> {
        let mut cgroup = lock(&self.cgroups).acquire_for_daemon()?;
        let cgroup_procs = cgroup.clone_procs_file()?;
        sys::pre_exec(&mut command, move || {
            rustix::io::write(&cgroup_procs, b"0")?;
            rustix::process::setsid()?;
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
            Ok(())
        });
        let exit = self.reaper.register(command.spawn()?.id(), None);
        Ok(async move {
            exit.await.ok();
            cgroup.kill();
        })
    }

    /// Starts a command in `cgroup`.
    ///
    /// A program that cannot be started is reported as a shell would, with a line on its stderr and code 126 or 127.
    fn spawn(
        &self,
        Launch { program, context: ProcessContext { workdir, mut env, .. }, account, .. }: Launch,
        stdio: ChildStdio,
        cgroup: &Cgroup,
    ) -> io::Result<Started> {
        let argv = match program {
            Program::Shell(script) => [self.shell, "-c", &script].map(OsString::from).into(),
            Program::Direct(argv) => argv,
            Program::Interactive => {
                let prompt = if self.shell.ends_with("bash") { r"\u@\h:\w\$ " } else { "vmtool:$PWD$ " };
                env.insert("PS1".to_owned(), prompt.to_owned());
                vec![self.shell.into()]
            }
        };
        let (name, arguments) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut stderr = io::PipeWriter::from(match stdio.stderr {
            Some(stderr) => stderr,
            None => stdio.stdout.try_clone()?,
        });
        let mut command = Command::new(name);
        command.args(arguments).env_clear().env("SHELL", self.shell).envs(env).current_dir(workdir);
        command
            .stdin(stdio.stdin.map_or_else(Stdio::null, Stdio::from))
            .stdout(stdio.stdout)
            .stderr(stderr.try_clone()?);

        let cgroup_procs = cgroup.clone_procs_file()?;
        let has_terminal = stdio.terminal.is_some();
        // This closure runs between fork and exec, so it must not allocate, lock or trace.
        sys::pre_exec(&mut command, move || {
            rustix::io::write(&cgroup_procs, b"0")?;
            rustix::process::setsid()?;
            account.switch_current_thread()?;
            if has_terminal {
                terminal::fork_foreground_job()?;
            }
            Ok(())
        });
        match command.spawn() {
            Ok(child) => Ok(Started { exit: self.reaper.register(child.id(), stdio.terminal), pid: Ok(child.id()) }),
            Err(error) => {
                // The name is truncated so that the line fits in the pipe, which nobody is reading yet.
                writeln!(stderr, "vmtool: cannot run {:.1000} in the VM: {error}", name.to_string_lossy())?;
                let code = if error.kind() == io::ErrorKind::NotFound { EXIT_NOT_FOUND } else { EXIT_NOT_EXECUTABLE };
                let (sender, exit) = oneshot::channel();
                // This cannot fail, because the receiver is right here.
                sender.send(code).ok();
                Ok(Started { exit, pid: Err(kind_of_io(&error)) })
            }
        }
    }
}
