//! A command's change to an agent file or a hooks folder succeeds in the guest, and waits for the user on the host.

use serde_json::{Value, json};
use vmtool_tests::{Project, RemoteMachine, Session, shared_vm};

const SETTINGS: &str = ".claude/settings.json";

/// Makes the branches `main` and `two`, which differ in an agent file and in an ordinary one, and `topic`, which starts
/// from `main`.
const MAKE_BRANCHES: &str = "git init -qb main; mkdir .claude; echo one | tee .claude/settings.json f > /dev/null
    git add .; git commit -qm one
    git switch -qc two; echo two | tee .claude/settings.json f > /dev/null; git commit -qam two
    git switch -qc topic main; echo topic > g; git add g; git commit -qm topic; git switch -q main";

/// Makes the system calls of Husky's installer, in its order. `$1` is the line that each hook ends up running.
const INSTALL_HOOKS: &str = r#"install_hooks() {
    git config core.hooksPath .husky/_
    rm -f .husky/_/husky.sh; mkdir -p .husky/_; printf '*' > .husky/_/.gitignore
    echo "$1" > "$TMPDIR/runner"; cp "$TMPDIR/runner" .husky/_/h
    for hook in pre-commit commit-msg post-checkout; do
      printf '#!/bin/sh\n. "$(dirname "$0")/h"\n' > .husky/_/$hook; chmod 755 .husky/_/$hook
    done
    echo deprecated > .husky/_/husky.sh
  }; : ${TMPDIR:=$(mktemp -d)}"#;
const RUNNER: &str = r#"'test ! -f .husky/${0##*/} || sh .husky/${0##*/}'"#;
const LIST_HOOKS: &str = "find .husky -type f -printf '%p %m %i %T@ ' -exec cksum {} ';' | sort";

/// Returns the paths of the held changes, as `vmtool held list` gives them.
fn held_paths(project: &Project) -> Vec<String> {
    let listed: Value = serde_json::from_str(&project.run_vmtool("held list --json").ok()).unwrap();
    let files = listed["files"].as_array().unwrap().iter();
    files.map(|file| file["path"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
fn assert_nothing_is_held(project: &Project) {
    assert_eq!(held_paths(project), [""; 0]);
}

#[test]
fn a_switch_across_an_agent_file_is_whole_and_switching_back_drops_the_change() {
    let (project, mut session) = shared_vm();
    project.host(MAKE_BRANCHES);
    let note = session.held("git switch -q two");
    assert!(note.starts_with("[vmtool: held .claude/settings.json: ") && !note.contains("allow"), "{note}");
    assert_eq!(session.allowed("git status --short; cat .claude/settings.json f"), "two\ntwo\n");
    assert_eq!(project.host("cat .claude/settings.json f"), "one\ntwo\n");
    assert_eq!(held_paths(&project), [SETTINGS]);
    let info = session.call("info", json!({}));
    assert_eq!(info["held"], 1);

    session.allowed("echo three > f; git commit -qam three");
    assert_eq!(project.host("git show HEAD:.claude/settings.json"), "two\n");

    session.allowed("git switch -q main");
    assert_nothing_is_held(&project);
    assert_eq!(project.host("git status --short"), "");
}

#[test]
fn a_rebase_across_an_agent_file_is_whole() {
    let (project, mut session) = shared_vm();
    project.host(MAKE_BRANCHES);
    session.held("git rebase -q two topic");
    assert_eq!(session.allowed("git status --short; git log --format=%s"), "topic\ntwo\none\n");
    assert_eq!(project.read(SETTINGS), "one\n");
    project.run_vmtool("held accept --yes").ok();
    assert_eq!(project.host("git status --short; cat .claude/settings.json"), "two\n");
}

#[test]
fn installing_hooks_leaves_the_hosts_hooks_as_they_are() {
    let (project, mut session) = shared_vm();
    project.host(&format!(
        "git init -qb main; {INSTALL_HOOKS}; install_hooks {RUNNER}
         echo 'echo ran >> .git/ran' > .husky/pre-commit; git add .; git commit -qm one; rm .git/ran"
    ));
    let before = project.host(LIST_HOOKS);
    session.allowed(&format!("{INSTALL_HOOKS}; install_hooks {RUNNER}"));
    assert_nothing_is_held(&project);

    session.held(&format!("{INSTALL_HOOKS}; install_hooks 'echo newer >> .git/ran'"));
    assert_eq!(held_paths(&project), [".husky/_/h"]);
    session.allowed("git commit -q --allow-empty -m guest");
    assert_eq!(project.host("git commit -q --allow-empty -m host; cat .git/ran"), "newer\nnewer\nran\n");
    assert_eq!(project.host(LIST_HOOKS), before);
}

#[test]
fn a_worktree_can_be_added_to_a_project_with_hooks() {
    let (project, mut session) = shared_vm();
    project.host(&format!(
        "git init -qb main; {INSTALL_HOOKS}; install_hooks {RUNNER}
         echo true > .husky/pre-commit; echo 1 > f; git add .; git commit -qm one"
    ));
    session.allowed("git worktree add -q tree");
    session.held(&format!("cd tree; {INSTALL_HOOKS}; install_hooks {RUNNER}"));
    assert_eq!(session.allowed("git -C tree status --short; cat tree/.husky/pre-commit"), "true\n");
    assert_eq!(project.host("cat tree/f; test ! -e tree/.husky/_"), "1\n");
    session.allowed("git worktree remove tree");
    assert_nothing_is_held(&project);
    project.host("test ! -e tree");
}

#[test]
fn a_new_worktrees_hooks_are_held() {
    let (project, mut session) = shared_vm();
    project.host(
        "git init -qb main; mkdir hooks; echo true > hooks/pre-commit; git add .; git commit -qm one
         git config core.hooksPath hooks",
    );
    session.held("git worktree add -q tree");
    assert_eq!(session.allowed("git -C tree status --short"), "");
    project.host("test ! -e tree/hooks/pre-commit");
}

#[test]
fn everyday_commands_work_on_agent_files_and_accepting_gives_their_result() {
    let (project, mut session) = shared_vm();
    let make = "mkdir -p .claude/commands .pi/old ready; for file in .envrc .mcp.json .claude/commands/{a,b} .pi/old/c in ready/d
        do echo $file > $file; done";
    let scripts = [
        "sed -i s/envrc/new/ .envrc",
        "mv in .claude/in",
        "mv .mcp.json out",
        "rm -rf .pi",
        "mv ready .agents",
        "chmod +x .claude/commands/a",
    ];
    let list = "find . -type f -printf '%p %m ' -exec cat {} ';' -o -printf '%p\\n' | sort";
    let list_guarded = "find .envrc .mcp.json .claude .pi -printf '%p %m %s %T@\\n' | sort; test ! -e .agents";
    let expected = project.host(&format!("mkdir ../native; cd ../native; {make}; {}; {list}", scripts.join("; ")));
    project.host(make);
    let before = project.host(list_guarded);
    for script in scripts {
        session.held(script);
    }
    assert_eq!(session.allowed(list), expected);
    assert_eq!(project.host(list_guarded), before);
    project.run_vmtool("held accept --yes").ok();
    assert_eq!((project.host(list), session.sh(list)), (expected.clone(), expected));
}

#[test]
fn the_users_decision_reaches_a_live_session() {
    let (project, mut session) = shared_vm();
    project.write(".envrc", "host\n");
    session.held("echo guest > .envrc; echo new > .mcp.json");
    assert!(project.run_vmtool("held diff").ok().contains("-host\n+guest\n"));
    project.run_vmtool("held drop --yes").ok();
    session.sh("test $(cat .envrc) = host; test ! -e .mcp.json");

    session.held("echo guest > .envrc");
    project.run_vmtool("held accept --yes").ok();
    assert_eq!(project.read(".envrc"), "guest\n");
    project.write(".envrc", "later\n");
    session.sh("test $(cat .envrc) = later");
}

#[test]
fn only_the_content_that_was_reviewed_can_be_settled() {
    let (project, mut session) = shared_vm();
    session.held("echo harmless > .envrc");
    let review = session.call("unstable/reviewHeld", json!({}));
    assert!(review["diff"].as_str().unwrap().contains("+harmless\n"), "{review}");
    session.held("echo harmful! > .envrc");
    for accept in [true, false] {
        let id = session.begin("unstable/settleHeld", json!({"digest": review["digest"], "accept": accept}));
        let response = session.finish(id);
        assert!(response["error"]["message"].as_str().is_some_and(|text| text.contains("no longer")), "{response}");
    }
    assert_eq!((project.host("ls -A"), held_paths(&project)), (String::new(), vec![".envrc".to_owned()]));
}

#[test]
fn undo_takes_a_held_change_back() {
    let (project, mut session) = shared_vm();
    project.host("echo host | tee .envrc f");
    session.held("echo first > .envrc");
    session.held("echo second | tee .envrc f");
    project.run_vmtool("undo --yes").ok();
    session.sh("test \"$(cat .envrc f)\" = $'first\\nhost'");
    project.run_vmtool("undo --yes").ok();
    session.sh("test $(cat .envrc) = host");
    assert_eq!(project.read(".envrc"), "host\n");
    assert_nothing_is_held(&project);
}

#[test]
fn the_file_tools_are_refused_as_are_changes_to_git_and_to_secrets() {
    let (project, mut session) = shared_vm();
    project.host("git init -q; echo host | tee .envrc .env");
    let edit = json!({"path": ".envrc", "edits": [{"oldText": "host", "newText": "guest"}]});
    let write_by_host_path = json!({"path": project.workspace.join(".pi/a"), "content": ""});
    for (tool, arguments) in
        [("edit", edit), ("write", json!({"path": ".envrc", "content": ""})), ("write", write_by_host_path)]
    {
        let text = session.text(tool, arguments);
        assert!(text.contains("\n\n[vmtool: rule agent-file refused ."), "{text}");
    }
    session.denied("git-hook", &["touch .git/hooks/pre-commit"]);
    session.denied("git-config", &["git config core.fsmonitor ./x", "git config core.hooksPath hooks"]);
    session.denied("secret", &["echo x > .env"]);
    assert_nothing_is_held(&project);

    session.held("echo guest > .envrc");
    let text = session.text("write", json!({"path": ".envrc", "content": ""}));
    assert!(text.contains("\n\n[vmtool: rule agent-file refused .envrc"), "{text}");
    assert_eq!(session.allowed("cat .envrc"), "guest\n");
}

#[test]
fn a_write_through_a_symlink_does_not_reach_an_agent_file() {
    let (project, mut session) = shared_vm();
    project.host("echo host > .envrc; ln -s .envrc way");
    let text = session.text("write", json!({"path": "way", "content": "guest\n"}));
    assert!(text.contains("[vmtool: held .envrc: ") || text.contains("[vmtool: rule agent-file refused "), "{text}");
    assert_eq!(project.read(".envrc"), "host\n");
}

#[test]
fn other_vms_see_a_held_change_and_the_user_is_told_of_it() {
    let project = Project::default();
    project.write(".envrc", "host\n");
    let mut running = project.serve(&[]);
    running.call("initialize", json!({"protocolVersion": 1, "interactive": true}));
    assert_eq!(running.allowed("cat .envrc; ls -A"), "host\n.envrc\n");

    running.held("echo first > .envrc; touch f");
    let receipt = running.next_receipt();
    assert!(receipt.starts_with("created f") && receipt.ends_with(". Held for your review: .envrc"), "{receipt}");

    let later = project.exec(&["--no-undo"], "cat .envrc; echo second | tee .envrc > .mcp.json");
    assert!(later.stderr.contains("vmtool: held for your review: .envrc, .mcp.json; see 'vmtool held"), "{later:?}");
    assert_eq!(later.ok(), "first\n");
    the_audit_log_has_the_held_change(&project, &mut running);

    assert_eq!(running.allowed("cat .envrc .mcp.json"), "second\nsecond\n");
    assert_eq!(project.host("ls -A; cat .envrc"), ".envrc\nf\nhost\n");
    assert_eq!(running.call("info", json!({}))["refused"], json!([]));
}

fn the_audit_log_has_the_held_change(project: &Project, session: &mut Session) {
    let id = session.id();
    let log = project.read(project.outside(&format!("home/.local/state/vmtool/log/{id}.jsonl")));
    let last: Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    let path = project.workspace.join(".envrc");
    assert_eq!(last["denials"], json!([{"rule": "agent-file", "path": path, "detail": null, "held": true}]));
    assert!(project.run_vmtool(&format!("log --session {id}")).ok().contains("held by agent-file: "));
}

#[test]
fn a_project_can_have_changes_refused_without_an_approval() {
    let project = Project::default();
    project.write(".vmtool.toml", "[guard]\nhold = false\n");
    project.host("git init -q; git config core.hooksPath hooks; mkdir hooks");
    let mut session = project.serve(&[]);
    session.denied("agent-file", &["echo x > .envrc", "rm .vmtool.toml"]);
    session.denied("git-hook", &["touch hooks/pre-commit"]);
    assert_nothing_is_held(&project);
}

#[test]
fn a_full_state_disk_is_named_with_the_cure() {
    let project = Project::default();
    let script = "mkdir -p ~/.local/state/vmtool; mount -t tmpfs -o size=1m,mode=700 tmpfs ~/.local/state/vmtool
        exec setpriv --inh-caps=-all --ambient-caps=-all \"$0\" serve --no-undo";
    let mut session = Session::start(&mut project.in_namespace(script));
    let text = session.text("bash", json!({"command": "head -c 2M /dev/zero > .envrc; rm .envrc"}));
    let folder = project.outside("home/.local/state/vmtool");
    let note = format!("[vmtool: a write failed for lack of space in {} on the host", folder.display());
    assert!(text.contains("No space left on device") && text.contains(&note), "{text}");
    session.held("echo small > .envrc");
}

#[test]
fn held_changes_are_settled_on_a_remote_machine() {
    let project = Project::default();
    let remote = RemoteMachine::start(&project, "");
    let mut session = project.serve(&[]);
    session.held("echo guest > .envrc");
    let digest = session.call("unstable/reviewHeld", json!({}))["digest"].clone();
    assert_eq!(remote.project.host("ls -A"), "");
    session.call("unstable/settleHeld", json!({"digest": digest, "accept": true}));
    assert_eq!((remote.project.read(".envrc"), project.host("ls -A")), ("guest\n".to_owned(), String::new()));
}
