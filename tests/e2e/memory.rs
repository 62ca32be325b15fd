//! The host gets back the memory that the guest has freed.

use vmtool_tests::{Project, Session, descendants, status_field, wait_until};

/// Returns the resident memory of all the VM's processes, in MiB.
fn resident_mib(session: &Session) -> u64 {
    descendants(session.child.id()).into_iter().map(|(pid, _)| status_field(pid, "VmRSS") >> 10).sum()
}

/// Checks that memory returns to the host. The script `hold` makes the guest use 700 MiB, and `release` ends that.
fn assert_returns(hold: &str, release: &str) {
    let project = Project::default();
    let mut session = project.serve(&["--memory", "1G"]);
    session.sh("seq 100000 > /tmp/kept");
    session.sh(hold);
    let peak = resident_mib(&session);
    session.sh(release);
    wait_until(&format!("300 of {peak} MiB are back"), 300, || resident_mib(&session) + 300 < peak);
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
