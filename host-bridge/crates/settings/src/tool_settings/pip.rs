//! pip's `pip.conf` files.

use std::path::{Path, PathBuf};

use super::Ecosystem;
use super::reader::{Allowlist, Reader};

const ALLOWLIST: Allowlist = Allowlist {
    ecosystem: Some(Ecosystem::Python),
    registries: "index-url extra-index-url find-links",
    others: "
        break-system-packages compile default-timeout disable-pip-version-check format index no-binary no-compile
        no-index no-input no-warn-script-location only-binary pre prefer-binary progress-bar require-hashes
        require-virtualenv retries root-user-action timeout trusted-host upgrade-strategy uploaded-prior-to user",
};

pub(super) fn read(reader: &mut Reader) {
    let folders = reader.variable("XDG_CONFIG_DIRS").filter(|folders| !folders.is_empty()).unwrap_or("/etc/xdg");
    let first_system =
        folders.split(':').map(|folder| Path::new(folder).join("pip/pip.conf")).find(|file| file.exists());
    let in_place = |file: PathBuf| (file.clone(), file);
    // Pairs of a host path and a guest path, in pip's order.
    let mut files: Vec<_> = first_system.map(|file| (file, "/etc/xdg/pip/pip.conf".into())).into_iter().collect();
    files.push(in_place("/etc/pip.conf".into()));
    let user_file = reader.home(".config/pip/pip.conf");
    // A file that the variable names replaces the user's.
    let named = reader.host_path("PIP_CONFIG_FILE").filter(|file| file.exists());
    if named.is_none() {
        files.extend([in_place(reader.home(".pip/pip.conf")), (reader.config_home("pip/pip.conf"), user_file.clone())]);
    }
    let prefix = reader.guest_path("VIRTUAL_ENV").or_else(|| reader.guest_path("CONDA_PREFIX"));
    files.extend(prefix.map(|prefix| in_place(prefix.join("pip.conf"))));
    files.extend(named.map(|file| (file, reader.guest_path("PIP_CONFIG_FILE").unwrap_or(user_file))));
    for (host, guest) in files {
        reader.carry(&host, &guest, filter);
    }
}

fn filter(reader: &mut Reader, text: &str) -> Option<String> {
    let mut kept = String::new();
    for Section { name, entries } in parse(text)? {
        let lines = entries.iter().filter_map(|(key, value)| {
            let value = reader.value(&ALLOWLIST, &[key], value.trim())?;
            Some(format!("{key} = {}\n", value.replace('\n', "\n    ")))
        });
        let lines: String = lines.collect();
        if !lines.is_empty() {
            kept += &format!("[{name}]\n{lines}");
        }
    }
    Some(kept)
}

struct Section<'t> {
    name: &'t str,
    /// The keys in their normal spelling, and their values.
    entries: Vec<(String, String)>,
}

/// Parses the INI dialect of Python's `configparser`, in which a line that is indented more than its key continues the
/// value.
fn parse(text: &str) -> Option<Vec<Section<'_>>> {
    let mut sections: Vec<Section> = Vec::new();
    let mut key_indent = 0;
    for line in text.lines() {
        let content = line.trim();
        if content.is_empty() || content.starts_with(['#', ';']) {
            continue;
        }
        let indent = line.len() - line.trim_start().len();
        if indent > key_indent
            && let Some((_, value)) = sections.last_mut().and_then(|section| section.entries.last_mut())
        {
            *value += &format!("\n{content}");
        } else if let Some(heading) = content.strip_prefix('[') {
            sections.push(Section { name: heading.split_once(']')?.0, entries: Vec::new() });
        } else {
            let (key, value) = content.split_once(['=', ':'])?;
            let key = key.trim().trim_start_matches("--").to_lowercase().replace('_', "-");
            sections.last_mut()?.entries.push((key, value.trim().to_owned()));
            key_indent = indent;
        }
    }
    Some(sections)
}
