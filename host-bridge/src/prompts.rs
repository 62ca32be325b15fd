//! The way to the user of an interactive client, if the session has one.

use std::sync::OnceLock;

use tokio::sync::mpsc;
use vmtool_protocol::session::Prompt;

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
