//! The default versions that the shims of asdf and mise run.

use super::reader::{Allowlist, Reader};
use super::tree;

const ASDF: Allowlist = Allowlist { ecosystem: None, registries: "", others: "*" };
/// A tool's other options are left out, because they can hold variables and commands.
const MISE: Allowlist = Allowlist { ecosystem: None, registries: "", others: "tools/* tools/*/version" };

pub(super) fn read(reader: &mut Reader) {
    let tool_versions = reader.home(".tool-versions");
    reader.carry(&tool_versions, &tool_versions, |reader, text| {
        let pairs = text.lines().filter_map(|line| line.split('#').next()?.trim().split_once(char::is_whitespace));
        let kept = pairs.filter_map(|(tool, versions)| {
            Some(format!("{tool} {}\n", reader.value(&ASDF, &[tool], versions.trim())?))
        });
        Some(kept.collect())
    });
    let host = reader
        .host_path("MISE_GLOBAL_CONFIG_FILE")
        .or_else(|| Some(reader.host_path("MISE_CONFIG_DIR")?.join("config.toml")))
        .unwrap_or_else(|| reader.config_home("mise/config.toml"));
    let guest = reader
        .guest_path("MISE_GLOBAL_CONFIG_FILE")
        .or_else(|| Some(reader.guest_path("MISE_CONFIG_DIR")?.join("config.toml")))
        .unwrap_or_else(|| reader.home(".config/mise/config.toml"));
    reader.carry(&host, &guest, |reader, text| Some(tree::filter(reader, &MISE, &text.parse().ok()?).to_string()));
}
