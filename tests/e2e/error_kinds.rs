//! The kind of an error, by which a client decides whether to retry.

use serde_json::{Value, json};
use vmtool::ErrorKind;
use vmtool_tests::{Project, Session, descendants, kill, setting};

fn kind_of_failure(session: &mut Session, method: &str, params: Value) -> Value {
    let id = session.begin(method, params);
    session.finish(id)["error"]["data"]["kind"].take()
}

#[test]
fn a_call_whose_vm_dies_can_be_retried() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    let id = session.begin_until_ready("echo ready; sleep 600");
    let (vmm, _) = descendants(session.child.id()).into_iter().find(|(_, line)| line.contains("__vmm")).unwrap();
    kill(vmm);
    assert_eq!(session.finish(id)["error"]["data"]["kind"], "vm-stopped");
    assert_eq!(session.sh("echo again"), "again\n");
}

#[test]
fn a_leak_tells_the_client_to_stop() {
    let mut project = Project::default();
    project.env.insert("VMTOOL_SABOTAGE_PROBE".into(), "read".into());
    assert_eq!(kind_of_failure(&mut project.serve(&[]), "ls", json!({})), "sandbox-leak");
}

#[test]
fn a_vm_that_cannot_start_is_told_from_a_bad_request() {
    let project = Project::default();
    let mut session = project.serve(&["--image", "./absent"]);
    assert_eq!(kind_of_failure(&mut session, "ls", json!({})), "start-failed");
    assert_eq!(kind_of_failure(&mut session, "approve", json!({"paths": [".."]})), "invalid-request");
}

#[test]
fn the_rust_error_keeps_the_kind() {
    let project = Project::default();
    let backend = setting("VMTOOL_TEST_BACKEND");
    let start =
        |options: &[&str]| vmtool::Session::start(&project.workspace, &[&["--backend", &backend], options].concat());
    assert_eq!(start(&["--cpus", "0"]).unwrap_err().kind(), ErrorKind::StartFailed);
    assert_eq!(start(&["--image", "./absent"]).unwrap_err().kind(), ErrorKind::StartFailed);
    let session = start(&["--root", "--no-undo"]).unwrap();
    assert_eq!(session.call("read", json!({})).unwrap_err().kind(), ErrorKind::InvalidRequest);
    let power_off = json!({"command": "python3 -ISc 'import ctypes; ctypes.CDLL(None).reboot(0x4321fedc)'"});
    assert_eq!(session.call("bash", power_off).unwrap_err().kind(), ErrorKind::VmStopped);
}
