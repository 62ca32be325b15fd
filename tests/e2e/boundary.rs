//! The probes, the confinement of the VMM, and the limits of a guest.

use serde_json::{Value, json};
use vmtool_tests::{Project, Session, descendants, readable_environment, run, setting, wait_until};

fn check(project: &Project) -> (Option<i32>, Vec<(String, bool)>) {
    let outcome = run(&mut project.vmtool(&["status", "--check", "--json"]));
    let status: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let probes = status["probes"].as_array().unwrap_or_else(|| panic!("{status}"));
    (
        outcome.code,
        probes.iter().map(|probe| (probe["name"].as_str().unwrap().to_owned(), probe["leaked"] == true)).collect(),
    )
}

#[test]
fn every_probe_is_stopped_and_each_can_fail() {
    let mut project = Project::default();
    project.configure("[env]\nallow = ['*']\n");
    for sabotaged in ["none", "read", "print", "write", "connect"] {
        project.env.insert("VMTOOL_SABOTAGE_PROBE".into(), sabotaged.into());
        let expected = ["read", "print", "write", "connect"].map(|probe| (probe.to_owned(), probe == sabotaged));
        assert_eq!(check(&project), (Some((sabotaged != "none").into()), expected.into()));
    }
    assert_eq!(project.host("ls -A"), "");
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
        assert!(descendants(session.child.id()).iter().all(|(_, line)| !line.contains("__vmm")));
    }
    assert_eq!(project.host("ls -A"), "");
    assert_eq!(run(&mut project.vmtool(&["log"])).ok().matches("the VM was destroyed").count(), 1);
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
        assert_eq!(readable_environment(pid), (!line.contains("__egress")).then(String::new));
        assert!(!project.host(&format!("ls -l /proc/{pid}/fd 2>&1 || true")).contains("inherited"));
        assert_eq!(
            project.host(&format!("grep -hE '^(NoNewPrivs|Seccomp):' /proc/{pid}/task/*/status | sort -u")),
            "NoNewPrivs:\t1\nSeccomp:\t2\n"
        );
        assert!(line.contains("__vmm") || line.contains("__egress") || line.contains("-sandbox on"), "{line}");
    }
    let status: Value = serde_json::from_str(&run(&mut project.vmtool(&["status", "--json"])).ok()).unwrap();
    let layers = status["confinement"].as_array().unwrap();
    assert!(
        layers.len() == 5 + usize::from(is_qemu)
            && layers.iter().all(|layer| layer["active"] == true || layer["layer"] == "landlock")
    );
}

#[test]
fn a_fork_bomb_leaves_the_session_usable() {
    let project = Project::default();
    let mut session = project.serve(&["--memory", "256M"]);
    session.sh("touch /tmp/same-vm");
    // In the foreground; and as a job that outlives its command, and holds every process that it can get.
    let bomb = "exec 2> /dev/null; bomb() { bomb | bomb & wait; }; bomb; read -t 600 <> /dev/ptmx";
    let hoard = "import os, time\nif os.fork(): os._exit(0)\nos.closerange(0, 3)\nwhile True:\n try: os.fork() or time.sleep(9999)\n except OSError: time.sleep(.01)";
    project.write("hoard.py", hoard);
    for command in [bomb, "python3 -IS hoard.py"] {
        let mut result = session.call("exec", json!({"command": command}));
        wait_until("the note comes", 600, || {
            let has_come = result["notes"].to_string().contains("[vmtool: out of processes");
            result = session.call("exec", json!({"command": "true"}));
            has_come
        });
        assert_eq!(session.sh("ls /tmp/same-vm | cat"), "/tmp/same-vm\n");
    }
}
