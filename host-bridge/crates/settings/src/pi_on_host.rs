//! Finds what Pi's settings would still run on the host, outside the VM, and warns about it.
//!
//! A warning names files, extensions and servers. It never quotes a credential or a server's settings.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;
use vmtool_base::text;
use vmtool_base::user::{User, canonical_so_far, expand_home};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The most names that one warning lists.
const MAX_NAMES: usize = 10;

/// What a [`Warning`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WarningKind {
    /// Pi loads other extensions, which run on the host.
    Extensions,
    /// Pi uses MCP servers, which run outside the VM.
    McpServers,
    /// A filter could make Pi skip vmtool's extension, and run its own tools on the host.
    #[serde(rename = "unloads")]
    UnloadsVmtool,
}

/// A warning about something that runs outside the VM. Programs read it in `status --json`, so fields may only be
/// added.
#[derive(Debug, Serialize)]
pub struct Warning {
    pub kind: WarningKind,
    pub message: String,
}

impl Warning {
    /// Returns a warning that lists `names`, which were found in `origin`, or `None` if there are no names.
    fn listing(kind: WarningKind, names: &[String], origin: &Path) -> Option<Self> {
        if names.is_empty() {
            return None;
        }
        let problem = match kind {
            WarningKind::Extensions => "other extensions of Pi run on the host, and so do their tools",
            WarningKind::McpServers => "MCP servers run outside the VM",
            WarningKind::UnloadsVmtool => {
                "a filter can unload vmtool's extension, and then every tool runs on the host; remove it, or start with 'vmtool pi'"
            }
        };
        let shown: Vec<_> = names.iter().take(MAX_NAMES).map(|name| text::excerpt(name)).collect();
        let more = if names.len() > MAX_NAMES { " and more" } else { "" };
        let origin = text::one_line(&origin.to_string_lossy());
        Some(Self { kind, message: format!("{problem}: {}{more} (from {origin})", shown.join(", ")) })
    }
}

/// Whose settings a folder of Pi's holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    User,
    Project,
}

/// Returns the warnings about the user's Pi settings, and about those in the workspace's `.pi` folder.
pub fn warnings(user: &User, workspace: Option<&Path>) -> Vec<Warning> {
    let user_folder = user.pi_folder();
    let project_folder = workspace.map(|workspace| workspace.join(".pi"));
    let mut warnings = Vec::new();
    for folder in [&user_folder].into_iter().chain(&project_folder) {
        let scope = if Some(folder) == project_folder.as_ref() { Scope::Project } else { Scope::User };
        warnings.extend(extension_warnings(folder, scope, user));
        warnings.extend(mcp_warning(folder));
    }
    warnings
}

/// Returns the messages of the warnings for a client that runs in Pi. Those about other extensions are left out,
/// because the client can see which of them really have tools.
pub fn warnings_for_client(user: &User, workspace: Option<&Path>) -> Vec<String> {
    let relevant = warnings(user, workspace).into_iter().filter(|warning| warning.kind != WarningKind::Extensions);
    relevant.map(|warning| warning.message).collect()
}

/// Warns about other extensions that the settings in `folder` load, and about filters that could unload vmtool's.
fn extension_warnings(folder: &Path, scope: Scope, user: &User) -> Vec<Warning> {
    let settings_file = folder.join("settings.json");
    let settings = read_json(&settings_file);
    let listed =
        ["packages", "extensions"].into_iter().flat_map(|key| settings[key].as_array().cloned().unwrap_or_default());
    let files = folder.join("extensions").read_dir().into_iter().flatten().flatten();
    let installed = files.map(|file| format!("extensions/{}", file.file_name().to_string_lossy()).into());

    let mut other_extensions = Vec::new();
    let mut unloading_filters = Vec::new();
    for entry in listed.chain(installed) {
        let Some(source) = entry.as_str().or(entry["source"].as_str()) else { continue };
        let is_excluded = source.starts_with(['-', '!']);
        let name = source.trim_start_matches(['-', '!', '+']);
        let excludes_everything = is_excluded && scope == Scope::Project && name.trim_matches(['*', '/']).is_empty();
        if is_vmtool_extension(name, folder, user) || excludes_everything {
            // A project's entry replaces the user's, and any filter in it can leave out the one file of our extension.
            if is_excluded || entry.get("extensions").is_some() || entry["autoload"] == false {
                unloading_filters.push(without_credentials(source));
            }
        } else if !is_excluded && !name.starts_with("builtin:") && entry["extensions"] != Value::Array(Vec::new()) {
            other_extensions.push(without_credentials(name));
        }
    }
    let about_others = Warning::listing(WarningKind::Extensions, &other_extensions, folder);
    let about_filters = Warning::listing(WarningKind::UnloadsVmtool, &unloading_filters, &settings_file);
    about_others.into_iter().chain(about_filters).collect()
}

/// Warns about the MCP servers that are enabled in `folder`.
fn mcp_warning(folder: &Path) -> Option<Warning> {
    let file = folder.join("mcp.json");
    let settings = read_json(&file);
    let enabled = settings["mcpServers"].as_object()?.iter().filter(|(_, server)| server["enabled"] != false);
    let names: Vec<_> = enabled.map(|(name, _)| name.clone()).collect();
    Warning::listing(WarningKind::McpServers, &names, &file)
}

/// Whether `source`, which is a package's name or a path from `folder`, names vmtool's own extension.
fn is_vmtool_extension(source: &str, folder: &Path, user: &User) -> bool {
    let real = canonical_so_far(&folder.join(expand_home(source, &user.home)));
    let has_entry_point = real.ancestors().take(3).any(|package| package.join("src/vmtool.ts").is_file());
    has_entry_point || source.rsplit(['/', ':']).take(2).any(|part| matches!(part, "vmtool" | "vmtool.ts"))
}

/// Removes `USER:PASSWORD@` from `source`, if it is a URL.
fn without_credentials(source: &str) -> String {
    if let Some((scheme, rest)) = source.split_once("://")
        && let Some((user_info, location)) = rest.split_once('@')
        && !user_info.contains('/')
    {
        return format!("{scheme}://{location}");
    }
    source.to_owned()
}

/// Reads a JSON file without blocking on a FIFO. A file that is missing or invalid gives null, since Pi reports such
/// errors itself.
fn read_json(path: &Path) -> Value {
    let read = || {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        if !file.metadata().ok()?.is_file() {
            return None;
        }
        let text = io::read_to_string(file.take(MAX_FILE_BYTES)).ok()?;
        serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()
    };
    read().unwrap_or_default()
}
