//! A harness with a hostile guest and a host that keeps moving folders, which the tests and the fuzzer share.
//!
//! Slow requests stay unfinished while later ones are served, and advance one step at a time.
//! It reads any bytes as a list of steps, and prints each step if `VMTOOL_FUZZ_TRACE` is set.
#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

mod guarded;
pub mod guest;
pub mod host;
#[path = "../../../vmm/src/virtio/fuzzing/input.rs"]
pub mod input;
pub mod requests;

use std::fmt::Arguments;
use std::io::ErrorKind;
use std::sync::LazyLock;

use vmtool_share_fs::overlay::{Overlay, OverlayKind};
use vmtool_share_fs::{Options, Rules};

use guest::Guest;
use host::Host;
use input::Input;

/// Runs the steps that `input` chooses, and panics if the guest gets out of its share.
///
/// If the first byte is odd, the server has a guard, and it also panics if the guest gets past that.
/// The rest of that byte chooses the share's overlay. With a fork's, it panics if anything in the share changes.
pub fn fuse_requests(input: &[u8]) {
    let input = &mut Input(input);
    let mode = input.below(6);
    let is_guarded = mode % 2 == 1;
    let overlay = [None, Some(OverlayKind::Fork), Some(OverlayKind::Held)][usize::from(mode / 2)];
    let mut host = Host::new();
    if is_guarded {
        guarded::create_project(&host.path("share"));
    }
    let options = Options {
        descriptor_budget: input.pick(&[8, 256]),
        // Closing an inotify instance that has watches takes milliseconds, so most runs go without.
        watch_budget: if input.below(16) == 15 { input.pick(&[2, 256]) } else { 0 },
        strict: input.below(2) == 1,
        guard: is_guarded.then(|| Rules { home: host.path("outside"), hold: overlay.is_some(), ..Rules::default() }),
        ..guest::options()
    };
    trace(format_args!("{options:?}"));
    let mut guest = Guest::with_overlay(&host, Vec::new(), overlay, options);
    guest.server.set_quick_size(input.pick(requests::QUICK_SIZES));
    let share = host.path("share");
    let forked = || (overlay == Some(OverlayKind::Fork)).then(|| host::snapshot(&share));
    let mut untouched = forked();
    let check_guard = || {
        if is_guarded {
            guarded::check(&share);
        }
    };
    while !input.is_spent() {
        match input.below(40) {
            32.. => {
                requests::advance_one(&mut guest, input);
                check_guard();
            }
            0..22 => {
                guest.group = if input.below(32) == 31 { input.pick(&guest::REPLAY_GROUPS) } else { 0 };
                if requests::send_one(&mut guest, input) {
                    check_guard();
                }
            }
            22..28 => requests::create_then_move(&mut guest, input, check_guard),
            28 | 29 => {
                assert_eq!(forked(), untouched, "a fork has changed its lower folder");
                host.swap(input.pick(&["d", "d/e"]));
                untouched = forked();
            }
            _ => {
                trace(format_args!("end of a call"));
                guest.settle();
                guest.server.tick();
                guest.server.end_call();
                guest.server.take_changes(input.below(2) == 1);
                guest.server.suggest_listing();
            }
        }
    }
    guest.finish_background();
    drop(guest);
    if let Some(kind) = overlay {
        // Whatever the guest has done, the overlay can be opened, listed and deleted.
        let spec = host.overlay(kind);
        let opened = Overlay::open(&share, &spec).unwrap();
        if let Err(error) = opened.changes() {
            // A guest without a fork can lock its owner out of the host's folders.
            assert!(kind == OverlayKind::Held && error.kind() == ErrorKind::PermissionDenied, "{error}");
        }
        drop(opened);
        Overlay::remove(&spec.folder).unwrap();
    }
    assert_eq!(forked(), untouched, "a fork has changed its lower folder");
    check_guard();
    host.assert_outside_is_untouched();
}

fn trace(step: Arguments<'_>) {
    static IS_ON: LazyLock<bool> = LazyLock::new(|| std::env::var_os("VMTOOL_FUZZ_TRACE").is_some());
    if *IS_ON {
        eprintln!("{step}");
    }
}
