//! `vmtool exec`.

use std::ffi::OsString;
use std::io::Write;
use std::sync::Arc;

use tokio::io::{self, AsyncWrite};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use vmtool_base::output::{self, Stream};
use vmtool_base::user::User;
use vmtool_protocol::guest::{ExitReason, Program};
use vmtool_sandbox::session::{CommandOutcome, CommandRequest, CommandStdio, RunAs, Session};
use vmtool_settings::workdir::Caller;
use vmtool_settings::{Options, Placement, Purpose, Settings, env};

use super::link::RemoteSession;
use super::{Exit, OWN_FAILURE, TIMED_OUT, block_on, print_notice};
use crate::remote::Task;
use crate::serve::control_client::{ControlClient, ControlError};
use crate::serve::registry::Registry;

#[derive(clap::Args)]
#[command(after_help = "The exit code is the command's, or 124 for a timeout, or 125 for vmtool's own failure.")]
pub struct ExecArguments {
    /// Use the VM of this live session, instead of starting one. `vmtool status` lists the ids
    #[arg(long, value_name = "ID", conflicts_with_all = Options::fixed_at_start())]
    session: Option<String>,
    /// Start in this folder of the VM, which may be relative to the workspace
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Run as this account of the VM, given by its name or its id
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

pub fn run(ExecArguments { session, cwd, user: account, argv, options }: ExecArguments, user: User) -> Exit {
    let run_as = RunAs { cwd, user: account };
    if let Some(id) = session {
        let socket = Registry::open(&user)?.connect(&id)?;
        let command = CommandRequest { run_as, ..command_for(Program::Direct(argv), &options, &user) };
        return block_on(async {
            let (session, streams) = ControlClient::new(socket)?;
            Ok(report_outcome(in_live_session(&session, streams, command).await?))
        });
    }
    match Placement::resolve(&options, user, Purpose::Session)? {
        Placement::Remote(remote) => {
            let task = if run_as == RunAs::default() { Task::Exec(argv) } else { Task::ExecAs(argv, run_as) };
            let session = RemoteSession::new(remote, &options)?;
            block_on(session.run(task, async |link| Ok(link.relay(io::stdin(), output::stdout()).await?)))
        }
        Placement::Local(settings) => in_new_vm(argv, run_as, *settings),
    }
}

/// Runs a program in a VM of its own. The session's settings already hold `--env` and `--timeout`.
pub fn in_new_vm(argv: Vec<OsString>, run_as: RunAs, settings: Settings) -> Exit {
    let explicit_env = settings.env().flag_variables().clone();
    let command = CommandRequest { explicit_env, run_as, ..CommandRequest::new(Program::Direct(argv)) };
    block_on(async {
        let session = Session::new(settings, Arc::new(print_notice)).await?;
        let never_cancelled = CancellationToken::new();
        let outcome = session.end_after(session.run(Caller::Session, command, own_stdio(), &never_cancelled)).await?;
        Ok(report_outcome(outcome))
    })
}

/// Returns a command that carries this process's environment, `--env` and `--timeout` with it.
pub fn command_for(program: Program, options: &Options, user: &User) -> CommandRequest {
    CommandRequest {
        env: Some(user.env.clone()),
        explicit_env: env::values_of_flags(options.env(), &user.env),
        timeout: options.timeout(),
        ..CommandRequest::new(program)
    }
}

/// Returns this process's standard streams, for a command to use.
pub fn own_stdio() -> CommandStdio<Box<dyn AsyncWrite + Send + Unpin>> {
    CommandStdio {
        stdin: Some(Box::new(io::stdin())),
        stdout: Box::new(output::stdout()),
        stderr: Some(Box::new(output::stderr())),
        terminal: None,
        signals: None,
    }
}

/// Runs a command in a live session, and copies between its streams and ours.
pub async fn in_live_session(
    session: &ControlClient,
    [mut stdin, mut stdout, mut stderr]: [UnixStream; 3],
    command: CommandRequest,
) -> Result<CommandOutcome, ControlError> {
    // Each stream is closed as its copy ends, which the command then sees.
    tokio::spawn(async move { io::copy(&mut io::stdin(), &mut stdin).await });
    let output = async move { io::copy(&mut stdout, &mut output::stdout()).await };
    let errors = async move { io::copy(&mut stderr, &mut output::stderr()).await };
    tokio::join!(session.run(command), output, errors).0
}

/// Prints a command's notes, and why it was killed if it was. Returns our exit code.
pub fn report_outcome(outcome: CommandOutcome) -> u8 {
    for note in outcome.notes {
        // `check` records a failure, which fails the command in the end.
        Stream::Stderr.check(writeln!(std::io::stderr(), "{note}")).ok();
    }
    match outcome.exit_reason {
        ExitReason::Exited(code) => code,
        ExitReason::TimedOut => {
            print_notice("the command timed out, and was killed with everything that it started");
            TIMED_OUT
        }
        ExitReason::Aborted => {
            print_notice("the command was aborted");
            OWN_FAILURE
        }
    }
}
