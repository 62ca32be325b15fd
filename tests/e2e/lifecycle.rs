//! Starts, deaths and what they leave behind.

use std::os::unix::net::UnixListener;

use serde_json::json;
use vmtool_tests::{Project, descendants, is_alive, kill, wait_until};

fn vmm_of(parent: u32) -> Option<u32> {
    descendants(parent).into_iter().find(|(_, command)| command.contains("__vmm")).map(|(pid, _)| pid)
}

#[test]
fn a_killed_vmtool_leaves_nothing_behind_at_any_moment() {
    let project = Project::default();
    for moment in ["boot", "command", "idle"] {
        let mut session = project.serve(&[]);
        match moment {
            "boot" => wait_until("the VMM starts", 600, || vmm_of(session.child.id()).is_some()),
            "command" => drop(session.begin_until_ready("echo ready; sleep 600")),
            _ => drop(session.sh("true")),
        }
        let helpers = descendants(session.child.id());
        assert_ne!(project.leftovers(), "", "a live session has a socket");
        kill(session.child.id());
        wait_until(&format!("{helpers:?} end after a kill during {moment}"), 5, || {
            !helpers.iter().any(|(pid, _)| is_alive(*pid))
        });
        assert_eq!(project.leftovers(), "");
        assert_eq!(project.host("find . \"$XDG_CACHE_HOME/vmtool\" -maxdepth 1 ! -type d"), "");
    }
}

#[test]
fn a_session_ends_with_its_input_even_during_a_command() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    let mapped = "python3 -ISc \"import mmap, time; f = open('m', 'w+b'); f.truncate(5); m = mmap.mmap(f.fileno(), 5); m[:] = b'dirty'; print('ready', flush=True); time.sleep(600)\"";
    let running = session.begin_until_ready(mapped);
    let helpers = descendants(session.child.id());
    assert!(session.child.wait().unwrap().success());
    assert_eq!(session.finish(running)["result"]["aborted"], true);
    assert!(!helpers.iter().any(|(pid, _)| is_alive(*pid)), "{helpers:?}");
    assert_eq!((project.leftovers(), project.read("m")), (String::new(), "dirty".to_owned()));
}

#[test]
fn a_vm_that_dies_fails_its_calls_and_is_replaced_with_a_notice() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    let running = session.begin_until_ready("touch kept /tmp/lost; echo ready; sleep 600");
    let old = descendants(vmm_of(session.child.id()).unwrap());
    kill(vmm_of(session.child.id()).unwrap());
    assert!(session.finish(running)["error"]["message"].as_str().unwrap().contains("the VM stopped during this call"));
    wait_until("its emulator ends too", 5, || !old.iter().any(|(pid, _)| is_alive(*pid)));

    let text = session.text("bash", json!({"command": "ls kept; ! test -e /tmp/lost"}));
    assert!(text.starts_with("kept\n\n\n[vmtool: The VM had stopped, so a new VM was started."), "{text}");
    assert_eq!(session.notices.len(), 1);
}

#[test]
fn what_an_unclean_stop_left_neither_blocks_a_start_nor_is_signalled() {
    let project = Project::default();
    let folder = project.outside("run/vmtool");
    let mut bystander = project.command("sleep").arg("600").spawn().unwrap();
    project.write(folder.join("dead.pid"), bystander.id().to_string());
    drop(UnixListener::bind(folder.join("dead.sock")).unwrap());
    project.host("touch -d '-1 minute' $XDG_RUNTIME_DIR/vmtool/dead.sock");

    assert_eq!(project.serve(&[]).sh("echo ok"), "ok\n");
    assert!(!folder.join("dead.sock").exists() && is_alive(bystander.id()));
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
}
