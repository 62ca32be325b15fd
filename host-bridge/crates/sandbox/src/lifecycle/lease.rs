//! Counts the calls that are running in a VM.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use vmtool_base::sync::lock;

use crate::vm::{StopCause, StopReport, Vm};

/// What the state machine needs of a VM.
pub trait ManagedVm: Send + Sync {
    /// Whether it answers, and has not been told to stop.
    fn is_alive(&self) -> bool;
    fn has_kept_disk(&self) -> bool;
    /// Starts its shutdown, which goes on in the background. If one has started already, the earlier cause stands.
    fn request_stop(&self, cause: StopCause);
    fn has_stopped(&self) -> bool;
    /// Waits for the end of a shutdown that has been requested.
    fn stopped(&self) -> impl Future<Output = StopReport> + Send;
}

impl ManagedVm for Vm {
    fn is_alive(&self) -> bool {
        self.stop_cause().is_none()
    }

    fn has_kept_disk(&self) -> bool {
        self.kept_disk.is_some()
    }

    fn request_stop(&self, cause: StopCause) {
        self.stop_handle.request(cause);
    }

    fn has_stopped(&self) -> bool {
        self.stop_handle.has_stopped()
    }

    async fn stopped(&self) -> StopReport {
        self.stop_handle.stopped().await
    }
}

/// A VM with the count of its leases.
pub struct LeasedVm<V> {
    pub vm: Arc<V>,
    count: Mutex<LeaseCount>,
}

#[derive(Default)]
struct LeaseCount {
    leases: usize,
    /// Set if the VM is to stop when its last lease ends.
    is_retired: bool,
}

impl<V: ManagedVm> LeasedVm<V> {
    pub fn new(vm: Arc<V>) -> Arc<Self> {
        Arc::new(Self { vm, count: Mutex::default() })
    }

    pub fn lease(self: &Arc<Self>) -> Lease<V> {
        lock(&self.count).leases += 1;
        Lease(self.clone())
    }

    /// Whether stopping the VM now would interrupt a call.
    pub fn is_in_use(&self) -> bool {
        lock(&self.count).leases > 0 && self.vm.is_alive()
    }

    /// Lets the running calls finish, and then stops the VM.
    pub fn retire(&self) {
        self.update_count(|count| count.is_retired = true);
    }

    fn update_count(&self, change: impl FnOnce(&mut LeaseCount)) {
        let mut count = lock(&self.count);
        change(&mut count);
        if count.is_retired && count.leases == 0 {
            self.vm.request_stop(StopCause::Released);
        }
    }
}

/// One call's use of a VM. While it exists, the VM is not stopped merely for being out of date.
pub struct Lease<V: ManagedVm>(Arc<LeasedVm<V>>);

impl<V: ManagedVm> Deref for Lease<V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.0.vm
    }
}

impl<V: ManagedVm> Drop for Lease<V> {
    fn drop(&mut self) {
        self.0.update_count(|count| count.leases -= 1);
    }
}
