//! The ways to the user: notices, and prompts if the session has an interactive client.

use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc;
use vmtool_protocol::session::Prompt;

/// Receives sentences for the user.
pub type Notify = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Default)]
pub struct Prompts(OnceLock<mpsc::UnboundedSender<Prompt>>);

impl Prompts {
    /// From now on someone is there to be asked and told. Only the first caller gets anything.
    pub fn attach(&self) -> mpsc::UnboundedReceiver<Prompt> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.0.set(sender).ok();
        receiver
    }

    pub fn has_user(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn send(&self, prompt: Prompt) {
        self.0.get().map(|user| user.send(prompt));
    }
}
