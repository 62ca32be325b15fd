//! Raw rings and indirect tables, served by the block, rng and fs devices.

use std::fs::{self, File};
use std::ops::Range;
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
use super::super::mock::Unheard;
use super::super::rng::Rng;
use super::super::{Device, Virtqueue};
use super::input::Input;
use super::rings::{Rings, descriptor};
use crate::Memory;
use crate::control::{DiskMode, DiskSpec};

const REGION_SIZE: usize = 0x1000;
/// Two regions that touch, and one behind a hole.
const REGIONS: [u64; 3] = [0, 0x1000, 0x3000];
/// The rings, free room, and the edges of regions.
const ADDRESSES: &[u64] = &[0x100, 0x200, 0x202, 0x300, 0x600, 0x800, 0xff8, 0x1400, 0x1ff8, 0x3000, u64::MAX - 7];
const LENGTHS: &[u32] = &[0, 1, 2, 16, 17, 48, 144, 512, 513, 1025, 0x1000, 0xffff * 16, u32::MAX];
const REQUEST: u64 = 0x800;
const INDIRECT_TABLE: u64 = 0x600;
const DISK_SIZE: u64 = 4096;

/// Acts `input` out on a queue, and panics if the device misbehaves.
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
        replay_groups: ReplayGroups { create: 1, remove_file: 2, remove_folder: 3, drop_pages: 4 },
        guard: None,
    };
    let share = Share { path: path.to_owned(), layers: vec![Box::new(ReadOnly)], is_guarded: false };
    Fs::new(String::new(), Server::new(vec![share], options).unwrap(), Duration::ZERO)
}

fn block_request(input: &mut Input<'_>) -> Vec<u8> {
    let header: [u64; 2] = [input.mostly(&[0, 1]), input.mostly(&[0, 1, 7, 8, u64::MAX / 512, u64::MAX])];
    [header.as_bytes(), &vec![input.any(); input.pick(&[0, 1, 512, 1024])]].concat()
}

fn fs_request(input: &mut Input<'_>) -> Vec<u8> {
    let opcode = input.mostly(&[opcode::LOOKUP, opcode::GETATTR, opcode::READ, opcode::WRITE, opcode::READDIRPLUS]);
    let header = wire::InHeader { opcode, node: input.below(7).into(), ..Default::default() };
    let io = wire::IoIn { size: input.mostly(LENGTHS), ..Default::default() };
    // The name of the share, and of the file in it.
    [header.as_bytes(), if opcode == opcode::LOOKUP { b"0\0" } else { io.as_bytes() }].concat()
}

fn drive(input: &mut Input<'_>, mut device: impl Device, request: fn(&mut Input<'_>) -> Vec<u8>) {
    let memory = &Memory::from_ranges(&REGIONS.map(|start| (GuestAddress(start), REGION_SIZE))).unwrap();
    let mut rings = Rings { has_event_index: input.below(2) == 1, ..Rings::APART };
    if input.below(4) == 3 {
        rings.size = input.mostly(&[1, 2, 16, 256]);
        [rings.table, rings.available, rings.used] = [(); 3].map(|()| input.mostly(ADDRESSES));
    }
    let Ok(mut queue) = rings.queue(memory, Arc::new(Unheard)) else { return };
    // What misses guest memory is lost, as on a real bus.
    let put = |address: u64, bytes: &[u8]| drop(memory.write(bytes, GuestAddress(address)));
    while !input.is_spent() {
        match input.below(8) {
            0..3 => {
                let request = request(input);
                put(REQUEST, &request);
                let chain = split_chain(input, request.len().try_into().unwrap());
                if input.below(2) == 0 {
                    put(rings.table, &chain);
                } else {
                    put(INDIRECT_TABLE, &chain);
                    let length = chain.len().try_into().unwrap();
                    put(rings.table, &descriptor(INDIRECT_TABLE, length, VRING_DESC_F_INDIRECT, 0));
                }
            }
            3 | 4 => {
                let place = input.pick(&[rings.table, INDIRECT_TABLE]) + u64::from(input.below(6)) * 16;
                let (address, length) = (input.mostly(ADDRESSES), input.mostly(LENGTHS));
                put(place, &descriptor(address, length, input.below(8).into(), input.mostly(&[0, 1, 2, 3, 16])));
            }
            5 => {
                let (address, length) = (input.mostly(ADDRESSES), input.below(48));
                put(address, input.bytes(length.into()));
            }
            _ => {}
        }
        rings.offer(memory, if input.below(8) == 7 { input.mostly(&[1, 2, 3, 15]) } else { 0 });
        if input.below(8) < 7 && !take_turn(&mut device, memory, rings, &mut queue) {
            return;
        }
    }
}

/// A well-formed chain, with the request and the room for its reply each cut in two.
fn split_chain(input: &mut Input<'_>, length: u32) -> Vec<u8> {
    let cut = u32::from(input.any::<u8>()).min(length);
    [
        descriptor(REQUEST, cut, VRING_DESC_F_NEXT, 1),
        descriptor(REQUEST + u64::from(cut), length - cut, VRING_DESC_F_NEXT, 2),
        descriptor(0xff8, input.pick(&LENGTHS[..10]), VRING_DESC_F_WRITE | VRING_DESC_F_NEXT, 3),
        descriptor(0x3000, input.pick(&LENGTHS[..10]), VRING_DESC_F_WRITE, 0),
    ]
    .concat()
}

/// Says whether the queue is worth another turn.
fn take_turn(device: &mut impl Device, memory: &Memory, rings: Rings, queue: &mut Virtqueue) -> bool {
    let (position, before) = (queue.next_available(), contents(memory));
    let is_alone = rings.offered(memory).wrapping_sub(position) == 1;
    let mut allowed = rings.writable(memory, position);
    allowed.push(rings.used_range());
    queue.begin_turn();
    if device.process(memory, std::slice::from_mut(queue)).is_err() || queue.has_used_up_turn() {
        return false;
    }
    // One request can rewrite the descriptors of the next, so only a lone one can be held to its buffers.
    if is_alone && queue.next_available().wrapping_sub(position) == 1 {
        assert_changed_only(&before, &contents(memory), &allowed);
    }
    true
}

/// Indexed by address.
fn contents(memory: &Memory) -> Vec<u8> {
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
