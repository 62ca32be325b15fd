//! Where the sandbox differs from native Pi on purpose. `parity` handles the differences that its own cases show.

use serde_json::json;

use crate::driver::{ALL_TOOLS, Pi, assert_fails, ok, project, text};

#[test]
fn nothing_outlives_a_timeout_or_holds_a_call_open() {
    let project = project();
    let mut pi = Pi::sandboxed(&project, &ALL_TOOLS);
    a_timeout_kills_a_process_in_another_session(&mut pi);
    a_job_that_keeps_printing_does_not_hold_its_call_open(&mut pi);
    a_fifo_does_not_block_a_file_tool(&mut pi);
    a_huge_file_is_not_read_into_memory(&mut pi);
    pi.quit();
}

fn a_timeout_kills_a_process_in_another_session(pi: &mut Pi) {
    let escape = "setsid sleep 300 & echo $! > /tmp/job; sleep 300";
    let timed_out = pi.tool("bash", json!({"command": escape, "timeout": 5}));
    assert_eq!(text(&timed_out), "Command timed out after 5 seconds");
    assert_eq!(
        ok(pi.bash("job=$(cat /tmp/job) && ! grep -qs '^State:.[^Z]' /proc/$job/status && echo gone")),
        "gone\n"
    );
}

fn a_job_that_keeps_printing_does_not_hold_its_call_open(pi: &mut Pi) {
    let output = ok(pi.bash("echo started; while :; do echo tick; sleep 0.02; done & echo $! > /tmp/job"));
    assert!(output.starts_with("started\n"), "{output}");
    ok(pi.bash("kill $(cat /tmp/job)"));
}

fn a_fifo_does_not_block_a_file_tool(pi: &mut Pi) {
    ok(pi.bash("mkfifo /tmp/fifo"));
    assert_fails(pi.read("/tmp/fifo"), "ESPIPE");
    assert_fails(pi.tool("write", json!({"path": "/tmp/fifo", "content": "x"})), "ENXIO");
}

fn a_huge_file_is_not_read_into_memory(pi: &mut Pi) {
    ok(pi.bash("truncate -s 33M big.txt; printf GIF89a > big.gif; truncate -s 33M big.gif"));
    assert_fails(pi.read("big.gif"), "exceeds the 32.0MB limit");
    assert_fails(pi.tool("edit", json!({"path": "big.txt", "oldText": "a", "newText": "b"})), "32.0MB");
}

#[test]
fn notes_reach_the_model_and_the_user() {
    let mut project = project();
    project.env.insert("VMTOOL_SERVE_ARGS".into(), r#"["--memory", "256M"]"#.into());
    let mut pi = Pi::sandboxed(&project, &[]);
    let greedy = "echo start; exec tail /dev/zero";
    let by_tool = pi.bash(greedy);
    let note = text(&by_tool).strip_prefix("start\n\n\nCommand exited with code 137\n\n[vmtool");
    assert!(note.is_some_and(|note| note.contains("memory")), "{by_tool}");
    let by_user = pi.bang(greedy);
    assert!(text(&by_user).starts_with("start\n\n[vmtool") && text(&by_user).contains("memory"), "{by_user}");
    pi.quit();
}

#[test]
fn the_configured_timeout_is_named() {
    let project = project();
    project.configure("timeout = 1\n");
    let mut pi = Pi::sandboxed(&project, &[]);
    let note = "[vmtool: The command reached the configured timeout and was killed.]";
    assert_eq!(
        text(&pi.bash("sleep 300")),
        format!("(no output)\n\nCommand terminated without an exit code\n\n{note}")
    );
    assert_eq!(text(&pi.bang("sleep 300")), format!("{note}\n"));
    assert_eq!(ok(pi.tool("bash", json!({"command": "sleep 2; echo own", "timeout": 100}))), "own\n");
    pi.quit();
}

mod slow {
    use super::*;

    const MIB: u64 = 1024 * 1024;

    #[test]
    fn the_log_on_the_host_is_capped() {
        let project = project();
        let mut pi = Pi::sandboxed(&project, &[]);
        let flood = pi.bash("yes $(printf %01023d 0) | head -c 66M; echo end");
        let note = format!("[vmtool: Left out {} bytes after the first 64.0MB.]", 2 * MIB + 4 - MIB / 4);
        let log = flood["details"]["fullOutputPath"].as_str().unwrap();
        assert_eq!(std::fs::metadata(log).unwrap().len(), 64 * MIB + MIB / 4 + note.len() as u64 + 2);
        assert!(
            text(&flood).contains("0\nend\n\n[Showing lines") && text(&flood).ends_with(&format!("{log}]\n\n{note}"))
        );
        pi.quit();
    }
}
