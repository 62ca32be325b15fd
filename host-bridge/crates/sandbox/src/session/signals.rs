//! Carries signals to a running command, and its process id back.

use tokio::sync::{Mutex, mpsc, oneshot};
use vmtool_protocol::client::Client;
use vmtool_protocol::guest::AgentClient;
use vmtool_trace::OrTrace;

/// The most signals that can wait for a command to start.
const MAX_QUEUED: usize = 64;

/// Connects a client with the call that runs its command.
pub struct SignalChannel {
    sender: mpsc::Sender<u8>,
    queued: Mutex<mpsc::Receiver<u8>>,
    /// Where the process id goes, if the client wants it.
    started: Mutex<Option<oneshot::Sender<u32>>>,
}

impl SignalChannel {
    /// If there is a `started`, it gets the process's id, unless the process fails to start or ends at once.
    pub fn new(started: Option<oneshot::Sender<u32>>) -> Self {
        let (sender, queued) = mpsc::channel(MAX_QUEUED);
        Self { sender, queued: Mutex::new(queued), started: Mutex::new(started) }
    }

    /// Queues a signal. Like the kernel, it drops one if too many are pending.
    pub fn send(&self, signal: u8) {
        self.sender.try_send(signal).ok_or_trace("queue a signal");
    }

    /// Passes the signals on to the agent's call `id`. It never returns, and ends when it is dropped.
    pub(super) async fn forward(&self, agent: &Client, id: u64) {
        let mut started = self.started.lock().await;
        if started.is_some()
            && let Ok(Some(pid)) = agent.process_id(id).await
        {
            // The client may have gone.
            started.take().map(|started| started.send(pid).ok());
        }
        let mut queued = self.queued.lock().await;
        while let Some(signal) = queued.recv().await {
            agent.signal(id, signal).await.ok_or_trace("send a signal to the command");
        }
    }
}
