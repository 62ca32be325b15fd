//! Finds what Pi's settings would still run on the host, outside the VM. It names files and servers, never a value.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;
use vmtool_base::text;
use vmtool_base::user::{User, canonical_so_far, expand_home};

const MAX_FILE: u64 = 1 << 20;
const MAX_NAMES: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Extensions,
    McpServers,
    /// Pi would leave our extension out, and run its own tools on the host.
    Unloads,
}

/// Programs read this in `status --json`: fields may only be added.
#[derive(Debug, Serialize)]
pub struct Warning {
    pub kind: Kind,
    pub message: String,
}

pub fn warnings(user: &User, workspace: Option<&Path>) -> Vec<Warning> {
    let mut warnings = Vec::new();
    let mut warn = |kind, names: Vec<String>, what: &str, file: &Path| {
        let shown: Vec<_> = names.iter().take(MAX_NAMES).map(|name| text::excerpt(name)).collect();
        let more = if names.len() > MAX_NAMES { " and more" } else { "" };
        let message = format!("{what}: {}{more} (from {})", shown.join(", "), text::one_line(&file.to_string_lossy()));
        warnings.extend((!names.is_empty()).then_some(Warning { kind, message }));
    };
    let project = workspace.map(|workspace| workspace.join(".pi"));
    for folder in [user.pi_folder()].into_iter().chain(project.clone()) {
        let (settings_file, servers_file) = (folder.join("settings.json"), folder.join("mcp.json"));
        let (pi, servers) = (read_json(&settings_file), read_json(&servers_file));
        let listed =
            ["packages", "extensions"].into_iter().flat_map(|key| pi[key].as_array().cloned().unwrap_or_default());
        let found = folder.join("extensions").read_dir().into_iter().flatten().flatten();
        let found = found.map(|entry| format!("extensions/{}", entry.file_name().to_string_lossy()).into());

        let (mut others, mut unloading) = (Vec::new(), Vec::new());
        for entry in listed.chain(found) {
            let Some(source) = entry.as_str().or(entry["source"].as_str()) else { continue };
            let is_excluded = source.starts_with(['-', '!']);
            let name = source.trim_start_matches(['-', '!', '+']);
            // An entry of the project's replaces the user's, and any filter in it can leave our one file out.
            let is_filtered = is_excluded || entry.get("extensions").is_some() || entry["autoload"] == false;
            if is_ours(name, &folder, user)
                || (is_excluded && Some(&folder) == project.as_ref() && name.trim_matches(['*', '/']).is_empty())
            {
                unloading.extend(is_filtered.then(|| without_credentials(source)));
            } else if !is_excluded && !name.starts_with("builtin:") && entry["extensions"] != Value::Array(Vec::new()) {
                others.push(without_credentials(name));
            }
        }
        warn(Kind::Extensions, others, "other extensions of Pi run on the host, and so do their tools", &folder);
        let what = "a filter can unload vmtool's extension, and then every tool runs on the host; remove it, or start with 'vmtool pi'";
        warn(Kind::Unloads, unloading, what, &settings_file);
        let enabled =
            servers["mcpServers"].as_object().into_iter().flatten().filter(|(_, server)| server["enabled"] != false);
        warn(
            Kind::McpServers,
            enabled.map(|(name, _)| name.clone()).collect(),
            "MCP servers run outside the VM",
            &servers_file,
        );
    }
    warnings
}

/// A client in Pi knows better which extensions have tools.
pub fn warnings_for_client(user: &User, workspace: Option<&Path>) -> Vec<String> {
    let others = warnings(user, workspace).into_iter().filter(|warning| warning.kind != Kind::Extensions);
    others.map(|warning| warning.message).collect()
}

fn is_ours(source: &str, base: &Path, user: &User) -> bool {
    let real = canonical_so_far(&base.join(expand_home(source, &user.home)));
    let has_our_entry = real.ancestors().take(3).any(|folder| folder.join("src/vmtool.ts").is_file());
    has_our_entry || source.rsplit(['/', ':']).take(2).any(|part| matches!(part, "vmtool" | "vmtool.ts"))
}

fn without_credentials(source: &str) -> String {
    match source.split_once("://") {
        Some((scheme, rest)) => format!(
            "{scheme}://{}",
            rest.split_once('@').filter(|(user, _)| !user.contains('/')).map_or(rest, |(_, host)| host)
        ),
        None => source.to_owned(),
    }
}

/// Null if it cannot be had; Pi reports that itself.
fn read_json(path: &Path) -> Value {
    let read = || {
        let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        file.metadata().ok().filter(std::fs::Metadata::is_file)?;
        serde_json::from_str(std::io::read_to_string(file.take(MAX_FILE)).ok()?.trim_start_matches('\u{feff}')).ok()
    };
    read().unwrap_or_default()
}
