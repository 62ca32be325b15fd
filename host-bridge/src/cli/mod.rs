//! The command line. This is the one place that prints errors and picks the exit code.
//!
//! The doc comments on clap's commands and fields are the text of `--help`. The argument structs have none, because
//! clap could show that as a command's description.

mod allow;
mod approve;
mod diff;
mod disk;
mod exec;
mod fork;
mod gc;
mod held;
mod image;
mod init;
mod kubernetes;
mod link;
mod log;
mod mcp;
mod pi;
mod publish;
mod reference;
mod remote_end;
mod review;
mod run;
mod self_test;
mod serve;
mod setup;
mod status;
mod terminal;
mod tool;
mod transfer;
mod undo;
mod workspace;

use std::error::Error;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use vmtool_base::output::{self, Stream};
use vmtool_base::terminal::{is_raw, restore_after_parent};
use vmtool_base::user::User;
use vmtool_base::{helper, shutdown, text};
use vmtool_settings::Options;
use vmtool_store::temporary_workspace;
use vmtool_trace::OrTrace;

use crate::error::OWN_FAILURE;
use crate::serve::registry;

/// The exit code for a command that reached its time limit, as `timeout` uses it.
const TIMED_OUT: u8 = 124;

/// The result of a subcommand: its exit code, or an error for [`exit_code_for`] to print.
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
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Find or download the VM's kernel (other commands do this when they need it)
    Setup(setup::SetupArguments),
    /// Propose the hosts and secrets that this project needs, and write them to its .vmtool.toml
    Init(init::InitArguments),
    /// Show whether this host can run a VM, what the VM would see, and which sessions are live
    Status(status::StatusArguments),
    /// Check that this host's VM and all its devices work, and measure their speed
    SelfTest(self_test::SelfTestArguments),
    /// Run one command in a throw-away VM, or in the VM of a live session
    Exec(exec::ExecArguments),
    /// Run an interactive program, such as a whole coding agent, in a VM
    Run(run::RunArguments),
    /// Open a shell in a new VM, or in the VM of a live session
    Shell(run::ShellArguments),
    /// Call one tool (read, write, edit, bash, grep, find or ls) in a throw-away VM, or in the VM of a live session
    Tool(tool::ToolArguments),
    /// Serve one session as JSON-RPC on standard input and output
    Serve(serve::ServeArguments),
    /// Serve the tools to an MCP client on standard input and output
    Mcp(Options),
    /// Start the Pi coding agent with its tools in a VM
    Pi(pi::PiArguments),
    /// Register vmtool's extension with Pi, so that plain `pi` uses a VM too
    InstallExtension,
    /// Copy the workspace's changes to the remote machine
    Upload(transfer::UploadArguments),
    /// Copy the remote machine's changes into the workspace, without overwriting your own edits
    Download(transfer::TransferArguments),
    /// List and remove the pods that --kubernetes has created, and print the pod that it would create
    #[command(subcommand)]
    Kubernetes(kubernetes::KubernetesCommand),
    /// Show the latest calls, with what each one changed and what it was denied
    Log(log::LogArguments),
    /// Show what a call changed, line by line
    Diff(diff::DiffArguments),
    /// Put the files back as they were before a call
    Undo(undo::UndoArguments),
    /// List, review, merge and remove the forks that --fork has created
    #[command(subcommand)]
    Fork(fork::ForkCommand),
    /// Review, accept or drop the changes to guarded files that wait for you
    #[command(subcommand)]
    Held(held::HeldCommand),
    /// Free disk space: trim the undo journals to their limits, and remove what interrupted commands have left
    Gc(gc::GcArguments),
    /// Pull, list and remove the container images for --image
    #[command(subcommand)]
    Image(image::ImageCommand),
    /// List and delete the disks that --keep has created
    #[command(subcommand)]
    Disk(disk::DiskCommand),
    /// Let the VM of a live session connect to a host
    Allow(allow::AllowArguments),
    /// Make a server in the VM of a live session reachable on the host's loopback, or list those that are
    Publish(publish::PublishArguments),
    /// Review and approve the settings in this project's .vmtool.toml that loosen the sandbox
    Approve(approve::ApproveArguments),
    /// Print the completion script for a shell
    Completions {
        /// The shell to print it for
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a folder, such as ~/.local/share/man/man1
    Man {
        /// The folder to write them into
        #[arg(value_name = "DIR")]
        folder: std::path::PathBuf,
    },
}

/// Runs vmtool with this process's arguments.
pub fn main() -> ExitCode {
    if let Some(code) = run_as_helper() {
        return code;
    }
    let parsed = Cli::command().try_get_matches().and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    let code = match parsed {
        Ok((cli, matches)) => run_to_exit(cli.command, matches.subcommand_name().unwrap_or_default()),
        Err(usage) if usage.use_stderr() => {
            // If standard error cannot be written, there is nowhere to report that.
            usage.print().ok();
            // This is not clap's usual 2, which a caller could not tell from the exit code of the command in the VM.
            OWN_FAILURE
        }
        Err(help) => exit_code_for(Stream::Stdout.check(help.print()).map(|()| 0).map_err(Into::into)),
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
        (helper::REMOTE_ROLE, None) => Box::new(|| exit_code_for(remote_end::run()).into()),
        (helper::TERMINAL_JANITOR_ROLE, None) => Box::new(|| {
            let restored = restore_after_parent().ok_or_trace("restore the terminal");
            restored.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }),
        (helper::SNAPSHOT_ROLE, Some(request)) => Box::new(move || vmtool_sandbox::vm::snapshot::helper_main(&request)),
        (helper::JANITOR_ROLE, Some(socket)) => Box::new(move || {
            registry::clean_up_after_session(socket.as_ref());
            ExitCode::SUCCESS
        }),
        (helper::WORKSPACE_JANITOR_ROLE, Some(folders)) => Box::new(move || {
            let removed = temporary_workspace::clean_up_after_session(folders.as_encoded_bytes());
            removed.ok_or_trace("remove the temporary workspace").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }),
        (helper::POD_JANITOR_ROLE, Some(orders)) => {
            Box::new(move || exit_code_for(kubernetes::run_janitor(&orders)).into())
        }
        _ => return None,
    };
    Some(match vmtool_trace::start_from_environment(role.trim_start_matches('_')) {
        Ok(()) => run(),
        Err(error) => exit_code_for(Err(error.into())).into(),
    })
}

/// Runs the command called `name`, and returns its exit code. If a signal has stopped it, this process dies of that signal.
fn run_to_exit(command: CliCommand, name: &str) -> u8 {
    // These two stand in for a shell, and so report a signal as a shell does.
    let exits_with_code = matches!(command, CliCommand::Run(_) | CliCommand::Shell(_));
    let exit = run(command, name);
    if !exits_with_code {
        shutdown::reraise_signal();
    }
    shutdown::signal_exit_code().unwrap_or_else(|| exit_code_for(exit))
}

/// Runs a subcommand. Each one reads its settings first, and only then starts an async runtime, if it needs one.
fn run(command: CliCommand, name: &str) -> Exit {
    vmtool_trace::start_from_environment(name)?;
    tracing::info!("vmtool {} has started", env!("CARGO_PKG_VERSION"));
    let user = User::current()?;
    match command {
        CliCommand::Setup(arguments) => setup::run(arguments, user),
        CliCommand::Init(arguments) => init::run(arguments, user),
        CliCommand::Status(arguments) => status::run(arguments, user),
        CliCommand::SelfTest(arguments) => self_test::run(arguments, user),
        CliCommand::Exec(arguments) => exec::run(arguments, user),
        CliCommand::Run(arguments) => run::program(arguments, user),
        CliCommand::Shell(arguments) => run::shell(arguments, user),
        CliCommand::Image(command) => image::run(command, user),
        CliCommand::Disk(command) => disk::run(command, &user),
        CliCommand::Tool(arguments) => tool::run(arguments, user),
        CliCommand::Serve(arguments) => serve::run(arguments, user),
        CliCommand::Mcp(options) => mcp::run(options, user),
        CliCommand::Upload(arguments) => transfer::upload(arguments, user),
        CliCommand::Download(arguments) => transfer::download(arguments, user),
        CliCommand::Kubernetes(command) => kubernetes::run(command, user),
        CliCommand::Pi(arguments) => pi::start(arguments, user),
        CliCommand::InstallExtension => pi::install(user),
        CliCommand::Log(arguments) => log::run(arguments, user),
        CliCommand::Diff(arguments) => diff::run(arguments, user),
        CliCommand::Undo(arguments) => undo::run(arguments, user),
        CliCommand::Fork(command) => fork::run(command, user),
        CliCommand::Held(command) => held::run(command, user),
        CliCommand::Gc(arguments) => gc::run(arguments, user),
        CliCommand::Allow(arguments) => allow::run(arguments, user),
        CliCommand::Publish(arguments) => publish::run(arguments, user),
        CliCommand::Completions { shell } => reference::completions(shell),
        CliCommand::Man { folder } => reference::man(&folder),
        CliCommand::Approve(arguments) => approve::run(arguments, user),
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

/// Returns the exit code for a subcommand's result, and prints its error. A failed write of our output takes precedence.
fn exit_code_for(exit: Exit) -> u8 {
    let exit = match output::failure() {
        Some(failure) => Err(failure.into()),
        None => exit,
    };
    exit.unwrap_or_else(|error| {
        print_notice(&text::describe(&*error));
        OWN_FAILURE
    })
}

/// Prints a message for the user on standard error, prefixed with `vmtool:`.
fn print_notice(message: &str) {
    let lines = format!("vmtool: {}\n", text::printable(message));
    let lines = if is_raw(io::stderr()) { lines.replace('\n', "\r\n") } else { lines };
    // `check` records a failure, which fails the command in the end.
    Stream::Stderr.check(io::stderr().write_all(lines.as_bytes())).ok();
}

/// Prints a line on standard output. It is no error if the reader has closed the pipe.
fn print(text: &str) -> io::Result<()> {
    Stream::Stdout.check(writeln!(io::stdout(), "{text}"))
}

/// Asks a yes-or-no question on the terminal. Without a terminal it fails, and tells the user to do `instead` and then
/// pass `--yes`.
fn confirm(question: &str, instead: &str) -> io::Result<bool> {
    confirm_if(io::stdin().is_terminal(), question, instead)
}

/// Like [`confirm`], for standard streams that may lead to a terminal on another machine.
fn confirm_if(can_ask: bool, question: &str, instead: &str) -> io::Result<bool> {
    if !can_ask {
        return Err(io::Error::other(format!("there is no terminal to ask on; {instead}, then pass --yes")));
    }
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
