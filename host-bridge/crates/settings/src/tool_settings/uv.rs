//! uv's `uv.toml` files.

use std::path::Path;

use toml::Value;

use super::reader::{Allowlist, Reader};
use super::{Ecosystem, tree};

const ALLOWLIST: Allowlist = Allowlist {
    ecosystem: Some(Ecosystem::Python),
    registries: "index/url index-url extra-index-url find-links pip/index-url pip/extra-index-url pip/find-links",
    others: "
        index/name index/default index/explicit index/format index/ignore-error-codes
        add-bounds allow-insecure-host compile-bytecode concurrent-* exclude-newer exclude-newer-package/* fork-strategy
        index-strategy native-tls no-binary no-binary-package no-build no-build-package no-index offline prerelease
        preview python-downloads python-preference *-install-mirror required-version resolution system-certs
        pip/break-system-packages pip/exclude-newer pip/generate-hashes pip/index-strategy pip/no-binary pip/no-build
        pip/no-index pip/only-binary pip/prerelease pip/require-hashes pip/resolution pip/system pip/universal",
};

pub(super) fn read(reader: &mut Reader) {
    let user_file = reader.home(".config/uv/uv.toml");
    if let Some(named) = reader.host_path("UV_CONFIG_FILE") {
        let guest = reader.guest_path("UV_CONFIG_FILE").unwrap_or(user_file);
        // uv fails if this file is missing, so it is never left empty.
        reader.carry(&named, &guest, |reader, text| Some(filter(reader, text)? + "\n"));
        return;
    }
    let system_file = Path::new("/etc/uv/uv.toml");
    let folders = reader.variable("XDG_CONFIG_DIRS").filter(|folders| !folders.is_empty()).unwrap_or("/etc/xdg");
    let in_folders = folders.split(':').map(|folder| Path::new(folder).join("uv/uv.toml")).find(|file| file.exists());
    reader.carry(in_folders.as_deref().unwrap_or(system_file), system_file, filter);
    reader.carry(&reader.config_home("uv/uv.toml"), &user_file, filter);
}

fn filter(reader: &mut Reader, text: &str) -> Option<String> {
    let mut all: toml::Table = text.parse().ok()?;
    // The indexes are filtered one by one, so that one which is left out does not take the others with it.
    let indexes = all.remove("index").and_then(|indexes| indexes.as_array().cloned()).unwrap_or_default();
    let mut kept = tree::filter(reader, &ALLOWLIST, &all);
    let kept_indexes = indexes.into_iter().filter_map(|index| {
        let alone = toml::Table::from_iter([("index".to_owned(), index)]);
        tree::filter(reader, &ALLOWLIST, &alone).remove("index").filter(|index| index.get("url").is_some())
    });
    let kept_indexes: Vec<_> = kept_indexes.collect();
    if !kept_indexes.is_empty() {
        kept.insert("index".to_owned(), Value::Array(kept_indexes));
    }
    Some(kept.to_string())
}
