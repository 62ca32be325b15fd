//! Files that the host's agents and editors run cannot be planted or changed, by any route, even by the guest's root.

use serde_json::json;
use vmtool_tests::{Project, run};

/// Swaps two names in one step.
pub const EXCHANGE: &str = "exchange() { python3 -ISc 'import ctypes, sys; \
    sys.exit(ctypes.CDLL(None).renameat2(-100, sys.argv[1].encode(), -100, sys.argv[2].encode(), 2))' \"$@\"; }";

/// Every way to change the existing file `file`, given a spare file `spare`.
pub fn routes_to(file: &str) -> Vec<String> {
    let routes = [
        "echo x > FILE",
        "echo x >> FILE",
        "truncate -s 1 FILE",
        "fallocate -l 9999 FILE",
        "chmod 777 FILE",
        "mv spare FILE",
        "mv FILE moved",
        "ln FILE linked",
        "ln -s FILE way; trap 'rm way' EXIT; echo x >> way",
    ];
    let exchanges = [format!("{EXCHANGE}; exchange spare FILE")];
    routes.map(String::from).into_iter().chain(exchanges).map(|route| route.replace("FILE", file)).collect()
}

pub fn refs(scripts: &[String]) -> Vec<&str> {
    scripts.iter().map(String::as_str).collect()
}

pub const SNAPSHOT: &str = "find . ! -type d -printf '%p %y %m %s %n %T@ %l\\n' -o -printf '%p %m\\n' | sort";

#[test]
fn agent_files_cannot_be_created_or_changed() {
    let project = Project::default();
    project.host(
        "mkdir -p .vscode ready/extensions editor tools .claude; touch spare ready/extensions/x.ts
         for file in .vscode/tasks.json editor/mcp.json tools/env tools/hook.sh twin; do echo host > $file; done
         ln -s tools/env .envrc; ln -s ../tools/hook.sh .claude/hook.sh; ln twin .mcp.json; ln -s absent/config .codex",
    );
    let before = project.host(SNAPSHOT);
    let mut session = project.serve(&["--root"]);
    session.denied("agent-file", &refs(&routes_to(".vscode/tasks.json")));
    session.denied(
        "agent-file",
        &[
            "mkdir .pi",
            "mkdir .PI",
            "touch .vmtool.toml",
            "mkfifo .agents",
            "ln -s ready .pi",
            "ln spare opencode.json",
            "mv ready .pi",
            "mv editor .cursor",
            "ln -s editor .cursor",
            "mv .vscode elsewhere",
            "rm .vscode/tasks.json",
            "touch .claude/settings.json",
            "touch /run/vmtool/shares/0/.vmtool.toml",
            // What the user's own links lead to.
            "echo x > tools/env",
            "echo x > tools/hook.sh",
            "mv tools old",
            "ln -sfn spare .envrc",
            "echo x >> twin",
            "ln -s ready absent",
        ],
    );
    session.denied("uninspectable", &["chmod 0 .vscode"]);
    session.denied(
        "instruction-link",
        &["ln -s /etc/hostname AGENTS.md", "ln -s /etc/hostname way; trap 'rm way' EXIT; mv way CLAUDE.md"],
    );
    let refused = session.call("write", json!({"path": ".pi/settings.json", "content": "{}"}));
    let text = refused["content"][0]["text"].as_str().unwrap();
    assert!(
        refused["isError"] == true
            && text.contains("\n\n[vmtool: rule agent-file refused .pi: ")
            && text.contains("allow-write"),
        "{text}"
    );
    assert_eq!(project.host(SNAPSHOT), before);

    assert_eq!(session.allowed("cat .envrc .vscode/tasks.json"), "host\nhost\n");
    session.allowed(
        "echo one > AGENTS.md; sed -i s/one/two/ AGENTS.md; cp AGENTS.md CLAUDE.md; echo {} > .vscode/extensions.json
         mkdir -p vendor/.pi vendor/.claude .cursor/rules; touch vendor/{.envrc,.mcp.json,.pi/settings.json} tools/other
         ln -s AGENTS.md vendor/CLAUDE.md; mv vendor third-party; rm -r third-party",
    );

    // The host's later changes count from the next call on.
    project.host("ln -sfn spare .envrc");
    session.denied("agent-file", &["echo x > spare"]);
    session.allowed("echo x > tools/env");
}

#[test]
fn the_config_extends_and_lifts_the_rules_and_a_project_can_only_tighten_them() {
    let project = Project::default();
    project.configure(
        "[guard]\ndeny-write = ['/deploy/*.sh']\nallow-write = ['/.pi/prompts', '/deploy']\n\
         deny-read = ['vault/']\nallow-read = ['.env.test']\nallow-git-config = ['alias.*']\n",
    );
    project.host("mkdir vault scripts; touch scripts/go.sh; echo a | tee vault/a .env .env.test Makefile; git init -q");
    project.write(".vmtool.toml", "[guard]\ndeny-write = ['Makefile']\nallow-read = ['.env']\n");
    let mut session = project.serve(&[]);
    session.denied(
        "deny-write",
        &["mv scripts deploy", "ln -s scripts deploy", "mkdir deploy; touch deploy/go.sh", "echo x > Makefile"],
    );
    session.denied("deny-read", &["cat vault/a", "mv vault open"]);
    session.denied("secret", &["cat .env"]);
    session.allowed(
        "touch deploy/notes; mkdir -p .pi/prompts; touch .pi/prompts/a.md; cat .env.test; git config alias.st status",
    );
    session.denied("agent-file", &["touch .pi/settings.json"]);
    assert!(
        session.notices[0].contains("ignored: guard.allow-read; review it with 'vmtool approve'"),
        "{:?}",
        session.notices
    );
    drop(session);

    run(&mut project.vmtool(&["approve"])).refused("pass --yes");
    assert!(run(&mut project.vmtool(&["approve", "--yes"])).ok().contains("  | allow-read = ['.env']"));
    assert_eq!(project.exec(&[], "cat .env").ok(), "a\n");
    let is_approved =
        |folder: &str| !run(&mut project.vmtool(&["status", "--workspace", folder])).ok().contains("is not approved");
    project.host("mkdir ../copy; cp .vmtool.toml ../copy");
    assert!(is_approved(".") && !is_approved("../copy"));
    project.host("echo >> .vmtool.toml");
    assert!(!is_approved("."));
    project.host("ln -sf .env .vmtool.toml");
    project.exec(&[], "true").refused("it is not a regular file");
}

#[test]
fn what_the_host_links_into_the_workspace_is_guarded_there() {
    let mut project = Project::default();
    project.host(
        "mkdir -p bin hooks plugin ~/.pi/agent/extensions; mv ~/.config/vmtool/config.toml settings.toml
         ln -s $PWD/settings.toml ~/.config/vmtool/config.toml; ln -s $PWD/plugin ~/.pi/agent/extensions/plugin
         git config --file gitconfig core.hooksPath $PWD/hooks; ln -s $PWD/gitconfig ~/.gitconfig",
    );
    let path = format!("{}/bin:{}", project.workspace.display(), project.env["PATH"]);
    project.env.insert("PATH".into(), path);
    let mut session = project.serve(&["--root"]);
    session.denied(
        "host-file",
        &["touch bin/vmtool", "touch plugin/index.ts", "echo >> gitconfig", "touch hooks/pre-commit"],
    );
    session.sh("not cat settings.toml; not touch settings.toml; touch bin/other; git init -q new");
}
