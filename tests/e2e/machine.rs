//! Uses every device in few boots. These tests always run on the kvm machine too.

use serde_json::json;
use vmtool_tests::{Project, Session, run, setting};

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
    the_guest_has_its_own_kernel_and_all_its_memory(&project, &mut session);
    the_ram_disk_was_loaded_clear_of_the_firmwares_tables(&mut session);
    the_file_system_device_works_both_ways(&project, &mut session);
    the_entropy_device_gives_bytes(&mut session);
    the_block_device_returns_what_was_written(&project, &mut session);
    the_network_device_carries_data_both_ways(&mut session);
    all_processors_use_the_hosts_vector_instructions_at_once(&project, &mut session);
}

fn the_guest_has_its_own_kernel_and_all_its_memory(project: &Project, session: &mut Session) {
    let boot_id = "cat /proc/sys/kernel/random/boot_id";
    assert_ne!(session.sh(boot_id), project.host(boot_id));
    assert!(session.sh("awk '/MemTotal/ {print $2}' /proc/meminfo").trim().parse::<u32>().unwrap() > 3_800_000);
}

/// Linux moves a RAM disk that reaches into reserved memory. Whether it has damaged the tables there depends on its size.
fn the_ram_disk_was_loaded_clear_of_the_firmwares_tables(session: &mut Session) {
    let log = session.sh("dmesg | grep RAMDISK");
    assert!(!log.contains("Move RAMDISK"), "{log}");
}

fn the_file_system_device_works_both_ways(project: &Project, session: &mut Session) {
    assert_eq!(session.text("read", json!({"path": "given"})), "host\n");
    session.call("write", json!({"path": "made", "content": "guest\n"}));
    assert_eq!(project.read("made"), "guest\n");
    project.write("given", "host again\n");
    assert_eq!(session.sh("cat given"), "host again\n");
}

fn the_entropy_device_gives_bytes(session: &mut Session) {
    assert_eq!(
        session.sh("cat /sys/class/misc/hw_random/rng_current; head -c 300 /dev/hwrng | wc -c"),
        "virtio_rng.0\n300\n"
    );
}

fn the_block_device_returns_what_was_written(project: &Project, session: &mut Session) {
    session.sh("seq 400000 > /tmp/disk; sync; echo 3 > /proc/sys/vm/drop_caches");
    assert_eq!(session.sh("cat /tmp/disk"), project.host("seq 400000"));
}

/// This sends the file that the test of the block device has left.
fn the_network_device_carries_data_both_ways(session: &mut Session) {
    session.allowed("exec 3<>/dev/tcp/echo.test/7; cat /tmp/disk >&3 & head -n 400000 <&3 | cmp - /tmp/disk");
}

/// `cksum` computes with AVX where it can. This reads the file that the test of the block device has left.
fn all_processors_use_the_hosts_vector_instructions_at_once(project: &Project, session: &mut Session) {
    let has_avx2 = "grep -qw avx2 /proc/cpuinfo && echo yes || true";
    assert!(project.host(has_avx2).is_empty() || session.sh(has_avx2) == "yes\n", "the guest has no AVX2");
    let on_each =
        "for n in $(seq $(nproc)); do taskset -c $((n - 1)) cksum < /tmp/disk || echo failed & done | sort -u";
    assert_eq!(session.sh(on_each), project.host("seq 400000 | cksum"));
}

#[test]
fn the_guest_powers_off_and_its_console_is_reported() {
    let project = Project::default();
    let power_off =
        "echo '<0>console marker' > /dev/kmsg; exec python3 -ISc 'import ctypes; ctypes.CDLL(None).reboot(0x4321fedc)'";
    let outcome = project.exec(&["--root", "--cpus", "1"], power_off);
    assert!(
        ["console marker", "Power down", "exit status: 0"].iter().all(|text| outcome.stderr.contains(text)),
        "{outcome:?}"
    );
    outcome.refused("the VM stopped during this call");
}
