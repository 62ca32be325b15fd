//! `vmtool pi` and `vmtool install-extension`.

use std::error::Error;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{fs, io};

use vmtool_base::stored;
use vmtool_base::user::User;
use vmtool_settings::{BaseSettings, ForkName, Options, Placement, Purpose, Route, Settings};

use super::{Exit, print_notice};

/// The extension's files, by their paths within it.
const EXTENSION: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/extension.rs"));
/// Pi's commands that manage Pi itself and start no session. Pi recognises one only as its first argument.
const PI_COMMANDS: [&str; 8] = ["install", "remove", "uninstall", "update", "list", "config", "auth", "mcp"];

const MISPLACED_FORK: &str = "--fork follows an argument for Pi, so Pi would get it, and work in the workspace itself; \
    put it first, as in 'vmtool pi --fork NAME ...', or for Pi's own --fork, write 'vmtool pi -- ...'";

#[derive(clap::Args)]
#[command(
    after_help = "vmtool's options come first. To pass Pi an option that vmtool also has, put -- before it, as in: vmtool pi -- --help"
)]
pub struct PiArguments {
    /// The arguments to pass on to Pi
    #[arg(value_name = "ARGS", trailing_var_arg = true, allow_hyphen_values = true)]
    for_pi: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

/// Replaces this process with Pi, which loads the extension and gets our options through the environment.
///
/// One of [`PI_COMMANDS`] is passed on as it is, since it needs no VM.
pub fn start(PiArguments { for_pi, mut options }: PiArguments, user: User) -> Exit {
    if has_misplaced_fork(&for_pi, std::env::args_os()) {
        return Err(MISPLACED_FORK.into());
    }
    if let Some(command) = management_command(&for_pi) {
        let settings = Settings::resolve_base(&options, user.clone())?;
        if has_command(&settings, command)? {
            return Err(format!("cannot start Pi: {}", pi_command(&settings)?.args(for_pi).exec()).into());
        }
    }
    let placement = Placement::resolve(&options, user, Purpose::Session)?;
    if let Placement::Remote(remote) = &placement
        && matches!(remote.route(), Route::Command(_))
    {
        // The extension passes the local folder as the workspace, so the remote one has to be named.
        options = options.with_remote_workspace(Some(remote.request().requested_workspace().to_owned()));
    }
    let settings = placement.base();
    let mut pi = pi_command(settings)?;
    pi.arg("-e").arg(unpack(settings.user())?).args(for_pi);
    if vmtool_trace::level().is_some() {
        pi.env(vmtool_trace::FILE_VARIABLE, trace_file(settings.user())?);
    }
    let flags = options.with_workspace(None).to_arguments()?;
    pi.env("VMTOOL_BIN", std::env::current_exe()?).env("VMTOOL_SERVE_ARGS", serde_json::to_string(&flags)?);
    if !flags.is_empty() {
        // With this variable, Pi tells the terminal how to relaunch it after a restart, and that would be without our
        // options.
        pi.env_remove("OSC7577_TOKEN");
    }
    // The extension uses Pi's current folder as the workspace.
    if let Some(workspace) = placement.local_workspace()
        && std::env::current_dir()? != workspace
    {
        pi.current_dir(workspace).env("PWD", workspace);
    }
    Err(format!("cannot start Pi: {}", pi.exec()).into())
}

/// Whether Pi's arguments hold a `--fork NAME` that may be meant for us. Pi has that option too, for copying a session.
/// It is Pi's if the `command_line` has `--` before it.
fn has_misplaced_fork(for_pi: &[OsString], command_line: impl Iterator<Item = OsString>) -> bool {
    let is_fork_flag = |word: &OsString| word == "--fork" || word.as_bytes().starts_with(b"--fork=");
    let is_path = |word: &OsString| word.to_str().is_none_or(|text| text.parse::<ForkName>().is_err());
    let Some(position) = for_pi.iter().position(is_fork_flag) else { return false };
    if for_pi[position] == "--fork" && for_pi.get(position + 1).is_none_or(is_path) {
        return false;
    }
    let mut before: Vec<_> = command_line.collect();
    before.truncate(before.len().saturating_sub(for_pi.len() - position));
    !before.iter().any(|word| word == "--")
}

/// Returns the one of [`PI_COMMANDS`] that `arguments` begin with, after the only option that Pi allows before it.
fn management_command(arguments: &[OsString]) -> Option<&'static str> {
    match arguments {
        [option, _, rest @ ..] if option == "--agent-dir" => management_command(rest),
        [first, ..] => PI_COMMANDS.into_iter().find(|command| first == command),
        [] => None,
    }
}

/// Whether the installed Pi lists `command` in its help. A version that lacks it would take it for a prompt, and
/// without the extension it would run the model's tools on the host.
fn has_command(settings: &BaseSettings, command: &str) -> Result<bool, Box<dyn Error>> {
    let help = pi_command(settings)?.args(["--no-extensions", "--help"]).stdin(Stdio::null()).output();
    let help = help.map_err(|error| format!("cannot start Pi: {error}"))?;
    Ok(String::from_utf8_lossy(&help.stdout).lines().any(|line| line.split_whitespace().take(2).eq(["pi", command])))
}

/// Registers the extension with Pi.
pub fn install(user: User) -> Exit {
    let settings = Settings::resolve_base(&Options::default(), user)?;
    let status = pi_command(&settings)?.arg("install").arg(unpack(settings.user())?).status()?;
    if status.success() { Ok(0) } else { Err(format!("'pi install' failed ({status})").into()) }
}

/// Returns the absolute path of the file for the session's traces, which cannot go to the terminal that Pi draws on.
fn trace_file(user: &User) -> io::Result<PathBuf> {
    if let Some(named) = std::env::var_os(vmtool_trace::FILE_VARIABLE).filter(|path| !path.is_empty()) {
        return std::path::absolute(named);
    }
    stored::make_private_folder(&user.state())?;
    let file = user.state().join("trace.log");
    print_notice(&format!("the trace is appended to {}", file.display()));
    Ok(file)
}

fn pi_command(settings: &BaseSettings) -> Result<Command, Box<dyn Error>> {
    let missing =
        "pi is not on PATH (outside the workspace); install it with: npm install -g @earendil-works/pi-coding-agent";
    Ok(Command::new(settings.find_program("pi").ok_or(missing)?))
}

/// Writes the extension's files into vmtool's data folder, and returns their folder. The path is always the same, so
/// that Pi recognises the installed extension and the one passed with `-e` as one.
fn unpack(user: &User) -> Result<PathBuf, Box<dyn Error>> {
    let folder = user.data().join("extension");
    let binary = std::env::current_exe()?;
    let files = EXTENSION.iter().map(|(name, text)| (*name, text.as_bytes()));
    for (name, content) in files.chain([("vmtool-path", binary.as_os_str().as_bytes())]) {
        let file = folder.join(name);
        if fs::read(&file).is_ok_and(|present| present == content) {
            continue;
        }
        // It is replaced atomically, because another Pi may be loading it.
        stored::write_atomically(&file, content).map_err(|error| {
            format!(
                "cannot unpack the extension to {}: {error}; make it writable, or set XDG_DATA_HOME",
                folder.display()
            )
        })?;
    }
    Ok(folder)
}
