//! The host gets back what the guest no longer uses.

use vmtool_tests::{Project, Session, descendants, wait_until};

/// Of all the VM's processes, in MiB.
fn resident(session: &Session) -> u64 {
    let of = |pid| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
    };
    descendants(session.child.id()).into_iter().map(|(pid, _)| of(pid)).sum()
}

/// `hold` makes the guest use 700 MiB, and `release` ends that.
fn assert_returns(hold: &str, release: &str) {
    let project = Project::default();
    let mut session = project.serve(&["--memory", "1G"]);
    session.sh("seq 100000 > /tmp/kept");
    session.sh(hold);
    let peak = resident(&session);
    session.sh(release);
    wait_until(&format!("300 of {peak} MiB are back"), 300, || resident(&session) + 300 < peak);
    session.sh("seq 100000 | cmp - /tmp/kept");
}

#[test]
fn what_a_process_has_freed_returns() {
    assert_returns(
        "mkfifo /tmp/go; dd if=/dev/zero bs=700M count=1 status=none | { head -c 1; touch /tmp/full; cat /tmp/go; } >/dev/null &
         until test -e /tmp/full; do sleep 0.1; done",
        "echo > /tmp/go",
    );
}

mod slow {
    #[test]
    fn the_page_cache_returns_after_a_pause() {
        super::assert_returns("head -c 700M /dev/zero > /tmp/built; sync", "true");
    }
}
