//! Gives Docker's containers and build steps the VM's certificates. It is the agent's own program, which the daemon finds
//! as `runc`.
//!
//! It adds a mount and some variables to the description of a container, and then runs the real `runc`. The mount is below
//! `/dev`, so that nothing of it stays in an image.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs, io};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vmtool_protocol::guest::{DockerSetup, Environment};
use vmtool_protocol::setup::TRUST_FOLDER;

use super::find_program;
use crate::modprobe::AGENT_PROGRAM;

const FOLDER: &str = "/run/vmtool/docker-bin";
const SETTINGS_FILE: &str = "/run/vmtool/docker-bin/runc.json";
/// Where a container has the [`TRUST_FOLDER`].
const MOUNT_POINT: &str = "/dev/vmtool-trust";

/// What the agent tells the wrapper.
#[derive(Serialize, Deserialize)]
struct WrapperSettings {
    runc: PathBuf,
    variables: Environment,
}

/// Installs the wrapper if the VM has certificates of its own, and returns the `PATH` for the daemon.
pub(super) fn install(setup: &DockerSetup) -> io::Result<String> {
    let Some(runc) = find_program(&setup.path, "runc").filter(|_| !setup.trust_variables.is_empty()) else {
        return Ok(setup.path.clone());
    };
    let in_container = |(name, path): (&String, &String)| (name.clone(), path.replacen(TRUST_FOLDER, MOUNT_POINT, 1));
    let settings = WrapperSettings { runc, variables: setup.trust_variables.iter().map(in_container).collect() };
    fs::create_dir_all(FOLDER)?;
    fs::write(SETTINGS_FILE, serde_json::to_vec(&settings)?)?;
    // The link is there already if the daemon has run before.
    symlink(AGENT_PROGRAM, Path::new(FOLDER).join("runc")).ok();
    Ok(format!("{FOLDER}:{}", setup.path))
}

/// Edits the files that this process's arguments name, and runs the real `runc` with those arguments.
pub fn main() -> ExitCode {
    let run = || -> io::Result<()> {
        let settings: WrapperSettings = serde_json::from_slice(&fs::read(SETTINGS_FILE)?)?;
        let arguments: Vec<_> = env::args_os().skip(1).collect();
        let value_of =
            |option: &str| arguments.windows(2).find(|pair| pair[0] == option).map(|pair| Path::new(&pair[1]));
        if let Some(bundle) = value_of("--bundle") {
            edit(&bundle.join("config.json"), |container| {
                let mount = json!({"destination": MOUNT_POINT, "type": "bind", "source": TRUST_FOLDER, "options": ["bind", "ro"]});
                if let Some(mounts) = container["mounts"].as_array_mut() {
                    mounts.push(mount);
                }
                add_variables(&mut container["process"], &settings.variables);
            })?;
        } else if let Some(process) = value_of("--process") {
            edit(process, |process| add_variables(process, &settings.variables))?;
        }
        Err(Command::new(&settings.runc).args(&arguments).exec())
    };
    if let Err(error) = run() {
        eprintln!("vmtool cannot run runc: {error}");
    }
    ExitCode::FAILURE
}

fn edit(file: &Path, change: impl FnOnce(&mut Value)) -> io::Result<()> {
    let mut document = Value::Object(serde_json::from_slice(&fs::read(file)?)?);
    change(&mut document);
    fs::write(file, document.to_string())
}

/// Adds those of `variables` that `process` does not set itself.
fn add_variables(process: &mut Value, variables: &Environment) {
    let Some(env) = process.get_mut("env").and_then(Value::as_array_mut) else { return };
    for (name, value) in variables {
        let start = format!("{name}=");
        if !env.iter().filter_map(Value::as_str).any(|variable| variable.starts_with(&start)) {
            env.push(format!("{start}{value}").into());
        }
    }
}
