//! `vmtool exec`.

use std::io::Read;
use std::process::Stdio;

use serde_json::{Value, json};
use vmtool_tests::{Project, descendants, run, wait_until};

#[test]
fn a_timeout_kills_the_whole_tree_and_exits_124() {
    let project = Project::default();
    let outcome = project.exec(&["--timeout", "2"], "setsid sh -c 'sleep 6; touch late' & sleep 600; true");
    assert_eq!(outcome.code, Some(124), "{outcome:?}");
    assert!(outcome.stderr.contains("timed out") && !project.workspace.join("late").exists());
}

#[test]
fn large_output_reaches_a_slow_reader_whole_in_bounded_memory() {
    let project = Project::default();
    let script = "touch started; seq 2000000; seq 2000000 >&2; head -c 64M /dev/urandom > b; dd if=b bs=4M status=none";
    let mut child = project
        .vmtool(&["exec", "--", "sh", "-c", script])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("the command starts", 600, || project.workspace.join("started").exists());
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(!project.workspace.join("b").exists(), "the command ran ahead of its reader");
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let heap_kib: u32 = status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!(heap_kib < 12_000, "{heap_kib} KiB");

    let mut stderr = child.stderr.take().unwrap();
    let errors = std::thread::spawn(move || std::io::copy(&mut stderr, &mut std::io::sink()).unwrap());
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), errors.join().unwrap()), (Some(0), 14_888_896));
    assert!(output.stdout[14_888_896..] == std::fs::read(project.workspace.join("b")).unwrap());
}

#[test]
fn a_reader_that_closes_early_ends_the_command_as_on_the_host() {
    let project = Project::default();
    let mut child = project.vmtool(&["exec", "--", "yes"]).stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(128 + 13));
}

#[test]
fn a_live_session_runs_commands_and_tools_for_other_processes() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    session.sh("echo same-vm > /tmp/mark");
    let status: Value = serde_json::from_str(&run(&mut project.vmtool(&["status", "--json"])).ok()).unwrap();
    assert_eq!(status["sessions"], json!([session.call("info", json!({}))]));
    assert_eq!(project.host("stat -c %a $XDG_RUNTIME_DIR/vmtool"), "700\n");
    let id = status["sessions"][0]["id"].as_str().unwrap();

    let outcome = project
        .exec(&["--session", id, "--env", "MY_TOKEN=named"], "cat /tmp/mark; echo $MY_TOKEN > /dev/stderr; exit 3");
    assert_eq!((outcome.code, &*outcome.stdout, &*outcome.stderr), (Some(3), "same-vm\n", "named\n"));
    assert_eq!(
        run(&mut project.vmtool(&["tool", "read", r#"{"path": "/tmp/mark"}"#, "--session", id])).ok(),
        "same-vm\n"
    );
    let vmtool = format!("{} exec --session {id} --", vmtool_tests::setting("VMTOOL_BIN"));
    assert_eq!(project.host(&format!("seq 300000 | {vmtool} cat | cksum")), project.host("seq 300000 | cksum"));
    assert_eq!(
        project.host(&format!("{vmtool} printf %s $'\\xff a\\n' '$HOME' | od -An -c")),
        project.host("printf '\\xff a\\n$HOME' | od -An -c")
    );

    let code = |words: &[&str]| run(project.vmtool(&["exec", "--session", id]).args(words)).code;
    assert_eq!(code(&["--", "no-such-program"]), Some(127));
    assert_eq!(code(&["--", "/tmp/mark"]), Some(126));
    assert_eq!(code(&["--", "sh", "-c", "kill -TERM $$"]), Some(143));
    assert_eq!(code(&["--timeout", "0.5", "--", "sleep", "600"]), Some(124));

    let mut client =
        project.vmtool(&["exec", "--session", id, "--", "sh", "-c", "touch up; exec sleep 601"]).spawn().unwrap();
    wait_until("the command starts", 600, || project.workspace.join("up").exists());
    assert_eq!(descendants(client.id()), []);
    client.kill().and_then(|()| client.wait()).unwrap();
    wait_until("it dies with its client", 60, || session.sh("cat /proc/[0-9]*/comm | grep -c sleep || true") == "0\n");
}
