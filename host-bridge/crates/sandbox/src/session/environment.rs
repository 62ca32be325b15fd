//! Builds the environment of a command in the guest.

use vmtool_protocol::guest::Environment;
use vmtool_settings::Settings;

use super::unsigned;
use crate::network::Network;
use crate::vm::Vm;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// The folders that programs get installed in. Each is below the first of its variables that is set.
const INSTALL_FOLDERS: [&[(&str, &str)]; 5] = [
    &[("HOME", "/.local/bin")],
    &[("CARGO_HOME", "/bin"), ("HOME", "/.cargo/bin")],
    &[("GOBIN", ""), ("GOPATH", "/bin"), ("HOME", "/go/bin")],
    &[("BUN_INSTALL", "/bin"), ("HOME", "/.bun/bin")],
    &[("HOME", "/.yarn/bin")],
];
/// The folders that root's programs are in. Debian leaves them out of a user's `PATH`, and dpkg fails without them.
const ADMIN_FOLDERS: [&str; 3] = ["/usr/local/sbin", "/usr/sbin", "/sbin"];

/// Filters `given`, or else vmtool's own environment, and adapts it to the guest. `explicit` holds the variables that the
/// user has named for this command, which are not filtered.
pub fn for_command(
    settings: &Settings,
    network: &Network,
    vm: &Vm,
    workdir: &str,
    given: Option<&Environment>,
    explicit: Environment,
) -> Environment {
    let user = settings.user();
    let mut env = match settings.forwarded() {
        // The environment that `--remote` sends has no `PATH`, nor anything else that describes a machine, so it is
        // laid over this machine's.
        Some(forwarded) => {
            let mut merged = user.env.clone();
            merged.extend(given.unwrap_or(&forwarded.inherited_env).clone());
            settings.env().apply(&merged).kept
        }
        None => settings.env().apply(given.unwrap_or(&user.env)).kept,
    };
    if let Some(image_env) = &vm.image_env {
        settings.env().fit_to_image(&mut env, image_env);
    }
    let name = if settings.as_root() { "root" } else { &user.name };
    let fixed = [("HOME", &*user.home.to_string_lossy()), ("USER", name), ("LOGNAME", name), ("PWD", workdir)];
    env.extend(fixed.map(|(name, value)| (name.to_owned(), value.to_owned())));
    env.entry("PATH".to_owned()).or_insert_with(|| DEFAULT_PATH.to_owned());
    append_install_folders(&mut env);
    for (name, value) in &vm.default_env {
        // npm reads its variables in either case.
        if !env.keys().any(|given| given.eq_ignore_ascii_case(name)) {
            env.insert(name.clone(), value.clone());
        }
    }
    // In a new home folder npm looks for its own update, so a mere `npm test` would ask the user about a host.
    env.entry("NPM_CONFIG_UPDATE_NOTIFIER".to_owned()).or_insert_with(|| "false".to_owned());
    // The agent knows which shell the guest has.
    env.remove("SHELL");
    env.extend(explicit);
    network.prepare_environment(&mut env);
    unsigned::override_repository(&network.ssh, vm, &mut env);
    env
}

/// Appends to `PATH` the folders in which the guest may install programs, so that no existing program is shadowed.
fn append_install_folders(env: &mut Environment) {
    let locate = |choices: &[(&str, &str)]| {
        choices.iter().find_map(|(name, rest)| Some(format!("{}{rest}", env.get(*name)?.split(':').next()?)))
    };
    let folders: Vec<_> =
        INSTALL_FOLDERS.into_iter().filter_map(locate).chain(ADMIN_FOLDERS.map(str::to_owned)).collect();
    let path = env.entry("PATH".to_owned()).or_default();
    for folder in folders {
        if !path.split(':').any(|entry| entry == folder) {
            *path += &format!(":{folder}");
        }
    }
}
