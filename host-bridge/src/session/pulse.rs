//! Between calls too, keeps the guest's clock with the host's, and notices its new servers.

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use vmtool_protocol::guest::AgentClient;
use vmtool_protocol::session::Prompt;

use crate::network::Network;
use crate::vm::Vm;

const INTERVAL: Duration = Duration::from_secs(1);

/// Returns when the VM has gone.
pub async fn keep(vm: Weak<Vm>, network: Arc<Network>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(agent) = vm.upgrade().map(|vm| vm.agent.clone()) else { return };
        let Ok(listening) = agent.pulse(SystemTime::now(), network.prompts.has_user()).await else { return };
        network
            .ports
            .newly_listening(listening)
            .into_iter()
            .for_each(|port| network.prompts.send(Prompt::Listening { port }));
    }
}
