//! `vmtool exec`.

use std::ffi::OsString;
use std::io::Write;
use std::sync::Arc;

use tokio::io::{self, AsyncWrite};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use vmtool_base::output::{self, Stream};
use vmtool_base::user::User;
use vmtool_protocol::guest::{Ending, Program};
use vmtool_sandbox::session::{Command, Outcome, Session, Stdio};
use vmtool_settings::{Options, Placement, Purpose, Settings, env};

use super::{Exit, OWN_FAILURE, TIMED_OUT, block_on, tell};
use crate::remote::{Link, Task};
use crate::serve::attached::{Attached, ControlError};
use crate::serve::registry::Registry;

#[derive(clap::Args)]
#[command(after_help = "The exit code is the command's, or 124 for a timeout, or 125 for vmtool's own failure.")]
pub struct Arguments {
    /// Use the VM of this live session
    #[arg(long, value_name = "ID", conflicts_with_all = Options::fixed_at_start())]
    session: Option<String>,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

pub fn run(Arguments { session, words, options }: Arguments, user: User) -> Exit {
    if let Some(id) = session {
        let socket = Registry::open(&user)?.connect(&id)?;
        let command = command_for(Program::Direct(words), &options, &user);
        return block_on(async {
            let (session, streams) = Attached::new(socket)?;
            Ok(conclude(in_live_session(&session, streams, command).await?))
        });
    }
    match Placement::resolve(&options, user, Purpose::Session)? {
        Placement::Remote(remote) => block_on(async {
            Ok(Link::open(remote.into(), Task::Exec(words)).await?.relay(io::stdin(), output::stdout()).await?)
        }),
        Placement::Local(settings) => in_new_vm(words, *settings),
    }
}

/// Runs a program in a VM of its own. The session's settings already hold `--env` and `--timeout`.
pub fn in_new_vm(words: Vec<OsString>, settings: Settings) -> Exit {
    let command = Command {
        program: Program::Direct(words),
        env: None,
        explicit_env: settings.env().flag_variables().clone(),
        timeout: None,
        is_open_ended: false,
        merges_errors: false,
    };
    block_on(async {
        let session = Session::new(settings, Arc::new(tell)).await?;
        Ok(conclude(session.end_after(session.run(command, own_stdio(), &CancellationToken::new())).await?))
    })
}

/// Returns a command that carries this process's environment, `--env` and `--timeout` with it.
pub fn command_for(program: Program, options: &Options, user: &User) -> Command {
    Command {
        program,
        env: Some(user.env.clone()),
        explicit_env: env::values_of_flags(options.env(), &user.env),
        timeout: options.timeout(),
        is_open_ended: false,
        merges_errors: false,
    }
}

pub fn own_stdio() -> Stdio<Box<dyn AsyncWrite + Send + Unpin>> {
    Stdio {
        stdin: Some(Box::new(io::stdin())),
        stdout: Box::new(output::stdout()),
        stderr: Some(Box::new(output::stderr())),
        terminal: None,
    }
}

pub async fn in_live_session(
    session: &Attached,
    [mut stdin, mut stdout, mut stderr]: [UnixStream; 3],
    command: Command,
) -> Result<Outcome, ControlError> {
    // Each stream is closed as its copy ends, which the command then sees.
    tokio::spawn(async move { io::copy(&mut io::stdin(), &mut stdin).await });
    let output = async move { io::copy(&mut stdout, &mut output::stdout()).await };
    let errors = async move { io::copy(&mut stderr, &mut output::stderr()).await };
    tokio::join!(session.run(command), output, errors).0
}

/// Tells the user what there is to tell, and returns our exit code.
pub fn conclude(outcome: Outcome) -> u8 {
    for note in outcome.notes {
        Stream::Stderr.check(writeln!(std::io::stderr(), "{note}")).ok();
    }
    match outcome.ending {
        Ending::Exited(code) => code,
        Ending::TimedOut => {
            tell("the command timed out, and was killed with all that it started");
            TIMED_OUT
        }
        Ending::Aborted => {
            tell("the command was aborted");
            OWN_FAILURE
        }
    }
}
