//! The command line: the one place that prints errors and picks the exit code.

mod allow;
mod approve;
mod diff;
mod disk;
mod exec;
mod far;
mod gc;
mod image;
mod log;
mod mcp;
mod pi;
mod reference;
mod run;
mod setup;
mod status;
mod tool;
mod transfer;
mod undo;
mod workspace;

use std::error::Error;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use vmtool_base::output::{self, Stream};
use vmtool_base::user::User;
use vmtool_base::{helper, shutdown, terminal, text};
use vmtool_settings::{Options, Placement, Purpose};
use vmtool_trace::OrTrace;

use crate::serve::registry;

const TIMED_OUT: u8 = 124;
const OWN_FAILURE: u8 = 125;

/// A command's exit code.
type Exit = Result<u8, Box<dyn Error>>;

/// Runs a coding agent's tools in a micro-VM that sees only your project and your compilers
#[derive(Parser)]
#[command(
    name = "vmtool",
    version,
    after_help = "To begin, run 'vmtool pi' in a project's folder, or 'vmtool status' to see what the VM would get.\n\n\
        Most options also have a key in ~/.config/vmtool/config.toml. vmtool's own failures exit with 125.\n\
        Set VMTOOL_LOG=debug for a trace on standard error, or in the file that VMTOOL_LOG_FILE names."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Find or fetch the guest's kernel (other commands do it when needed)
    Setup(setup::Arguments),
    /// Say whether this host can run a VM, what it would see, and which sessions are live
    Status(status::Arguments),
    /// Run one command in a throw-away VM, or in a live session's
    Exec(exec::Arguments),
    /// Run a program in a VM with your terminal, such as a whole agent
    Run(run::Arguments),
    /// Open a shell in a new VM, or in a live session's
    Shell(run::ShellArguments),
    /// Call one of the seven tools in a throw-away VM, or in a live session's
    Tool(tool::Arguments),
    /// Serve one session as JSON-RPC on standard input and output
    Serve(Options),
    /// Serve the seven tools to an MCP client on standard input and output
    Mcp(Options),
    /// Start Pi with its tools in a VM
    Pi(pi::Arguments),
    /// Register the extension with Pi, so that plain `pi` uses a VM too
    InstallExtension,
    /// Copy what has changed in the workspace to the machine of --remote
    Upload(transfer::UploadArguments),
    /// Copy what has changed there back, but never over an edit of yours
    Download(transfer::Arguments),
    /// Show the latest calls, with what each changed and was denied
    Log(log::Arguments),
    /// Show what a call changed, line by line
    Diff(diff::Arguments),
    /// Put the files back as they were before a call
    Undo(undo::Arguments),
    /// Drop what undo journals hold beyond their limits, and what interrupted pulls have left
    Gc(gc::Arguments),
    /// Pull, list and remove the images for --image
    #[command(subcommand)]
    Image(image::Command),
    /// List and reset the disks of --keep
    #[command(subcommand)]
    Disk(disk::Command),
    /// Let a live session's VM connect to a host
    Allow(allow::Arguments),
    /// Let this project's .vmtool.toml loosen the rules
    Approve(approve::Arguments),
    /// Print the completions for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a folder, such as ~/.local/share/man/man1
    Man {
        /// The folder
        #[arg(value_name = "DIR")]
        folder: std::path::PathBuf,
    },
}

/// Runs vmtool with this process's arguments.
pub fn main() -> ExitCode {
    if let Some(code) = run_as_helper() {
        return code;
    }
    let matches = Cli::command().try_get_matches();
    let code = match matches.and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches))) {
        Ok((cli, matches)) => run_to_exit(cli.command, matches.subcommand_name().unwrap_or_default()),
        Err(usage) if usage.use_stderr() => {
            // If standard error cannot be written, there is nowhere to report that.
            usage.print().ok();
            // Not the usual 2, which a caller could not tell from the command's own exit code.
            OWN_FAILURE
        }
        Err(help) => conclude(Stream::Stdout.check(help.print()).map(|()| 0).map_err(Into::into)),
    };
    code.into()
}

/// If the first argument names one of this binary's helper roles, runs that, and returns its exit code.
fn run_as_helper() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let role = arguments.next()?.into_string().ok()?;
    let run: Box<dyn FnOnce() -> ExitCode> = match (role.as_str(), arguments.next()) {
        (helper::VMM_ROLE, None) => Box::new(vmtool_vmm::process::main),
        (helper::EGRESS_ROLE, None) => Box::new(vmtool_egress::process::main),
        (helper::FAR_ROLE, None) => Box::new(|| conclude(far::run()).into()),
        (helper::TERMINAL_JANITOR_ROLE, None) => Box::new(|| {
            let restored = terminal::restore_after_parent().ok_or_trace("restore the terminal");
            restored.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }),
        (helper::JANITOR_ROLE, Some(socket)) => Box::new(move || {
            registry::clean_up_after_session(socket.as_ref());
            ExitCode::SUCCESS
        }),
        _ => return None,
    };
    Some(match vmtool_trace::start_from_environment(role.trim_start_matches('_')) {
        Ok(()) => run(),
        Err(error) => conclude(Err(error.into())).into(),
    })
}

/// Runs the command called `name`, and returns its exit code. If a signal has stopped it, this process dies of that signal.
fn run_to_exit(command: Command, name: &str) -> u8 {
    // These two stand in for a shell, and so report a signal as a shell does.
    let exits_with_code = matches!(command, Command::Run(_) | Command::Shell(_));
    let exit = run(command, name);
    if !exits_with_code {
        shutdown::reraise_signal();
    }
    shutdown::signal_exit_code().unwrap_or_else(|| conclude(exit))
}

/// Each command reads its settings first, and only then starts an async runtime, if it needs one.
fn run(command: Command, name: &str) -> Exit {
    vmtool_trace::start_from_environment(name)?;
    tracing::info!("vmtool {} has started", env!("CARGO_PKG_VERSION"));
    let user = User::current()?;
    match command {
        Command::Setup(arguments) => setup::run(arguments, user),
        Command::Status(arguments) => status::run(arguments, user),
        Command::Exec(arguments) => exec::run(arguments, user),
        Command::Run(arguments) => run::program(arguments, user),
        Command::Shell(arguments) => run::shell(arguments, user),
        Command::Image(command) => image::run(command, user),
        Command::Disk(command) => disk::run(command, &user),
        Command::Tool(arguments) => tool::run(arguments, user),
        Command::Serve(options) => match Placement::resolve(&options, user, Purpose::Session)? {
            Placement::Remote(remote) => block_on(crate::remote::serve(*remote, Arc::new(tell))),
            Placement::Local(settings) => block_on(crate::serve::serve(*settings)).map(|()| 0),
        },
        Command::Mcp(options) => mcp::run(options, user),
        Command::Upload(arguments) => transfer::upload(arguments, user),
        Command::Download(arguments) => transfer::download(arguments, user),
        Command::Pi(arguments) => pi::start(arguments, user),
        Command::InstallExtension => pi::install(user),
        Command::Log(arguments) => log::run(arguments, user),
        Command::Diff(arguments) => diff::run(arguments, user),
        Command::Undo(arguments) => undo::run(arguments, user),
        Command::Gc(arguments) => gc::run(arguments, user),
        Command::Allow(arguments) => allow::run(arguments, user),
        Command::Completions { shell } => reference::completions(shell),
        Command::Man { folder } => reference::man(&folder),
        Command::Approve(arguments) => approve::run(arguments, user),
    }
}

/// Runs `work` on an async runtime of one thread.
fn block_on<T>(work: impl Future<Output = Result<T, Box<dyn Error>>>) -> Result<T, Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A thread may be blocked on standard input for ever.
    runtime.shutdown_background();
    result
}

fn conclude(exit: Exit) -> u8 {
    output::failure().map_or(exit, |failure| Err(failure.into())).unwrap_or_else(|error| {
        tell(&text::describe(&*error));
        OWN_FAILURE
    })
}

/// Says something to the user, beside any command's output.
fn tell(message: &str) {
    let lines = format!("vmtool: {}\n", text::printable(message));
    let lines = if terminal::is_raw(io::stderr()) { lines.replace('\n', "\r\n") } else { lines };
    Stream::Stderr.check(io::stderr().write_all(lines.as_bytes())).ok();
}

/// Prints a result. A reader that has seen enough is no failure.
fn print(text: &str) -> io::Result<()> {
    Stream::Stdout.check(writeln!(io::stdout(), "{text}"))
}

/// Asks on the terminal. `instead` is what to do before passing `--yes`, where there is none.
fn agrees(question: &str, instead: &str) -> io::Result<bool> {
    if !io::stdin().is_terminal() {
        return Err(io::Error::other(format!("there is no terminal to ask on; {instead}, then pass --yes")));
    }
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
