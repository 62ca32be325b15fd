//! The probes, the confinement of the VMM, and the limits of a guest.

use serde_json::{Value, json};
use vmtool_tests::{Project, Session, descendants, find_helper, readable_environment, setting, wait_until};

/// Runs `status --check` with the canary of the `sabotaged` probe within the guest's reach. Only that probe may leak.
fn assert_only_leak_is(sabotaged: &str) {
    let mut project = Project::default();
    project.configure("[env]\nallow = ['*']\n");
    project.env.insert("VMTOOL_SABOTAGE_PROBE".into(), sabotaged.into());
    let outcome = project.run_vmtool("status --check --json");
    let status: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let probes = status["probes"].as_array().unwrap_or_else(|| panic!("{status}"));
    let found: Vec<_> = probes.iter().map(|probe| (probe["name"].as_str().unwrap(), probe["leaked"] == true)).collect();
    assert_eq!(found, ["read", "print", "write", "connect"].map(|probe| (probe, probe == sabotaged)));
    assert_eq!(outcome.code, Some(i32::from(sabotaged != "none")));
    assert_eq!(project.host("ls -A"), "");
}

#[test]
fn the_print_probe_can_fail() {
    assert_only_leak_is("print");
}

#[test]
fn the_write_probe_can_fail() {
    assert_only_leak_is("write");
}

#[test]
fn the_connect_probe_can_fail() {
    assert_only_leak_is("connect");
}

#[test]
fn a_leak_destroys_the_vm_and_blocks_the_session() {
    let mut project = Project::default();
    project.env.insert("VMTOOL_SABOTAGE_PROBE".into(), "read".into());
    let mut session = project.serve(&[]);
    for _ in 0..2 {
        let call = session.begin("bash", json!({"command": "touch ran"}));
        let response = session.finish(call);
        assert!(
            response["error"]["message"].as_str().unwrap().contains("could read a host file outside the shares"),
            "{response}"
        );
        assert_eq!(find_helper(session.child.id(), "__vmm"), None);
    }
    assert_eq!(project.host("ls -A"), "");
    assert_eq!(project.run_vmtool("log").ok().matches("the VM was destroyed").count(), 1);
}

#[test]
fn the_helpers_are_confined_as_status_says() {
    let project = Project::default();
    project.write(project.outside("inherited"), "");
    let mut session =
        Session::start(project.command("sh").args(["-c", "exec $0 serve 7< ../inherited", &setting("VMTOOL_BIN")]));
    session.sh("true");
    let is_qemu = setting("VMTOOL_TEST_BACKEND") == "qemu";
    let confined: Vec<_> =
        descendants(session.child.id()).into_iter().filter(|(_, line)| !line.contains("__janitor")).collect();
    assert_eq!(confined.len(), 2 + usize::from(is_qemu), "{confined:?}");
    for (pid, line) in confined {
        let expected_environment = if line.contains("__egress") { None } else { Some("") };
        assert_eq!(readable_environment(pid).as_deref(), expected_environment);
        assert!(!project.host(&format!("ls -l /proc/{pid}/fd 2>&1 || true")).contains("inherited"));
        assert_eq!(
            project.host(&format!("grep -hE '^(NoNewPrivs|Seccomp):' /proc/{pid}/task/*/status | sort -u")),
            "NoNewPrivs:\t1\nSeccomp:\t2\n"
        );
        assert!(line.contains("__vmm") || line.contains("__egress") || line.contains("-sandbox on"), "{line}");
    }
    let status: Value = serde_json::from_str(&project.run_vmtool("status --json").ok()).unwrap();
    let layers = status["confinement"].as_array().unwrap();
    assert!(
        layers.len() == 5 + usize::from(is_qemu)
            && layers.iter().all(|layer| layer["active"] == true || layer["layer"] == "landlock")
    );
}

/// Runs a command that takes every process that it can get. The guest must kill it, say so, and go on working.
fn assert_session_survives(project: &Project, command: &str) {
    let mut session = project.serve(&["--memory", "256M"]);
    session.sh("touch /tmp/same-vm");
    let mut result = session.call("exec", json!({"command": command}));
    wait_until("the note comes", 600, || {
        let has_come = result["notes"].to_string().contains("[vmtool: out of processes");
        result = session.call("exec", json!({"command": "true"}));
        has_come
    });
    assert_eq!(session.sh("ls /tmp/same-vm | cat"), "/tmp/same-vm\n");
}

#[test]
fn a_fork_bomb_leaves_the_session_usable() {
    let bomb = "exec 2> /dev/null; bomb() { bomb | bomb & wait; }; bomb; read -t 600 <> /dev/ptmx";
    assert_session_survives(&Project::default(), bomb);
}

mod slow {
    use super::*;

    #[test]
    fn no_probe_leaks_without_sabotage() {
        assert_only_leak_is("none");
    }

    #[test]
    fn the_read_probe_can_fail() {
        assert_only_leak_is("read");
    }

    #[test]
    fn a_background_job_that_takes_every_process_leaves_the_session_usable() {
        let project = Project::default();
        let job = "import os, time\nif os.fork(): os._exit(0)\nos.closerange(0, 3)\nwhile True:\n try: os.fork() or time.sleep(9999)\n except OSError: time.sleep(.01)";
        project.write("job.py", job);
        assert_session_survives(&project, "python3 -IS job.py");
    }
}
