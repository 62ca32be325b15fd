//! Yarn 1's `.yarnrc`, and the `.yarnrc.yml` of later versions.

use serde_json::json;

use super::reader::{Allowlist, Reader};
use super::{Ecosystem, npm, tree, yaml};
use crate::env::Login;

const ALLOWLIST: Allowlist = Allowlist {
    ecosystem: Some(Ecosystem::Npm),
    registries: "npmRegistryServer npmScopes/*/npmRegistryServer",
    others: "
        npmAlwaysAuth npmScopes/*/npmAlwaysAuth npmRegistries/*/npmAlwaysAuth npmAuditRegistry npmMinimalAgeGate
        checksumBehavior compressionLevel defaultSemverRangePrefix enableGlobalCache enableMirror enableScripts
        enableStrictSsl enableTelemetry httpRetry httpTimeout networkConcurrency nmHoistingLimits nmMode nodeLinker
        pnpMode unsafeHttpWhitelist",
};

pub(super) fn read(reader: &mut Reader) {
    let classic = reader.home(".yarnrc");
    reader.carry(&classic, &classic, filter_classic);
    let modern = reader.home(".yarnrc.yml");
    reader.carry(&modern, &modern, filter_modern);
}

fn filter_classic(reader: &mut Reader, text: &str) -> Option<String> {
    let pairs = text.lines().filter_map(|line| line.trim().split_once(char::is_whitespace));
    let kept = pairs.filter_map(|(key, value)| {
        let key = key.trim_end_matches(':').trim_matches('"');
        let value = reader.value(&npm::ALLOWLIST, &[key], &npm::unquote(value.trim()))?;
        // A quoted `false` would be a string, and so count as true.
        let is_literal = value.parse::<bool>().is_ok() || value.parse::<u64>().is_ok();
        Some(format!("{} {}\n", json!(key), if is_literal { value } else { json!(value).to_string() }))
    });
    Some(kept.collect())
}

fn filter_modern(reader: &mut Reader, text: &str) -> Option<String> {
    let all = yaml::parse(text)?;
    let mut kept = tree::filter(reader, &ALLOWLIST, &all);
    let server_at = |path: &[&str]| tree::text_at(&kept, path, "npmRegistryServer").map(str::to_owned);
    // Each table that may hold credentials, with the registry that they are for.
    let mut places = vec![(Vec::new(), server_at(&[]))];
    for scope in tree::keys_at(&all, &["npmScopes"]) {
        places.push((vec!["npmScopes", scope], server_at(&["npmScopes", scope]).or_else(|| server_at(&[]))));
    }
    for address in tree::keys_at(&all, &["npmRegistries"]).into_iter().filter(|address| reader.is_harmless(address)) {
        let scheme = if address.starts_with("//") { "https:" } else { "" };
        places.push((vec!["npmRegistries", address], Some(format!("{scheme}{address}"))));
    }
    for (path, url) in places {
        let token = tree::text_at(&all, &path, "npmAuthToken");
        if let Some(placeholder) = token.and_then(|token| reader.token(Ecosystem::Npm, url.as_deref(), token)) {
            tree::insert_at(&mut kept, &path, "npmAuthToken", placeholder);
        }
        let ident = tree::text_at(&all, &path, "npmAuthIdent").and_then(|ident| reader.expand(ident));
        if let Some((user, password)) = ident.as_ref().and_then(|ident| ident.split_once(':'))
            && let login = (Login { user: user.to_owned(), password: password.to_owned() })
            && let Some(Login { user, password }) = reader.login(Some(Ecosystem::Npm), url.as_deref(), &login)
        {
            tree::insert_at(&mut kept, &path, "npmAuthIdent", format!("{user}:{password}"));
        }
    }
    if kept.is_empty() {
        return Some(String::new());
    }
    // JSON is valid YAML.
    Some(serde_json::to_string_pretty(&kept).ok()? + "\n")
}
