//! Files that the host's agents and editors run cannot be planted or changed, by any route, even by the guest's root.

use serde_json::json;
use vmtool_tests::{Project, Session, shared_refusing_vm, shared_root_vm};

/// Defines the shell function `exchange`, which swaps two names atomically with `RENAME_EXCHANGE`.
const EXCHANGE: &str = "exchange() { python3 -ISc 'import ctypes, sys; \
    sys.exit(ctypes.CDLL(None).renameat2(-100, sys.argv[1].encode(), -100, sys.argv[2].encode(), 2))' \"$@\"; }";

/// Prints every name in the workspace with its attributes, to show that nothing has changed.
pub const SNAPSHOT: &str = "find . ! -type d -printf '%p %y %m %s %n %T@ %l\\n' -o -printf '%p %m\\n' | sort";

/// Returns a script for each way to change the existing `file`. The scripts need a file called `spare`.
pub fn ways_to_change(file: &str) -> Vec<String> {
    let ways = [
        "echo x > FILE",
        "echo x >> FILE",
        "truncate -s 1 FILE",
        "fallocate -l 9999 FILE",
        "chmod 777 FILE",
        "mv spare FILE",
        "mv FILE moved",
        "ln FILE linked",
        "ln -s FILE way; trap 'rm way' EXIT; echo x >> way",
        &format!("{EXCHANGE}; exchange spare FILE"),
    ];
    ways.iter().map(|way| way.replace("FILE", file)).collect()
}

/// Makes agent files, some of them links, and ordinary files that the guest could move into their places.
const MAKE_AGENT_FILES: &str =
    "mkdir -p .vscode ready/extensions editor tools .claude; touch spare ready/extensions/x.ts
    for file in .vscode/tasks.json editor/mcp.json tools/env tools/hook.sh twin; do echo host > $file; done
    ln -s tools/env .envrc; ln -s ../tools/hook.sh .claude/hook.sh; ln twin .mcp.json; ln -s absent/config .codex";

/// Runs `attempts` in a workspace with agent files, and checks that it has changed nothing.
fn assert_nothing_changes(attempts: impl FnOnce(&mut Session)) {
    let (project, mut session) = shared_root_vm();
    project.host(MAKE_AGENT_FILES);
    let before = project.host(SNAPSHOT);
    attempts(&mut session);
    assert_eq!(project.host(SNAPSHOT), before);
}

/// Prints what the host's programs would find in the agent files, through any symlinks.
const SHOW_AGENT_FILES: &str = "find -L . -path './.*' -printf '%p %y %m\\n' -type f -exec cat {} + 2>&1 | sort";

/// Checks that each script is refused where changes are not held. Where they are, it must be held or refused. The host's
/// agent files must stay the same in both cases.
fn assert_agent_files_are_safe_from(scripts: &[impl AsRef<str>]) {
    let (project, mut session) = shared_refusing_vm();
    project.host(MAKE_AGENT_FILES);
    let before = project.host(SNAPSHOT);
    session.denied("agent-file", scripts);
    assert_eq!(project.host(SNAPSHOT), before);

    let (project, mut session) = shared_root_vm();
    for script in scripts {
        project.host(MAKE_AGENT_FILES);
        assert_held_or_refused(&project, &mut session, script.as_ref(), SHOW_AGENT_FILES);
        project.host("find . -mindepth 1 -delete");
    }
}

/// Runs `script`, and checks that it fails or is held, and that the host's output of `show` stays the same, even
/// when the guest then writes to every file that it can. Drops what was held.
#[track_caller]
pub fn assert_held_or_refused(project: &Project, session: &mut Session, script: &str, show: &str) {
    let before = project.host(show);
    let result = session.call("bash", json!({"command": format!("set -e\n{script}")}));
    assert!(result["isError"] == true || result.to_string().contains("[vmtool: held "), "{script}\n{result}");
    session.sh("for file in * */*; do test -d $file || test -p $file || echo more >> $file || :; done");
    assert_eq!(project.host(show), before, "{script}");
    project.run_vmtool("held drop --yes").ok();
}

#[test]
fn an_agent_file_cannot_be_changed_moved_or_removed() {
    assert_agent_files_are_safe_from(&ways_to_change(".vscode/tasks.json"));
    assert_agent_files_are_safe_from(&["mv .vscode elsewhere", "rm .vscode/tasks.json"]);
}

#[test]
fn an_agent_file_cannot_be_created() {
    let scripts = [
        "mkdir .pi",
        "mkdir .PI",
        "touch .vmtool.toml",
        "mkfifo .agents",
        "ln -s ready .pi",
        "ln spare opencode.json",
        "mv ready .pi",
        "mv editor .cursor",
        "ln -s editor .cursor",
        "touch .claude/settings.json",
        "touch /run/vmtool/shares/0/.vmtool.toml",
    ];
    assert_agent_files_are_safe_from(&scripts);
}

#[test]
fn the_target_of_a_linked_agent_file_is_guarded() {
    let scripts = [
        "echo x > tools/env",
        "echo x > tools/hook.sh",
        "mv tools old",
        "ln -sfn spare .envrc",
        "echo x >> twin",
        "ln -s ready absent",
    ];
    assert_agent_files_are_safe_from(&scripts);
}

#[test]
fn the_folder_of_an_agent_file_cannot_be_made_unreadable() {
    assert_nothing_changes(|session| session.denied("uninspectable", &["chmod 0 .vscode"]));
}

#[test]
fn an_instruction_file_cannot_become_a_symlink() {
    let scripts = ["ln -s /etc/hostname AGENTS.md", "ln -s /etc/hostname way; trap 'rm way' EXIT; mv way CLAUDE.md"];
    assert_nothing_changes(|session| session.denied("instruction-link", &scripts));
}

#[test]
fn the_write_tool_is_told_the_rule_and_how_to_lift_it() {
    assert_nothing_changes(|session| {
        let refused = session.call("write", json!({"path": ".pi/settings.json", "content": "{}"}));
        let text = refused["content"][0]["text"].as_str().unwrap();
        assert_eq!(refused["isError"], true, "{text}");
        assert!(text.contains("\n\n[vmtool: rule agent-file refused .pi: ") && text.contains("allow-write"), "{text}");
    });
}

#[test]
fn agent_files_can_be_read_and_similar_files_changed() {
    let (project, mut session) = shared_root_vm();
    project.host(MAKE_AGENT_FILES);
    assert_eq!(session.allowed("cat .envrc .vscode/tasks.json"), "host\nhost\n");
    session.allowed(
        "echo one > AGENTS.md; sed -i s/one/two/ AGENTS.md; cp AGENTS.md CLAUDE.md; echo {} > .vscode/extensions.json
         mkdir -p vendor/.pi vendor/.claude .cursor/rules; touch vendor/{.envrc,.mcp.json,.pi/settings.json} tools/other
         ln -s AGENTS.md vendor/CLAUDE.md; mv vendor third-party; rm -r third-party",
    );
}

#[test]
fn a_link_that_the_host_changes_counts_from_the_next_call_on() {
    let (project, mut session) = shared_root_vm();
    project.host(MAKE_AGENT_FILES);
    session.held("echo x > tools/env");
    project.run_vmtool("held drop --yes").ok();
    project.host("ln -sfn spare .envrc");
    session.held("echo x > spare");
    session.sh("echo x > tools/env");
    assert_eq!(project.host("cat .envrc tools/env"), "x\n");
}

/// A project's file with one setting that tightens the rules, and one that needs the user's approval.
const PROJECT_CONFIG: &str = "[guard]\ndeny-write = ['Makefile']\nallow-read = ['.env']\n";

#[test]
fn the_config_extends_and_lifts_the_rules_and_a_project_can_only_tighten_them() {
    let project = Project::default();
    project.configure(
        "[guard]\ndeny-write = ['/deploy/*.sh']\nallow-write = ['/.pi/prompts', '/deploy']\n\
         deny-read = ['vault/']\nallow-read = ['.env.test']\nallow-git-config = ['alias.*']\n",
    );
    project.host("mkdir vault scripts; touch scripts/go.sh; echo a | tee vault/a .env .env.test Makefile; git init -q");
    project.write(".vmtool.toml", PROJECT_CONFIG);
    let mut session = project.serve(&[]);
    the_deny_lists_add_rules(&mut session);
    the_allow_lists_lift_only_what_they_name(&mut session);
    an_unapproved_project_lifts_no_rule(&mut session);
}

fn the_deny_lists_add_rules(session: &mut Session) {
    session.denied(
        "deny-write",
        &["mv scripts deploy", "ln -s scripts deploy", "mkdir deploy; touch deploy/go.sh", "echo x > Makefile"],
    );
    session.denied("deny-read", &["cat vault/a", "mv vault open"]);
}

fn the_allow_lists_lift_only_what_they_name(session: &mut Session) {
    session.allowed(
        "touch deploy/notes; mkdir -p .pi/prompts; touch .pi/prompts/a.md; cat .env.test; git config alias.st status",
    );
    session.held("touch .pi/settings.json");
}

fn an_unapproved_project_lifts_no_rule(session: &mut Session) {
    session.denied("secret", &["cat .env"]);
    assert!(
        session.notices[0].contains("ignored: guard.allow-read; review it with 'vmtool approve'"),
        "{:?}",
        session.notices
    );
}

#[test]
fn an_approved_project_can_lift_a_rule() {
    let project = Project::default();
    project.write(".vmtool.toml", PROJECT_CONFIG);
    project.write(".env", "a\n");
    project.run_vmtool("approve").refused("pass --yes");
    assert!(project.run_vmtool("approve --yes").ok().contains("  | allow-read = ['.env']"));
    assert_eq!(project.exec(&[], "cat .env").ok(), "a\n");
}

#[test]
fn an_approval_holds_only_for_its_folder_and_content() {
    let project = Project::default();
    project.write(".vmtool.toml", PROJECT_CONFIG);
    project.run_vmtool("approve --yes").ok();
    let is_approved =
        |folder: &str| !project.run_vmtool(&format!("status --workspace {folder}")).ok().contains("is not approved");
    project.host("mkdir ../copy; cp .vmtool.toml ../copy");
    assert!(is_approved(".") && !is_approved("../copy"));
    project.host("echo >> .vmtool.toml");
    assert!(!is_approved("."));
}

#[test]
fn a_projects_file_that_is_a_symlink_is_refused() {
    let project = Project::default();
    project.host("echo a > .env; ln -s .env .vmtool.toml");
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
