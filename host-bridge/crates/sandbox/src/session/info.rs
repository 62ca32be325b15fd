//! What a session says of itself.

use std::collections::BTreeMap;

use vmtool_base::sync::lock;
use vmtool_protocol::session::Info;
use vmtool_protocol::setup::WORKSPACE;
use vmtool_settings::host_side;
use vmtool_vmm::control;

use super::{Session, SessionError};
use crate::vm::{Vm, machine};

impl Session {
    /// Describes the session as it is, without waiting for a VM or starting one.
    pub async fn info(&self) -> Info {
        let vm = lock(&self.current_vm).upgrade().filter(|vm| vm.is_alive());
        self.info_of(vm.as_deref()).await
    }

    pub async fn info_of(&self, vm: Option<&Vm>) -> Info {
        let mut degraded = Vec::new();
        if let Some(vm) = vm
            && let Ok(reasons) = vm.refresh(false).await
        {
            degraded.extend(reasons.iter().map(vmtool_base::text::name_of));
        }
        let next_machine = || machine::choose(&self.settings).as_ref().map_or("none", machine::name);
        Info {
            id: self.id.clone(),
            pid: std::process::id(),
            machine: vm.map_or_else(next_machine, |vm| vm.machine).to_owned(),
            host_workspace: self.settings.workspace.to_string_lossy().into_owned(),
            guest_workspace: WORKSPACE.to_owned(),
            shell: vm.map(|vm| vm.shell.clone()),
            degraded,
            allowed_hosts: self.network.allowed_hosts(),
            published: self.network.ports.published(),
            refused: self.refusals().approvable.iter().cloned().collect(),
            warnings: match &self.settings.near {
                Some(near) => near.warnings.clone(),
                None => host_side::warnings_for_client(&self.settings),
            },
        }
    }

    /// The FUSE requests that the workspace's server has had, by kind.
    pub async fn request_counts(&self) -> Result<BTreeMap<String, u64>, SessionError> {
        Ok(self.ready().await?.ask_vmm(control::CountRequests).await?)
    }
}
