//! `vmtool run` and `vmtool shell`.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::Arc;

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use vmtool_base::shutdown;
use vmtool_base::task::blocking;
use vmtool_base::terminal::{self, RawMode};
use vmtool_base::user::User;
use vmtool_protocol::guest::{ExitReason, Program, TerminalEvent};
use vmtool_sandbox::session::{CommandOutcome, CommandRequest, CommandStdio, Session, TerminalChannel};
use vmtool_settings::workdir::Caller;
use vmtool_settings::{Options, Placement, Purpose, Settings};
use vmtool_trace::OrTrace;

use super::{Exit, block_on, exec, print_notice};
use crate::serve::control;
use crate::serve::control_client::ControlClient;
use crate::serve::registry::Registry;

const NOT_REMOTE: &str =
    "run and shell cannot use --remote; log in and run them there, or pass --remote '' for this machine";
const EXIT_CODES: &str = "The exit code is the program's, or 124 for a timeout, or 125 for vmtool's own failure.";

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct RunArguments {
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
    #[command(flatten)]
    common: ShellArguments,
}

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct ShellArguments {
    /// Use the VM of this live session, instead of starting one. `vmtool status` lists the ids
    #[arg(long, value_name = "ID", conflicts_with_all = Options::fixed_at_start())]
    session: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub fn program(RunArguments { argv, common }: RunArguments, user: User) -> Exit {
    start(Program::Direct(argv), common, user)
}

pub fn shell(common: ShellArguments, user: User) -> Exit {
    start(Program::Interactive, common, user)
}

fn start(program: Program, ShellArguments { session, options }: ShellArguments, user: User) -> Exit {
    let merges_errors = terminal::size().is_some() && io::stderr().is_terminal();
    let command = CommandRequest { is_open_ended: true, merges_errors, ..exec::command_for(program, &options, &user) };
    let outcome = match session {
        Some(id) => block_on(in_live_session(&id, Registry::open(&user)?.connect(&id)?, command))?,
        None => match Placement::resolve(&options, user, Purpose::Terminal)? {
            Placement::Local(settings) => block_on(in_new_vm(*settings, command))?,
            Placement::Remote(_) => return Err(NOT_REMOTE.into()),
        },
    };
    Ok(exec::report_outcome(outcome))
}

/// Runs the command in a session of its own, which other commands can join meanwhile.
async fn in_new_vm(settings: Settings, command: CommandRequest) -> Result<CommandOutcome, Box<dyn Error>> {
    let session = Arc::new(Session::new(settings, Arc::new(print_notice)).await?);
    let (accepting, registration) = control::listen(session.clone()).await?;
    tokio::spawn(accepting);
    let run = async {
        // The terminal stays in its usual mode until the VM is up, for notices and Ctrl+C.
        session.ready().await?;
        let channel = terminal::size().map(|size| Arc::new(TerminalChannel::new(size)));
        let never_cancelled = CancellationToken::new();
        let run = session.run(
            Caller::Session,
            command,
            CommandStdio { terminal: channel.clone(), ..exec::own_stdio() },
            &never_cancelled,
        );
        match &channel {
            Some(channel) => {
                in_terminal(run, async |event| channel.send(event), async || channel.next_stop().await).await
            }
            None => Ok(run.await?),
        }
    };
    let outcome = session.end_after(run).await;
    registration.remove().await;
    outcome
}

async fn in_live_session(
    id: &str,
    socket: UnixStream,
    command: CommandRequest,
) -> Result<CommandOutcome, Box<dyn Error>> {
    let (session, streams) = ControlClient::new(socket)?;
    let run = exec::in_live_session(&session, streams, command);
    // A signal ends the command by way of an error, so that the terminal is restored first.
    let _deferral = shutdown::defer_signals()?;
    let run = async { Ok::<_, Box<dyn Error>>(shutdown::unless_requested(run).await??) };
    let Some(size) = terminal::size() else { return run.await };
    session.send_terminal_event(TerminalEvent::Resized(size)).await.map_err(|error| {
        format!("session {id} could not provide a terminal ({error}); restart it with this version of vmtool")
    })?;
    let send_event = async |event| {
        session.send_terminal_event(event).await.ok_or_trace("send a terminal event to the session");
    };
    in_terminal(run, send_event, async || session.next_stop().await).await
}

/// Puts our terminal into raw mode for the program that `run` waits for, and passes its events on with `send_event`.
///
/// When the program stops, as by Ctrl+Z, this process stops too, which hands the terminal back to the user's shell.
async fn in_terminal<E: Into<Box<dyn Error>>>(
    run: impl Future<Output = Result<CommandOutcome, E>>,
    send_event: impl AsyncFn(TerminalEvent),
    next_stop: impl AsyncFn(),
) -> Result<CommandOutcome, Box<dyn Error>> {
    let mut resizes = signal(SignalKind::window_change())?;
    let mut continues = signal(SignalKind::from_raw(Signal::CONT.as_raw()))?;
    // Entering raw mode and leaving it both wait for the terminal's janitor process.
    let mut raw_mode = blocking(RawMode::enter).await?;
    let mut run = Box::pin(run);
    let mut was_suspended = false;
    let outcome = loop {
        let forward_events_until_stop = async {
            if was_suspended {
                send_event(TerminalEvent::Continued).await;
            }
            let mut stop = pin!(next_stop());
            loop {
                if let Some(size) = terminal::size() {
                    send_event(TerminalEvent::Resized(size)).await;
                }
                tokio::select! {
                    _ = resizes.recv() => {}
                    _ = continues.recv() => raw_mode.reapply()?,
                    () = &mut stop => return io::Result::Ok(()),
                }
            }
        };
        tokio::select! {
            outcome = &mut run => break outcome.map_err(Into::into),
            stopped = forward_events_until_stop => if let Err(error) = stopped {
                break Err(error.into());
            }
        }
        raw_mode = suspend(raw_mode).await?;
        was_suspended = true;
    };
    drop(run);
    // A program that was killed has had no chance to restore the screen.
    raw_mode.needs_reset =
        !matches!(outcome, Ok(CommandOutcome { exit_reason: ExitReason::Exited(..shutdown::SIGNAL_EXIT_BASE), .. }));
    blocking(move || drop(raw_mode)).await;
    outcome
}

/// Restores the terminal, stops our process group as Ctrl+Z would, and enters raw mode again when it is continued.
async fn suspend(mut raw_mode: RawMode) -> io::Result<RawMode> {
    raw_mode.needs_reset = false;
    blocking(move || drop(raw_mode)).await;
    // Only the main thread is sure to stop before this call returns. If there is no shell to return to, the kernel ignores
    // the signal, and the program goes on at once.
    rustix::process::kill_current_process_group(Signal::TSTP)?;
    blocking(RawMode::enter).await
}
