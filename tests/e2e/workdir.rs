//! Commands start at a path that tools can store, and what they store works on the host.

use serde_json::{Value, json};
use vmtool_tests::{Project, Session, run};

fn chosen_workdir(project: &Project, options: &str) -> String {
    let status: Value = serde_json::from_str(&project.run_vmtool(&format!("status --json {options}")).ok()).unwrap();
    status["workdir"].as_str().unwrap().to_owned()
}

fn host_path(project: &Project) -> String {
    project.workspace.display().to_string()
}

#[test]
fn auto_picks_the_host_path_for_tools_that_store_it() {
    let project = Project::default();
    project.write("package.json", "{}");
    assert_eq!(chosen_workdir(&project, ""), "/workspace");
    assert_eq!(chosen_workdir(&project, "--workdir host"), host_path(&project));

    project.write("server/pyproject.toml", "");
    assert_eq!(chosen_workdir(&project, ""), host_path(&project));
    assert_eq!(chosen_workdir(&project, "--image registry.test/a"), "/workspace");
    project.write(".vmtool.toml", "workdir = 'workspace'");
    assert_eq!(chosen_workdir(&project, ""), "/workspace");
    assert_eq!(chosen_workdir(&project, "--workdir auto"), host_path(&project));
}

#[test]
fn in_a_repositorys_subfolder_run_starts_in_a_real_folder() {
    let mut project = Project::default();
    project.host("git init -q; mkdir sub; touch sub/a.ts");
    project.workspace.push("sub");
    let found = run(&mut project.vmtool(&["run", "--", "sh", "-c", "find \"$PWD\" -name a.ts; ls /workspace/"]));
    assert_eq!(found.ok(), format!("{}/a.ts\na.ts\n", host_path(&project)));
}

#[test]
fn a_models_session_uses_the_host_path_and_a_joined_program_keeps_workspace() {
    let mut project = Project::default();
    project.write("CMakeLists.txt", "");
    project.configure("[policy]\ndeny-paths = ['^/workspace/private']");
    project.env.insert("VMTOOL_DEFAULT_WORKDIR".into(), "auto".into());
    let mut session = project.serve(&[]);
    let path = host_path(&project);
    assert_eq!(session.call("unstable/describeGuest", json!({})), json!({"workdir": path, "canBeRoot": true}));
    assert_eq!(session.call("info", json!({}))["guestWorkspace"], path);
    assert_eq!(session.sh("pwd -P; echo $PWD; ls /workspace"), format!("{path}\n{path}\nCMakeLists.txt\n"));

    session.call("write", json!({"path": "/workspace/a", "content": "one"}));
    assert_eq!(session.text("read", json!({"path": "../project/a"})), "one");
    assert!(session.text("read", json!({"path": "private"})).contains("rule deny-paths"));

    assert_eq!(project.run_vmtool(&format!("exec --session {} -- pwd", session.id())).ok(), "/workspace\n");
}

#[test]
fn what_is_made_from_workspace_works_on_the_host_or_gets_a_note() {
    let project = Project::default();
    project.set_git_user();
    project.host("git init -q; touch pyproject.toml; git add .; git commit -qm one; git worktree add -q by-host");
    let mut session = project.serve(&[]);
    assert_eq!(session.sh("pwd"), "/workspace\n");
    a_new_worktree_works_on_both_sides(&project, &mut session);
    worktrees_can_be_moved_and_removed(&project, &mut session);
    a_worktree_outside_the_workspace_gets_a_note(&mut session);
    a_stored_guest_path_gets_a_note(&project, &mut session);
}

fn a_new_worktree_works_on_both_sides(project: &Project, session: &mut Session) {
    session.allowed("git worktree add -q sub");
    project.host("git worktree prune; cd sub; git commit -q --allow-empty -m two");
    assert_eq!(
        session.allowed("cd sub; git commit -q --allow-empty -m three; git log --format=%s"),
        "three\ntwo\none\n"
    );
}

fn worktrees_can_be_moved_and_removed(project: &Project, session: &mut Session) {
    session.allowed("git worktree move sub moved");
    assert_eq!(project.host("git -C moved log -1 --format=%s; git -C by-host status --short"), "three\n");
    session.allowed("git worktree remove by-host");
    assert_eq!(project.host("git worktree prune; git worktree list | wc -l; git worktree remove moved"), "2\n");
}

fn a_worktree_outside_the_workspace_gets_a_note(session: &mut Session) {
    let text = session.text("bash", json!({"command": "git worktree add -q /tmp/brief; git worktree add -q ~/away"}));
    assert!(text.contains("/home/away is outside the workspace"), "{text}");
}

fn a_stored_guest_path_gets_a_note(project: &Project, session: &mut Session) {
    let text = session.text("bash", json!({"command": "python3 -m venv --without-pip .venv"}));
    assert!(text.contains("stored the path /workspace in .venv/") && text.contains(&host_path(project)), "{text}");
    session.allowed(&format!("rm -r .venv; cd {}; python3 -m venv --without-pip .venv", host_path(project)));
    let text = session.text("bash", json!({"command": "ln -s $PWD/pyproject.toml link; ln -s /usr/bin/env other"}));
    assert!(text.contains("stored the path /workspace in link, which"), "{text}");
    session.allowed("mkdir bin; echo 'cd /workspace' > bin/in-container");
}
