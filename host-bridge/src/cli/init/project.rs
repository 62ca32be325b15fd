//! Finds the ecosystems and the servers that a project's files name. The files are not trusted, so they are only searched
//! for addresses, within limits.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use regex::Regex;
use vmtool_base::names::wildcard_matches;
use vmtool_settings::tool_settings::Ecosystem::{self, Cargo, Go, Maven, Npm, Python};
use vmtool_trace::OrTrace;

use super::servers::{Role, Server};

const MAX_FILE_SIZE: u64 = 32 << 20;
const MAX_DEPTH: usize = 4;
const MAX_ENTRIES: usize = 100_000;
/// Folders that hold other projects' files.
const SKIPPED_FOLDERS: &str = ".git .venv fixtures node_modules target testdata third_party vendor venv";

/// The files that show that a project uses an ecosystem.
const MARKERS: [(Ecosystem, &str); 5] = [
    (Npm, "package.json"),
    (Python, "pyproject.toml setup.py Pipfile requirements*.txt uv.lock"),
    (Cargo, "Cargo.toml"),
    (Go, "go.mod"),
    (Maven, "pom.xml"),
];

/// The files that name servers, each with a regular expression for what precedes an address in it.
const SOURCES: [(&str, &str, Role); 14] = [
    (".gitmodules", r"(?m)^\s*url\s*=", Role::Git),
    (".pre-commit-config.yaml", r"(?m)^[\s-]*repo:", Role::Git),
    (
        ".npmrc .yarnrc .yarnrc.yml bunfig.toml",
        r#"(?m)^[^#;\n]*?(?:registry|RegistryServer)"?\s*[=:\s]"#,
        Role::Registry(Npm),
    ),
    ("package-lock.json npm-shrinkwrap.json", r#""resolved"\s*:"#, Role::Downloads(Some(Npm))),
    ("yarn.lock", r"(?m)^\s+resolved", Role::Downloads(Some(Npm))),
    ("pnpm-lock.yaml", r"\btarball:", Role::Downloads(Some(Npm))),
    ("bun.lock", r#"@[^"\n]*","#, Role::Downloads(Some(Npm))),
    (
        "uv.lock poetry.lock pdm.lock pylock*.toml Pipfile Pipfile.lock",
        r#"\b(?:registry|url|index)"?\s*[=:]"#,
        Role::Registry(Python),
    ),
    ("uv.lock", r"\bgit\s*=", Role::Git),
    (
        "requirements*.txt",
        r"(?m)^\s*(?:-[ife]|--(?:extra-)?index-url|--find-links|[\w.\[\],-]+\s*@)[\s=]",
        Role::Registry(Python),
    ),
    // A source that starts with `registry+` is a name: Cargo does not fetch the default registry from there.
    ("Cargo.lock", r"(?m)^source\s*=", Role::Registry(Cargo)),
    ("pom.xml", r"<(?:repository|pluginRepository)>(?s:.)*?<url>", Role::Registry(Maven)),
    ("gradle-wrapper.properties maven-wrapper.properties", r"(?m)^distributionUrl\s*=", Role::Downloads(None)),
    ("Gemfile.lock", r"(?m)^GEM\s+remote:", Role::Downloads(None)),
];

/// What a project's files say.
#[derive(Default)]
pub struct ProjectFacts {
    pub ecosystems: BTreeSet<Ecosystem>,
    pub servers: Vec<Server>,
}

impl ProjectFacts {
    /// Searches the top few levels of `workspace`. It follows no symlink.
    pub fn find(workspace: &Path) -> Self {
        let mut walk = ignore::WalkBuilder::new(workspace);
        walk.max_depth(Some(MAX_DEPTH)).sort_by_file_name(Ord::cmp);
        // The ignore files are not read, because they could be FIFOs, and lock files are often ignored.
        walk.standard_filters(false).filter_entry(|entry| !has_name(entry.path(), SKIPPED_FOLDERS));
        let mut facts = Self::default();
        let entries = walk.build().take(MAX_ENTRIES).flatten();
        for entry in entries.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file())) {
            let path = entry.path();
            facts.ecosystems.extend(MARKERS.iter().filter(|(_, names)| has_name(path, names)).map(|(one, _)| *one));
            if SOURCES.iter().any(|(names, ..)| has_name(path, names))
                && let Some(text) = read_untrusted(path)
            {
                facts.servers.extend(servers_in(path.strip_prefix(workspace).unwrap_or(path), &text));
            }
        }
        facts
    }
}

fn has_name(path: &Path, patterns: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    patterns.split(' ').any(|pattern| wildcard_matches(pattern, &name))
}

/// Reads the start of a file, without following a symlink or blocking on a FIFO that has replaced it.
fn read_untrusted(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    file.and_then(|file| file.take(MAX_FILE_SIZE).read_to_end(&mut bytes)).ok_or_trace("read a project's file")?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the servers that the file at the relative `path` names, each one once.
fn servers_in(path: &Path, text: &str) -> Vec<Server> {
    let text = text.trim_start_matches('\u{feff}');
    let mut seen = BTreeSet::new();
    let mut servers = Vec::new();
    for (_, before, role) in SOURCES.iter().filter(|(names, ..)| has_name(path, names)) {
        let pattern =
            Regex::new(&format!(r#"{before}\s*["']?([^\s"'<>,}}]+)"#)).expect("the pattern is a tested constant");
        for found in pattern.captures_iter(text) {
            // Java's properties files escape the colon.
            let server = Server::at(&found[1].replace("\\:", ":"), *role, &path.to_string_lossy(), true);
            servers.extend(server.filter(|server| seen.insert((server.origin(), server.role == Role::Git))));
        }
    }
    servers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_file_gives_the_servers_that_it_fetches_from() {
        let (plain, git) = ("https://a.test", "git https://a.test");
        for (name, text, expected) in [
            (".gitmodules", "[submodule \"a\"]\n\turl = git@a.test:r.git\n\turl = ../b", git),
            (".pre-commit-config.yaml", "repos:\n-   repo: https://a.test/r\n- repo: local", git),
            (".npmrc", "@a:registry=https://me:made-up@a.test/\n; registry=https://no.test", plain),
            (".yarnrc", "registry \"https://a.test\"", plain),
            (".yarnrc.yml", "npmScopes:\n  a:\n    npmRegistryServer: 'https://a.test'", plain),
            (
                "package-lock.json",
                r#"{"resolved":"https://a.test/a.tgz","funding":{"url":"https://no.test"},"resolved":"file:b"}"#,
                plain,
            ),
            ("package-lock.json", r#"{"resolved": "git+ssh://git@a.test/r.git#1"}"#, git),
            ("yarn.lock", "# https://no.test\na@1:\n  resolved \"https://a.test/a.tgz#1\"", plain),
            ("pnpm-lock.yaml", "resolution: {tarball: https://a.test}\ndeprecated: see https://no.test", plain),
            ("bun.lock", r#""a": ["a@1.0.0", "https://a.test/a.tgz", {}, ""]"#, plain),
            (
                "uv.lock",
                "source = { registry = \"https://a.test/simple\" }\nsdist = { url = \"https://a.test/a\" }",
                plain,
            ),
            ("uv.lock", "source = { git = \"https://a.test/r?rev=1\" }", git),
            ("requirements-dev.txt", "--index-url=https://a.test/simple\n# -i https://no.test", plain),
            ("requirements.txt", "a @ git+https://a.test/r", git),
            ("Cargo.lock", "source = \"sparse+https://a.test/\"\nsource = \"registry+https://no.test/index\"", plain),
            (
                "pom.xml",
                "<url>https://no.test</url><repository>\n<id>a</id>\n<url>https://a.test</url></repository>",
                plain,
            ),
            ("gradle-wrapper.properties", "distributionUrl=https\\://a.test/a.zip", plain),
            ("Gemfile.lock", "GEM\n  remote: https://a.test/\n", plain),
        ] {
            for text in [text.to_owned(), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))] {
                let describe =
                    |one: &Server| format!("{}{}", if one.role == Role::Git { "git " } else { "" }, one.origin());
                assert_eq!(
                    servers_in(name.as_ref(), &text).iter().map(describe).collect::<Vec<_>>(),
                    [expected],
                    "{name}"
                );
            }
        }
    }
}
