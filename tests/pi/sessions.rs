//! The VM's life follows Pi's session, and the user and the model are told about it.

use serde_json::json;
use vmtool_tests::{Project, descendants, is_alive, run, setting, wait_until};

use crate::driver::{BOOT_ID, Pi, assert_in_guest, assert_nothing_left, machine, model, ok, project, source};

#[test]
fn the_vm_boots_before_any_call_and_is_described() {
    let project = project();
    let mut pi = Pi::sandboxed(&project, &[]);
    wait_until("the footer changes", 180, || pi.footers().len() > 1);
    assert_eq!(pi.footers(), ["vmtool: starting".to_owned(), format!("vmtool: {}", machine())]);
    the_vmtool_command_describes_the_session(&project, &mut pi);
    the_model_gets_the_usual_tools_and_the_guests_path(&project, &mut pi);

    let serve = rustix::process::Pid::from_raw(pi.serve_pid().cast_signed());
    assert_eq!(rustix::process::getpgid(serve).ok(), serve, "Ctrl+C signals Pi's process group");

    let processes = descendants(pi.pid);
    pi.quit();
    assert_nothing_left(&project, &processes);
}

fn the_vmtool_command_describes_the_session(project: &Project, pi: &mut Pi) {
    pi.prompt("/vmtool");
    let shown = pi.notices().pop().unwrap();
    let (id, rest) = shown.split_once('\n').unwrap();
    assert!(id.strip_prefix("VM: ").is_some_and(|id| !id.is_empty()), "{shown}");
    let folders = format!("Host folder: {}\nGuest folder: /workspace", project.workspace.display());
    assert!(
        rest.starts_with(&format!("Machine: {}\n{folders}\nShell: /", machine()))
            && rest.ends_with("/bash\nAllowed hosts: none"),
        "{shown}"
    );
}

fn the_model_gets_the_usual_tools_and_the_guests_path(project: &Project, pi: &mut Pi) {
    pi.prompt("hello");
    let sent = pi.seen()["model"].take();
    let tools: Vec<_> = sent["tools"].as_array().unwrap().iter().map(|tool| &tool["name"]).collect();
    assert_eq!(tools, ["read", "bash", "edit", "write"]);
    let prompt = sent["systemPrompt"].as_str().unwrap();
    assert!(prompt.contains("<cwd>\n/workspace\n</cwd>") && !prompt.contains(project.workspace.to_str().unwrap()));
}

#[test]
fn in_a_python_project_the_model_works_at_the_host_path() {
    let project = project();
    project.write("pyproject.toml", "");
    let path = project.workspace.display().to_string();
    let mut pi = Pi::sandboxed(&project, &[]);
    pi.prompt("hello");
    let prompt = pi.seen()["model"]["systemPrompt"].as_str().unwrap().to_owned();
    assert!(prompt.contains(&format!("<cwd>\n{path}\n</cwd>")) && !prompt.contains(" /workspace"), "{prompt}");
    assert_eq!(ok(pi.bash("python3 -m venv --without-pip .venv; pwd -P")), format!("{path}\n"));
    assert_eq!(ok(pi.bang("pwd -P")), format!("{path}\n"));
    pi.quit();
    assert_eq!(project.host(". .venv/bin/activate; command -v python"), format!("{path}/.venv/bin/python\n"));
}

#[test]
fn a_switch_keeps_the_vm_unless_it_is_a_reload_or_leaves_the_workspace() {
    let (project, elsewhere) = (project(), project());
    elsewhere.write("marker", "elsewhere\n");
    let mut pi = Pi::plain(&elsewhere, &[]);
    pi.prompt("hello");
    let session_elsewhere = pi.session_file();
    pi.quit();

    let mut pi = Pi::sandboxed(&project, &["-e", &source("tests/pi/reload.mjs")]);
    let first_vm = pi.guest_boot_id();
    a_switch_within_the_workspace_keeps_the_vm(&mut pi, &first_vm);
    a_reload_starts_a_new_vm_with_the_new_config(&project, &mut pi, &first_vm);
    a_switch_to_another_workspace_ends_the_vm(&mut pi, &session_elsewhere);
    assert_eq!(pi.notices(), [""; 0]);
    pi.quit();
}

fn a_switch_within_the_workspace_keeps_the_vm(pi: &mut Pi, first_vm: &str) {
    let first_session = pi.session_file();
    let resume = json!({"type": "switch_session", "sessionPath": first_session});
    for switch in [json!({"type": "new_session"}), resume, json!({"type": "clone"})] {
        let session = pi.session_file();
        let footers = pi.footers().len();
        pi.rpc(switch);
        assert_ne!(pi.session_file(), session);
        assert_eq!(pi.guest_boot_id(), first_vm);
        assert_eq!(pi.footers()[footers..], [format!("vmtool: {}", machine())]);
    }
}

fn a_reload_starts_a_new_vm_with_the_new_config(project: &Project, pi: &mut Pi, first_vm: &str) {
    let first_serve = pi.serve_pid();
    project.configure("[env.set]\nADDED = \"later\"\n");
    pi.reload();
    assert!(!is_alive(first_serve));
    assert_ne!(pi.guest_boot_id(), first_vm);
    assert_eq!(ok(pi.bash("echo $ADDED")), "later\n");
}

fn a_switch_to_another_workspace_ends_the_vm(pi: &mut Pi, session_elsewhere: &str) {
    let second_serve = pi.serve_pid();
    pi.rpc(json!({"type": "switch_session", "sessionPath": session_elsewhere}));
    assert_eq!(ok(pi.read("/workspace/marker")), "elsewhere\n");
    wait_until("the other workspace's VM ends", 5, || !is_alive(second_serve));
}

#[test]
fn print_mode_exits_with_or_without_a_call() {
    let project = project();
    let _model = model(&project, json!([{"tool": "bash", "args": {"command": BOOT_ID}}]));
    let print =
        || run(project.command("timeout").args(["180", &setting("PI_BIN"), "-e", &source("extension"), "-p", "go"]));
    assert_in_guest(&format!("{}\n", print().ok().trim_start_matches("Saw: ").trim_end()));
    let during_boot = print();
    assert_eq!(during_boot.stderr, "");
    assert_eq!(during_boot.ok(), "Saw: go\n");
    assert_nothing_left(&project, &[]);
}
