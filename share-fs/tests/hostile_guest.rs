//! Sends the server requests that no well-behaved kernel would send.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod hostile;

use std::fs;
use std::os::unix::fs::symlink;
use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{CWD, RenameFlags};
use vmtool_share_fs::wire::{self, opcode};
use vmtool_share_fs::{Options, ReadOnly, Rules};
use zerocopy::IntoBytes;

use hostile::guest::{Guest, REPLAY_GROUPS, options};
use hostile::host::{Host, snapshot};
use hostile::input::Input;
use hostile::{fuse_requests, requests};

fn make_folder(guest: &mut Guest, parent: u64, name: &str) -> Result<Vec<u8>, i32> {
    guest.send(opcode::MKDIR, parent, &[wire::MkdirIn { mode: 0o755, umask: 0 }.as_bytes(), name.as_bytes(), &[0]])
}

fn write(guest: &mut Guest, node: u64) -> Result<Vec<u8>, i32> {
    guest.send(opcode::WRITE, node, &[wire::IoIn { size: 1, ..Default::default() }.as_bytes(), b"!"])
}

#[test]
fn no_name_climbs_or_skips_a_level() {
    let host = Host::new();
    let mut guest = Guest::new(&host, vec![], options());
    let root = guest.root;
    for name in ["", ".", "..", "../outside", "d/f", "/etc", "d\0f"] {
        assert_eq!(guest.look_up(root, name), Err(libc::EINVAL), "{name:?}");
        assert_eq!(make_folder(&mut guest, root, name), Err(libc::EINVAL), "{name:?}");
    }
}

#[test]
fn a_symlink_is_never_followed() {
    let host = Host::new();
    let mut guest = Guest::new(&host, vec![], options());
    let to_folder = guest.look_up(guest.root, "out").unwrap();
    let to_file = guest.look_up(guest.root, "f").unwrap();
    assert_eq!(guest.look_up(to_folder, "f"), Err(libc::ENOTDIR));
    assert_eq!(write(&mut guest, to_file), Err(libc::EINVAL));
    assert_eq!(
        guest.send(opcode::READ, to_file, &[wire::IoIn { size: 9, ..Default::default() }.as_bytes()]),
        Err(libc::EINVAL)
    );
    let chmod = wire::SetattrIn { valid: wire::fattr::MODE, mode: 0o777, ..Default::default() };
    assert_eq!(guest.send(opcode::SETATTR, to_file, &[chmod.as_bytes()]), Err(libc::EOPNOTSUPP));
}

#[test]
fn a_folder_that_the_host_moves_out_is_unreachable_even_behind_a_symlink() {
    let host = Host::new();
    let mut guest = Guest::new(&host, vec![], options());
    let folder = guest.look_up(guest.root, "d").unwrap();
    let file = guest.look_up(folder, "f").unwrap();
    fs::rename(host.path("share/d"), host.path("outside/d")).unwrap();
    symlink("../outside/d", host.path("share/d")).unwrap();
    assert_eq!(make_folder(&mut guest, folder, "new"), Err(libc::ESTALE));
    assert_eq!(write(&mut guest, file), Err(libc::ESTALE));
}

/// Lists, reads, writes and renames in and below `folder`. Returns whether it could create a name there.
///
/// Any request may fail, since the host keeps swapping the folder.
fn exercise_folder(guest: &mut Guest, folder: u64) -> bool {
    let read = wire::IoIn { size: 4096, ..Default::default() };
    for folder in [Ok(folder), guest.look_up(folder, "e")].into_iter().flatten() {
        guest.send(opcode::READDIRPLUS, folder, &[read.as_bytes()]).ok();
        if let Ok(file) = guest.look_up(folder, "f") {
            guest.send(opcode::READ, file, &[read.as_bytes()]).ok();
            write(guest, file).ok();
        }
        for names in [b"f\0g\0", b"g\0f\0"] {
            guest.send(opcode::RENAME, folder, &[folder.as_bytes(), names]).ok();
        }
    }
    guest.server.tick();
    guest.send(opcode::RMDIR, folder, &[b"new\0"]).ok();
    make_folder(guest, folder, "new").is_ok()
}

#[test]
fn a_folder_that_the_host_keeps_swapping_for_a_symlink_never_leads_outside() {
    for guard in [None, Some(Rules::default())] {
        let host = Host::new();
        let mut guest = Guest::new(&host, vec![], Options { guard, ..options() });
        let folder = guest.look_up(guest.root, "d").unwrap();
        let place = host.path("share/d");
        let parking = host.path("parked/d");
        symlink(host.path("outside"), &parking).unwrap();
        let attack = thread::spawn(move || {
            let mut refused = 0;
            let mut accepted = 0;
            let start = Instant::now();
            while refused < 300 || accepted < 300 {
                assert!(start.elapsed() < Duration::from_secs(60), "{refused} refused, {accepted} accepted");
                let latest = guest.look_up(guest.root, "d").unwrap_or(folder);
                for node in [folder, latest] {
                    if exercise_folder(&mut guest, node) {
                        accepted += 1;
                    } else {
                        refused += 1;
                    }
                }
            }
        });
        while !attack.is_finished() {
            rustix::fs::renameat_with(CWD, &place, CWD, &parking, RenameFlags::EXCHANGE).unwrap();
        }
        attack.join().unwrap();
        host.assert_outside_is_untouched();
    }
}

/// Generates the bytes from which the harness chooses its steps.
fn steps() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..1000)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn nothing_outside_the_share_is_read_or_changed(steps in steps()) {
        fuse_requests(&[&[0], &steps[..]].concat());
    }

    #[test]
    fn nothing_gets_past_the_guard(steps in steps()) {
        fuse_requests(&[&[1], &steps[..]].concat());
    }

    #[test]
    fn a_fork_leaves_its_lower_folder_untouched(steps in steps(), is_guarded: bool) {
        fuse_requests(&[&[2 + u8::from(is_guarded)], &steps[..]].concat());
    }

    #[test]
    fn nothing_that_is_held_reaches_the_host(steps in steps()) {
        fuse_requests(&[&[5], &steps[..]].concat());
    }

    #[test]
    fn nothing_changes_when_read_only_or_replaying(
        steps in steps(),
        replay_group in prop::option::of(prop::sample::select(&REPLAY_GROUPS)),
    ) {
        let host = Host::new();
        let mut guest = Guest::new(&host, if replay_group.is_some() { vec![] } else { vec![Box::new(ReadOnly)] }, options());
        let folder = guest.look_up(guest.root, "d").unwrap();
        guest.look_up(folder, "f").unwrap();
        guest.group = replay_group.unwrap_or(0);
        let before = snapshot(&host.path(""));
        let mut input = Input(&steps);
        while !input.is_spent() {
            requests::send_one(&mut guest, &mut input);
        }
        guest.finish_background();
        prop_assert_eq!(snapshot(&host.path("")), before);
    }

    #[test]
    fn any_bytes_leave_the_server_working(code in 0..60u32, body in prop::collection::vec(any::<u8>(), 0..200)) {
        let host = Host::new();
        let mut guest = Guest::new(&host, vec![Box::new(ReadOnly)], options());
        guest.send(code, guest.root, &[&body]).ok();
        prop_assert!(guest.look_up(guest.root, "d").is_ok());
    }
}
