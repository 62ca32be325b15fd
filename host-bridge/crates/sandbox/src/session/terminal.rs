//! Carries the events between the user's terminal and a command's pseudo-terminal: resizes, stops and continues. The
//! bytes travel on the command's streams.

use std::time::Duration;

use tokio::sync::{Notify, watch};
use vmtool_protocol::client::Client;
use vmtool_protocol::guest::{AgentClient, TerminalEvent, WindowSize};
use vmtool_trace::OrTrace;

/// How long a stop is held back. What the program printed before it comes on another stream, and should reach the
/// screen first.
const OUTPUT_DRAIN_DELAY: Duration = Duration::from_millis(100);

/// Connects a front end that owns the user's terminal with the call that runs the command.
pub struct TerminalChannel {
    size: watch::Sender<WindowSize>,
    /// Notified when the command has stopped, as by Ctrl+Z.
    stops: Notify,
    /// Notified when the user has resumed it.
    continues: Notify,
}

impl TerminalChannel {
    pub fn new(size: WindowSize) -> Self {
        Self { size: watch::Sender::new(size), stops: Notify::new(), continues: Notify::new() }
    }

    pub(super) fn size(&self) -> WindowSize {
        *self.size.borrow()
    }

    /// Queues an event for the command.
    pub fn send(&self, event: TerminalEvent) {
        match event {
            TerminalEvent::Resized(size) => {
                self.size.send_replace(size);
            }
            TerminalEvent::Continued => self.continues.notify_one(),
        }
    }

    /// Waits until the command stops. It then stays stopped until [`TerminalEvent::Continued`] is sent.
    pub async fn next_stop(&self) {
        self.stops.notified().await;
    }

    /// Exchanges events with the agent for its call `id`. It never returns, and ends when it is dropped.
    pub(super) async fn forward_events(&self, agent: &Client, id: u64) {
        let resizing = async {
            let mut changes = self.size.subscribe();
            loop {
                agent.terminal_event(id, TerminalEvent::Resized(self.size())).await.ok_or_trace("resize the terminal");
                // This cannot fail, because `self` holds the sender.
                changes.changed().await.ok();
            }
        };
        let job_control = async {
            while let Ok(true) = agent.await_stop(id).await {
                tokio::time::sleep(OUTPUT_DRAIN_DELAY).await;
                self.stops.notify_one();
                self.continues.notified().await;
                agent.terminal_event(id, TerminalEvent::Continued).await.ok_or_trace("resume the command");
            }
        };
        tokio::join!(resizing, job_control);
    }
}
