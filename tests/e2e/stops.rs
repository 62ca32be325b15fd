//! Every way to stop a VM flushes its kept disk, and one that could not is told of.

use std::os::unix::process::{CommandExt, ExitStatusExt};

use serde_json::json;
use vmtool_tests::{Project, Session, descendants, kill, run, setting};

const KEEP: [&str; 2] = ["--keep", "k"];
const USED: &str = "du -m ~/.local/share/vmtool/disks/k/disk.ext4 | cut -f1";

/// Leaves the note and the end of the large file in the guest's cache.
fn write(name: &str, mebibytes: u32) -> String {
    format!("head -c {mebibytes}M /dev/zero > ~/{name}.large; echo {name} > ~/{name}")
}

fn check(name: &str, mebibytes: u32) -> String {
    format!("test $(cat ~/{name}) = {name}; test $(stat -c %s ~/{name}.large) = {}", mebibytes << 20)
}

#[track_caller]
fn assert_no_warning(session: &Session) {
    assert!(!session.notices.iter().any(|notice| notice.contains("may be missing")), "{:?}", session.notices);
}

/// Each signal goes to the whole process group, as a terminal's does.
fn stop_with(signals: &[(&str, i32)], mebibytes: u32) {
    let project = Project::default();
    let mut checks = String::new();
    for (name, number) in signals {
        let mut session = Session::start(project.vmtool(&["serve"]).args(KEEP).process_group(0));
        session.sh(&checks);
        assert_no_warning(&session);
        session.begin_until_ready(&format!("{}; echo ready; sleep 600", write(name, mebibytes)));
        // Its input stays open, so that only the signal can have stopped it.
        let _input = session.child.stdin.take();
        project.host(&format!("kill -{name} -- -{}", session.child.id()));
        assert_eq!(session.child.wait().unwrap().signal(), Some(*number));
        checks += &(check(name, mebibytes) + "\n");
    }
    let used = || project.host(USED).trim().parse::<u32>().unwrap();
    let full = used();
    let last = project.exec(&KEEP, &format!("set -e; {checks} rm ~/*.large"));
    assert_eq!((last.code, &*last.stderr), (Some(0), ""));
    assert!(used() + mebibytes * 9 / 10 < full, "it took {full} MiB, and now takes {}", used());
}

#[test]
fn a_signal_flushes_the_kept_disk_and_deleting_gives_its_space_back() {
    stop_with(&[("TERM", 15)], 40);
}

#[test]
fn a_replaced_vm_flushes_its_disk_and_a_killed_one_is_not_called_intact() {
    let project = Project::default();
    project.host("mkdir ../tools; echo 'echo one' > ../tools/tool");
    project.configure(&format!("toolchains = [{:?}]", project.outside("tools")));
    let tool = format!("sh {}", project.outside("tools/tool").display());
    let mut session = project.serve(&KEEP);
    session.sh(&format!("{tool}; {}", write("note", 10)));
    project.host("echo 'echo two' > ../tools/tool");
    assert_eq!(session.sh(&format!("{}; {tool}", check("note", 10))), "two\n");
    assert_no_warning(&session);

    let helpers = descendants(session.child.id());
    helpers.iter().filter(|(_, command)| command.contains("__vmm")).for_each(|(pid, _)| kill(*pid));
    vmtool_tests::wait_until("a new VM has started", 120, || {
        let id = session.begin("bash", json!({"command": "true"}));
        let answer = session.finish(id).to_string();
        assert!(!answer.contains("intact"), "{answer}");
        answer.contains("The kept disk could not be flushed")
    });
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let project = Project::default();
    for words in ["exec -- seq 10", "log", "--help"] {
        let script = format!("{} {words} > /dev/full", setting("VMTOOL_BIN"));
        run(project.command("sh").args(["-c", &script])).refused("cannot write to standard output");
    }
}

mod slow {
    use std::io::{BufRead, BufReader};
    use std::process::Stdio;

    use super::*;

    #[test]
    fn each_signal_flushes_a_large_write() {
        stop_with(&[("TERM", 15), ("INT", 2), ("HUP", 1)], 300);
    }

    #[test]
    fn so_does_one_to_exec_or_run() {
        let project = Project::default();
        for command in ["exec", "run"] {
            let script = format!("{}; echo ready; sleep 600", write(command, 40));
            let mut child = project
                .vmtool(&[command])
                .args(KEEP)
                .args(["--", "sh", "-c", &script])
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            assert_eq!(BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(), "ready");
            project.host(&format!("kill -TERM {}", child.id()));
            assert!(!child.wait().unwrap().success());
            let next = project.exec(&KEEP, &format!("set -e; {}", check(command, 40)));
            assert_eq!((next.code, &*next.stderr), (Some(0), ""));
        }
    }
}
