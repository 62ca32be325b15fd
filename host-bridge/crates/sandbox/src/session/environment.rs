//! Builds the environment of a command in the guest.

use vmtool_protocol::guest::Environment;
use vmtool_protocol::setup::WORKSPACE;
use vmtool_settings::Settings;

use crate::network::Network;
use crate::vm::Vm;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Filters `given`, or else vmtool's own environment, and adapts it to the guest. `explicit` holds the variables that the
/// user has named for this command, which are not filtered.
pub fn for_command(
    settings: &Settings,
    network: &Network,
    vm: &Vm,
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
    let fixed = [("HOME", &*user.home.to_string_lossy()), ("USER", name), ("LOGNAME", name), ("PWD", WORKSPACE)];
    env.extend(fixed.map(|(name, value)| (name.to_owned(), value.to_owned())));
    env.entry("PATH".to_owned()).or_insert_with(|| DEFAULT_PATH.to_owned());
    // In a new home folder npm looks for its own update, so a mere `npm test` would ask the user about a host.
    env.entry("NPM_CONFIG_UPDATE_NOTIFIER".to_owned()).or_insert_with(|| "false".to_owned());
    // The agent knows which shell the guest has.
    env.remove("SHELL");
    env.extend(explicit);
    network.prepare_environment(&mut env);
    env
}
