//! Cargo's `config.toml` and `credentials.toml`.

use std::path::{Path, PathBuf};

use toml::Table;

use super::reader::{Allowlist, Reader};
use super::{Ecosystem, tree};

const REGISTRIES: Allowlist = Allowlist {
    ecosystem: Some(Ecosystem::Cargo),
    registries: "registries/*/index source/*/registry",
    others: "
        registry/default registries/*/protocol source/*/replace-with source/*/git source/*/branch source/*/tag
        source/*/rev alias/* cargo-new/vcs future-incompat-report/frequency http/check-revoke http/low-speed-limit
        http/multiplexing http/timeout net/git-fetch-with-cli net/offline net/retry resolver/* term/*",
};

/// The settings that decide what is built. If the two sides differed in them, each would rebuild the other's `target`
/// folder. They may name the host's programs, so an image does not get them.
const BUILD: Allowlist = Allowlist {
    ecosystem: None,
    registries: "",
    others: "
        build/incremental build/rustdocflags build/rustflags build/target target/*/linker target/*/rustflags
        profile/*/* profile/*/build-override/* profile/*/package/*/*",
};

pub(super) fn read(reader: &mut Reader) {
    let host = reader.host_path("CARGO_HOME").unwrap_or_else(|| reader.home(".cargo"));
    let guest = reader.guest_path("CARGO_HOME").unwrap_or_else(|| reader.home(".cargo"));
    let mut config = Table::new();
    let mut tokens = Table::new();
    let config_file = existing(&host, "config");
    reader.carry(&config_file, &guest.join("config.toml"), |reader, text| {
        let all = text.parse().ok()?;
        config = tree::filter(reader, &REGISTRIES, &all);
        remove_broken_replacements(&mut config);
        if reader.settings.image().is_none() {
            config.extend(tree::filter(reader, &BUILD, &all));
        }
        add_tokens(reader, &all, &config, &mut tokens);
        // A registry that requires a login refuses to work without a provider. The host's own may not run in the guest.
        if config.contains_key("registries") {
            let registry = config.entry("registry").or_insert(Table::new().into()).as_table_mut()?;
            registry.insert("global-credential-providers".to_owned(), vec!["cargo:token"].into());
        }
        Some(config.to_string())
    });
    let credentials_file = existing(&host, "credentials");
    let guest_credentials = guest.join("credentials.toml");
    // The tokens of all sources go into one file, which is added below.
    reader.carry(&credentials_file, &guest_credentials, |reader, text| {
        add_tokens(reader, &text.parse().ok()?, &config, &mut tokens);
        Some(String::new())
    });
    add_tokens(reader, &tokens_in_variables(reader, &config), &config, &mut tokens);
    let source = if credentials_file.exists() { credentials_file } else { config_file };
    reader.add_file(&source, &guest_credentials, &tokens.to_string());
}

/// Returns the file `name` in `folder`. Cargo prefers the old spelling, which has no extension.
fn existing(folder: &Path, name: &str) -> PathBuf {
    Some(folder.join(name)).filter(|old| old.is_file()).unwrap_or_else(|| folder.join(format!("{name}.toml")))
}

/// Removes each `replace-with` whose target was left out, such as a folder of the host. Cargo would fail on it.
fn remove_broken_replacements(config: &mut Table) {
    let targets = [tree::keys_at(config, &["source"]), tree::keys_at(config, &["registries"]), vec!["crates-io"]];
    let targets: Vec<_> = targets.concat().into_iter().map(toml::Value::from).collect();
    if let Some(sources) = config.get_mut("source").and_then(toml::Value::as_table_mut) {
        sources.retain(|_, source| source.get("replace-with").is_none_or(|target| targets.contains(target)));
    }
}

/// Returns the tokens that variables give for the registries in `config`, in the form of `credentials.toml`.
fn tokens_in_variables(reader: &Reader, config: &Table) -> Table {
    let mut tokens = Table::new();
    for name in tree::keys_at(config, &["registries"]) {
        let variable = format!("CARGO_REGISTRIES_{}_TOKEN", name.to_ascii_uppercase().replace('-', "_"));
        if let Some(token) = reader.variable(&variable) {
            tree::insert_at(&mut tokens, &["registries", name], "token", token.to_owned());
        }
    }
    tokens
}

/// Records the tokens in `source`, and adds the placeholders of those that are secrets to `placeholders`.
fn add_tokens(reader: &mut Reader, source: &Table, config: &Table, placeholders: &mut Table) {
    let named = tree::keys_at(source, &["registries"]).into_iter().map(|name| vec!["registries", name]);
    for path in named.chain([vec!["registry"]]) {
        let index = tree::text_at(config, &path, "index");
        let token = tree::text_at(source, &path, "token");
        if let Some(placeholder) = token.and_then(|token| reader.token(Ecosystem::Cargo, index, token)) {
            tree::insert_at(placeholders, &path, "token", placeholder);
        }
    }
}
