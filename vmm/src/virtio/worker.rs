//! Runs a device on a thread of its own, from its activation by the driver until its reset.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use vmtool_trace::OrTrace;

use super::{DeviceInfo, VirtioDevice, Virtqueue};
use crate::GuestRam;
use crate::supervisor::Supervisor;

/// The thread of an active device.
struct WorkerThread {
    /// The eventfd that tells the thread to stop.
    stop_event: Arc<OwnedFd>,
    /// Gives the device and its queues back when the thread ends.
    handle: JoinHandle<(Box<dyn VirtioDevice>, Vec<Virtqueue>)>,
}

/// Owns a device, and starts and stops the thread that runs it.
pub struct DeviceWorker {
    pub info: DeviceInfo,
    /// The device, while it is not active.
    inactive_device: Option<Box<dyn VirtioDevice>>,
    thread: Option<WorkerThread>,
    /// Ends the VM if the thread fails, because the guest would otherwise wait for the device for ever.
    supervisor: Supervisor,
}

impl DeviceWorker {
    pub fn new(device: Box<dyn VirtioDevice>, supervisor: Supervisor) -> Self {
        Self { info: device.info(), inactive_device: Some(device), thread: None, supervisor }
    }

    /// Activates the device, unless it is active. `kicks` are the eventfds on which the driver's notifications arrive.
    pub fn start(&mut self, memory: GuestRam, mut queues: Vec<Virtqueue>, kicks: Vec<Arc<OwnedFd>>) -> io::Result<()> {
        let Some(mut device) = self.inactive_device.take() else { return Ok(()) };
        let name = self.info.name;
        let supervisor = self.supervisor.clone();
        let stop_event = Arc::new(event::eventfd(0, EventfdFlags::CLOEXEC)?);
        let thread_stop_event = stop_event.clone();
        let handle = thread::Builder::new().name(name.to_owned()).spawn(move || {
            tracing::debug!(device = name, queues = queues.len(), "a device is active");
            if let Err(error) = run_event_loop(device.as_mut(), &memory, &mut queues, &kicks, &thread_stop_event) {
                tracing::debug!(device = name, ?error, "a device has failed");
                supervisor.fail(io::Error::other(format!("the {name} device has stopped: {error}")));
            }
            (device, queues)
        })?;
        self.thread = Some(WorkerThread { stop_event, handle });
        Ok(())
    }

    /// Stops the device once it has completed every request that it has taken, and returns its queues. An inactive device has none.
    pub fn stop(&mut self) -> Vec<Virtqueue> {
        let Some(WorkerThread { stop_event, handle }) = self.thread.take() else { return Vec::new() };
        rustix::io::write(stop_event, &1u64.to_ne_bytes()).ok_or_trace("signal a device to stop");
        let Ok((device, queues)) = handle.join() else { return Vec::new() };
        tracing::debug!(device = self.info.name, "a device is inactive");
        self.inactive_device = Some(device);
        queues
    }
}

/// Has `device` process its queues after every kick and host event, until `stop_event` is signalled.
fn run_event_loop(
    device: &mut dyn VirtioDevice,
    memory: &GuestRam,
    queues: &mut [Virtqueue],
    kicks: &[Arc<OwnedFd>],
    stop_event: &OwnedFd,
) -> io::Result<()> {
    loop {
        for queue in queues.iter_mut() {
            queue.reset_budget();
        }
        device.process(memory, queues).map_err(io::Error::other)?;

        // No kick will come for requests that a queue's budget has left waiting, so in that case the poll
        // must not block.
        let has_work = queues.iter().any(Virtqueue::is_budget_exhausted);
        let timeout =
            if has_work { Some(Timespec::default()) } else { device.timeout().and_then(|it| it.try_into().ok()) };
        let sources = [stop_event.as_fd()].into_iter().chain(kicks.iter().map(AsFd::as_fd)).chain(device.host_events());
        let mut sources: Vec<_> = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        match event::poll(&mut sources, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }

        let mut readiness = sources.iter().map(|source| !source.revents().is_empty());
        let should_stop = readiness.next() == Some(true);
        if should_stop {
            return device.drain(memory, queues).map_err(io::Error::other);
        }
        for (kick, is_ready) in kicks.iter().zip(readiness) {
            if is_ready {
                rustix::io::read(kick, &mut [0; 8]).ok_or_trace("clear a queue's kick eventfd");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use vm_memory::GuestAddress;

    use super::super::fuzzing::RawQueue;
    use super::super::rng::Rng;
    use super::super::{Interrupt, QueueError};
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// A driver that answers each interrupt with a new request, and never kicks.
    struct RefillingDriver(GuestRam, mpsc::Sender<()>);

    impl Interrupt for RefillingDriver {
        fn signal(&self) {
            RawQueue::DISJOINT.offer(&self.0, 0);
            // The test drops the receiver when it has counted enough interrupts.
            self.1.send(()).ok();
        }
    }

    #[test]
    fn a_queue_that_never_empties_is_served_but_does_not_hold_up_a_reset() {
        let memory = GuestRam::from_ranges(&[(GuestAddress(0), 1 << 16)]).unwrap();
        let (interrupt, interrupts) = mpsc::channel();
        let queue = RawQueue::DISJOINT.queue(&memory, Arc::new(RefillingDriver(memory.clone(), interrupt))).unwrap();
        RawQueue::DISJOINT.offer(&memory, 0);
        let mut device = DeviceWorker::new(Box::new(Rng), Supervisor::new().0);
        device.start(memory, vec![queue], Vec::new()).unwrap();
        for _ in 0..5000 {
            interrupts.recv_timeout(TIMEOUT).unwrap();
        }
        drop(interrupts);
        let (stopped, has_stopped) = mpsc::channel();
        thread::spawn(move || stopped.send(device.stop().len()));
        assert_eq!(has_stopped.recv_timeout(TIMEOUT), Ok(1));
    }

    struct BrokenDevice;

    impl VirtioDevice for BrokenDevice {
        fn info(&self) -> DeviceInfo {
            Rng.info()
        }

        fn process(&mut self, _: &GuestRam, _: &mut [Virtqueue]) -> Result<(), QueueError> {
            Err(QueueError::Missing)
        }
    }

    #[test]
    fn a_device_that_fails_ends_the_vm() {
        let (supervisor, outcomes) = Supervisor::new();
        let mut device = DeviceWorker::new(Box::new(BrokenDevice), supervisor);
        device.start(GuestRam::default(), Vec::new(), Vec::new()).unwrap();
        let failure = outcomes.recv_timeout(TIMEOUT).unwrap().unwrap_err();
        assert!(failure.to_string().contains("device has stopped"), "{failure}");
    }
}
