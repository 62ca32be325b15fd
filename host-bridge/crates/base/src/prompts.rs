//! The two channels to the user: notices, which always work, and prompts, which need an interactive client.

use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc;
use vmtool_protocol::session::Prompt;

/// A callback that shows a notice to the user.
pub type Notify = Arc<dyn Fn(&str) + Send + Sync>;

/// The queue of prompts for a session's interactive client, once one has attached.
#[derive(Default)]
pub struct Prompts(OnceLock<mpsc::UnboundedSender<Prompt>>);

impl Prompts {
    /// Attaches an interactive client, and returns the receiver of its prompts. Only the first client gets prompts; a
    /// later one gets a closed receiver.
    pub fn attach(&self) -> mpsc::UnboundedReceiver<Prompt> {
        let (sender, receiver) = mpsc::unbounded_channel();
        // If a client is attached already, this drops the new sender.
        self.0.set(sender).ok();
        receiver
    }

    /// Whether an interactive client has attached, so that the user can be asked.
    pub fn has_user(&self) -> bool {
        self.0.get().is_some()
    }

    /// Sends a prompt to the interactive client, or drops it if there is none.
    pub fn send(&self, prompt: Prompt) {
        if let Some(client) = self.0.get() {
            // The client may have disconnected.
            client.send(prompt).ok();
        }
    }
}
