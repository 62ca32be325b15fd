//! `vmtool init`, and the pushes and installs that it sets up.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use vmtool_tests::{Hosts, Project, TOKEN, Terminal, setting};

const REGISTRY_TOKEN: &str = "made-up-registry-token";

/// Returns a repository whose remote is on git.test, and whose user has stored a login for that host.
fn repository() -> Project {
    let project = Project::default();
    project.set_git_user();
    project.host(&format!(
        "git config --global credential.helper store; echo https://x:{TOKEN}@git.test > ~/.git-credentials
         git init -q -b main; git remote add origin ssh://me@git.test:2222/git/r.git"
    ));
    project
}

/// Makes the project an npm package, whose user has a token for the registry on reg.test.
fn add_private_registry(project: &Project) {
    project.write("package.json", r#"{"name": "mine", "version": "1.0.0"}"#);
    let npmrc = format!("registry=https://reg.test/files/npm/\n//reg.test/files/:_authToken={REGISTRY_TOKEN}");
    project.write(project.outside("home/.npmrc"), npmrc);
}

fn has_file(project: &Project) -> bool {
    project.workspace.join(".vmtool.toml").exists()
}

fn is_approved(project: &Project) -> bool {
    !project.run_vmtool("status").stdout.contains("is not approved")
}

#[test]
fn it_writes_the_hosts_and_secrets_once_and_no_value() {
    let project = repository();
    add_private_registry(&project);
    project.write("web/package-lock.json", r#"{"packages": {"a": {"resolved": "https://cdn.test/a.tgz"}}}"#);
    let printed = project.run_vmtool("init").ok();
    assert!(printed.contains("(from the project: web/package-lock.json)") && !has_file(&project), "{printed}");

    project.write(".vmtool.toml", "# Ours\nread-only = true\n");
    let printed = printed + &project.run_vmtool("init --yes").ok();
    let expected = r#"# Ours
read-only = true

[network]
allow-hosts = [
    "git.test:443",
    "GET reg.test:443",
    "POST reg.test:443/files/npm/-/npm/v1/security",
    "GET cdn.test:443",
]

[secrets.GIT_TOKEN_GIT_TEST]
git = "https://git.test"

[secrets.REGISTRY_TOKEN_REG_TEST]
registry = "https://reg.test/files/"
"#;
    assert_eq!(project.read(".vmtool.toml"), expected);
    assert!(is_approved(&project) && !printed.contains(TOKEN) && !printed.contains(REGISTRY_TOKEN));
    assert_eq!(project.run_vmtool("init --yes").ok(), "There is nothing to add to .vmtool.toml.\n");
    assert_eq!(project.read(".vmtool.toml"), expected);
}

#[test]
fn a_project_gets_no_secret_for_a_host_of_its_choice_and_runs_nothing() {
    let mut project = repository();
    add_private_registry(&project);
    project.env.insert("NPM_TOKEN".into(), "made-up-variable".into());
    project.env.insert("GIT_TOKEN_OTHER_TEST".into(), "made-up-variable".into());
    project.env.insert("PATH".into(), format!("{}/bin:{}", project.workspace.display(), project.env["PATH"]));
    project.write(
        ".npmrc",
        "registry=https://sub.reg.test/\n//sub.reg.test/:_authToken=${NPM_TOKEN}\n@a:registry=https://reg.test:444",
    );
    project
        .write("yarn.lock", "a:\n  resolved \"https://192.0.2.1/a.tgz\"\nb:\n  resolved \"https://a\u{1b}[2J.test/\"");
    project.host(
        "git remote set-url origin https://other.test/r.git; git config credential.helper '!touch ~/ran; echo password=made-up-local'
         mkdir bin; printf '#!/bin/sh\ntouch ~/ran' | tee bin/git > bin/npm; chmod +x bin/*; mkfifo package-lock.json",
    );
    let printed = project.run_vmtool("init --yes").ok();
    assert!(printed.contains("is a bare address") && printed.contains("holds no login") && !printed.contains('\u{1b}'));
    let written = project.read(".vmtool.toml");
    assert!(written.contains("GET sub.reg.test:443") && !written.contains("192.0.2.1"), "{written}");
    let (_, secrets) = written.split_once("[secrets").unwrap();
    assert_eq!(secrets, ".REGISTRY_TOKEN_REG_TEST]\nregistry = \"https://reg.test/files/\"\n");
    assert!(!project.outside("home/ran").exists());
}

#[test]
fn a_helper_that_answers_for_every_host_needs_the_users_word() {
    let project = repository();
    project.host("git config --global credential.helper '!f() { echo username=x; echo password=made-up-any; }; f'");
    assert!(project.run_vmtool("init --yes").ok().contains("the same login to every host"));
    assert!(!project.read(".vmtool.toml").contains("secrets"));
    project.run_vmtool("init --yes --secret MINE=git.test").ok();
    assert!(
        project.read(".vmtool.toml").ends_with("[secrets.MINE]\nhosts = [\"git.test\"]\ngit = \"https://git.test\"\n")
    );
    assert_eq!(
        project.run_vmtool("init --yes --secret MINE=git.test").ok(),
        "There is nothing to add to .vmtool.toml.\n"
    );
}

#[test]
fn keys_that_came_with_the_project_are_approved_only_after_they_are_shown() {
    let project = repository();
    let own = "[guard]\nallow-read = ['.env']\n";
    project.write(".vmtool.toml", own);
    project.run_vmtool("init --yes").refused("does not approve keys that came with the project");
    let terminal = Terminal::open(&project);
    for (answer, code) in [("n", 1), ("y", 0)] {
        assert!(project.read(".vmtool.toml") == own && !is_approved(&project));
        terminal.enter("vmtool init");
        terminal.wait_for_prompt("[y/N]");
        terminal.wait_for("| allow-read = ['.env']");
        terminal.wait_for("you have not approved them: guard.allow-read");
        terminal.enter(answer);
        terminal.assert_exit_code(code);
    }
    assert!(project.read(".vmtool.toml").contains("git.test:443") && is_approved(&project));
}

#[test]
fn after_it_a_new_branch_is_pushed_to_a_private_server() {
    let mut project = repository();
    let hosts = Hosts::start(&mut project);
    project.env.remove("TOKEN");
    project.configure(&hosts.mapping(&["git.test"]));
    let origin = format!("{}/git/r.git", hosts.folder.display());
    project.host(&format!("git init -q --bare {origin}; git config --global push.autoSetupRemote true"));
    project.run_vmtool("init --yes").ok();
    let script = "git switch -qc new; git commit -q --allow-empty -m pushed; git push -q; cat ~/.gitconfig; env";
    assert!(!project.exec(&[], script).ok().contains(TOKEN));
    assert_eq!(
        project.host(&format!("git -C {origin} log --format=%s new; git config branch.new.remote")),
        "pushed\norigin\n"
    );
}

mod slow {
    use super::*;

    #[test]
    fn after_it_a_package_is_installed_from_a_private_registry() {
        let mut project = Project::default();
        let hosts = Hosts::start(&mut project);
        let scripts = setting("VMTOOL_TEST_SOURCE") + "/tests/network";
        project.host(&format!("cd {}; {scripts}/make-packages", hosts.folder.display()));
        let mut command = project.command("node");
        command.arg(scripts + "/private-registry.mjs").arg(&hosts.folder).env("REGISTRY_TOKEN", REGISTRY_TOKEN);
        let mut registry = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let port = BufReader::new(registry.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        add_private_registry(&project);

        // The name is mapped only afterwards, so that the rules are written as for any host, and then narrow the mapping.
        project.run_vmtool("init --yes").ok();
        let mut session = project.serve(&["--map-host", &format!("reg.test:443=127.0.0.1:{port}")]);
        assert_eq!(session.allowed("npm install --silent tiny; node -p 'require(\"tiny\")'"), "from npm\n");
        assert_eq!(session.allowed("curl -sw '%{http_code}' https://reg.test/files/npm/tiny"), "401");
        assert!(!session.sh("cat ~/.npmrc; env").contains(REGISTRY_TOKEN));
        session.denied("network-request", &["curl -fsX PUT https://reg.test/files/npm/mine"]);
        assert_eq!(project.host("node -p 'require(\"tiny\")'"), "from npm\n");
        // Waiting closes its input, which ends it.
        registry.wait().unwrap();
    }
}

#[test]
fn a_compose_file_and_a_development_container_give_docker_and_the_images() {
    let project = Project::default();
    project.write("compose.yaml", "services:\n  db:\n    image: reg.test/db:1\n  other:\n    image: $OTHER\n");
    project.write(".devcontainer/devcontainer.json", "{\n// Ours\n\"image\": \"reg.test/dev:2\",\n}");
    project.write(".vmtool.toml", "[env]\ndeny = ['A']\n");
    assert!(project.run_vmtool("init --yes").ok().contains("the image $OTHER (from compose.yaml) is left out"));
    let expected = "image = \"reg.test/dev:2\"\ndocker = true\ndocker-images = [\n    \"reg.test/db:1\",\n]\n[env]\ndeny = ['A']\n";
    assert_eq!(project.read(".vmtool.toml"), expected);
    assert!(project.run_vmtool("status").ok().contains("the image reg.test/db:1"));
    assert!(project.run_vmtool("init --yes").ok().contains("nothing to add"));
}
