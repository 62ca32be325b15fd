//! Every way to stop a VM flushes its kept disk, and the user is warned if that was not possible.

use std::os::unix::process::{CommandExt, ExitStatusExt};

use serde_json::json;
use vmtool_tests::{Project, Session, kill, run, setting, wait_until};

const KEEP: [&str; 2] = ["--keep", "k"];
const DISK_USAGE_MIB: &str = "du -m ~/.local/share/vmtool/disks/k/disk.ext4 | cut -f1";

/// Returns a script that writes a large file and a small one to the kept disk. It leaves the small one, and the end of
/// the large one, in the guest's page cache.
fn write_script(name: &str, mebibytes: u32) -> String {
    format!("head -c {mebibytes}M /dev/zero > ~/{name}.large; echo {name} > ~/{name}")
}

/// Returns a script that checks what [`write_script`] has written.
fn check_script(name: &str, mebibytes: u32) -> String {
    format!("test $(cat ~/{name}) = {name}; test $(stat -c %s ~/{name}.large) = {}", mebibytes << 20)
}

#[track_caller]
fn assert_no_warning(session: &Session) {
    assert!(!session.notices.iter().any(|notice| notice.contains("may be missing")), "{:?}", session.notices);
}

/// Stops one session with each signal just after a write, and checks that no write is lost, and that deleting the files
/// frees their space on the host. Each signal goes to the whole process group, as a terminal's does.
fn stop_with(signals: &[(&str, i32)], mebibytes: u32) {
    let project = Project::default();
    let mut checks = String::new();
    for (name, number) in signals {
        let mut session = Session::start(project.vmtool(&["serve"]).args(KEEP).process_group(0));
        session.sh(&checks);
        assert_no_warning(&session);
        session.begin_until_ready(&format!("{}; echo ready; sleep 600", write_script(name, mebibytes)));
        // Its input stays open, so that only the signal can have stopped it.
        let _input = session.child.stdin.take();
        project.host(&format!("kill -{name} -- -{}", session.child.id()));
        assert_eq!(session.child.wait().unwrap().signal(), Some(*number));
        checks += &(check_script(name, mebibytes) + "\n");
    }
    let used = || project.host(DISK_USAGE_MIB).trim().parse::<u32>().unwrap();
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
    let mut session = project.serve(&KEEP);
    a_vm_that_is_replaced_for_a_toolchain_loses_no_write(&project, &mut session);
    the_note_after_a_kill_warns_of_lost_writes(&mut session);
}

fn a_vm_that_is_replaced_for_a_toolchain_loses_no_write(project: &Project, session: &mut Session) {
    let tool = format!("sh {}", project.outside("tools/tool").display());
    session.sh(&format!("{tool}; {}", write_script("note", 10)));
    project.host("mv ../tools ../old; mkdir ../tools; echo 'echo two' > ../tools/tool");
    assert_eq!(session.sh(&format!("{}; {tool}", check_script("note", 10))), "two\n");
    assert_no_warning(session);
}

fn the_note_after_a_kill_warns_of_lost_writes(session: &mut Session) {
    kill(session.helper_pid("__vmm"));
    wait_until("a new VM has started", 120, || {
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
    fn a_signal_to_exec_or_run_flushes_the_kept_disk() {
        let project = Project::default();
        for command in ["exec", "run"] {
            let script = format!("{}; echo ready; sleep 600", write_script(command, 40));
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
            let next = project.exec(&KEEP, &format!("set -e; {}", check_script(command, 40)));
            assert_eq!((next.code, &*next.stderr), (Some(0), ""));
        }
    }
}
