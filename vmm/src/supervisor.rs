//! Ends the VM as soon as one of its essential threads ends.

use std::io;
use std::sync::mpsc;

/// A handle through which threads report the VM's outcome. The first report ends the VM.
#[derive(Clone)]
pub struct Supervisor(mpsc::Sender<io::Result<()>>);

impl Supervisor {
    /// Creates a supervisor, and the receiver on which the main thread waits for the outcome.
    pub fn new() -> (Self, mpsc::Receiver<io::Result<()>>) {
        let (sender, outcomes) = mpsc::channel();
        (Self(sender), outcomes)
    }

    /// Starts an essential thread. When `work` returns, the VM ends with its result.
    pub fn spawn(&self, name: &'static str, work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let supervisor = self.clone();
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let outcome = work();
            tracing::debug!(thread = name, failed = outcome.is_err(), "an essential thread has ended");
            supervisor.report(outcome);
        })?;
        Ok(())
    }

    /// Ends the VM with `error`. This is for threads that were not started with [`Self::spawn`].
    pub fn fail(&self, error: io::Error) {
        self.report(Err(error));
    }

    fn report(&self, outcome: io::Result<()>) {
        // The receiver is gone if the VM is ending already.
        self.0.send(outcome).ok();
    }
}
