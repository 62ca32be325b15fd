//! The life of a session's VM, as a state machine. It does no I/O of its own: a [`VmDriver`] does.
//!
//! ```text
//!          boot               verify            out of date, or dead
//! NoVm ----------> Unverified ------> Running ------------------------> Outdated --+--> Stopping --> NoVm
//!                       |                                                          +--> NoVm (the old VM is retired)
//!                       +-----------> Leaked
//! ```
//!
//! Each call holds a [`Lease`] on the VM that it runs in. Only [`Lifecycle::acquire`] changes the state, for one caller
//! at a time. If that caller is cancelled, the next one goes on from the same state.

mod lease;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;
use vmtool_base::sync::lock;

pub use lease::{Lease, ManagedVm};

use crate::note::{Loss, ReplaceReason, Replacement};
use crate::vm::{StopCause, StopReport};
use lease::LeasedVm;

/// The work that the state machine leaves to others.
pub trait VmDriver: Sync {
    type Vm: ManagedVm;
    type Error: Send;

    /// Starts a VM. Dropping the future abandons the boot.
    fn boot(&self) -> impl Future<Output = Result<Self::Vm, Self::Error>> + Send;

    /// Probes a new VM's boundary, and makes it ready for its first call. This is repeated if it was cancelled.
    fn verify(&self, vm: &Self::Vm) -> impl Future<Output = Result<Boundary, Self::Error>> + Send;

    /// Called once when a VM becomes the session's current one.
    fn activate(&self, vm: &Arc<Self::Vm>, replacement: Option<&Replacement>);

    /// Brings a VM up to date with the host. If that is not possible, returns why it has to be replaced.
    fn refresh(&self, vm: &Self::Vm) -> impl Future<Output = Result<Option<ReplaceReason>, Self::Error>> + Send;
}

/// What the probes found in a new VM.
pub enum Boundary {
    Holds,
    /// The VM could do this.
    Leaks(String),
}

/// Why a call gets no VM.
#[derive(Debug, PartialEq, Eq)]
pub enum AcquireError<E> {
    Driver(E),
    /// A VM of this session could do this.
    Leak(String),
    SessionEnded,
}

enum State<V> {
    /// The next call boots a VM. `replacement` says what became of the last one, and is announced when the next is up.
    NoVm {
        replacement: Option<Replacement>,
    },
    /// The VM has booted, but may run no call until it has been probed.
    Unverified {
        vm: Arc<LeasedVm<V>>,
        replacement: Option<Replacement>,
    },
    Running {
        vm: Arc<LeasedVm<V>>,
    },
    /// The VM has to be replaced. Only one VM can have a kept disk, so such a VM stays in this state, and takes new calls,
    /// until it has no lease.
    Outdated {
        vm: Arc<LeasedVm<V>>,
        reason: ReplaceReason,
    },
    /// The VM has been told to stop. Its successor boots when it has gone.
    Stopping {
        vm: Arc<LeasedVm<V>>,
        reason: ReplaceReason,
    },
    /// A probe got through. No state follows this one.
    Leaked {
        attempts: String,
    },
}

/// The VMs that exist, for callers that must not wait for a change of state.
struct KnownVms<V> {
    /// The VM that was last activated. It may have stopped since.
    current: Option<Arc<V>>,
    /// Every VM that may still be running, including retired ones.
    unstopped: Vec<Arc<V>>,
}

pub struct Lifecycle<D: VmDriver> {
    driver: D,
    /// Held for a whole change of state, such as a boot. It is fair, so calls get their leases in order.
    state: tokio::sync::Mutex<State<D::Vm>>,
    known: Mutex<KnownVms<D::Vm>>,
    /// Cancelled when the session ends, after which the state never changes.
    ended: CancellationToken,
}

impl<D: VmDriver> Lifecycle<D> {
    pub fn new(driver: D) -> Self {
        Self {
            driver,
            state: State::NoVm { replacement: None }.into(),
            known: KnownVms { current: None, unstopped: Vec::new() }.into(),
            ended: CancellationToken::new(),
        }
    }

    pub fn driver(&self) -> &D {
        &self.driver
    }

    /// Returns the current VM if it is alive, without waiting for one or starting one.
    pub fn current(&self) -> Option<Arc<D::Vm>> {
        lock(&self.known).current.clone().filter(|vm| vm.is_alive())
    }

    /// Returns a lease on a VM that has passed the probes and sees all that the host has changed so far.
    pub async fn acquire(&self) -> Result<Lease<D::Vm>, AcquireError<D::Error>> {
        let acquire = async {
            let mut state = self.state.lock().await;
            loop {
                if let Some(lease) = self.step(&mut state).await? {
                    return Ok(lease);
                }
            }
        };
        tokio::select! {
            // Once the session has ended, no boot may get any further.
            biased;
            () = self.ended.cancelled() => Err(AcquireError::SessionEnded),
            result = acquire => result,
        }
    }

    /// Makes one transition, and returns a lease if the call can now run.
    async fn step(&self, state: &mut State<D::Vm>) -> Result<Option<Lease<D::Vm>>, AcquireError<D::Error>> {
        match state {
            State::NoVm { replacement } => {
                let vm = Arc::new(self.driver.boot().await.map_err(AcquireError::Driver)?);
                let mut known = lock(&self.known);
                known.unstopped.retain(|earlier| !earlier.has_stopped());
                known.unstopped.push(vm.clone());
                *state = State::Unverified { vm: LeasedVm::new(vm), replacement: replacement.take() };
                Ok(None)
            }
            State::Unverified { vm, replacement } => {
                let vm = vm.clone();
                let (next, error) = match self.driver.verify(&vm.vm).await {
                    Ok(Boundary::Holds) => {
                        self.driver.activate(&vm.vm, replacement.as_ref());
                        lock(&self.known).current = Some(vm.vm.clone());
                        *state = State::Running { vm: vm.clone() };
                        return Ok(Some(vm.lease()));
                    }
                    Ok(Boundary::Leaks(attempts)) => {
                        (State::Leaked { attempts: attempts.clone() }, AcquireError::Leak(attempts))
                    }
                    Err(error) => (State::NoVm { replacement: replacement.take() }, AcquireError::Driver(error)),
                };
                *state = next;
                vm.vm.request_stop(StopCause::Failed);
                vm.vm.stopped().await;
                Err(error)
            }
            State::Running { vm } => match self.driver.refresh(&vm.vm).await.map_err(AcquireError::Driver)? {
                None => Ok(Some(vm.lease())),
                Some(reason) => {
                    tracing::debug!(?reason, "the VM has to be replaced");
                    *state = State::Outdated { vm: vm.clone(), reason };
                    Ok(None)
                }
            },
            State::Outdated { vm, reason } => {
                if vm.is_in_use() && vm.vm.has_kept_disk() {
                    self.driver.refresh(&vm.vm).await.map_err(AcquireError::Driver)?;
                    if vm.is_in_use() {
                        return Ok(Some(vm.lease()));
                    }
                }
                *state = if vm.is_in_use() {
                    vm.retire();
                    State::NoVm { replacement: Some(Replacement { reason: reason.clone(), loss: Loss::NoKeptDisk }) }
                } else {
                    vm.vm.request_stop(StopCause::Failed);
                    State::Stopping { vm: vm.clone(), reason: reason.clone() }
                };
                Ok(None)
            }
            State::Stopping { vm, reason } => {
                let loss = loss_of(&*vm.vm, &vm.vm.stopped().await);
                *state = State::NoVm { replacement: Some(Replacement { reason: reason.clone(), loss }) };
                Ok(None)
            }
            State::Leaked { attempts } => Err(AcquireError::Leak(attempts.clone())),
        }
    }

    /// Stops every VM, whatever its calls are doing, and returns what was lost with the current one. A VM that is still
    /// booting is abandoned, and ends with this process at the latest.
    pub async fn end(&self) -> Option<Loss> {
        self.ended.cancel();
        let vms = lock(&self.known).unstopped.clone();
        for vm in &vms {
            vm.request_stop(StopCause::Released);
        }
        for vm in &vms {
            vm.stopped().await;
        }
        let current = lock(&self.known).current.clone()?;
        Some(loss_of(&*current, &current.stopped().await))
    }
}

fn loss_of(vm: &impl ManagedVm, stopped: &StopReport) -> Loss {
    match (vm.has_kept_disk(), stopped.is_flushed) {
        (false, _) => Loss::NoKeptDisk,
        (true, true) => Loss::KeptDiskFlushed,
        (true, false) => Loss::KeptDiskNotFlushed,
    }
}
