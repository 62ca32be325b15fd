//! Holds a slow request at each of its steps, and checks what other requests can and cannot do meanwhile.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[allow(dead_code, reason = "this test needs only a part of it")]
mod hostile;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use vmtool_share_fs::journal::{Journal, Owner};
use vmtool_share_fs::overlay::OverlayKind;
use vmtool_share_fs::wire::{self, opcode};
use vmtool_share_fs::{Options, Rules};
use zerocopy::IntoBytes;

use hostile::guest::{Guest, Outcome, Pending, Sent, options};
use hostile::host::{Host, walk};

/// Requests of up to this many bytes are quick.
const QUICK_SIZE: u64 = 4;
const ORIGINAL: &str = "the original content";

/// A guarded and journalled share, whose file `big` has the content [`ORIGINAL`].
struct Fixture {
    guest: Guest,
    host: Host,
}

fn owner(call: &str) -> Owner {
    Owner { call: call.to_owned(), label: String::new() }
}

fn pending(sent: Sent) -> Pending {
    match sent {
        Sent::Pending(pending) => pending,
        Sent::Answered(outcome) => panic!("the request was not slow: {outcome:?}"),
    }
}

fn answer(sent: Sent) -> Outcome {
    let Sent::Answered(outcome) = sent else { panic!("the request was not answered at once") };
    outcome
}

impl Fixture {
    /// The guard has yet to scan the share.
    fn unscanned(overlay: Option<OverlayKind>) -> Self {
        let host = Host::new();
        fs::write(host.path("share/big"), ORIGINAL).unwrap();
        fs::create_dir(host.path("state/steps")).unwrap();
        let options = Options { descriptor_budget: 256, watch_budget: 16, guard: Some(Rules::default()), ..options() };
        let mut guest = Guest::with_overlay(&host, Vec::new(), overlay, options);
        guest.server.set_quick_size(QUICK_SIZE);
        guest.server.start_journal(&host.path("state/steps"), u64::MAX, owner("first")).unwrap();
        Self { guest, host }
    }

    fn new(overlay: Option<OverlayKind>) -> Self {
        let mut fixture = Self::unscanned(overlay);
        fixture.guest.server.guard_scan().unwrap().run();
        fixture
    }

    fn node(&mut self, name: &str) -> u64 {
        self.guest.look_up(self.guest.root, name).unwrap()
    }

    fn create(&mut self, folder: u64, name: &str) -> Sent {
        let file = wire::MknodIn { mode: libc::S_IFREG | 0o644, ..Default::default() };
        self.guest.begin(opcode::MKNOD, folder, &[file.as_bytes(), name.as_bytes(), &[0]])
    }

    fn new_file(&mut self, folder: u64, name: &str) -> u64 {
        answer(self.create(folder, name)).unwrap();
        self.guest.latest_node()
    }

    fn write(&mut self, node: u64, text: &str) -> Sent {
        let io = wire::IoIn { size: text.len().try_into().unwrap(), ..Default::default() };
        self.guest.begin(opcode::WRITE, node, &[io.as_bytes(), text.as_bytes()])
    }

    /// Returns a write to a new file that has passed every check, but has not moved its data yet.
    fn write_in_flight(&mut self, node: u64, text: &str) -> Pending {
        let mut write = pending(self.write(node, text));
        while self.guest.server.pause_writes().is_none() {
            write = pending(self.guest.advance(write));
        }
        write
    }

    fn rename(&mut self, from: (u64, &str), to: (u64, &str)) -> Sent {
        self.guest.begin(opcode::RENAME, from.0, &[to.0.as_bytes(), from.1.as_bytes(), &[0], to.1.as_bytes(), &[0]])
    }

    /// Advances a request until it has to wait for another.
    fn until_blocked(&mut self, sent: Sent) -> Pending {
        let mut request = pending(sent);
        while !request.is_blocked() {
            request = pending(self.guest.advance(request));
        }
        request
    }

    /// Takes a slow request to its end. At each of its steps, another file is created, written, renamed and removed.
    fn finish_beside_others(&mut self, sent: Sent) -> Outcome {
        let root = self.guest.root;
        let mut sent = Sent::Pending(pending(sent));
        while let Sent::Pending(request) = sent {
            let other = self.new_file(root, "other");
            answer(self.write(other, "x")).unwrap();
            answer(self.guest.begin(opcode::GETATTR, other, &[])).unwrap();
            answer(self.rename((root, "other"), (root, "moved"))).unwrap();
            answer(self.guest.begin(opcode::UNLINK, root, &[b"moved\0"])).unwrap();
            sent = self.guest.advance(request);
        }
        answer(sent)
    }

    fn text(&self, path: &str) -> String {
        fs::read_to_string(self.host.path(path)).unwrap()
    }

    /// Returns the files in which the journal has saved content.
    fn saved_files(&self) -> Vec<PathBuf> {
        let is_saved =
            |path: &PathBuf| path.is_file() && path.file_name().unwrap().to_str().unwrap().parse::<u64>().is_ok();
        walk(&self.host.path("state/steps")).into_iter().filter(is_saved).collect()
    }

    fn undo(&mut self, call: &str) {
        self.guest.server.end_step();
        let journal = Journal::open(&self.host.path("state/steps"), vec![self.host.path("share")]).unwrap();
        let calls = journal.calls();
        let plan = journal.plan(calls.iter().find(|it| it.owner().call == call).unwrap()).unwrap();
        assert_eq!(plan.obstacles, []);
        plan.apply(owner("undo")).unwrap();
    }
}

#[test]
fn a_sync_stalls_nothing() {
    let mut fixture = Fixture::new(None);
    let (root, big) = (fixture.guest.root, fixture.node("big"));
    for (code, node) in [(opcode::FSYNC, big), (opcode::FSYNCDIR, root), (opcode::SYNCFS, root)] {
        let sync = fixture.guest.begin(code, node, &[wire::FsyncIn::default().as_bytes()]);
        fixture.finish_beside_others(sync).unwrap();
    }
}

#[test]
fn a_large_overwrite_stalls_nothing_and_can_be_undone() {
    let mut fixture = Fixture::new(None);
    let big = fixture.node("big");
    let write = fixture.write(big, "THE ORIG");
    fixture.finish_beside_others(write).unwrap();
    assert_eq!(fixture.text("share/big"), "THE ORIGinal content");
    fixture.undo("first");
    assert_eq!(fixture.text("share/big"), ORIGINAL);
}

#[test]
fn the_removal_of_a_large_file_stalls_nothing_and_can_be_undone() {
    let mut fixture = Fixture::new(None);
    let unlink = fixture.guest.begin(opcode::UNLINK, fixture.guest.root, &[b"big\0"]);
    fixture.finish_beside_others(unlink).unwrap();
    fixture.undo("first");
    assert_eq!(fixture.text("share/big"), ORIGINAL);
}

#[test]
fn a_copy_up_in_a_fork_stalls_nothing() {
    let mut fixture = Fixture::new(Some(OverlayKind::Fork));
    let big = fixture.node("big");
    let chmod = wire::SetattrIn { valid: wire::fattr::MODE, mode: 0o700, ..Default::default() };
    let change = fixture.guest.begin(opcode::SETATTR, big, &[chmod.as_bytes()]);
    fixture.finish_beside_others(change).unwrap();
    assert_eq!(fixture.text("state/overlay/files/big"), ORIGINAL);
}

#[test]
fn the_copy_of_a_file_with_a_link_outside_stalls_nothing() {
    let mut fixture = Fixture::new(None);
    fs::hard_link(fixture.host.path("share/big"), fixture.host.path("parked/store")).unwrap();
    let big = fixture.node("big");
    let chmod = wire::SetattrIn { valid: wire::fattr::MODE, mode: 0o700, ..Default::default() };
    let change = fixture.guest.begin(opcode::SETATTR, big, &[chmod.as_bytes()]);
    fixture.finish_beside_others(change).unwrap();
    assert_eq!(fixture.text("share/big"), ORIGINAL);
    assert_eq!(fixture.host.path("parked/store").metadata().unwrap().nlink(), 1);
}

#[test]
fn only_the_guards_decisions_wait_for_its_scan() {
    let mut fixture = Fixture::unscanned(None);
    let root = fixture.guest.root;
    let of_file = pending(fixture.guest.begin(opcode::LOOKUP, root, &[b"big\0"]));
    pending(fixture.create(root, "new"));
    answer(fixture.guest.begin(opcode::GETATTR, root, &[])).unwrap();
    for name in [&b"d\0"[..], b"absent\0"] {
        answer(fixture.guest.begin(opcode::LOOKUP, root, &[name])).unwrap();
    }
    fixture.guest.server.take_changes(true);
    assert!(fixture.guest.server.guard_scan().is_some());
    fixture.guest.finish(Sent::Pending(of_file)).unwrap();
    assert!(fixture.guest.server.guard_scan().is_none());
}

#[test]
fn no_second_write_overtakes_the_sync_of_the_journal() {
    let mut fixture = Fixture::new(None);
    let big = fixture.node("big");
    let mut first = pending(fixture.write(big, "1"));
    while !fixture.text("state/steps/0000000001/records").contains("big") {
        first = pending(fixture.guest.advance(first));
    }
    let second = pending(fixture.write(big, "2"));
    assert_eq!(fixture.text("share/big"), ORIGINAL);
    fixture.guest.finish(Sent::Pending(second)).unwrap();
    assert!(fixture.guest.server.journal_sync(true).is_none());
}

#[test]
fn a_copy_that_the_host_has_outdated_is_not_used() {
    let mut fixture = Fixture::new(None);
    let big = fixture.node("big");
    let write = pending(fixture.write(big, "x"));
    let copied = fixture.guest.advance(write);
    assert_eq!(fs::read_to_string(&fixture.saved_files()[0]).unwrap(), ORIGINAL);
    fs::write(fixture.host.path("share/big"), "the user's").unwrap();
    fixture.guest.finish(copied).unwrap();
    assert_eq!(fixture.saved_files().len(), 1);
    fixture.undo("first");
    assert_eq!(fixture.text("share/big"), "the user's");
}

#[test]
fn a_change_that_outlasts_its_step_is_saved_in_the_next() {
    let mut fixture = Fixture::new(None);
    let big = fixture.node("big");
    let write = pending(fixture.write(big, "x"));
    let copied = fixture.guest.advance(write);
    fixture.guest.server.switch_owner(owner("second"), &[]);
    fixture.guest.finish(copied).unwrap();
    fixture.undo("second");
    assert_eq!(fixture.text("share/big"), ORIGINAL);
}

#[test]
fn a_file_that_becomes_a_secret_while_a_write_waits_is_not_written() {
    let mut fixture = Fixture::new(None);
    let big = fixture.node("big");
    let write = fixture.write(big, "a large write");
    fs::rename(fixture.host.path("share/big"), fixture.host.path("share/.env")).unwrap();
    assert_eq!(fixture.guest.finish(write), Err(libc::EACCES));
    assert_eq!(fixture.text("share/.env"), ORIGINAL);
}

#[test]
fn a_write_in_flight_cannot_smuggle_a_git_config_past_the_guard() {
    let mut fixture = Fixture::new(None);
    for folder in ["share/.git/objects", "share/.git/refs"] {
        fs::create_dir_all(fixture.host.path(folder)).unwrap();
    }
    fs::write(fixture.host.path("share/.git/HEAD"), "ref: refs/heads/main\n").unwrap();
    let (root, git) = (fixture.guest.root, fixture.node(".git"));
    let file = fixture.new_file(root, "innocent");
    let write = fixture.write_in_flight(file, "[core]\nfsmonitor = x\n");
    let rename = fixture.rename((root, "innocent"), (git, "config"));
    let rename = fixture.until_blocked(rename);
    fixture.guest.finish(Sent::Pending(write)).unwrap();
    assert_eq!(fixture.guest.finish(Sent::Pending(rename)), Err(libc::EACCES));
}

#[test]
fn no_write_starts_while_the_control_thread_waits() {
    let mut fixture = Fixture::new(None);
    let root = fixture.guest.root;
    let files = ["one", "two"].map(|name| fixture.new_file(root, name));
    let first = fixture.write_in_flight(files[0], "a large write");
    let pause = fixture.guest.server.pause_writes().unwrap();
    let second = fixture.write(files[1], "a large write");
    let second = fixture.until_blocked(second);
    fixture.guest.finish(Sent::Pending(first)).unwrap();
    pause.wait();
    assert!(second.is_blocked());
    drop(pause);
    fixture.guest.finish(Sent::Pending(second)).unwrap();
}

#[test]
fn a_write_in_flight_is_not_taken_for_a_change_by_the_host() {
    let mut fixture = Fixture::new(None);
    let file = fixture.new_file(fixture.guest.root, "new");
    let write = fixture.write_in_flight(file, "a large write");
    fixture.guest.server.tick();
    fixture.finish_beside_others(Sent::Pending(write)).unwrap();
    assert_eq!(fixture.guest.server.take_changes(false), []);
}

#[test]
fn a_write_in_flight_is_journalled_even_if_the_guest_forgets_its_node() {
    let mut fixture = Fixture::new(None);
    let file = fixture.new_file(fixture.guest.root, "new");
    let write = fixture.write_in_flight(file, "a large write");
    answer(fixture.guest.begin(opcode::FORGET, file, &[u64::MAX.as_bytes()])).unwrap();
    fixture.guest.finish(Sent::Pending(write)).unwrap();
    fixture.undo("first");
    assert!(!fixture.host.path("share/new").exists());
}
