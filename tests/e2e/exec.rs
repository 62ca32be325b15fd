//! `vmtool exec`, in a VM of its own and in that of a live session.

use std::io::Read;
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use vmtool_tests::{Project, descendants, kill_and_wait, run, setting, shared_vm, status_field, wait_until};

const COUNT_SLEEPS: &str = "cat /proc/[0-9]*/comm | grep -c sleep || true";

#[test]
fn a_timeout_kills_the_whole_tree_and_exits_124() {
    let (project, mut session) = shared_vm();
    let outcome = session.exec(&["--timeout", "1"], "setsid sh -c 'sleep 300; touch late' & sleep 600; true");
    assert_eq!(outcome.code, Some(124), "{outcome:?}");
    wait_until("no process is left", 60, || session.sh(COUNT_SLEEPS) == "0\n");
    assert!(outcome.stderr.contains("timed out") && !project.workspace.join("late").exists());
}

/// Has a command print random data to a reader that waits at first. The command must wait too, and lose nothing.
fn print_to_a_slow_reader(stdout_mib: u64, stderr_mib: u64) {
    let project = Project::default();
    project.host(&format!("head -c {stdout_mib}M /dev/urandom > data"));
    let script = format!("touch started; dd if=data bs=4M status=none; touch printed; head -c {stderr_mib}M data >&2");
    let mut command = project.vmtool(&["exec", "--", "sh", "-c", &script]);
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the command starts", 600, || project.workspace.join("started").exists());
    std::thread::sleep(Duration::from_secs(3));
    assert!(!project.workspace.join("printed").exists(), "the command ran ahead of its reader");
    let heap_kib = status_field(child.id(), "RssAnon");
    assert!(heap_kib < 12_000, "{heap_kib} KiB");

    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr.len() as u64), (Some(0), stderr_mib << 20));
    assert!(output.stdout == std::fs::read(project.workspace.join("data")).unwrap());
}

#[test]
fn large_output_reaches_a_slow_reader_whole_in_bounded_memory() {
    print_to_a_slow_reader(16, 2);
}

#[test]
fn a_reader_that_closes_early_ends_the_command_as_on_the_host() {
    let project = Project::default();
    let mut child = project.vmtool(&["exec", "--", "yes"]).stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(128 + 13));
}

#[test]
fn status_lists_a_live_session_whose_socket_is_private() {
    let (project, mut session) = shared_vm();
    let status: Value = serde_json::from_str(&project.run_vmtool("status --json").ok()).unwrap();
    assert_eq!(status["sessions"], json!([session.call("info", json!({}))]));
    assert_eq!(project.host("stat -c %a $XDG_RUNTIME_DIR/vmtool"), "700\n");
}

#[test]
fn a_live_session_runs_commands_and_tools_for_other_processes() {
    let (project, mut session) = shared_vm();
    session.sh("echo same-vm > /tmp/exec-mark");
    let outcome =
        session.exec(&["--env", "MY_TOKEN=named"], "cat /tmp/exec-mark; echo $MY_TOKEN > /dev/stderr; exit 3");
    assert_eq!((outcome.code, &*outcome.stdout, &*outcome.stderr), (Some(3), "same-vm\n", "named\n"));
    let mut read = project.vmtool(&["tool", "read", r#"{"path": "/tmp/exec-mark"}"#, "--session", session.id()]);
    assert_eq!(run(&mut read).ok(), "same-vm\n");
}

#[test]
fn input_and_arguments_reach_a_live_session_unchanged() {
    let (project, session) = shared_vm();
    let vmtool = format!("{} exec --session {} --", setting("VMTOOL_BIN"), session.id());
    assert_eq!(project.host(&format!("seq 300000 | {vmtool} cat | cksum")), project.host("seq 300000 | cksum"));
    assert_eq!(
        project.host(&format!("{vmtool} printf %s $'\\xff a\\n' '$HOME' | od -An -c")),
        project.host("printf '\\xff a\\n$HOME' | od -An -c")
    );
}

#[test]
fn the_exit_code_says_why_a_program_did_not_finish() {
    let (project, session) = shared_vm();
    project.write("not-executable", "text\n");
    let code = |words: &[&str]| run(project.vmtool(&["exec", "--session", session.id()]).args(words)).code;
    assert_eq!(code(&["--", "no-such-program"]), Some(127));
    assert_eq!(code(&["--", "/workspace/not-executable"]), Some(126));
    assert_eq!(code(&["--", "sh", "-c", "kill -TERM $$"]), Some(143));
    assert_eq!(code(&["--timeout", "0.5", "--", "sleep", "600"]), Some(124));
}

#[test]
fn a_command_in_a_live_session_dies_with_its_client() {
    let (project, mut session) = shared_vm();
    let mut command =
        project.vmtool(&["exec", "--session", session.id(), "--", "sh", "-c", "touch up; exec sleep 601"]);
    let mut client = command.spawn().unwrap();
    wait_until("the command starts", 600, || project.workspace.join("up").exists());
    assert_eq!(descendants(client.id()), []);
    kill_and_wait(&mut client);
    wait_until("it dies with its client", 60, || session.sh(COUNT_SLEEPS) == "0\n");
}

mod slow {
    use super::*;

    #[test]
    fn very_large_output_reaches_a_slow_reader_whole_in_bounded_memory() {
        print_to_a_slow_reader(80, 16);
    }

    #[test]
    fn a_timeout_in_a_vm_of_its_own_exits_124() {
        let project = Project::default();
        let outcome = project.exec(&["--timeout", "2"], "setsid sh -c 'sleep 6; touch late' & sleep 600; true");
        assert_eq!(outcome.code, Some(124), "{outcome:?}");
        assert!(outcome.stderr.contains("timed out") && !project.workspace.join("late").exists());
    }
}
