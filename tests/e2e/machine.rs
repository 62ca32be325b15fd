//! Every device, in few boots: this is the part that always runs on the kvm machine too.

use serde_json::json;
use vmtool_tests::{Project, run, setting};

#[test]
fn exec_carries_three_streams_and_the_exit_code_on_several_processors() {
    let project = Project::default();
    project.write("input", "from stdin\n");
    let mut command =
        project.vmtool(&["exec", "--cpus", "3", "--memory", "512M", "--", "sh", "-c", "cat; nproc >&2; exit 7"]);
    let outcome = run(command.stdin(std::fs::File::open(project.workspace.join("input")).unwrap()));
    assert_eq!((outcome.code, &*outcome.stdout, &*outcome.stderr), (Some(7), "from stdin\n", "3\n"));
}

#[test]
fn a_served_session_uses_every_device() {
    let project = Project::default();
    project.write("given", "host\n");
    let echo = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mapping = format!("echo.test:7={}", echo.local_addr().unwrap());
    std::thread::spawn(move || echo.accept().and_then(|(stream, _)| std::io::copy(&mut &stream, &mut &stream)));
    let mut session = project.serve(&["--root", "--memory", "4G", "--map-host", &mapping]);
    assert_eq!(session.call("info", json!({}))["machine"], setting("VMTOOL_TEST_BACKEND"));
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    assert_ne!(session.sh(boot_id), project.host(boot_id));
    assert!(session.sh("awk '/MemTotal/ {print $2}' /proc/meminfo").trim().parse::<u32>().unwrap() > 3_800_000);

    assert_eq!(session.text("read", json!({"path": "given"})), "host\n");
    session.call("write", json!({"path": "made", "content": "guest\n"}));
    assert_eq!(project.read("made"), "guest\n");
    project.write("given", "host again\n");
    assert_eq!(session.sh("cat given"), "host again\n");

    assert_eq!(
        session.sh("cat /sys/class/misc/hw_random/rng_current; head -c 300 /dev/hwrng | wc -c"),
        "virtio_rng.0\n300\n"
    );
    session.sh("seq 400000 > /tmp/disk; sync; echo 3 > /proc/sys/vm/drop_caches");
    assert_eq!(session.sh("cat /tmp/disk"), project.host("seq 400000"));

    session.allowed("exec 3<>/dev/tcp/echo.test/7; cat /tmp/disk >&3 & head -n 400000 <&3 | cmp - /tmp/disk");
}

#[test]
fn the_guest_powers_off_and_its_console_is_heard() {
    let project = Project::default();
    let power_off =
        "echo '<0>last words' > /dev/kmsg; exec python3 -ISc 'import ctypes; ctypes.CDLL(None).reboot(0x4321fedc)'";
    let outcome = project.exec(&["--root", "--cpus", "1"], power_off);
    assert!(
        ["last words", "Power down", "exit status: 0"].iter().all(|said| outcome.stderr.contains(said)),
        "{outcome:?}"
    );
    outcome.refused("the VM stopped during this call");
}
