//! Whatever goes wrong, calls fail with the cause, nothing runs on the host, and the next call tries again.

use serde_json::{Value, json};
use vmtool_tests::{Project, descendants, find_helper, is_alive, kill, wait_until};

use crate::driver::{
    ALL_TOOLS, BOOT_ID, Pi, assert_fails, assert_in_guest, assert_nothing_left, machine, ok, project, source, text,
};

const WAIT: &str = "echo ready; sleep 300";

/// Checks that each tool and `!` fail with `cause` and change nothing, and that the user is told.
#[track_caller]
fn assert_every_call_fails(project: &Project, pi: &mut Pi, cause: &str) {
    project.write("file", "old");
    let args = json!({"path": "file", "pattern": "old", "content": "new", "oldText": "old", "newText": "new"});
    for tool in ["read", "write", "edit", "grep", "find", "ls"] {
        assert_fails(pi.tool(tool, args.clone()), cause);
    }
    assert_fails(pi.bash("echo new > file"), cause);
    assert_fails(pi.bang("echo new > file"), cause);
    assert_eq!(project.read("file"), "old");
    assert_eq!(pi.footers().last().unwrap(), "vmtool: no VM");
    assert!(pi.notices().iter().any(|notice| notice.contains(cause)));
}

#[test]
fn without_a_binary_nothing_runs_not_even_one_in_the_workspace() {
    let mut project = project();
    project.env.remove("VMTOOL_BIN");
    project.host(
        "mkdir bin ../links ../bin; ln -s \"$(command -v node)\" ../bin/node
         printf '#!/bin/sh\\n: > ran\\n' > bin/vmtool; chmod +x bin/vmtool
         ln -s \"$PWD/bin\" ../linked; ln -s \"$PWD/bin/vmtool\" ../links/vmtool",
    );
    let folders = ["project/bin", "linked", "links", "bin"].map(|name| project.outside(name).display().to_string());
    project.env.insert("PATH".into(), format!("bin::{}", folders.join(":")));
    let mut pi = Pi::sandboxed(&project, &ALL_TOOLS);
    assert_every_call_fails(&project, &mut pi, "vmtool was not found");
    assert!(!project.workspace.join("ran").exists());

    std::os::unix::fs::symlink(source("tests/pi/fake-serve.mjs"), project.outside("bin/vmtool")).unwrap();
    assert!(ok(pi.read("exposed")).contains("README.md"), "the next call finds the binary");
    pi.quit();
}

#[test]
fn bad_variables_are_named() {
    for (name, value) in [("VMTOOL_BIN", "/no/such/program"), ("VMTOOL_SERVE_ARGS", "--memory 1G")] {
        let mut project = project();
        project.env.insert(name.into(), value.into());
        let mut pi = Pi::sandboxed(&project, &ALL_TOOLS);
        assert_every_call_fails(&project, &mut pi, name);
        pi.quit();
    }
}

#[test]
fn a_bad_config_fails_every_call_until_it_is_fixed() {
    let project = project();
    let reload = source("tests/pi/reload.mjs");
    let mut pi = Pi::sandboxed(&project, &[&ALL_TOOLS[..], &["-e", &reload]].concat());
    project.configure("colour = 1\n");
    pi.reload();
    assert_every_call_fails(&project, &mut pi, "colour");
    pi.rpc(json!({"type": "new_session"}));
    assert_every_call_fails(&project, &mut pi, "colour");

    project.configure("");
    pi.guest_boot_id();
    assert_eq!(pi.footers().pop().unwrap(), format!("vmtool: {}", machine()));
    pi.quit();
}

#[test]
fn a_vm_that_cannot_start_fails_every_call() {
    let mut project = project();
    project.write(project.outside("not-a-folder"), "");
    project.env.insert("XDG_CACHE_HOME".into(), project.outside("not-a-folder").display().to_string());
    let mut pi = Pi::sandboxed(&project, &ALL_TOOLS);
    assert_every_call_fails(&project, &mut pi, "not-a-folder");
    pi.quit();
}

#[test]
fn the_death_of_the_vm_or_of_vmtool_fails_the_calls_in_flight_only() {
    let project = project();
    let mut pi = Pi::sandboxed(&project, &[]);
    let log = pi.bash("seq 3000")["details"]["fullOutputPath"].take();
    let mut boot_id = pi.guest_boot_id();

    for kill_serve in [false, true] {
        let calls = [json!({"bang": WAIT}), json!({"tool": "bash", "args": {"command": WAIT}})];
        let calls = calls.map(|step| pi.begin_until_ready(step));
        let notices = pi.notices().len();
        let serve = pi.serve_pid();
        let vmm = find_helper(serve, "__vmm").unwrap();
        kill(if kill_serve { serve } else { vmm });
        for call in calls {
            assert_fails(pi.finish(call), if kill_serve { "vmtool serve was killed by SIGKILL" } else { "VM" });
        }

        let next = ok(pi.bash(BOOT_ID));
        let (new_id, note) = next.split_once("\n\n").unwrap_or_else(|| panic!("the model is not told: {next}"));
        assert!(note.trim().starts_with("[vmtool") && note.contains("new VM"), "{next}");
        assert_in_guest(&format!("{new_id}\n"));
        assert_ne!(format!("{new_id}\n"), boot_id);
        boot_id = pi.guest_boot_id();
        assert!(pi.notices().len() > notices, "the user is not told");
        assert_eq!(ok(pi.bash(&format!("wc -l < {log}"))), "3000\n");
        assert!(!is_alive(vmm));
    }
    pi.quit();
}

/// Starts Pi, kills it when `reach_moment` returns, and checks that no process and no file is left.
fn assert_kill_leaves_nothing(reach_moment: impl FnOnce(&mut Pi)) {
    let project = project();
    let mut pi = Pi::sandboxed(&project, &[]);
    reach_moment(&mut pi);
    let processes = descendants(pi.pid);
    assert!(processes.len() > 1, "{processes:?}");
    kill(pi.pid);
    assert_nothing_left(&project, &processes);
}

#[test]
fn a_pi_that_is_killed_during_the_boot_leaves_nothing_behind() {
    assert_kill_leaves_nothing(|pi| wait_until("the machine starts", 180, || find_helper(pi.pid, "__vmm").is_some()));
}

#[test]
fn a_pi_that_is_killed_during_a_command_leaves_nothing_behind() {
    assert_kill_leaves_nothing(|pi| {
        pi.begin_until_ready(json!({"bang": WAIT}));
    });
}

#[test]
fn replies_are_checked_and_bounded() {
    let mut project = project();
    project.env.insert("VMTOOL_BIN".into(), source("tests/pi/fake-serve.mjs"));
    let mut pi = Pi::sandboxed(&project, &[]);
    a_malformed_reply_fails_its_call(&mut pi);
    a_long_reply_is_cut(&mut pi);
    a_reply_cannot_expose_a_host_file(&mut pi);
    an_images_caption_is_replaced_but_keeps_its_note(&mut pi);
    terminal_escapes_are_removed_from_the_description(&mut pi);
    a_server_that_breaks_the_protocol_is_replaced(&mut pi);
    pi.quit();
}

/// Returns a tool's result as JSON. The fake server answers a `read` of that "path" with it.
fn reply(content: Value, details: Value) -> String {
    json!({"content": content, "details": details, "isError": false}).to_string()
}

fn caption() -> Value {
    json!({"type": "text", "text": "caption\n\n[vmtool note]"})
}

fn a_malformed_reply_fails_its_call(pi: &mut Pi) {
    let malformed = [
        "null".to_owned(),
        reply(json!([]), json!({})),
        reply(json!([caption()]), json!({"diff": 1})),
        reply(json!([caption(), {"type": "image", "data": "", "mimeType": "text/html"}]), json!({})),
    ];
    for result in malformed {
        assert_fails(pi.read(result), "malformed reply");
    }
    assert_fails(pi.bash("true"), "malformed reply");
}

fn a_long_reply_is_cut(pi: &mut Pi) {
    assert!(ok(pi.read("long")).len() < 300_000);
}

fn a_reply_cannot_expose_a_host_file(pi: &mut Pi) {
    let log = "/tmp/pi-bash-0123456789abcdef.log";
    assert_eq!(pi.read(reply(json!([caption()]), json!({"fullOutputPath": log})))["details"], json!({}));
    assert!(!ok(pi.read("exposed")).contains(log));
}

fn an_images_caption_is_replaced_but_keeps_its_note(pi: &mut Pi) {
    let pixel = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7";
    let gif = json!({"type": "image", "mimeType": "image/gif", "data": pixel});
    assert_eq!(
        text(&pi.read(reply(json!([caption(), gif]), json!({})))),
        "Read image file [image/gif]\n\n[vmtool note]"
    );
}

fn terminal_escapes_are_removed_from_the_description(pi: &mut Pi) {
    pi.prompt("/vmtool");
    assert!(pi.notices().pop().unwrap().starts_with("VM: ]0;title\n"));
}

fn a_server_that_breaks_the_protocol_is_replaced(pi: &mut Pi) {
    for (path, cause) in [("endless", "exceeds 64 MiB"), ("garbage", "broke the protocol")] {
        assert_fails(pi.read(path), cause);
        assert!(ok(pi.read("exposed")).contains("README.md"), "a new process is told again what to expose");
    }
}

mod slow {
    #[test]
    fn a_pi_that_is_killed_between_calls_leaves_nothing_behind() {
        super::assert_kill_leaves_nothing(|pi| {
            pi.guest_boot_id();
        });
    }
}
