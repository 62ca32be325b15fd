//! What passes between the user's terminal and a command's, besides bytes.

use std::time::Duration;

use tokio::sync::{Notify, watch};
use vmtool_protocol::client::Client;
use vmtool_protocol::guest::{AgentClient, TerminalEvent, WindowSize};

/// What a program prints before it stops comes on another stream, and should reach the screen first.
const LAST_WORDS: Duration = Duration::from_millis(100);

pub struct TerminalLink {
    size: watch::Sender<WindowSize>,
    stops: Notify,
    continues: Notify,
}

impl TerminalLink {
    pub fn new(size: WindowSize) -> Self {
        Self { size: watch::Sender::new(size), stops: Notify::new(), continues: Notify::new() }
    }

    pub(super) fn size(&self) -> WindowSize {
        *self.size.borrow()
    }

    pub fn tell(&self, event: TerminalEvent) {
        match event {
            TerminalEvent::Resized(size) => drop(self.size.send_replace(size)),
            TerminalEvent::Continued => self.continues.notify_one(),
        }
    }

    /// The command then stays stopped until it is told to continue.
    pub async fn next_stop(&self) {
        self.stops.notified().await;
    }

    /// Carries the events of the agent's call `id`, until it is dropped.
    pub(super) async fn attend(&self, agent: &Client, id: u64) {
        let resizing = async {
            let mut changes = self.size.subscribe();
            loop {
                agent.tell_terminal(id, TerminalEvent::Resized(self.size())).await.ok();
                changes.changed().await.ok();
            }
        };
        let job_control = async {
            while let Ok(true) = agent.await_stop(id).await {
                tokio::time::sleep(LAST_WORDS).await;
                self.stops.notify_one();
                self.continues.notified().await;
                agent.tell_terminal(id, TerminalEvent::Continued).await.ok();
            }
        };
        tokio::join!(resizing, job_control);
    }
}
