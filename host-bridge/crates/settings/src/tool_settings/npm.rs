//! The `.npmrc` files, which npm, pnpm, Yarn 1 and Bun read.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::Ecosystem;
use super::reader::{Allowlist, Reader};
use crate::env::{Login, without_credentials};

pub(super) const ALLOWLIST: Allowlist = Allowlist {
    ecosystem: Some(Ecosystem::Npm),
    registries: "registry @*:registry",
    others: "
        always-auth audit audit-level before engine-strict fetch-* foreground-scripts format-package-lock fund
        ignore-engines ignore-scripts include init-author-* init-license init-type init-version init.author.*
        install-links install-strategy legacy-peer-deps lockfile-version loglevel maxsockets min-release-age
        network-concurrency network-timeout omit omit-lockfile-registry-resolved package-lock prefer-dedupe
        prefer-offline prefer-online progress replace-registry-host save save-exact save-prefix strict-peer-deps
        strict-ssl update-notifier
        auto-install-peers dedupe-peer-dependents enable-pre-post-scripts hoist hoist-pattern link-workspace-packages
        manage-package-manager-versions minimum-release-age* node-linker package-manager-strict public-hoist-pattern
        resolution-mode shamefully-hoist strict-peer-dependencies virtual-store-dir-max-length
        disturl *mirror node-mirror:* *_binary_host *_binary_site",
};

pub(super) fn read(reader: &mut Reader) {
    let names = ["npm_config_userconfig", "NPM_CONFIG_USERCONFIG"];
    let host = names.iter().find_map(|name| reader.host_path(name)).unwrap_or_else(|| reader.home(".npmrc"));
    let guest = names.iter().find_map(|name| reader.guest_path(name)).unwrap_or_else(|| reader.home(".npmrc"));
    // The global file goes at the start of the user's, whose keys then override it.
    let named = ["npm_config_globalconfig", "NPM_CONFIG_GLOBALCONFIG"].iter().find_map(|name| reader.host_path(name));
    let global = named.or_else(|| {
        let node = reader.settings.find_program("node")?.canonicalize().ok()?;
        let in_prefix = node.ancestors().nth(2)?.join("etc/npmrc");
        Some(if node.starts_with("/usr/bin") && !in_prefix.exists() { "/etc/npmrc".into() } else { in_prefix })
    });
    for file in global.into_iter().chain([host]) {
        reader.carry(&file, &guest, filter);
    }
    for file in ["pnpm/rc", "pnpm/auth.ini"] {
        reader.carry(&reader.config_home(file), &reader.home(&format!(".config/{file}")), filter);
    }
}

fn filter(reader: &mut Reader, text: &str) -> Option<String> {
    let entries = parse(text);
    let mut kept = Vec::new();
    for (key, value) in &entries {
        match key.rsplit_once(':').filter(|_| key.starts_with("//")) {
            Some((address, field)) => kept.extend(credential(reader, &entries, address, field, value)),
            None => {
                let value = reader.value(&ALLOWLIST, &[key.trim_end_matches("[]")], value);
                kept.extend(value.map(|value| (key.to_string(), value)));
            }
        }
    }
    Some(kept.iter().map(|(key, value)| format!("{key}={}\n", quote(value))).collect())
}

/// Returns the guest's entry for the setting `ADDRESS:FIELD`, if that is a credential with a placeholder.
fn credential(
    reader: &mut Reader,
    entries: &[(&str, String)],
    address: &str,
    field: &str,
    value: &str,
) -> Option<(String, String)> {
    let url =
        without_credentials(&format!("https:{}", reader.expand(address)?)).filter(|url| reader.is_harmless(url))?;
    let address_for_guest = url.strip_prefix("https:")?;
    let decode = |text: String| String::from_utf8(STANDARD.decode(text).ok()?).ok();
    let login = match field {
        "_authToken" => {
            let placeholder = reader.token(Ecosystem::Npm, Some(&url), value)?;
            return Some((format!("{address_for_guest}:_authToken"), placeholder));
        }
        "_auth" => {
            let pair = decode(reader.expand(value)?)?;
            let (user, password) = pair.split_once(':')?;
            Login { user: user.to_owned(), password: password.to_owned() }
        }
        "_password" => {
            let (_, user) = entries.iter().rfind(|(key, _)| key.strip_prefix(address) == Some(":username"))?;
            Login { user: reader.expand(user)?, password: decode(reader.expand(value)?)? }
        }
        _ => return None,
    };
    let Login { user, password } = reader.login(Some(Ecosystem::Npm), Some(&url), &login)?;
    Some((format!("{address_for_guest}:_auth"), STANDARD.encode(format!("{user}:{password}"))))
}

/// Returns the keys and values that precede the first section, which are those that npm uses.
fn parse(text: &str) -> Vec<(&str, String)> {
    let lines = text.lines().map(str::trim).take_while(|line| !line.starts_with('['));
    let settings = lines.filter(|line| !line.is_empty() && !line.starts_with([';', '#']));
    let pairs = settings.map(|line| line.split_once('=').unwrap_or((line, "true")));
    pairs.map(|(key, value)| (key.trim().trim_matches('"'), unquote(value.trim()))).collect()
}

/// Removes the quotes around a value, or else the comment after it.
pub(super) fn unquote(value: &str) -> String {
    if let Some(inside) = value.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')) {
        return inside.to_owned();
    }
    let quoted = serde_json::Deserializer::from_str(value).into_iter().next().and_then(Result::ok);
    quoted.unwrap_or_else(|| value.split([';', '#']).next().unwrap_or_default().trim().to_owned())
}

fn quote(value: &str) -> String {
    let is_plain = value.bytes().all(|byte| byte.is_ascii_graphic() && !b";#\"'\\".contains(&byte));
    if is_plain { value.to_owned() } else { serde_json::json!(value).to_string() }
}
