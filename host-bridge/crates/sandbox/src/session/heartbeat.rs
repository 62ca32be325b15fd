//! Polls the agent once a second, to keep the guest's clock in step with the host's and to notice its new servers.

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use vmtool_protocol::guest::{AgentClient, Heartbeat};
use vmtool_protocol::session::Prompt;

use crate::network::Network;
use crate::vm::Vm;

const INTERVAL: Duration = Duration::from_secs(1);
/// The extra wait while nothing runs in the guest, which then needs a heartbeat only to trim its cache.
const IDLE_WAIT: Duration = Duration::from_secs(10);

/// Runs until the VM has gone.
pub async fn run(vm: Weak<Vm>, network: Arc<Network>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some((agent, is_busy)) = vm.upgrade().map(|vm| (vm.agent.clone(), vm.is_busy.clone())) else { return };
        let mut calls = is_busy.subscribe();
        let Ok(Heartbeat { listening, is_idle }) = agent.heartbeat(SystemTime::now(), network.prompts.has_user()).await
        else {
            return;
        };
        for port in network.ports.newly_listening(listening) {
            network.prompts.send(Prompt::Listening { port });
        }
        // The guest's answer does not cover a call that was sent after the heartbeat.
        if is_idle && calls.has_changed().is_ok_and(|has_begun| !has_begun) {
            is_busy.send_replace(false);
            // A new call and the timeout both mean that it is time to go on.
            tokio::time::timeout(IDLE_WAIT, calls.wait_for(|is_busy| *is_busy)).await.ok();
        }
    }
}
