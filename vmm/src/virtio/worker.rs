//! Runs a device on a thread of its own, from the driver's start to its reset.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::{Description, Device, Virtqueue};
use crate::Memory;
use crate::supervisor::Supervisor;

struct Running {
    stop: Arc<OwnedFd>,
    thread: JoinHandle<(Box<dyn Device>, Vec<Virtqueue>)>,
}

/// A device that is either idle or being served.
pub struct Lifecycle {
    pub description: Description,
    idle: Option<Box<dyn Device>>,
    running: Option<Running>,
    /// Told if the device's thread fails. The guest would wait for that device for ever, so this ends the VM.
    failures: Supervisor,
}

impl Lifecycle {
    pub fn new(device: Box<dyn Device>, failures: Supervisor) -> Self {
        Self { description: device.describe(), idle: Some(device), running: None, failures }
    }

    /// Starts serving; `kicks` are the eventfds that the guest's notifications arrive on.
    pub fn start(&mut self, memory: Memory, mut queues: Vec<Virtqueue>, kicks: Vec<Arc<OwnedFd>>) -> io::Result<()> {
        let Some(mut device) = self.idle.take() else { return Ok(()) };
        let stop = Arc::new(event::eventfd(0, EventfdFlags::CLOEXEC)?);
        let (stopped, name, failures) = (stop.clone(), self.description.name, self.failures.clone());
        let thread = thread::Builder::new().name(name.to_owned()).spawn(move || {
            if let Err(error) = serve(device.as_mut(), &memory, &mut queues, &kicks, &stopped) {
                failures.fail(io::Error::other(format!("the {name} device has stopped: {error}")));
            }
            (device, queues)
        })?;
        self.running = Some(Running { stop, thread });
        Ok(())
    }

    /// Waits for the request in hand, and gives the queues back.
    pub fn stop(&mut self) -> Vec<Virtqueue> {
        let Some(Running { stop, thread }) = self.running.take() else { return Vec::new() };
        rustix::io::write(stop, &1u64.to_ne_bytes()).ok();
        let Ok((device, queues)) = thread.join() else { return Vec::new() };
        self.idle = Some(device);
        queues
    }
}

fn serve(
    device: &mut dyn Device,
    memory: &Memory,
    queues: &mut [Virtqueue],
    kicks: &[Arc<OwnedFd>],
    stop: &OwnedFd,
) -> io::Result<()> {
    loop {
        queues.iter_mut().for_each(Virtqueue::begin_turn);
        device.process(memory, queues).map_err(io::Error::other)?;
        let timeout = queues.iter().any(Virtqueue::has_used_up_turn).then(Timespec::default);
        let sources = [stop.as_fd()].into_iter().chain(kicks.iter().map(AsFd::as_fd)).chain(device.host_events());
        let mut sources: Vec<_> = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        match event::poll(&mut sources, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut ready = sources.iter().map(|source| !source.revents().is_empty());
        if ready.next() == Some(true) {
            return Ok(());
        }
        for (kick, _) in kicks.iter().zip(ready).filter(|(_, ready)| *ready) {
            rustix::io::read(kick, &mut [0; 8]).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use vm_memory::GuestAddress;

    use super::super::fuzzing::Rings;
    use super::super::rng::Rng;
    use super::super::{Interrupt, QueueError};
    use super::*;

    /// Answers each interrupt with a new request, and never kicks.
    struct Insatiable(Memory, mpsc::Sender<()>);

    impl Interrupt for Insatiable {
        fn signal(&self) {
            Rings::APART.offer(&self.0, 0);
            self.1.send(()).ok();
        }
    }

    #[test]
    fn a_queue_that_never_empties_is_served_but_does_not_hold_up_a_reset() {
        let patience = Duration::from_secs(10);
        let memory = Memory::from_ranges(&[(GuestAddress(0), 1 << 16)]).unwrap();
        let (interrupt, interrupts) = mpsc::channel();
        let queue = Rings::APART.queue(&memory, Arc::new(Insatiable(memory.clone(), interrupt))).unwrap();
        Rings::APART.offer(&memory, 0);
        let mut device = Lifecycle::new(Box::new(Rng), Supervisor::new().0);
        device.start(memory, vec![queue], Vec::new()).unwrap();
        (0..5000).for_each(|_| interrupts.recv_timeout(patience).unwrap());
        drop(interrupts);
        let (stopped, has_stopped) = mpsc::channel();
        thread::spawn(move || stopped.send(device.stop().len()));
        assert_eq!(has_stopped.recv_timeout(patience), Ok(1));
    }

    struct Broken;

    impl Device for Broken {
        fn describe(&self) -> Description {
            Rng.describe()
        }

        fn process(&mut self, _: &Memory, _: &mut [Virtqueue]) -> Result<(), QueueError> {
            Err(QueueError::Missing)
        }
    }

    #[test]
    fn a_device_that_fails_ends_the_vm() {
        let (supervisor, outcomes) = Supervisor::new();
        let mut device = Lifecycle::new(Box::new(Broken), supervisor);
        device.start(Memory::default(), Vec::new(), Vec::new()).unwrap();
        let failure = outcomes.recv_timeout(Duration::from_secs(10)).unwrap().unwrap_err();
        assert!(failure.to_string().contains("device has stopped"), "{failure}");
    }
}
