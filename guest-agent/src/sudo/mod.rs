//! A small `sudo`, for a guest whose root has none. It is the agent's own program, started under that name.
//!
//! Root in the guest is no privilege towards the host, so it asks for no password and has no policy.

mod arguments;

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use globset::Glob;
use rustix::process::{Gid, Uid, getgid, getuid};
use rustix::thread;
use vmtool_protocol::setup::SUDO_KEPT_VARIABLES;

use crate::account_files::{Entry, groups_of};
use arguments::{Arguments, ShellMode};

/// Where the agent's program is mounted with its setuid bit.
const PROGRAM: &str = "/run/vmtool/sudo";
/// Where programs expect sudo. It is a symlink, so that a package can replace it with the real one.
const LINK: &str = "/usr/bin/sudo";
/// The variables that sudo keeps by default.
const STANDARD_VARIABLES: &str = "PATH TERM COLORTERM LANG LANGUAGE LC_* TZ PS1";

/// Makes this program the guest's sudo, unless it has one. It must run inside the new root.
pub fn link_if_missing() -> io::Result<()> {
    if Path::new(LINK).symlink_metadata().is_ok() {
        return Ok(());
    }
    fs::create_dir_all("/usr/bin")?;
    symlink(PROGRAM, LINK)
}

/// Mounts this program where the link leads, if there is a link. It needs `/proc`.
pub fn mount_program() -> io::Result<()> {
    if fs::read_link(LINK).is_ok_and(|target| target == Path::new(PROGRAM)) {
        fs::set_permissions("/proc/self/exe", Permissions::from_mode(0o4755))?;
        File::create(PROGRAM)?;
        rustix::mount::mount_bind("/proc/self/exe", PROGRAM)?;
    }
    Ok(())
}

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    let outcome = Arguments::parse(std::env::args_os().skip(1)).and_then(|arguments| match arguments {
        Some(arguments) => exec(arguments).map(drop),
        None => Ok(()),
    });
    let Err(message) = outcome else { return ExitCode::SUCCESS };
    eprintln!("sudo: {message}");
    ExitCode::FAILURE
}

fn exec(arguments: Arguments) -> Result<Infallible, String> {
    let user = Entry::find("/etc/passwd", &arguments.user).ok_or(format!("unknown user {}", arguments.user))?;
    let gid = match &arguments.group {
        Some(group) => Entry::find("/etc/group", group).ok_or(format!("unknown group {group}"))?.number(2)?,
        None => user.number(3)?,
    };
    let mut command = command_for(&arguments, &user)?;
    set_environment(&mut command, &arguments, &user);
    switch_to(user.number(2)?, gid, user.text(0))
        .map_err(|error| format!("cannot become {}: {error}", user.text(0)))?;
    let error = command.exec();
    let cause =
        if error.kind() == io::ErrorKind::NotFound { "command not found".to_owned() } else { error.to_string() };
    Err(format!("{}: {cause}", command.get_program().display()))
}

fn command_for(arguments: &Arguments, user: &Entry) -> Result<Command, String> {
    let (shell, is_login) = match arguments.shell {
        Some(ShellMode::Login) => (user.text(6).into(), true),
        Some(ShellMode::Plain) => (std::env::var_os("SHELL").unwrap_or_else(|| user.text(6).into()), false),
        None => {
            let (program, rest) =
                arguments.command.split_first().ok_or("name a command, or use -s or -i for a shell")?;
            let mut command = Command::new(program);
            command.args(rest);
            return Ok(command);
        }
    };
    let mut command = Command::new::<OsString>(shell);
    if is_login {
        command.arg("-l");
        if Path::new(user.text(5)).is_dir() {
            command.current_dir(user.text(5));
        }
    }
    if !arguments.command.is_empty() {
        command.args(["-c", "\"$@\"", "sudo"]).args(&arguments.command);
    }
    Ok(command)
}

fn set_environment(command: &mut Command, arguments: &Arguments, user: &Entry) {
    if !arguments.keeps_environment {
        let patterns = [STANDARD_VARIABLES, SUDO_KEPT_VARIABLES, &arguments.kept_variables].join(" ");
        let any =
            format!("{{{}}}", patterns.split([' ', ',']).filter(|one| !one.is_empty()).collect::<Vec<_>>().join(","));
        let kept = Glob::new(&any).ok().map(|glob| glob.compile_matcher());
        command
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| kept.as_ref().is_some_and(|glob| glob.is_match(name))));
        command.env("SHELL", user.text(6));
    }
    if !arguments.keeps_environment || arguments.sets_home {
        command.env("HOME", user.text(5));
    }
    let caller = Entry::find("/etc/passwd", &format!("#{}", getuid().as_raw()));
    command.env("USER", user.text(0)).env("LOGNAME", user.text(0));
    command.env("SUDO_USER", caller.as_ref().map_or("", |caller| caller.text(0)));
    command.env("SUDO_UID", getuid().as_raw().to_string()).env("SUDO_GID", getgid().as_raw().to_string());
    command.envs(arguments.variables.iter().cloned());
}

/// Takes the ids and the groups of the user `name`. This process has one thread.
fn switch_to(uid: u32, gid: u32, name: &str) -> io::Result<()> {
    let groups = groups_of(name, gid);
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    thread::set_thread_groups(&groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}
