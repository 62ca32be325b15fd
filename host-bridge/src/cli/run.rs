//! `vmtool run` and `vmtool shell`.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use vmtool_base::user::User;
use vmtool_base::{output, shutdown, terminal};
use vmtool_protocol::guest::{Program, TerminalEvent, WindowSize};
use vmtool_sandbox::session::{CommandOutcome, CommandRequest, CommandStdio, Session, TerminalChannel};
use vmtool_settings::config::ObjectName;
use vmtool_settings::workdir::Caller;
use vmtool_settings::{Options, Placement, Purpose, Settings};
use vmtool_trace::OrTrace;

use super::link::{RemoteSession, Target};
use super::terminal::Terminal;
use super::{Exit, block_on, exec, print_notice};
use crate::remote::Link;
use crate::remote::remote_end::LinkedTerminal;
use crate::remote::task::{Interactive, Task};
use crate::serve::control;
use crate::serve::control_client::ControlClient;
use crate::serve::registry::Registry;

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
    #[arg(long, value_name = "ID", conflicts_with_all = flags_for_new_vm())]
    session: Option<String>,
    /// The pod that has this session, as `vmtool kubernetes list` names it
    #[arg(long, value_name = "NAME", requires_all = ["session", "kubernetes"])]
    pod: Option<ObjectName>,
    #[command(flatten)]
    options: Options,
}

/// The flags that cannot go with `--session`. Those that name a machine can, and say where the session is.
fn flags_for_new_vm() -> impl Iterator<Item = clap::Id> {
    Options::fixed_at_start()
        .into_iter()
        .filter(|id| !["remote", "remote_workspace", "kubernetes"].contains(&id.as_str()))
}

pub fn program(RunArguments { argv, common }: RunArguments, user: User) -> Exit {
    start(Program::Direct(argv), common, user)
}

pub fn shell(common: ShellArguments, user: User) -> Exit {
    start(Program::Interactive, common, user)
}

fn start(program: Program, ShellArguments { session, pod, options }: ShellArguments, user: User) -> Exit {
    let size = terminal::size();
    let merges_errors = size.is_some() && io::stderr().is_terminal();
    let command =
        CommandRequest { is_open_ended: true, merges_errors, ..exec::command_for(program.clone(), &options, &user) };
    let task = Task::Interactive(Interactive {
        program,
        session: session.clone(),
        timeout: options.timeout(),
        size,
        merges_errors,
    });
    let outcome = match session {
        Some(_) if options.names_remote_machine() => {
            let target = Target::resolve(options, pod, user)?;
            return block_on(async { relay(target.open(task).await?.0, size).await });
        }
        Some(id) => {
            block_on(in_live_session(&id, Registry::open(&user)?.connect(&id)?, command, size.map(Terminal::Own)))?
        }
        None => match Placement::resolve(&options, user, Purpose::Terminal)? {
            Placement::Local(settings) => block_on(in_new_vm(*settings, command, size.map(Terminal::Own)))?,
            Placement::Remote(remote) => {
                return block_on(RemoteSession::new(remote, &options)?.run(task, async |link| relay(link, size).await));
            }
        },
    };
    Ok(exec::report_outcome(outcome))
}

/// Connects our standard streams to a program on the remote machine, and our terminal if we have one of this `size`.
async fn relay(link: Link, size: Option<WindowSize>) -> Exit {
    let handle = link.handle();
    let mut run = pin!(link.relay(tokio::io::stdin(), output::stdout()));
    let Some(size) = size else { return Ok(run.await?) };
    // The terminal stays in its usual mode until the VM is up, for notices and Ctrl+C.
    tokio::select! {
        code = &mut run => return Ok(code?),
        () = handle.terminal_ready() => {}
    }
    let send_event = async |event| handle.send_terminal_event(event).await;
    Terminal::Own(size).attend(run, send_event, async || handle.next_stop().await).await
}

/// Runs the program at the remote end of a link.
pub fn at_remote_end(task: Interactive, settings: Settings, linked: LinkedTerminal) -> Exit {
    let Interactive { program, session, timeout, size, merges_errors } = task;
    let terminal = size.map(|size| Terminal::Linked(size, linked));
    let mut command = CommandRequest { is_open_ended: true, merges_errors, timeout, ..CommandRequest::new(program) };
    let outcome = match session {
        Some(id) => {
            // That session knows nothing of what this link has forwarded.
            let mut env = settings.user().env.clone();
            if let Some(forwarded) = settings.forwarded() {
                env.extend(forwarded.inherited_env.clone());
                command.explicit_env = forwarded.named_env.clone();
            }
            command.env = Some(settings.env().apply(&env).kept);
            block_on(in_live_session(&id, Registry::open(settings.user())?.connect(&id)?, command, terminal))?
        }
        None => block_on(in_new_vm(settings, command, terminal))?,
    };
    Ok(exec::report_outcome(outcome))
}

/// Runs the command in a session of its own, which other commands can join meanwhile.
async fn in_new_vm(
    settings: Settings,
    command: CommandRequest,
    terminal: Option<Terminal>,
) -> Result<CommandOutcome, Box<dyn Error>> {
    let session = Arc::new(Session::new(settings, Arc::new(print_notice)).await?);
    let (accepting, registration) = control::listen(session.clone()).await?;
    tokio::spawn(accepting);
    let run = async {
        // The terminal stays in its usual mode until the VM is up, for notices and Ctrl+C.
        session.ready().await?;
        let channel = terminal.as_ref().map(|terminal| Arc::new(TerminalChannel::new(terminal.size())));
        let never_cancelled = CancellationToken::new();
        let run = session.run(
            Caller::Session,
            command,
            CommandStdio { terminal: channel.clone(), ..exec::own_stdio() },
            &never_cancelled,
        );
        match terminal.zip(channel) {
            Some((terminal, channel)) => {
                terminal.attend(run, async |event| channel.send(event), async || channel.next_stop().await).await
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
    terminal: Option<Terminal>,
) -> Result<CommandOutcome, Box<dyn Error>> {
    let (session, streams) = ControlClient::new(socket)?;
    let run = exec::in_live_session(&session, streams, command);
    // A signal ends the command by way of an error, so that the terminal is restored first.
    let _deferral = shutdown::defer_signals()?;
    let run = async { Ok::<_, Box<dyn Error>>(shutdown::unless_requested(run).await??) };
    let Some(terminal) = terminal else { return run.await };
    session.send_terminal_event(TerminalEvent::Resized(terminal.size())).await.map_err(|error| {
        format!("session {id} could not provide a terminal ({error}); restart it with this version of vmtool")
    })?;
    let send_event = async |event| {
        session.send_terminal_event(event).await.ok_or_trace("send a terminal event to the session");
    };
    terminal.attend(run, send_event, async || session.next_stop().await).await
}
