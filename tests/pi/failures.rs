//! Whatever goes wrong, calls fail with the cause, nothing runs on the host, and the next call tries again.

use serde_json::json;
use vmtool_tests::{Project, descendants, is_alive, kill, wait_until};

use crate::driver::{
    ALL_TOOLS, BOOT_ID, Pi, assert_fails, assert_in_guest, assert_nothing_left, ok, project, source, text,
};

const WAIT: &str = "echo ready; sleep 300";

fn vmm_pid(ancestor: u32) -> Option<u32> {
    descendants(ancestor).into_iter().find(|(_, line)| line.contains("__vmm")).map(|(pid, _)| pid)
}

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
fn a_bad_config_fails_every_call_until_it_is_mended() {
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
    assert_eq!(pi.footers().pop().unwrap(), format!("vmtool: {}", crate::sessions::machine()));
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
        let (notices, serve) = (pi.notices().len(), pi.serve_pid());
        let vmm = vmm_pid(serve).unwrap();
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

#[test]
fn a_killed_pi_leaves_nothing_behind() {
    let project = project();
    for moment in ["boot", "command", "idle"] {
        let mut pi = Pi::sandboxed(&project, &[]);
        match moment {
            "boot" => wait_until("the machine starts", 180, || vmm_pid(pi.pid).is_some()),
            "command" => drop(pi.begin_until_ready(json!({"bang": WAIT}))),
            _ => drop(pi.guest_boot_id()),
        }
        let processes = descendants(pi.pid);
        assert!(processes.len() > 1, "{processes:?}");
        kill(pi.pid);
        assert_nothing_left(&project, &processes);
    }
}

#[test]
fn replies_are_checked_and_bounded() {
    let mut project = project();
    project.env.insert("VMTOOL_BIN".into(), source("tests/pi/fake-serve.mjs"));
    let mut pi = Pi::sandboxed(&project, &[]);
    let caption = json!({"type": "text", "text": "caption\n\n[vmtool note]"});
    let reply = |content, details| json!({"content": content, "details": details, "isError": false}).to_string();

    let malformed = [
        "null".to_owned(),
        reply(json!([]), json!({})),
        reply(json!([caption]), json!({"diff": 1})),
        reply(json!([caption, {"type": "image", "data": "", "mimeType": "text/html"}]), json!({})),
    ];
    for result in malformed {
        assert_fails(pi.read(result), "malformed reply");
    }
    assert_fails(pi.bash("true"), "malformed reply");
    assert!(ok(pi.read("long")).len() < 300_000);

    let log = "/tmp/pi-bash-0123456789abcdef.log";
    assert_eq!(pi.read(reply(json!([caption]), json!({"fullOutputPath": log})))["details"], json!({}));
    assert!(!ok(pi.read("exposed")).contains(log));

    let pixel = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7";
    let gif = json!({"type": "image", "mimeType": "image/gif", "data": pixel});
    assert_eq!(text(&pi.read(reply(json!([caption, gif]), json!({})))), "Read image file [image/gif]\n\n[vmtool note]");

    pi.prompt("/vmtool");
    assert!(pi.notices().pop().unwrap().starts_with("VM: ]0;title\n"));

    for (path, cause) in [("endless", "exceeds 64 MiB"), ("garbage", "broke the protocol")] {
        assert_fails(pi.read(path), cause);
        assert!(ok(pi.read("exposed")).contains("README.md"), "a new process is told again what to expose");
    }
    pi.quit();
}
