//! The VM's life follows Pi's session, and the user and the model are told about it.

use serde_json::json;
use vmtool_tests::{descendants, is_alive, run, setting, wait_until};

use crate::driver::{BOOT_ID, Pi, assert_in_guest, assert_nothing_left, model, ok, project, source};

pub fn machine() -> &'static str {
    if setting("VMTOOL_TEST_BACKEND") == "qemu" { "qemu (emulated)" } else { "kvm" }
}

#[test]
fn the_vm_boots_unasked_and_is_described() {
    let project = project();
    let mut pi = Pi::sandboxed(&project, &[]);
    wait_until("the footer changes", 180, || pi.footers().len() > 1);
    assert_eq!(pi.footers(), ["vmtool: starting".to_owned(), format!("vmtool: {}", machine())]);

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

    pi.prompt("hello");
    let sent = pi.seen()["model"].take();
    let tools: Vec<_> = sent["tools"].as_array().unwrap().iter().map(|tool| &tool["name"]).collect();
    assert_eq!(tools, ["read", "bash", "edit", "write"]);
    let prompt = sent["systemPrompt"].as_str().unwrap();
    assert!(prompt.contains("<cwd>\n/workspace\n</cwd>") && !prompt.contains(project.workspace.to_str().unwrap()));

    let serve = rustix::process::Pid::from_raw(pi.serve_pid().cast_signed());
    assert_eq!(rustix::process::getpgid(serve).ok(), serve, "Ctrl+C signals Pi's process group");

    let processes = descendants(pi.pid);
    pi.quit();
    assert_nothing_left(&project, &processes);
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
    let first_session = pi.session_file();
    let resume = json!({"type": "switch_session", "sessionPath": first_session});
    for switch in [json!({"type": "new_session"}), resume, json!({"type": "clone"})] {
        let (session, footers) = (pi.session_file(), pi.footers().len());
        pi.rpc(switch);
        assert_ne!(pi.session_file(), session);
        assert_eq!(pi.guest_boot_id(), first_vm);
        assert_eq!(pi.footers()[footers..], [format!("vmtool: {}", machine())]);
    }

    let first_serve = pi.serve_pid();
    project.configure("[env.set]\nADDED = \"later\"\n");
    pi.reload();
    assert!(!is_alive(first_serve));
    assert_ne!(pi.guest_boot_id(), first_vm);
    assert_eq!(ok(pi.bash("echo $ADDED")), "later\n");

    let second_serve = pi.serve_pid();
    pi.rpc(json!({"type": "switch_session", "sessionPath": session_elsewhere}));
    assert_eq!(ok(pi.read("/workspace/marker")), "elsewhere\n");
    wait_until("the other workspace's VM ends", 5, || !is_alive(second_serve));
    assert_eq!(pi.notices(), [""; 0]);
    pi.quit();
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
