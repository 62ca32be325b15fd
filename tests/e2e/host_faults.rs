//! Faults of the host, after which a session must go on, or say why it cannot.

use serde_json::{Value, json};
use vmtool_tests::{Project, Session, run, setting};

/// Returns a project with a kernel cache of its own, which it may damage.
pub fn project_with_own_kernel() -> Project {
    let mut project = Project::default();
    project.host("mkdir -p ../cache/vmtool; cp -r $XDG_CACHE_HOME/vmtool/kernel ../cache/vmtool");
    project.env.insert("XDG_CACHE_HOME".into(), project.outside("cache").display().to_string());
    project
}

#[test]
fn a_damaged_kernel_cache_is_named_and_repaired() {
    let project = project_with_own_kernel();
    let kernels = "$XDG_CACHE_HOME/vmtool/kernel/*/vmlinux";
    let assert_damaged = || {
        let status = run(&mut project.vmtool(&["status"]));
        assert!(status.code == Some(1) && status.stdout.contains("is damaged (vmlinux)"), "{status:?}");
    };
    project.host(&format!("truncate -s 1M {kernels}"));
    assert_damaged();
    let repaired = project.exec(&[], "echo up");
    assert!(repaired.stdout == "up\n" && repaired.stderr.contains("is damaged"), "{repaired:?}");
    run(&mut project.vmtool(&["status"])).ok();
    project
        .host(&format!("for file in {kernels}; do dd if=/dev/zero of=$file bs=4K seek=700 count=1 conv=notrunc; done"));
    assert_damaged();
}

#[test]
fn a_session_outlasts_a_lack_of_descriptors_a_full_log_and_the_removal_of_qemu() {
    let project = Project::default();
    project.host("mkdir ../bin; ln -s $(command -v qemu-system-x86_64 bash) ../bin");
    let mut session = Session::start(project.vmtool(&["serve"]).env("PATH", project.outside("bin")));
    let id = session.id();
    the_machine_is_still_known_after_qemu_is_removed(&project, &mut session);
    the_control_socket_works_again_after_a_lack_of_descriptors(&project, &session, &id);
    a_call_that_met_a_full_disk_is_logged_later(&project, &mut session, &id);
}

fn the_machine_is_still_known_after_qemu_is_removed(project: &Project, session: &mut Session) {
    project.host("rm ../bin/qemu-system-x86_64");
    assert_eq!(session.call("info", json!({}))["machine"], setting("VMTOOL_TEST_BACKEND"));
}

fn the_control_socket_works_again_after_a_lack_of_descriptors(project: &Project, session: &Session, id: &str) {
    project.host(&format!(
        "limit=$(prlimit -p {0} -n -o SOFT --noheadings); prlimit -p {0} -n3:
         python3 -c 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])' $(find $XDG_RUNTIME_DIR -type s)
         sleep .3; prlimit -p {0} -n$((limit)):",
        session.child.id()
    ));
    let status: Value = serde_json::from_str(&project.run_vmtool("status --json").stdout).unwrap();
    assert_eq!(status["sessions"][0]["id"], id);
}

/// This must be the session's first call, since that opens the log.
fn a_call_that_met_a_full_disk_is_logged_later(project: &Project, session: &mut Session, id: &str) {
    project.host(&format!("mkdir -p ~/.local/state/vmtool/log; ln -s /dev/full ~/.local/state/vmtool/log/{id}.jsonl"));
    session.call("ls", json!({"path": "first"}));
    project.host(&format!("rm ~/.local/state/vmtool/log/{id}.jsonl"));
    session.call("ls", json!({"path": "second"}));
    let log = project.run_vmtool("log").ok();
    assert!(log.contains("first") && log.contains("second"), "{log}");
}

#[test]
fn a_helper_closes_what_it_inherits_where_close_range_is_refused() {
    // The seccomp filter loads the system call's number, and answers close_range with ENOSYS.
    let script = "import ctypes, os, select, socket, struct, subprocess, sys
code = ctypes.create_string_buffer(struct.pack('HBBI' * 4, 0x20, 0, 0, 0, 0x15, 0, 1, 436, 6, 0, 0, 0x50026, 6, 0, 0, 0x7fff0000))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, struct.pack('HP', 4, ctypes.addressof(code)), 0, 0) == 0
for role in '__vmm', '__egress':
    (reading, writing), (ours, theirs) = os.pipe(), socket.socketpair()
    helper = subprocess.Popen([sys.argv[1], role], stdin=theirs, pass_fds=[writing])
    os.close(writing)
    print(bool(select.select([reading], [], [], 20)[0]), helper.poll())
    helper.kill()";
    let project = Project::default();
    assert_eq!(
        run(project.command("python3").args(["-c", script, &setting("VMTOOL_BIN")])).ok(),
        "True None\nTrue None\n"
    );
}

#[test]
fn qemu_cannot_set_up_an_io_uring() {
    let mut project = Project::default();
    project.write(
        "../bin/qemu-system-x86_64",
        "#!/usr/bin/python3 -IS
import ctypes, errno
ring = ctypes.CDLL(None, use_errno=True).syscall(425, 1, ctypes.create_string_buffer(120))
print('ring:', 'made' if ring >= 0 else errno.errorcode[ctypes.get_errno()])",
    );
    project.host("chmod +x ../bin/*");
    project.env.insert("PATH".into(), format!("{}:{}", project.outside("bin").display(), setting("PATH")));
    project.exec(&["--backend", "qemu"], "true").refused("ring: EPERM");
}
