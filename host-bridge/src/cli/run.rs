//! `vmtool run` and `vmtool shell`.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use vmtool_base::shutdown;
use vmtool_base::terminal::{self, RawMode};
use vmtool_base::user::User;
use vmtool_protocol::guest::{Ending, Program, TerminalEvent};
use vmtool_sandbox::session::{Command, Outcome, Session, Stdio, TerminalLink};
use vmtool_settings::{Options, Placement, Purpose, Settings};

use super::{Exit, block_on, exec, tell};
use crate::serve::attached::Attached;
use crate::serve::control;
use crate::serve::registry::Registry;

const NOT_REMOTE: &str =
    "run and shell cannot use --remote; log in and run them there, or pass --remote '' for this machine";
const EXIT_CODES: &str = "The exit code is the program's, or 124 for a timeout, or 125 for vmtool's own failure.";

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
    #[command(flatten)]
    place: ShellArguments,
}

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct ShellArguments {
    /// Use the VM of this live session
    #[arg(long, value_name = "ID", conflicts_with_all = Options::fixed_at_start())]
    session: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub fn program(Arguments { words, place }: Arguments, user: User) -> Exit {
    start(Program::Direct(words), place, user)
}

pub fn shell(place: ShellArguments, user: User) -> Exit {
    start(Program::Interactive, place, user)
}

fn start(program: Program, ShellArguments { session, options }: ShellArguments, user: User) -> Exit {
    let merges_errors = terminal::size().is_some() && io::stderr().is_terminal();
    let command = Command { is_open_ended: true, merges_errors, ..exec::command_for(program, &options, &user) };
    let outcome = match session {
        Some(id) => block_on(in_live_session(&id, Registry::open(&user)?.connect(&id)?, command))?,
        None => match Placement::resolve(&options, user, Purpose::Terminal)? {
            Placement::Local(settings) => block_on(in_new_vm(*settings, command))?,
            Placement::Remote(_) => return Err(NOT_REMOTE.into()),
        },
    };
    Ok(exec::conclude(outcome))
}

async fn in_new_vm(settings: Settings, command: Command) -> Result<Outcome, Box<dyn Error>> {
    let session = Arc::new(Session::new(settings, Arc::new(tell)).await?);
    let (accepting, registration) = control::listen(session.clone()).await?;
    tokio::spawn(accepting);
    let run = async {
        // Until then the terminal is the user's, for notices and Ctrl+C.
        session.ready().await?;
        let (link, never) = (terminal::size().map(|size| Arc::new(TerminalLink::new(size))), CancellationToken::new());
        let run = session.run(command, Stdio { terminal: link.clone(), ..exec::own_stdio() }, &never);
        match &link {
            Some(link) => in_terminal(run, async |event| link.tell(event), async || link.next_stop().await).await,
            None => Ok(run.await?),
        }
    };
    let outcome = session.end_after(run).await;
    registration.remove().await;
    outcome
}

async fn in_live_session(id: &str, socket: UnixStream, command: Command) -> Result<Outcome, Box<dyn Error>> {
    let (session, streams) = Attached::new(socket)?;
    let run = exec::in_live_session(&session, streams, command);
    // A signal ends the command by way of an error, so that the terminal is restored first.
    let _deferral = shutdown::defer_signals()?;
    let run = async { Ok::<_, Box<dyn Error>>(shutdown::unless_requested(run).await??) };
    let Some(size) = terminal::size() else { return run.await };
    session
        .tell_terminal(TerminalEvent::Resized(size))
        .await
        .map_err(|error| format!("session {id} gave no terminal ({error}); start it again with this vmtool"))?;
    in_terminal(
        run,
        async |event| session.tell_terminal(event).await.unwrap_or_default(),
        async || session.next_stop().await,
    )
    .await
}

/// Gives our terminal to `run`. When its program stops, so do we, which hands the terminal back to the user's shell.
async fn in_terminal<E: Into<Box<dyn Error>>>(
    run: impl Future<Output = Result<Outcome, E>>,
    tell: impl AsyncFn(TerminalEvent),
    next_stop: impl AsyncFn(),
) -> Result<Outcome, Box<dyn Error>> {
    let (mut resizes, mut continues) =
        (signal(SignalKind::window_change())?, signal(SignalKind::from_raw(Signal::CONT.as_raw()))?);
    let mut mode = Some(RawMode::enter()?);
    let attend = async {
        let mut stop = Box::pin(next_stop());
        loop {
            if let Some(size) = terminal::size() {
                tell(TerminalEvent::Resized(size)).await;
            }
            tokio::select! {
                _ = resizes.recv() => {}
                _ = continues.recv() => mode.iter().try_for_each(RawMode::renew)?,
                () = &mut stop => {
                    mode.take().iter_mut().for_each(|mode| mode.needs_reset = false);
                    // With no shell to return to, the kernel ignores it, and the program goes on at once.
                    rustix::process::kill_current_process_group(Signal::TSTP)?;
                    mode = Some(RawMode::enter()?);
                    tell(TerminalEvent::Continued).await;
                    stop.set(next_stop());
                }
            }
        }
    };
    let outcome = tokio::select! {
        outcome = run => outcome.map_err(Into::into),
        failure = attend => failure,
    };
    let is_orderly = matches!(outcome, Ok(Outcome { ending: Ending::Exited(..shutdown::SIGNAL_EXIT_BASE), .. }));
    mode.iter_mut().for_each(|mode| mode.needs_reset = !is_orderly);
    outcome
}
