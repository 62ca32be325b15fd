//! How sessions and VMs end, and what they leave behind.

use std::os::unix::net::UnixListener;

use serde_json::json;
use vmtool_tests::{Project, Session, descendants, find_helper, have_ended, is_alive, kill, kill_and_wait, wait_until};

/// Starts a session, kills it when `reach_moment` returns, and checks that no process and no file is left.
fn assert_kill_leaves_nothing(reach_moment: impl FnOnce(&mut Session)) {
    let project = Project::default();
    let mut session = project.serve(&[]);
    reach_moment(&mut session);
    let helpers = descendants(session.child.id());
    assert_ne!(project.leftovers(), "", "a live session has a socket");
    kill(session.child.id());
    wait_until(&format!("{helpers:?} end"), 5, || have_ended(&helpers));
    assert_eq!(project.leftovers(), "");
    assert_eq!(project.host("find . \"$XDG_CACHE_HOME/vmtool\" -maxdepth 1 ! -type d"), "");
}

#[test]
fn a_kill_during_the_boot_leaves_nothing_behind() {
    assert_kill_leaves_nothing(|session| {
        wait_until("the VMM starts", 600, || find_helper(session.child.id(), "__vmm").is_some());
    });
}

#[test]
fn a_kill_during_a_command_leaves_nothing_behind() {
    assert_kill_leaves_nothing(|session| {
        session.begin_until_ready("echo ready; sleep 600");
    });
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
    assert!(have_ended(&helpers), "{helpers:?}");
    assert_eq!((project.leftovers(), project.read("m")), (String::new(), "dirty".to_owned()));
}

#[test]
fn a_vm_that_dies_fails_its_calls_and_is_replaced_with_a_notice() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    let running = session.begin_until_ready("touch kept /tmp/lost; echo ready; sleep 600");
    let vmm = session.helper_pid("__vmm");
    let emulator = descendants(vmm);
    kill(vmm);
    assert!(session.finish(running)["error"]["message"].as_str().unwrap().contains("the VM stopped during this call"));
    wait_until("its emulator ends too", 5, || have_ended(&emulator));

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
    kill_and_wait(&mut bystander);
}

mod slow {
    use super::*;

    #[test]
    fn a_kill_between_calls_leaves_nothing_behind() {
        assert_kill_leaves_nothing(|session| {
            session.sh("true");
        });
    }
}
