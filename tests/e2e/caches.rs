//! The guest sees the host's package caches, can add to them without changing the host's, and sees nothing beside them.

use serde_json::{Value, json};
use vmtool_tests::{Project, Session};

/// A file in each cache, relative to the home folder.
const CONTENT: &str = ".npm/_cacache/content-v2/a .local/share/pnpm/store/v10/a .cache/pnpm/metadata-v1.3/a .cache/yarn/v6/a
    .yarn/berry/cache/a .bun/install/cache/a .cache/node/corepack/v1/a .cache/node-gyp/22.1.0/a .cache/pip/http-v2/a
    .cache/uv/archive-v0/a .cache/pypoetry/artifacts/a .cargo/registry/cache/a .cargo/git/db/a go/pkg/mod/cache/download/a
    .m2/repository/a .m2/wrapper/dists/a .gradle/caches/modules-2/a .gradle/wrapper/dists/a .gradle/jdks/a
    .cache/pre-commit/repo1/a .cache/ms-playwright/chromium-1/a";
/// Files beside or in those caches that can hold a credential.
const CREDENTIALS: &str = ".npm/_logs/a .npm/_cacache/index-v5/a .config/pnpm/auth.ini .yarn/berry/telemetry.json
    .bun/install/global/.npmrc .cache/pip/http-v2/0/1 .cache/uv/simple-v1/index/a.rkyv .cache/uv/git-v0/db/a/.git/FETCH_HEAD
    .cache/uv/credentials .config/pypoetry/auth.toml .cargo/credentials.toml .cargo/registry/index/a/config.json
    .cargo/git/db/b/FETCH_HEAD go/pkg/mod/cache/vcs/a/config .m2/settings-security.xml .m2/repository/b.lastUpdated
    .gradle/gradle.properties .gradle/caches/8.0/a .cache/pre-commit/patch1-1 .cache/pre-commit/db.db
    .cache/pre-commit/repo1/.git/config .cache/ms-playwright/mcp-chrome/Cookies";
const MARKERS: &str =
    "package.json pnpm-lock.yaml uv.lock Cargo.toml go.mod pom.xml build.gradle .pre-commit-config.yaml
    playwright.config.ts";

fn on_one_line(list: &str) -> String {
    list.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn project_with_caches() -> Project {
    let mut project = Project::default();
    project.use_own_cache_folder();
    project.env.remove("CARGO_HOME");
    for (list, content) in [(CONTENT, "cached\n"), (CREDENTIALS, "https://ada:made-up@registry.test/\n")] {
        for name in list.split_whitespace() {
            project.write(project.outside("home").join(name), content);
        }
    }
    project.host(&format!("touch {}", on_one_line(MARKERS)));
    project
}

#[test]
fn caches_are_shared_copy_on_write() {
    let project = project_with_caches();
    let mut session = project.serve(&[]);
    session.sh("touch /tmp/first-vm");
    content_is_shared_and_credentials_are_not(&mut session);
    the_guests_changes_stay_in_the_guest(&project, &mut session);
    the_hosts_changes_arrive_in_the_same_vm(&project, &mut session);
    session.allowed("test -e /tmp/first-vm");
}

fn content_is_shared_and_credentials_are_not(session: &mut Session) {
    let expected = "cached\n".repeat(CONTENT.split_whitespace().count());
    assert_eq!(session.sh(&format!("cd; cat {}", on_one_line(CONTENT))), expected);
    assert_eq!(session.sh(&format!("cd; sudo ls -d {} 2>/dev/null || true", on_one_line(CREDENTIALS))), "");
}

fn the_guests_changes_stay_in_the_guest(project: &Project, session: &mut Session) {
    session.sh("cd ~/.m2/repository; echo changed > a; mkdir new; rm -r ~/.cache/uv ~/.cache/yarn/v6");
    assert_eq!(
        project.host("cd; ls .m2/repository; cat .m2/repository/a .cache/uv/archive-v0/a"),
        "a\nb.lastUpdated\ncached\ncached\n"
    );
}

fn the_hosts_changes_arrive_in_the_same_vm(project: &Project, session: &mut Session) {
    let listing = "cd ~/.npm/_cacache/content-v2; ls; cat *";
    session.sh(listing);
    for change in [
        "echo added > .npm/_cacache/content-v2/b",
        "echo replaced > new; mv new .npm/_cacache/content-v2/a",
        "rm -r .npm/_cacache; mkdir -p .npm/_cacache/content-v2; echo again > .npm/_cacache/content-v2/c",
    ] {
        project.host(&format!("cd; {change}"));
        assert_eq!(session.allowed(listing), project.host(listing), "{change}");
    }
    // The guest does without a cache whose whole folder is new.
    project.host("cd; rm -r .npm; mkdir -p .npm/_cacache");
    let result = session.call("bash", json!({"command": "mkdir -p ~/.npm/_cacache/own; ls ~/.npm/_cacache"}));
    assert_eq!(result["content"][0]["text"], "own\n");
}

#[test]
fn status_lists_the_caches_and_a_key_turns_them_off() {
    let project = project_with_caches();
    let names = || {
        let status: Value = serde_json::from_str(&project.run_vmtool("status --json").ok()).unwrap();
        status["caches"]
            .as_array()
            .unwrap()
            .iter()
            .map(|cache| cache["name"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let listed = names();
    for name in "npm pnpm yarn bun pip uv cargo go maven gradle pre-commit playwright".split(' ') {
        assert!(listed.iter().any(|listed| listed == name), "{name} is not in {listed:?}");
    }
    assert!(project.run_vmtool("status").ok().contains("/home/.npm (_cacache"));

    project.write(".vmtool.toml", "caches = false");
    assert_eq!(names(), [""; 0]);
    assert_eq!(project.exec(&[], &format!("cd; ls {} 2>/dev/null || true", on_one_line(CONTENT))).ok(), "");
}
