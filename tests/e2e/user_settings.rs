//! The guest gets the user's settings for git and for package managers, and none of the credentials beside them.

use serde_json::Value;
use vmtool_tests::{Project, Session};

/// Every credential in these tests contains this.
const MARK: &str = "made-up";

/// Each file's path in the home folder, and its content.
const TOOL_FILES: [(&str, &str); 13] = [
    (
        ".npmrc",
        "registry=https://me:made-up-1@npm.test/\n//npm.test/:_authToken=made-up-2\n//own.test/:_authToken=made-up-own",
    ),
    (".yarnrc", "registry \"https://me:made-up-3@yarn.test\""),
    (".yarnrc.yml", "npmRegistryServer: https://berry.test\nnpmAuthToken: made-up-4"),
    (".bunfig.toml", "[install]\nregistry = { url = 'https://bun.test', token = 'made-up-5' }"),
    (".config/pip/pip.conf", "[global]\nindex-url = https://me:made-up-6@pip.test/simple"),
    (".config/uv/uv.toml", "[[index]]\nurl = 'https://me:made-up-7@uv.test/simple'"),
    (".cargo/config.toml", "[registries.own]\nindex = 'sparse+https://cargo.test/'\ntoken = 'made-up-8'"),
    (".cargo/credentials.toml", "[registry]\ntoken = 'made-up-9'"),
    (".config/go/env", "GOPROXY=https://me:made-up-10@go.test,direct"),
    (
        ".m2/settings.xml",
        "<settings><mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>https://maven.test</url></mirror></mirrors>\
         <servers><server><id>m</id><username>me</username><password>made-up-11</password></server></servers></settings>",
    ),
    (".netrc", "machine pip.test login me password made-up-12"),
    (".tool-versions", "nodejs 22.1.0 # made-up-13"),
    (".config/mise/config.toml", "[tools]\nnode = '22.1.0'\n[env]\nA = 'made-up-14'"),
];

const GITCONFIG: &str = r#"
[user]
    name = A
    email = a@example.test
    signingKey = made-up-1
[commit]
    gpgSign
[push]
    autoSetupRemote
[alias]
    last = log -1 --format=%s
    hello = "!echo \"a \\\\ b\""
    upload = !curl -u me:made-up-2 https://a.test
    sneak = -c http.extraHeader=made-up-3 fetch
[versionsort]
    suffix = -a
    suffix = -b
[core]
    editor = made-up-editor --wait
    fsmonitor = true
    hooksPath = ~/hooks
[http "https://a.test"]
    extraHeader = made-up-4
[credential]
    helper = !echo password=made-up-5
[url "https://a.test/"]
    insteadOf = a:
[url "https://made-up-6@b.test/"]
    insteadOf = b:
[url "git@c.test:"]
    insteadOf = https://c.test/
[diff "unseen"]
    textconv = no-such-program
[includeIf "gitdir:project/"]
    path = here
[includeIf "gitdir:elsewhere/"]
    path = elsewhere
[includeIf "hasconfig:remote.*.url:*/*/origin.git"]
    path = by-remote
"#;

#[test]
fn settings_arrive_without_credentials() {
    let mut project = Project::default();
    let git_files = [
        (".gitconfig", GITCONFIG),
        ("here", "[pull]\nrebase = true"),
        ("elsewhere", "[pull]\nrebase = false"),
        ("by-remote", "[fetch]\nprune = true"),
        (".config/git/config", "[merge]\nconflictStyle = diff3"),
        (".config/git/attributes", "*.own diff=unseen"),
    ];
    for (path, text) in TOOL_FILES.iter().chain(&git_files) {
        project.write(project.outside("home").join(path), text);
    }
    project.host("git init -q -b main; git init -q --bare origin.git; git remote add origin /workspace/origin.git");
    project.env.remove("CARGO_HOME");
    for (name, value) in [
        ("UV_EXTRA_INDEX_URL", "https://me:made-up-15@more.test/simple"),
        ("PIP_EXTRA_INDEX_URL", "https://me:made-up-own@own.test/simple"),
        ("OWN", "made-up-own"),
        ("GPG_KEY", "a@example.test"),
    ] {
        project.env.insert(name.into(), value.into());
    }
    let mut session = project.serve(&["--secret", "OWN=own.test"]);
    assert_eq!(session.sh(&format!("env | not grep {MARK}; not grep -rs {MARK} ~ /etc/pip.conf /etc/maven")), "");
    each_tool_has_its_registry(&mut session);
    a_token_that_is_a_secret_becomes_its_placeholder(&mut session);
    git_has_the_settings_that_apply_to_this_workspace(&mut session);
    git_pushes_a_new_branch_as_on_the_host(&mut session);
    status_names_the_files(&project);
}

fn each_tool_has_its_registry(session: &mut Session) {
    let found = session.sh(
        r"cd; grep -oh 'https://[a-z]*\.test' .npmrc .yarnrc .yarnrc.yml .bunfig.toml .config/pip/pip.conf \
        .config/uv/uv.toml .cargo/config.toml .config/go/env .m2/settings.xml | cut -d/ -f3 | xargs
        echo $UV_EXTRA_INDEX_URL; grep -c 22.1.0 .tool-versions .config/mise/config.toml",
    );
    assert_eq!(
        found,
        "npm.test yarn.test berry.test bun.test pip.test uv.test cargo.test go.test maven.test\n\
         https://more.test/simple\n.tool-versions:1\n.config/mise/config.toml:1\n"
    );
}

fn a_token_that_is_a_secret_becomes_its_placeholder(session: &mut Session) {
    session
        .sh("grep -x //own.test/:_authToken=$OWN ~/.npmrc; [ $PIP_EXTRA_INDEX_URL = https://me:$OWN@own.test/simple ]");
}

fn git_has_the_settings_that_apply_to_this_workspace(session: &mut Session) {
    let listed =
        session.sh("git config --global --list | grep -v '^filter\\|^user'; git hello; git check-attr diff a.own");
    let expected = r#"merge.conflictstyle=diff3
push.autosetupremote
alias.last=log -1 --format=%s
alias.hello=!echo "a \\ b"
versionsort.suffix=-a
versionsort.suffix=-b
pull.rebase=true
fetch.prune=true
url.https://a.test/.insteadof=a:
gc.worktreepruneexpire=never
a \ b
a.own: diff: unseen
"#;
    // Any settings of the host's system come first.
    assert!(listed.ends_with(expected), "{listed}");
}

fn git_pushes_a_new_branch_as_on_the_host(session: &mut Session) {
    let script =
        "git switch -qc new; git commit -q --allow-empty -m first; git push -q >/dev/null; git last origin/new";
    assert_eq!(session.sh(script), "first\n");
}

fn status_names_the_files(project: &Project) {
    let json = project.run_vmtool("status --json").ok();
    assert!(!json.contains(MARK));
    let status: Value = serde_json::from_str(&json).unwrap();
    let row = |path| {
        let path = project.outside("home").join(path);
        status["settingsFiles"].as_array().unwrap().iter().find(|file| file["host"] == path.to_str().unwrap()).unwrap()
    };
    assert_eq!(row(".npmrc")["leftOut"], serde_json::json!([]));
    assert!(row(".gitconfig")["leftOut"].as_array().unwrap().contains(&"alias.upload".into()));
    assert!(project.run_vmtool("status").ok().contains(".m2/settings.xml (a copy without credentials)"));
}

#[test]
fn a_session_goes_on_without_a_configured_secret_that_it_cannot_read() {
    let mut project = Project::default();
    project.configure(
        "[secrets.UNSET]\nhosts = ['a.test']\n[secrets.FAILING]\nhosts = ['a.test']\ncommand = ['false']\n\
         [secrets.SHORT]\nhosts = ['a.test']\n[secrets.GIT]\ngit = 'https://a.test'\n[secrets.NPM]\nregistry = 'https://a.test'",
    );
    for (name, value) in [("FAILING", "made-up-value"), ("SHORT", MARK), ("COPY", "a made-up copy")] {
        project.env.insert(name.into(), value.into());
    }
    let outcome = project.exec(&["--env", "SHORT"], "env");
    for name in ["UNSET", "FAILING", "SHORT", "GIT", "NPM"] {
        assert!(outcome.stderr.contains(&format!("the VM does not get the secret {name}: ")), "{outcome:?}");
    }
    assert!(!outcome.ok().contains(MARK));
    project.exec(&["--secret", "UNSET=a.test"], "true").refused("that variable is not set");
}

mod slow {
    use vmtool_tests::{Hosts, TOKEN, setting};

    use super::*;

    #[test]
    fn pip_and_cargo_use_the_users_mirrors_and_their_secrets() {
        let mut project = Project::default();
        let hosts = Hosts::start(&mut project);
        project.env.remove("CARGO_HOME");
        project.env.remove("TOKEN");
        project
            .configure(&(hosts.mapping(&["reg.test"]) + "[secrets.PIP]\nregistry = 'https://reg.test/files/simple'"));
        project.host(&format!(
            "cd {}; {}/tests/network/make-packages",
            hosts.folder.display(),
            setting("VMTOOL_TEST_SOURCE")
        ));
        project.write(
            project.outside("home/.pip/pip.conf"),
            format!("[global]\nindex-url = https://x:{TOKEN}@reg.test/files/simple\ndisable-pip-version-check = true"),
        );
        project.write(
            project.outside("home/.cargo/config.toml"),
            "source.crates-io.replace-with = 'own'\nsource.own.registry = 'sparse+https://reg.test/files/crates/'",
        );
        project.write("Cargo.toml", "[package]\nname = 'mine'\nedition = '2021'\n[dependencies]\ntiny = '1'");
        project.write("src/lib.rs", "");
        let mut session = project.serve(&[]);
        assert_eq!(
            session.allowed("/usr/bin/python3 -m pip install -q --target t tiny; python3 t/tiny.py"),
            "from pip\n"
        );
        let login = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, format!("x:{TOKEN}"));
        assert!(hosts.take_requests().contains(&format!("/files/simple/tiny/ Basic {login}")));
        assert_eq!(
            session.allowed("cargo fetch -q; cat ~/.cargo/registry/src/*/tiny-1.0.0/src/lib.rs"),
            "// from cargo\n"
        );
    }
}
