//! Checks that an undo restores the earlier tree whatever a guest has sent, and that an undo can be undone.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[allow(dead_code, reason = "this test needs only a part of it")]
mod hostile;

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vmtool_share_fs::Options;
use vmtool_share_fs::journal::{Journal, Owner};

use hostile::guest::{Guest, options};
use hostile::host::Host;
use hostile::input::Input;
use hostile::requests;

const CALLS: usize = 3;
/// The offsets near which requests write. The rest of a large file is a hole.
const WRITTEN: [u64; 2] = [0, 1 << 32];

/// Describes everything at and below `path` that an undo must restore. `first_names` is used to show hard links.
///
/// A file that its owner cannot read is made readable for a moment.
fn describe(path: &Path, first_names: &mut HashMap<u64, String>) -> String {
    let stat = path.symlink_metadata().unwrap();
    let name = format!("{path:?}");
    let is_inaccessible = !stat.is_symlink() && stat.mode() & 0o500 != 0o500 && !rustix::process::geteuid().is_root();
    if is_inaccessible {
        // If this fails, so does the read that follows.
        fs::set_permissions(path, Permissions::from_mode(stat.mode() | 0o500)).ok();
    }
    let inner = if stat.is_dir() {
        let mut entries: Vec<_> = path.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        entries.sort();
        entries.iter().map(|entry| describe(entry, first_names)).collect()
    } else if stat.is_file() {
        let read = |at| {
            let mut bytes = vec![0; 8192];
            let count = File::open(path).unwrap().read_at(&mut bytes, at).unwrap();
            bytes[..count].escape_ascii().to_string().replace("\\x00", "0")
        };
        format!("{} {:?}\n", stat.len(), WRITTEN.map(read))
    } else {
        format!("{:?}\n", path.read_link().ok())
    };
    if is_inaccessible {
        fs::set_permissions(path, stat.permissions()).ok();
    }
    let same_as = first_names.entry(stat.ino()).or_insert(name.clone());
    format!("{name} {same_as} {:o} {}.{}\n{inner}", stat.mode(), stat.mtime(), stat.mtime_nsec())
}

/// Sends the requests that `bytes` choose, as several calls.
/// Then it undoes to before each call or undo that `destinations` choose.
fn run_and_undo(bytes: &[u8], destinations: &[usize]) {
    let host = Host::new();
    let steps = tempfile::tempdir_in("/dev/shm").unwrap();
    let share = host.path("share");
    let owner = |number: usize| Owner { call: number.to_string(), label: String::new() };
    let tree = || describe(&share, &mut HashMap::new());
    let mut guest = Guest::new(&host, Vec::new(), Options { watch_budget: 0, descriptor_budget: 256, ..options() });
    guest.server.start_journal(steps.path(), u64::MAX, owner(0)).unwrap();
    guest.server.set_quick_size(Input(bytes).pick(requests::QUICK_SIZES));
    let mut trees_before = Vec::new();
    for part in bytes.chunks(bytes.len().div_ceil(CALLS)) {
        // Slow requests other than writes in flight carry over into the next call.
        guest.settle();
        guest.server.switch_owner(owner(trees_before.len()), &[]);
        trees_before.push(tree());
        let input = &mut Input(part);
        while !input.is_spent() {
            match input.below(6) {
                4.. => requests::advance_one(&mut guest, input),
                0 => requests::create_then_move(&mut guest, input, || ()),
                _ => {
                    requests::send_one(&mut guest, input);
                }
            }
        }
    }
    guest.finish_background();
    guest.server.end_step();

    for destination in destinations {
        let journal = Journal::open(steps.path(), vec![share.clone()]).unwrap();
        let calls = journal.calls();
        let Some(first) = calls.get(destination % calls.len().max(1)) else { return };
        journal.changes_of(&first.owner().call).and_then(|_| journal.compare(&first.owner().call)).unwrap();
        let plan = journal.plan(first).unwrap();
        let records = |step: fs::DirEntry| fs::read_to_string(step.path().join("records")).unwrap();
        let stored = || steps.path().read_dir().unwrap().flatten().map(records).collect::<String>();
        assert_eq!(plan.obstacles, [], "back to before {}, with:\n{}", first.owner().call, stored());
        trees_before.push(tree());
        plan.apply(owner(trees_before.len() - 1)).unwrap();
        let found = tree();
        let expected = &trees_before[first.owner().call.parse::<usize>().unwrap()];
        let difference = found.lines().zip(expected.lines()).find(|(one, other)| one != other);
        assert!(found == *expected, "back to before {}: {difference:?}, with:\n{}", first.owner().call, stored());
    }
    host.assert_outside_is_untouched();
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Default::default()
    })]

    #[test]
    fn any_requests_can_be_undone_and_redone(
        bytes in prop::collection::vec(any::<u8>(), 30..3000),
        destinations: [usize; 4],
    ) {
        run_and_undo(&bytes, &destinations);
    }
}
