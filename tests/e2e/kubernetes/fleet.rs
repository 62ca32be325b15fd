//! Many sandboxes at once.

use std::process::Stdio;
use std::time::Instant;

use vmtool_tests::descendants;

use super::{exec, new_namespace};

#[test]
fn sandboxes_for_which_the_node_has_no_room_wait_and_then_run() {
    let namespace = new_namespace();
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let namespace = &namespace;
        let start = |number| scope.spawn(move || exec(namespace, &format!("echo {number} > made-{number}")));
        (1..=4).map(start).collect::<Vec<_>>().into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert!(outcomes.iter().all(|outcome| outcome.code == Some(0)), "{outcomes:?}");
    let has_waited =
        |stderr: &str| stderr.contains("is waiting for room on a node (0/1 nodes are available: 1 Insufficient");
    assert!(outcomes.iter().filter(|outcome| has_waited(&outcome.stderr)).count() >= 2, "{outcomes:?}");
    assert_eq!(namespace.project.host("cat made-*"), "1\n2\n3\n4\n");
    namespace.assert_nothing_left();
}

/// Returns a process's proportional set size in KiB, which counts its part of the pages that it shares.
fn memory_of(pid: u32) -> usize {
    let sizes = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    sizes.lines().find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse().ok()).unwrap()
}

/// No scheduler takes these pods, so only the API server sees them. The figures are printed for `docs/kubernetes.md`.
#[test]
fn two_hundred_pods_are_created_and_deleted_with_three_requests_each() {
    const CLIENTS: usize = 200;
    let namespace = new_namespace();
    namespace.configure(&namespace.template("spec: { schedulerName: nobody }"));
    namespace.admin("create quota roomy --hard pods=1000");
    namespace.wait_for("resourcequotas", "the quota counts", |quotas| quotas[0]["status"]["used"].is_object());
    let mut command = namespace.project.vmtool(&["serve", "--temporary", "--kubernetes", &namespace.name]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());

    let start = Instant::now();
    let mut clients: Vec<_> = (0..CLIENTS).map(|_| command.spawn().unwrap()).collect();
    namespace.wait_for("pods", "each client has a pod", |pods| pods.len() == CLIENTS);
    let start_time = start.elapsed();
    let processes: Vec<_> =
        descendants(std::process::id()).into_iter().filter(|(_, line)| line.contains("vmtool ")).collect();
    let memory: usize = processes.iter().map(|(pid, _)| memory_of(*pid)).sum();
    assert_eq!(namespace.project.run_vmtool("kubernetes list").ok().matches(" starting ").count(), CLIENTS);

    let end = Instant::now();
    clients.iter_mut().for_each(|client| drop(client.stdout.take()));
    assert!(clients.iter_mut().all(|client| client.wait().unwrap().code() == Some(125)));
    let end_time = end.elapsed();
    namespace.assert_nothing_left();
    let requests = namespace.requests();
    println!(
        "{CLIENTS} pods: created in {start_time:.1?}, deleted in {end_time:.1?}, {} processes with {} MiB, requests {requests:?}",
        processes.len(),
        memory >> 10
    );
    // The server may ask a client to try again, so the counts can be a little higher.
    assert!((3 * CLIENTS..4 * CLIENTS).contains(&requests.values().sum()), "{requests:?}");
    assert_eq!(namespace.project.leftovers(), "");
}
