//! Bun's global `.bunfig.toml`.

use toml::Table;

use super::reader::{Allowlist, Reader};
use super::{Ecosystem, tree};
use crate::env::Login;

const ALLOWLIST: Allowlist = Allowlist {
    ecosystem: Some(Ecosystem::Npm),
    registries: "install/registry install/registry/url install/scopes/* install/scopes/*/url",
    others: "
        telemetry install/auto install/dev install/exact install/frozenLockfile install/ignoreScripts install/linker
        install/minimumReleaseAge* install/optional install/peer install/saveTextLockfile",
};

pub(super) fn read(reader: &mut Reader) {
    let guest = reader.home(".bunfig.toml");
    let in_config_home = Some(reader.config_home(".bunfig.toml")).filter(|file| file.exists());
    reader.carry(in_config_home.as_ref().unwrap_or(&guest), &guest, filter);
}

fn filter(reader: &mut Reader, text: &str) -> Option<String> {
    let mut all: Table = text.parse().ok()?;
    all.iter_mut().for_each(|(_, value)| brace_variables(value));
    let mut kept = tree::filter(reader, &ALLOWLIST, &all);
    let scopes = tree::keys_at(&all, &["install", "scopes"]).into_iter().map(|scope| vec!["install", "scopes", scope]);
    for path in scopes.chain([vec!["install", "registry"]]) {
        let Some(url) = tree::text_at(&kept, &path, "url").map(str::to_owned) else { continue };
        let field = |name| tree::text_at(&all, &path, name);
        if let Some(placeholder) = field("token").and_then(|token| reader.token(Ecosystem::Npm, Some(&url), token)) {
            tree::insert_at(&mut kept, &path, "token", placeholder);
        }
        if let [Some(user), Some(password)] = ["username", "password"].map(|name| reader.expand(field(name)?))
            && let Some(login) = reader.login(Some(Ecosystem::Npm), Some(&url), &Login { user, password })
        {
            tree::insert_at(&mut kept, &path, "username", login.user);
            tree::insert_at(&mut kept, &path, "password", login.password);
        }
    }
    Some(kept.to_string())
}

/// Rewrites each value `$NAME`, which is how Bun refers to a variable, as `${NAME}`.
fn brace_variables(value: &mut toml::Value) {
    match value {
        toml::Value::String(text) => {
            if let Some(name) = text.strip_prefix('$').filter(|name| !name.starts_with('{')) {
                *text = format!("${{{name}}}");
            }
        }
        toml::Value::Table(table) => table.iter_mut().for_each(|(_, value)| brace_variables(value)),
        _ => {}
    }
}
