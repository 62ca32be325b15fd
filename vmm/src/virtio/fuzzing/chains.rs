//! Fuzzes the block, rng and fs devices with arbitrary rings, descriptors and indirect tables.

use std::fs::{self, File};
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::{Bytes, GuestAddress};
use vmtool_share_fs::wire::{self, opcode};
use vmtool_share_fs::{Options, ReadOnly, ReplayGroups, Server, Share};
use zerocopy::IntoBytes;

use super::super::block::Block;
use super::super::fs::Fs;
use super::super::mock::NoInterrupt;
use super::super::rng::Rng;
use super::super::{VirtioDevice, Virtqueue};
use super::input::Input;
use super::raw_queue::{RawQueue, descriptor};
use crate::GuestRam;
use crate::control::{DiskMode, DiskSpec};

const REGION_SIZE: usize = 0x1000;
/// The start of each region of guest memory. The first two are adjacent, and the third follows a hole.
const REGIONS: [u64; 3] = [0, 0x1000, 0x3000];
/// Addresses that are worth trying: those of the rings, of free memory, and at the edges of regions.
const ADDRESSES: &[u64] = &[0x100, 0x200, 0x202, 0x300, 0x600, 0x800, 0xff8, 0x1400, 0x1ff8, 0x3000, u64::MAX - 7];
/// Lengths that are worth trying. The first ten are short enough for a well-formed chain.
const LENGTHS: &[u32] = &[0, 1, 2, 16, 17, 48, 144, 512, 513, 1025, 0x1000, 0xffff * 16, u32::MAX];
const REQUEST_ADDRESS: u64 = 0x800;
const INDIRECT_TABLE_ADDRESS: u64 = 0x600;
const DISK_SIZE: u64 = 4096;

/// Drives one device with the actions that `input` encodes, and panics if the device misbehaves.
pub fn descriptor_chains(input: &[u8]) {
    let input = &mut Input(input);
    match input.below(3) {
        0 => drive(input, Rng, |_| Vec::new()),
        1 => {
            let disk = File::from(rustix::fs::memfd_create("disk", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
            disk.write_all_at((0..2048u16).collect::<Vec<_>>().as_bytes(), 0).unwrap();
            let spec = DiskSpec { serial: "disk".into(), mode: DiskMode::Scratch };
            drive(input, Block::new(spec, disk.try_clone().unwrap()).unwrap(), block_request);
            assert_eq!(disk.metadata().unwrap().len(), DISK_SIZE);
        }
        _ => {
            let share = tempfile::tempdir().unwrap();
            fs::write(share.path().join("0"), [7; 2000]).unwrap();
            drive(input, read_only_fs(share.path()), fs_request);
            assert_eq!(fs::read(share.path().join("0")).unwrap(), [7; 2000]);
            assert_eq!(share.path().read_dir().unwrap().count(), 1);
        }
    }
}

fn read_only_fs(path: &Path) -> Fs {
    let options = Options {
        descriptor_budget: 8,
        watch_budget: 0,
        strict: false,
        eager_attributes: false,
        is_below_overlayfs: false,
        replay_groups: ReplayGroups { create: 1, remove_file: 2, remove_folder: 3, drop_pages: 4 },
        guard: None,
    };
    let share = Share { path: path.to_owned(), layers: vec![Box::new(ReadOnly)], is_guarded: false, overlay: None };
    Fs::new(String::new(), Server::new(vec![share], options).unwrap(), Duration::ZERO)
}

/// Builds a block request that is mostly a read or a write, near an edge of the disk.
fn block_request(input: &mut Input<'_>) -> Vec<u8> {
    let header: [u64; 2] = [input.mostly(&[0, 1]), input.mostly(&[0, 1, 7, 8, u64::MAX / 512, u64::MAX])];
    [header.as_bytes(), &vec![input.any(); input.pick(&[0, 1, 512, 1024])]].concat()
}

/// Builds a FUSE request for one of the first few nodes.
fn fs_request(input: &mut Input<'_>) -> Vec<u8> {
    let opcode = input.mostly(&[opcode::LOOKUP, opcode::GETATTR, opcode::READ, opcode::WRITE, opcode::READDIRPLUS]);
    let header = wire::InHeader { opcode, nodeid: input.below(7).into(), ..Default::default() };
    let io = wire::IoIn { size: input.mostly(LENGTHS), ..Default::default() };
    // Both the share and the file in it are named "0".
    [header.as_bytes(), if opcode == opcode::LOOKUP { b"0\0" } else { io.as_bytes() }].concat()
}

/// Offers chains to `device` until `input` runs out. `build_request` builds the content of the well-formed ones.
fn drive(input: &mut Input<'_>, mut device: impl VirtioDevice, build_request: fn(&mut Input<'_>) -> Vec<u8>) {
    let memory = &GuestRam::from_ranges(&REGIONS.map(|start| (GuestAddress(start), REGION_SIZE))).unwrap();
    let mut raw_queue = RawQueue { event_idx_enabled: input.below(2) == 1, ..RawQueue::DISJOINT };
    if input.below(4) == 3 {
        raw_queue.size = input.mostly(&[1, 2, 16, 256]);
        [raw_queue.desc_table, raw_queue.avail_ring, raw_queue.used_ring] = [(); 3].map(|()| input.mostly(ADDRESSES));
    }
    let Ok(mut queue) = raw_queue.queue(memory, Arc::new(NoInterrupt)) else { return };
    let put = |address: u64, bytes: &[u8]| {
        // A write outside guest memory is lost, as on a real bus.
        memory.write(bytes, GuestAddress(address)).ok();
    };
    while !input.is_spent() {
        match input.below(8) {
            // Write a well-formed chain, either directly or in an indirect table.
            0..3 => {
                let request = build_request(input);
                put(REQUEST_ADDRESS, &request);
                let chain = split_chain(input, request.len().try_into().unwrap());
                if input.below(2) == 0 {
                    put(raw_queue.desc_table, &chain);
                } else {
                    put(INDIRECT_TABLE_ADDRESS, &chain);
                    let length = chain.len().try_into().unwrap();
                    put(raw_queue.desc_table, &descriptor(INDIRECT_TABLE_ADDRESS, length, VRING_DESC_F_INDIRECT, 0));
                }
            }
            // Overwrite one descriptor.
            3 | 4 => {
                let entry =
                    input.pick(&[raw_queue.desc_table, INDIRECT_TABLE_ADDRESS]) + u64::from(input.below(6)) * 16;
                let address = input.mostly(ADDRESSES);
                let length = input.mostly(LENGTHS);
                put(entry, &descriptor(address, length, input.below(8).into(), input.mostly(&[0, 1, 2, 3, 16])));
            }
            // Overwrite any memory.
            5 => {
                let address = input.mostly(ADDRESSES);
                let length = input.below(48);
                put(address, input.bytes(length.into()));
            }
            _ => {}
        }
        let head = if input.below(8) == 7 { input.mostly(&[1, 2, 3, 15]) } else { 0 };
        raw_queue.offer(memory, head);
        // Sometimes the device is not run, so that several chains pile up.
        let should_process = input.below(8) < 7;
        if should_process && process_and_check(&mut device, memory, raw_queue, &mut queue).is_break() {
            return;
        }
    }
}

/// Builds a well-formed chain, in which the request and the space for its reply each take two descriptors.
fn split_chain(input: &mut Input<'_>, length: u32) -> Vec<u8> {
    let cut = u32::from(input.any::<u8>()).min(length);
    [
        descriptor(REQUEST_ADDRESS, cut, VRING_DESC_F_NEXT, 1),
        descriptor(REQUEST_ADDRESS + u64::from(cut), length - cut, VRING_DESC_F_NEXT, 2),
        descriptor(0xff8, input.pick(&LENGTHS[..10]), VRING_DESC_F_WRITE | VRING_DESC_F_NEXT, 3),
        descriptor(0x3000, input.pick(&LENGTHS[..10]), VRING_DESC_F_WRITE, 0),
    ]
    .concat()
}

/// Lets the device make one pass, and checks what it wrote. Returns `Break` if the queue is broken or never empties.
fn process_and_check(
    device: &mut impl VirtioDevice,
    memory: &GuestRam,
    raw_queue: RawQueue,
    queue: &mut Virtqueue,
) -> ControlFlow<()> {
    let position = queue.next_avail();
    let before = snapshot(memory);
    let is_only_request = raw_queue.avail_idx(memory).wrapping_sub(position) == 1;
    let mut allowed = raw_queue.writable_ranges(memory, position);
    allowed.push(raw_queue.used_range());
    queue.reset_budget();
    let processed = device.process(memory, std::slice::from_mut(queue));
    if processed.and(device.drain(memory, std::slice::from_mut(queue))).is_err() || queue.is_budget_exhausted() {
        return ControlFlow::Break(());
    }
    // One request can rewrite the descriptors of the next, so the check is valid only for a single request.
    if is_only_request && queue.next_avail().wrapping_sub(position) == 1 {
        assert_changed_only(&before, &snapshot(memory), &allowed);
    }
    ControlFlow::Continue(())
}

/// Copies all guest memory into a vector that is indexed by address.
fn snapshot(memory: &GuestRam) -> Vec<u8> {
    let mut bytes = vec![0; 4 * REGION_SIZE];
    for start in REGIONS {
        memory.read_slice(&mut bytes[usize::try_from(start).unwrap()..][..REGION_SIZE], GuestAddress(start)).unwrap();
    }
    bytes
}

fn assert_changed_only(before: &[u8], after: &[u8], allowed: &[Range<u64>]) {
    let mut expected = before.to_vec();
    for range in allowed {
        let [start, end] = [range.start, range.end].map(|address| usize::try_from(address).unwrap().min(after.len()));
        expected[start..end].copy_from_slice(&after[start..end]);
    }
    assert!(expected == after, "the device wrote outside {allowed:x?}");
}
