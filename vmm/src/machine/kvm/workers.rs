//! Starts and stops the devices' threads for the vCPUs.
//!
//! A driver activates its device on a vCPU's thread. That thread cannot start the device's own, which would inherit its
//! narrow seccomp filter.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use crate::GuestRam;
use crate::virtio::{DeviceInfo, DeviceWorker, Virtqueue};

enum Command {
    Start(GuestRam, Vec<Virtqueue>, Arc<OwnedFd>),
    /// The manager drops the sender when the device has stopped.
    Stop(mpsc::SyncSender<()>),
}

/// Owns the workers of all devices.
pub struct WorkerManager {
    workers: Vec<DeviceWorker>,
    /// Commands, each with the index of its worker.
    commands: mpsc::Receiver<(usize, Command)>,
}

impl WorkerManager {
    /// Returns the manager, and a handle for each of `workers`.
    pub fn new(workers: Vec<DeviceWorker>) -> (Self, Vec<WorkerHandle>) {
        let (sender, commands) = mpsc::channel();
        let handle = |(index, worker): (usize, &DeviceWorker)| WorkerHandle {
            info: worker.info.clone(),
            index,
            is_active: false,
            commands: sender.clone(),
        };
        let handles = workers.iter().enumerate().map(handle).collect();
        (Self { workers, commands }, handles)
    }

    /// Carries out the handles' commands until all handles are dropped, and then stops the devices.
    pub fn run(mut self) -> io::Result<()> {
        for (index, command) in self.commands {
            match command {
                Command::Start(memory, queues, kick) => self.workers[index].start(memory, queues, vec![kick])?,
                Command::Stop(done) => {
                    self.workers[index].stop();
                    drop(done);
                }
            }
        }
        for worker in &mut self.workers {
            worker.stop();
        }
        Ok(())
    }
}

/// Controls one device through the [`WorkerManager`]. It has at most two commands waiting, whatever the guest does.
pub struct WorkerHandle {
    pub info: DeviceInfo,
    index: usize,
    is_active: bool,
    commands: mpsc::Sender<(usize, Command)>,
}

impl WorkerHandle {
    /// Activates the device, unless it is active. It does not wait, because a device begins by looking at its queues.
    pub fn start(&mut self, memory: GuestRam, queues: Vec<Virtqueue>, kick: Arc<OwnedFd>) {
        if !std::mem::replace(&mut self.is_active, true) {
            self.send(Command::Start(memory, queues, kick));
        }
    }

    /// Stops the device, and returns when it no longer touches the guest's memory.
    pub fn stop(&mut self) {
        if std::mem::take(&mut self.is_active) {
            let (done, wait) = mpsc::sync_channel(0);
            self.send(Command::Stop(done));
            // Nothing is ever sent, so this fails as soon as the sender is dropped.
            wait.recv().ok();
        }
    }

    fn send(&self, command: Command) {
        // The manager is gone only if the VM is ending.
        self.commands.send((self.index, command)).ok();
    }
}
