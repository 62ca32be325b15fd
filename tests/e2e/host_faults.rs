//! Faults of the host, after which a session must go on, or say why it cannot.

use serde_json::{Value, json};
use vmtool_tests::{Project, run, setting};

#[test]
fn a_damaged_kernel_cache_is_named_and_mended() {
    let mut project = Project::default();
    project.host("mkdir -p ../cache/vmtool; cp -r $XDG_CACHE_HOME/vmtool/kernel ../cache/vmtool");
    project.env.insert("XDG_CACHE_HOME".into(), project.outside("cache").display().to_string());
    let kernels = "$XDG_CACHE_HOME/vmtool/kernel/*/vmlinux";
    let assert_damaged = || {
        let status = run(&mut project.vmtool(&["status"]));
        assert!(status.code == Some(1) && status.stdout.contains("is damaged (vmlinux)"), "{status:?}");
    };
    project.host(&format!("truncate -s 1M {kernels}"));
    assert_damaged();
    let mended = project.exec(&[], "echo up");
    assert!(mended.stdout == "up\n" && mended.stderr.contains("is damaged"), "{mended:?}");
    run(&mut project.vmtool(&["status"])).ok();
    project
        .host(&format!("for file in {kernels}; do dd if=/dev/zero of=$file bs=4K seek=700 count=1 conv=notrunc; done"));
    assert_damaged();
}

#[test]
fn a_session_outlasts_a_lack_of_descriptors_a_full_log_and_the_removal_of_qemu() {
    let mut project = Project::default();
    project.host("mkdir ../bin; ln -s $(command -v qemu-system-x86_64 bash) ../bin");
    let mut session = vmtool_tests::Session::start(project.vmtool(&["serve"]).env("PATH", project.outside("bin")));
    let info = session.call("info", json!({}));
    project.env.insert("ID".into(), info["id"].as_str().unwrap().into());
    let listed = || {
        let status: Value = serde_json::from_str(&run(&mut project.vmtool(&["status", "--json"])).stdout).unwrap();
        status["sessions"][0].clone()
    };

    project.host("rm ../bin/qemu-system-x86_64");
    assert_eq!(session.call("info", json!({}))["machine"], setting("VMTOOL_TEST_BACKEND"));

    project.host(&format!(
        "limit=$(prlimit -p {0} -n -o SOFT --noheadings); prlimit -p {0} -n3:
         python3 -c 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])' $(find $XDG_RUNTIME_DIR -type s)
         sleep .3; prlimit -p {0} -n$((limit)):",
        session.child.id()
    ));
    assert_eq!(listed()["id"], info["id"]);

    project.host("mkdir -p ~/.local/state/vmtool/log; ln -s /dev/full ~/.local/state/vmtool/log/$ID.jsonl");
    session.call("ls", json!({"path": "first"}));
    project.host("rm ~/.local/state/vmtool/log/$ID.jsonl");
    session.call("ls", json!({"path": "second"}));
    let log = run(&mut project.vmtool(&["log"])).ok();
    assert!(log.contains("first") && log.contains("second"), "{log}");
}

#[test]
fn a_helper_closes_what_it_inherits_where_close_range_is_refused() {
    // The filter loads the call's number, and answers close_range with ENOSYS.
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
