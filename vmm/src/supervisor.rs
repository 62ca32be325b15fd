//! Ends the VM as soon as one of its essential threads does.

use std::io;
use std::sync::mpsc;

/// Starts the threads of which the first to return ends the VM.
#[derive(Clone)]
pub struct Supervisor(mpsc::Sender<io::Result<()>>);

impl Supervisor {
    /// The receiver gets the VM's outcome.
    pub fn new() -> (Self, mpsc::Receiver<io::Result<()>>) {
        let (sender, outcomes) = mpsc::channel();
        (Self(sender), outcomes)
    }

    /// Ends the VM from a thread that was started elsewhere.
    pub fn fail(&self, error: io::Error) {
        self.0.send(Err(error)).ok();
    }

    pub fn spawn(&self, name: &str, work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let sender = self.0.clone();
        std::thread::Builder::new().name(name.to_owned()).spawn(move || sender.send(work())).map(drop)
    }
}
