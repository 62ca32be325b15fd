//! The list of package caches. Each list within it is split at white space.
//!
//! A location starts with `~` or `$VARIABLE`. One that is written `FILE#KEY` is the path which that settings file gives
//! for the key, and may go on with `/SUBFOLDER`.

use crate::project_tools::Tool;

/// A folder in which a tool keeps what it has downloaded or built. It must hold none of the tool's settings, because the
/// VMM is allowed to read all of it.
pub(super) struct KnownCache {
    pub name: &'static str,
    /// It is shared with projects that use this tool.
    pub tool: Tool,
    /// It is shared with every project if this program is on `PATH`.
    pub program: Option<&'static str>,
    /// Its possible locations, in the tool's order of precedence. The last is the default. It is empty for pnpm's store.
    pub folders: &'static str,
    /// The globs of what is shown in the folder.
    pub parts: &'static str,
    /// The globs of the files that record URLs or request headers.
    pub screened: &'static str,
}

const fn cache(name: &'static str, tool: Tool, folders: &'static str, parts: &'static str) -> KnownCache {
    KnownCache { name, tool, program: None, folders, parts, screened: "" }
}

impl KnownCache {
    const fn program(self, program: &'static str) -> Self {
        Self { program: Some(program), ..self }
    }

    const fn screened(self, screened: &'static str) -> Self {
        Self { screened, ..self }
    }
}

/// The locations of pnpm's store.
pub(super) struct PnpmStore {
    pub configured: &'static str,
    pub default: &'static str,
}

pub(super) const PNPM_STORE: PnpmStore = PnpmStore {
    configured: "$pnpm_config_store_dir $npm_config_store_dir $NPM_CONFIG_STORE_DIR ~/.npmrc#store-dir
        $XDG_CONFIG_HOME/pnpm/config.yaml#storeDir ~/.config/pnpm/config.yaml#storeDir
        $XDG_CONFIG_HOME/pnpm/rc#store-dir ~/.config/pnpm/rc#store-dir",
    default: "$PNPM_HOME/store $XDG_DATA_HOME/pnpm/store ~/.local/share/pnpm/store",
};

pub(super) const KNOWN_CACHES: &[KnownCache] = &[
    cache("npm", Tool::Node, "$npm_config_cache $NPM_CONFIG_CACHE ~/.npmrc#cache ~/.npm", "_cacache _npx _prebuilds")
        .screened("_cacache/index-v*/** _npx/*/package*.json _npx/*/node_modules/.package-lock.json"),
    cache("node-gyp", Tool::Node, "$XDG_CACHE_HOME/node-gyp ~/.cache/node-gyp", "[0-9]*"),
    cache("corepack", Tool::Node, "$COREPACK_HOME $XDG_CACHE_HOME/node/corepack ~/.cache/node/corepack", "v[0-9]* lastKnownGood.json"),
    cache("pnpm", Tool::Pnpm, "", "v[0-9]*"),
    cache("pnpm", Tool::Pnpm, "$XDG_CACHE_HOME/pnpm ~/.cache/pnpm", "metadata* v[0-9]* dlx")
        .screened("dlx/*/*/{package.json,pnpm-lock.yaml} dlx/*/*/node_modules/.pnpm/lock.yaml"),
    cache("yarn", Tool::Node, "$YARN_CACHE_FOLDER $XDG_CACHE_HOME/yarn ~/.cache/yarn", "v[0-9]* *.zip")
        .screened("v*/*/node_modules/**/.yarn-metadata.json v*/.tmp/*/.git/{config,FETCH_HEAD}"),
    cache("yarn", Tool::Node, "$YARN_GLOBAL_FOLDER $XDG_DATA_HOME/yarn/berry ~/.yarn/berry", "cache metadata index"),
    cache("bun", Tool::Node, "$BUN_INSTALL_CACHE_DIR $BUN_INSTALL/install/cache ~/.bun/install/cache", "[!.]*")
        .screened("*.npm *.git/{config,FETCH_HEAD}"),
    cache("pip", Tool::Python, "$PIP_CACHE_DIR $XDG_CACHE_HOME/pip ~/.cache/pip", "http http-v[0-9]* wheels")
        .screened("http*/**/*[!y] wheels/**/origin.json"),
    cache(
        "uv",
        Tool::Python,
        "$UV_CACHE_DIR $XDG_CONFIG_HOME/uv/uv.toml#cache-dir ~/.config/uv/uv.toml#cache-dir $XDG_CACHE_HOME/uv ~/.cache/uv",
        "{archive,wheels,built-wheels,sdists,simple,flat-index,interpreter,environments,binaries,git}-v[0-9]*",
    )
    .screened("{wheels,built-wheels,sdists,simple,flat-index}-v*/**/*.{http,rev,rkyv,msgpack} git-v*/**/.git/{config,FETCH_HEAD}"),
    cache("poetry", Tool::Python, "$POETRY_CACHE_DIR $XDG_CACHE_HOME/pypoetry ~/.cache/pypoetry", "artifacts cache virtualenvs")
        .screened("cache/**/_http/**/*[!y] virtualenvs/*/pip.conf virtualenvs/*/src/*/.git/{config,FETCH_HEAD}"),
    cache("cargo", Tool::Cargo, "$CARGO_HOME/registry ~/.cargo/registry", "index cache src")
        .program("cargo")
        .screened("index/*/config.json index/*/.git/{config,FETCH_HEAD}"),
    cache("cargo", Tool::Cargo, "$CARGO_HOME/git ~/.cargo/git", "db checkouts")
        .screened("db/*/{config,FETCH_HEAD} checkouts/**/.git/**/{config,FETCH_HEAD}"),
    cache(
        "go",
        Tool::Go,
        "$GOMODCACHE $XDG_CONFIG_HOME/go/env#GOMODCACHE ~/.config/go/env#GOMODCACHE $GOPATH/pkg/mod
         ~/.config/go/env#GOPATH/pkg/mod ~/go/pkg/mod",
        "cache/download [!.]*.*",
    )
    .program("go")
    .screened("cache/download/**/*.info"),
    cache("maven", Tool::Maven, "~/.m2/settings.xml#localRepository ~/.m2/repository", "[!.]*")
        .screened("**/*.lastUpdated **/resolver-status.properties"),
    cache("maven", Tool::Maven, "~/.m2/wrapper", "dists"),
    cache("gradle", Tool::Gradle, "$GRADLE_USER_HOME/caches ~/.gradle/caches", "modules-2")
        .screened("modules-2/metadata-*/*.bin"),
    cache("gradle", Tool::Gradle, "$GRADLE_USER_HOME/wrapper ~/.gradle/wrapper", "dists"),
    cache("gradle", Tool::Gradle, "$GRADLE_USER_HOME/jdks ~/.gradle/jdks", "[!.]*"),
    // The `patch*` files beside these hold uncommitted changes from the user's other repositories.
    cache("pre-commit", Tool::PreCommit, "$PRE_COMMIT_HOME $XDG_CACHE_HOME/pre-commit ~/.cache/pre-commit", "db.db repo*")
        .screened("db.db repo*/.git/{config,FETCH_HEAD}"),
    // The `mcp-*` folders beside these are browser profiles, with cookies.
    cache(
        "playwright",
        Tool::Playwright,
        "$PLAYWRIGHT_BROWSERS_PATH $XDG_CACHE_HOME/ms-playwright ~/.cache/ms-playwright",
        "{chromium,chromium_headless_shell,firefox,webkit,ffmpeg}-[0-9]*",
    ),
];

#[cfg(test)]
mod tests {
    use std::path::Path;

    use vmtool_share_fs::{ContentFilter, ContentRules, FolderRule, Layer};

    use super::*;

    #[test]
    fn every_glob_is_valid_and_no_cache_shows_a_hidden_file() {
        for known in KNOWN_CACHES {
            let globs = |list: &str| list.split_whitespace().map(str::to_owned).collect();
            let shows_netrc = |parts| {
                let folders = vec![FolderRule { folder: "/cache".into(), parts, screened: globs(known.screened) }];
                let filter = ContentFilter::new(ContentRules { folders, ..ContentRules::default() });
                filter.shows(Path::new("cache/.netrc"), libc::S_IFREG)
            };
            assert!(!shows_netrc(globs(known.parts)), "{}", known.name);
            // The screened globs are compiled only for a file among the parts.
            assert!(shows_netrc(globs("*")), "{}", known.name);
        }
    }
}
