//! Finds the registries that the user's own tools use: those in their settings, and the defaults that the tools report.
//!
//! The tools run outside the workspace, so that no project's settings or programs take part.

use std::path::PathBuf;
use std::time::Duration;

use vmtool_base::helper;
use vmtool_settings::Settings;
use vmtool_settings::env::without_credentials;
use vmtool_settings::tool_settings::{Ecosystem, ToolSettings};
use vmtool_trace::OrTrace;

use super::servers::{Role, Server};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Prints pip's default index, and the host that serves its files.
const PIP_DEFAULTS: &str =
    "from pip._internal.models.index import PyPI as p; print(p.simple_url, 'https://' + p.file_storage_domain)";

/// Returns the servers from which the user's tools fetch the packages of `ecosystem`.
pub fn servers(settings: &Settings, tools: &ToolSettings, ecosystem: Ecosystem) -> Vec<Server> {
    let configured: Vec<_> = tools.registries.iter().filter(|registry| registry.ecosystem == ecosystem).collect();
    let from_settings = configured.iter().filter_map(|registry| {
        let source = registry.file.as_ref().map_or(format!("${}", registry.key), |file| file.display().to_string());
        let role = if registry.is_git { Role::Git } else { Role::Registry(ecosystem) };
        Server::at(registry.url.as_str(), role, &source, false)
    });
    let ask = |program: &str, arguments: &[&str]| -> Vec<_> {
        let output = output_of(settings, program, arguments).unwrap_or_default();
        let addresses =
            output.split(|c: char| matches!(c, ',' | '|') || c.is_whitespace()).filter_map(without_credentials);
        let source = format!("the settings of {program}");
        addresses.filter_map(|address| Server::at(&address, Role::Registry(ecosystem), &source, false)).collect()
    };
    let only_adds = |key: &str| ["extra", "find"].iter().any(|word| key.to_lowercase().contains(word));
    let defaults = match ecosystem {
        Ecosystem::Npm => ask("npm", &["config", "get", "registry"]),
        Ecosystem::Python if configured.iter().all(|registry| only_adds(&registry.key)) => {
            ask("python3", &["-I", "-c", PIP_DEFAULTS])
        }
        Ecosystem::Go => {
            [ask("go", &["env", "GOPROXY"]), go_checksum_database(settings)].into_iter().flatten().collect()
        }
        Ecosystem::Cargo => cached_cargo_registries(settings),
        Ecosystem::Python | Ecosystem::Maven => Vec::new(),
    };
    from_settings.chain(defaults).collect()
}

fn output_of(settings: &Settings, program: &str, arguments: &[&str]) -> Option<String> {
    let mut command = settings.host_command(&settings.find_program(program)?);
    // These keep the tools from going to the network.
    command.envs([("NPM_CONFIG_UPDATE_NOTIFIER", "false"), ("COREPACK_ENABLE_NETWORK", "0"), ("GOTOOLCHAIN", "local")]);
    let output =
        helper::output_with_timeout(command.args(arguments), TIMEOUT).ok_or_trace("ask a tool for its registry")?;
    String::from_utf8(output).ok()
}

/// Returns the server in `GOSUMDB`, which is `off`, or `NAME[+KEY] [URL]`.
fn go_checksum_database(settings: &Settings) -> Vec<Server> {
    let setting = output_of(settings, "go", &["env", "GOSUMDB"]).unwrap_or_default();
    let address = match setting.split_whitespace().collect::<Vec<_>>()[..] {
        [] | ["off"] => return Vec::new(),
        [name] => format!("https://{}", name.split('+').next().unwrap_or_default()),
        [_, url, ..] => url.to_owned(),
    };
    Server::at(&address, Role::Downloads(Some(Ecosystem::Go)), "the settings of go", false).into_iter().collect()
}

/// Returns the sparse registries that Cargo has used, and the hosts of their files. Cargo has no stable command that
/// prints them, but it caches each in a folder called `HOST-HASH`.
fn cached_cargo_registries(settings: &Settings) -> Vec<Server> {
    let user = settings.user();
    let home = user.env.get("CARGO_HOME").map_or_else(|| user.home.join(".cargo"), PathBuf::from);
    let indexes = home.join("registry/index");
    if !vmtool_settings::host_tools::is_outside_guest_control(&indexes, settings.guest_controlled()) {
        return Vec::new();
    }
    let mut folders: Vec<_> = indexes.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    folders.sort();
    let addresses = folders.iter().filter_map(|folder| {
        let config: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.join("config.json")).ok()?).ok()?;
        let (host, _) = folder.file_name()?.to_str()?.rsplit_once('-')?;
        Some([format!("https://{host}"), config["dl"].as_str()?.to_owned()])
    });
    let role = Role::Downloads(Some(Ecosystem::Cargo));
    addresses.flatten().filter_map(|address| Server::at(&address, role, "Cargo's cache", false)).collect()
}
