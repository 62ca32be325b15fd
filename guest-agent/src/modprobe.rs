//! A small `modprobe`, which gets modules from the host. It is the agent's own program, started under that name.
//!
//! The kernel runs it whenever it lacks a driver, so a boot loads no module that it does not need.

use std::ffi::CString;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use rustix::io::Errno;
use vmtool_protocol::host_service::{self, Request};

use crate::{host_services, kernel_modules};

/// The agent's program, as root reaches it from any folder.
pub const AGENT_PROGRAM: &str = "/proc/1/exe";
/// Where commands find it. This folder precedes the system's own `modprobe` on any usual `PATH`.
const LINK: &str = "/usr/local/bin/modprobe";
/// The kernel's setting for its helper, which is missing if it was built without modules.
const KERNEL_HELPER_SETTING: &str = "/proc/sys/kernel/modprobe";

/// Makes this program the commands' `modprobe`. It must run inside the new root.
pub fn link() -> io::Result<()> {
    fs::create_dir_all("/usr/local/bin")?;
    symlink(AGENT_PROGRAM, LINK)
}

/// Makes this program the kernel's `modprobe`, if the kernel has modules.
pub fn register() -> io::Result<()> {
    match fs::write(KERNEL_HELPER_SETTING, AGENT_PROGRAM) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        written => written,
    }
}

/// Loads or removes the modules that this process's arguments name.
pub fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let (options, words): (Vec<_>, Vec<_>) = arguments.iter().partition(|word| word.starts_with('-'));
    let has_option = |short: char, long: &str| {
        options.iter().any(|option| *option == long || (!option.starts_with("--") && option.contains(short)))
    };
    let report = |message: &str| {
        if !has_option('q', "--quiet") {
            eprintln!("modprobe: {message}");
        }
    };
    if words.is_empty() {
        report("name a module; this modprobe takes only -a, -n, -q and -r");
        return ExitCode::FAILURE;
    }
    if !Path::new(KERNEL_HELPER_SETTING).exists() {
        report("this kernel has no modules, and all of its drivers are built in");
        return ExitCode::SUCCESS;
    }
    let removes = has_option('r', "--remove");
    let (names, parameters) = words.split_at(if removes || has_option('a', "--all") { words.len() } else { 1 });
    let parameters = parameters.iter().map(|word| word.as_str()).collect::<Vec<_>>().join(" ");
    let mut code = ExitCode::SUCCESS;
    for name in names {
        let outcome = match (has_option('n', "--dry-run"), removes) {
            (true, _) => fetch(name).map(drop),
            (false, true) => remove(name),
            (false, false) => load(name, &parameters),
        };
        if let Err(error) = outcome {
            report(&format!("{name}: {error}"));
            code = ExitCode::FAILURE;
        }
    }
    code
}

/// Returns the content of each module that has to be loaded for `name`, in order.
fn fetch(name: &str) -> io::Result<Vec<Vec<u8>>> {
    let listed = fs::read_to_string("/proc/modules")?;
    // A module that is still starting is asked for again, since loading it waits until it has started.
    let live = listed.lines().filter(|line| line.contains(" Live "));
    let loaded = live.filter_map(|line| line.split(' ').next()).map(str::to_owned).collect();
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut host = BufReader::new(host_services::request(&Request::Module { name: name.to_owned(), release, loaded })?);
    let listing: Vec<(String, usize)> = host_service::read_line(&mut host)?;
    let read = |(_, size): (String, usize)| {
        let mut content = vec![0; size];
        host.read_exact(&mut content).map(|()| content)
    };
    listing.into_iter().map(read).collect()
}

/// Loads `name` after its dependencies. They are all fetched first, because one may itself ask for a module.
fn load(name: &str, parameters: &str) -> io::Result<()> {
    let modules = fetch(name)?;
    let mut outcome = Ok(());
    for (number, content) in (1..).zip(&modules) {
        let parameters = CString::new(if number == modules.len() { parameters } else { "" })?;
        // An alias may stand for several modules, of which only some suit this processor.
        outcome = match kernel_modules::load_content(content, &parameters) {
            Err(Errno::EXIST) => Ok(()),
            Err(Errno::NODEV) if number > 1 => outcome,
            loaded => loaded,
        };
    }
    Ok(outcome?)
}

fn remove(name: &str) -> io::Result<()> {
    match rustix::system::delete_module(&CString::new(name.replace('-', "_"))?, libc::O_NONBLOCK) {
        Err(Errno::NOENT) => Ok(()),
        removed => Ok(removed?),
    }
}
