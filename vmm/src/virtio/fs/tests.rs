//! Drives the device through mock queues. The pool can be held at a gate, so that no test depends on timing.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use rustix::event::{PollFd, PollFlags};
use vmtool_share_fs::{Options, ReplayGroups, Share, wire};
use zerocopy::{FromBytes, IntoBytes};

use super::super::mock::MockDriver;
use super::pool::{MAX_JOBS, MAX_THREADS};
use super::*;

const HIGH_PRIORITY: usize = 0;
const REQUESTS: usize = 1;
const REPLY_SIZE: u32 = 256;

/// A device that serves a temporary folder with the empty file `file`.
struct Fixture {
    driver: MockDriver,
    server: SharedServer,
    folder: tempfile::TempDir,
    file: u64,
    /// No slow request gets a thread until this is set.
    gate: Arc<OnceLock<()>>,
}

fn request(opcode: u32, nodeid: u64, body: &[u8]) -> Vec<u8> {
    [wire::InHeader { opcode, nodeid, unique: opcode.into(), ..Default::default() }.as_bytes(), body].concat()
}

impl Fixture {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        File::create(folder.path().join("file")).unwrap();
        let options = Options {
            descriptor_budget: 64,
            watch_budget: 0,
            strict: false,
            eager_attributes: false,
            is_below_overlayfs: false,
            replay_groups: ReplayGroups { create: 1, remove_file: 2, remove_folder: 3, drop_pages: 4 },
            guard: None,
        };
        let share = Share { path: folder.path().to_owned(), layers: Vec::new(), is_guarded: false, overlay: None };
        let mut device = Fs::new(String::new(), Server::new(vec![share], options).unwrap(), Duration::ZERO);
        let gate = Arc::new(OnceLock::new());
        device.pool = Some(Pool::new().unwrap());
        device.pool.as_mut().unwrap().hold_threads(&gate);
        let server = device.server.clone();
        let mut driver = MockDriver::new(device);
        let mut look_up = |parent, name: &[u8]| {
            let reply = driver.request(REQUESTS, &[&request(opcode::LOOKUP, parent, name)], &[REPLY_SIZE]);
            wire::EntryOut::read_from_suffix(&reply).unwrap().1.nodeid
        };
        let root = look_up(wire::ROOT_ID, b"0\0");
        let file = look_up(root, b"file\0");
        Self { driver, server, folder, file, gate }
    }

    fn offer(&mut self, opcode: u32, body: &[u8]) {
        self.driver.offer(REQUESTS, &[&request(opcode, self.file, body)], &[REPLY_SIZE]);
    }

    /// Returns the opcodes of the requests that have been answered since the last time, all of which must have succeeded.
    fn answered(&mut self) -> Vec<u32> {
        let opcode_of = |reply: Vec<u8>| {
            let header = wire::OutHeader::read_from_prefix(&reply).unwrap().0;
            assert_eq!(header.error, 0);
            header.unique.try_into().unwrap()
        };
        std::iter::from_fn(|| self.driver.pop_used(REQUESTS)).map(opcode_of).collect()
    }

    fn open_gate_and_drain(&mut self) {
        self.gate.set(()).unwrap();
        self.driver.drain().unwrap();
    }

    fn forget(&mut self) {
        self.driver.offer(HIGH_PRIORITY, &[&request(opcode::FORGET, 99, 1u64.as_bytes())], &[]);
    }

    fn count_forgotten(&mut self) -> usize {
        std::iter::from_fn(|| self.driver.pop_used(HIGH_PRIORITY)).count()
    }
}

#[test]
fn a_quick_request_overtakes_a_slow_one() {
    let mut fixture = Fixture::new();
    fixture.offer(opcode::FSYNC, wire::FsyncIn::default().as_bytes());
    fixture.offer(opcode::GETATTR, &[]);
    fixture.driver.process().unwrap();
    assert_eq!(fixture.answered(), [opcode::GETATTR]);
    fixture.open_gate_and_drain();
    assert_eq!(fixture.answered(), [opcode::FSYNC]);
}

#[test]
fn a_large_write_goes_from_guest_memory_to_the_file_on_the_pool() {
    let mut fixture = Fixture::new();
    let data: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    fixture.offer(opcode::WRITE, &[wire::IoIn { size: 1 << 20, ..Default::default() }.as_bytes(), &data].concat());
    fixture.driver.process().unwrap();
    assert!(fixture.answered().is_empty());
    fixture.open_gate_and_drain();
    assert_eq!(fixture.answered(), [opcode::WRITE]);
    assert!(std::fs::read(fixture.folder.path().join("file")).unwrap() == data);
    assert_eq!(fixture.server.lock().request_counts()["WRITE"], 1);
}

#[test]
fn no_request_is_taken_while_the_pool_is_full() {
    let mut fixture = Fixture::new();
    // The mock's descriptors are reused, so it cannot tell these requests' replies apart. They get none.
    for _ in 0..MAX_JOBS {
        fixture.driver.offer(REQUESTS, &[&request(opcode::SYNCFS, wire::ROOT_ID, &[])], &[]);
        fixture.driver.process().unwrap();
    }
    fixture.offer(opcode::GETATTR, &[]);
    fixture.driver.process().unwrap();
    assert!(fixture.answered().is_empty());
    assert!(!fixture.server.lock().request_counts().contains_key("GETATTR"));
}

#[test]
fn forgets_that_follow_another_are_served_as_a_batch() {
    let mut fixture = Fixture::new();
    fixture.forget();
    fixture.driver.process().unwrap();
    assert_eq!(fixture.count_forgotten(), 1);
    (0..FORGET_BATCH).for_each(|_| fixture.forget());
    fixture.driver.process().unwrap();
    assert_eq!(fixture.count_forgotten(), usize::from(FORGET_BATCH));
}

#[test]
fn waiting_forgets_are_served_before_a_folder_is_removed() {
    let mut fixture = Fixture::new();
    for _ in 0..2 {
        fixture.forget();
        fixture.driver.process().unwrap();
    }
    fixture.offer(opcode::RMDIR, b"folder\0");
    fixture.driver.process().unwrap();
    assert_eq!(fixture.count_forgotten(), 2);
}

#[test]
fn the_pool_signals_a_result_until_it_is_taken() {
    let mut pool = Pool::new().unwrap();
    (0..2 * MAX_THREADS).for_each(|number| pool.submit(move || number));
    pool.wait_until_idle();
    let event = pool.result_event().unwrap().try_clone_to_owned().unwrap();
    let is_signalled = || {
        let mut sources = [PollFd::from_borrowed_fd(event.as_fd(), PollFlags::IN)];
        rustix::event::poll(&mut sources, Some(&Default::default())).unwrap() == 1
    };
    assert!(is_signalled());
    assert_eq!(pool.take_results().len(), 2 * MAX_THREADS);
    assert!(!is_signalled());
}
