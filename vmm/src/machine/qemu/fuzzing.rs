//! Fuzzes the vhost-user back end with arbitrary messages and descriptors, as a QEMU that the guest has taken over could
//! send them.
#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rustix::event::EventfdFlags;
use vhost::vhost_user::message::FrontendReq;
use virtio_bindings::virtio_ring::VRING_DESC_F_WRITE;
use vmtool_confine::fd_passing;
use zerocopy::IntoBytes;

use super::vhost_user;
use crate::ram;
use crate::supervisor::Supervisor;
use crate::virtio::DeviceWorker;
use crate::virtio::fuzzing::{Input, RawQueue, descriptor};
use crate::virtio::rng::Rng;

const RAM_SIZE: u64 = 0x2000;
/// The address at which QEMU claims to have mapped the RAM.
const QEMU_ADDRESS: u64 = 0x10_0000;
const SIZES: &[u64] = &[RAM_SIZE, RAM_SIZE, 0, 1, 0x1000, 2 * RAM_SIZE, 1 << 40, u64::MAX];
const OFFSETS: &[u64] = &[0, 0, 0, 0x100, 0x200, 0x300, 0x1000, RAM_SIZE, u64::MAX - 0xfff];
const NUMBERS: &[u32] = &[0, 0, 1, 16, 256, 1024, 0x100, 0xffff, u32::MAX];
/// The flags of a request: the protocol's version, and nothing else.
const VERSION: u32 = 1;
/// All messages are sent before the first is served, so they and their replies must fit in the socket's buffers.
const MAX_STEPS: usize = 20;

/// Plays QEMU's end of the socket.
struct Frontend {
    socket: UnixStream,
    ram: File,
    eventfd: OwnedFd,
}

impl Frontend {
    fn send(&self, request: FrontendReq, body: &[u8], descriptors: &[BorrowedFd<'_>]) {
        let header = [request.into(), VERSION, u32::try_from(body.len()).unwrap()];
        fd_passing::send(&self.socket, &[header.as_bytes(), body].concat(), descriptors).unwrap();
    }

    /// Each region is its guest address, its size, its address in QEMU and its offset in the file.
    fn set_memory(&self, regions: &[[u64; 4]]) {
        let body = [(regions.len() as u64).as_bytes(), regions.as_bytes()].concat();
        self.send(FrontendReq::SET_MEM_TABLE, &body, &vec![self.ram.as_fd(); regions.len()]);
    }

    /// The offsets are those of the descriptor table, the used ring and the available ring.
    fn set_rings(&self, index: u32, offsets: [u64; 3]) {
        let addresses = offsets.map(|offset| QEMU_ADDRESS.wrapping_add(offset));
        self.send(FrontendReq::SET_VRING_ADDR, &[[index, 0].as_bytes(), addresses.as_bytes(), &[0; 8]].concat(), &[]);
    }

    /// Starts the device on [`RawQueue::DISJOINT`], which random messages would hardly ever do.
    fn set_up(&self) {
        let queue = RawQueue::DISJOINT;
        self.set_memory(&[[0, RAM_SIZE, QEMU_ADDRESS, 0]]);
        self.send(FrontendReq::SET_VRING_NUM, [0, u32::from(queue.size)].as_bytes(), &[]);
        self.set_rings(0, [queue.desc_table, queue.used_ring, queue.avail_ring]);
        self.send(FrontendReq::SET_VRING_KICK, 0u64.as_bytes(), &[self.eventfd.as_fd()]);
    }

    fn step(&self, input: &mut Input<'_>) {
        let any_descriptor = |input: &mut Input<'_>| input.pick(&[self.eventfd.as_fd(), self.ram.as_fd()]);
        match input.below(16) {
            0..3 => self.set_up(),
            3..6 => {
                let count = 1 + input.below(2);
                let mut region = || {
                    let qemu_address = QEMU_ADDRESS.wrapping_add(input.mostly(OFFSETS));
                    [input.mostly(OFFSETS), input.mostly(SIZES), qemu_address, input.mostly(OFFSETS)]
                };
                self.set_memory(&(0..count).map(|_| region()).collect::<Vec<_>>());
            }
            6 | 7 => self.set_rings(input.mostly(&[0]), [(); 3].map(|()| input.mostly(OFFSETS))),
            8..11 => {
                use FrontendReq::{GET_VRING_BASE, SET_FEATURES, SET_VRING_BASE, SET_VRING_ENABLE, SET_VRING_NUM};
                let request =
                    input.pick(&[SET_VRING_NUM, SET_VRING_BASE, GET_VRING_BASE, SET_VRING_ENABLE, SET_FEATURES]);
                self.send(request, [input.mostly(&[0]), input.mostly(NUMBERS)].as_bytes(), &[]);
            }
            11..14 => {
                use FrontendReq::{SET_VRING_CALL, SET_VRING_ERR, SET_VRING_KICK};
                let request = input.pick(&[SET_VRING_KICK, SET_VRING_CALL, SET_VRING_ERR]);
                self.send(request, input.mostly(&[0u64]).as_bytes(), &[any_descriptor(input)]);
            }
            // Any request, whose header may lie about its size.
            _ => {
                let length = input.pick(&[0u8, 8, 12, 24, 40]);
                let header = [input.below(48).into(), input.mostly(&[VERSION, 9]), input.mostly(&[u32::from(length)])];
                let descriptors = vec![any_descriptor(input); input.pick(&[0, 0, 1, 2])];
                let message = [header.as_bytes(), input.bytes(length.into())].concat();
                fd_passing::send(&self.socket, &message, &descriptors).unwrap();
            }
        }
    }
}

/// Serves the messages that `send` sends to an rng device, in whose RAM a request is waiting. Returns the outcome and the
/// RAM.
fn serve(send: impl FnOnce(&Frontend)) -> (vhost::vhost_user::Result<()>, File) {
    let (socket, backends_end) = UnixStream::pair().unwrap();
    let ram = ram::create_file(RAM_SIZE.try_into().unwrap()).unwrap();
    let queue = RawQueue::DISJOINT;
    // The buffer reaches beyond the RAM, where a region that is too large would take the device.
    ram.write_all_at(&descriptor(RAM_SIZE - 8, 16, VRING_DESC_F_WRITE, 0), queue.desc_table).unwrap();
    ram.write_all_at(1u16.as_bytes(), queue.avail_ring + 2).unwrap();
    let frontend = Frontend { socket, ram, eventfd: rustix::event::eventfd(1, EventfdFlags::NONBLOCK).unwrap() };
    send(&frontend);
    frontend.socket.shutdown(Shutdown::Write).unwrap();
    (vhost_user::serve(DeviceWorker::new(Box::new(Rng), Supervisor::new().0), backends_end), frontend.ram)
}

/// Sends the messages that `input` encodes. The back end may refuse any of them, but it must neither crash nor hang.
pub fn vhost_user_messages(input: &[u8]) {
    let input = &mut Input(input);
    let (_, ram) = serve(|frontend| {
        for _ in 0..MAX_STEPS {
            if !input.is_spent() {
                frontend.step(input);
            }
        }
    });
    assert_eq!(ram.metadata().unwrap().len(), RAM_SIZE);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::virtio::fuzzing::fixed_seed_config;

    #[test]
    fn a_device_that_is_set_up_serves_the_waiting_request() {
        let (outcome, ram) = serve(Frontend::set_up);
        outcome.unwrap();
        let mut used_index = [0; 2];
        ram.read_exact_at(&mut used_index, RawQueue::DISJOINT.used_ring + 2).unwrap();
        assert_eq!(u16::from_le_bytes(used_index), 1);
    }

    #[test]
    fn a_region_that_reaches_beyond_its_file_is_refused() {
        for (size, offset) in [(2 * RAM_SIZE, 0), (RAM_SIZE, 0x1000)] {
            assert!(serve(|frontend| frontend.set_memory(&[[0, size, QEMU_ADDRESS, offset]])).0.is_err());
        }
    }

    proptest! {
        #![proptest_config(fixed_seed_config(500))]

        #[test]
        fn no_message_crashes_or_hangs_the_back_end(input in prop::collection::vec(any::<u8>(), 0..100)) {
            vhost_user_messages(&input);
        }
    }
}
