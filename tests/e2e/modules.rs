//! Kernel modules that load on demand, and what a guest without Docker's programs is told.

use serde_json::json;
use vmtool_tests::{Project, setting};

#[test]
fn the_kernel_gets_the_drivers_for_a_bridge_and_a_veth_pair_only_when_they_are_used() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    session.allowed("test ! -e /sys/module/veth/initstate; test ! -e /sys/module/bridge/initstate");
    let script = "sudo ip link add br0 type bridge; sudo ip link add veth0 type veth peer veth1; sudo ip link set veth0 master br0
        sudo ip tuntap add tun0 mode tun; ls /sys/class/net/br0/brif
        sudo modprobe -a br_netfilter overlay 2>/dev/null; cat /proc/sys/net/bridge/bridge-nf-call-iptables";
    assert_eq!(session.allowed(script), "veth0\n1\n");
}

#[test]
fn a_kernel_that_an_earlier_release_has_cached_boots_and_names_the_cure_for_a_missing_module() {
    let mut project = Project::default();
    project.use_own_cache_folder();
    project.host("rm -r ~/.cache/vmtool/kernel/*/modules");
    let outcome = project.exec(&[], "test -e /proc/modules || exit 9; sudo ip link add veth0 type veth peer veth1");
    // The tuned kernel has no modules to lack.
    let is_built_in = outcome.code == Some(9);
    assert!(is_built_in || outcome.stderr.contains("vmtool setup --force"), "{outcome:?}");
}

#[test]
fn a_guest_without_dockers_programs_says_what_to_install() {
    let image = setting("VMTOOL_TEST_IMAGES") + "/layout:busybox";
    let project = Project::default();
    let mut session = project.serve(&["--docker", "--image", &image]);
    let text = session.text("bash", json!({"command": "test -S /var/run/docker.sock && docker ps"}));
    assert!(text.contains("lacks docker, dockerd, containerd, runc, iptables. Install Docker Engine"), "{text}");
    assert!(session.notices.iter().any(|notice| notice.contains("in the image")), "{:?}", session.notices);
}

#[test]
fn a_failed_docker_command_without_a_daemon_names_the_flag_once() {
    let project = Project::default();
    let mut session = project.serve(&[]);
    let mut fail = || session.text("bash", json!({"command": "docker ps"}));
    assert_eq!([fail(), fail()].map(|text| text.contains("give it one with --docker")), [true, false]);
}
