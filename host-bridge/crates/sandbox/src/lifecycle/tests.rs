//! The state machine against a fake VM. Each slow step waits at a gate that the test opens, so no test depends on timing.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use tokio::sync::watch;

use super::*;

/// A point at which the fake waits while the gate is closed.
#[derive(Clone, Default)]
struct Gate(watch::Sender<bool>);

impl Gate {
    fn close(&self) {
        self.0.send_replace(true);
    }

    fn open(&self) {
        self.0.send_replace(false);
    }

    async fn pass(&self) {
        self.0.subscribe().wait_for(|is_closed| !is_closed).await.unwrap();
    }
}

#[derive(Default)]
struct FakeVm {
    number: usize,
    has_kept_disk: bool,
    has_crashed: AtomicBool,
    is_outdated: AtomicBool,
    is_told_to_stop: Arc<AtomicBool>,
    stop_gate: Gate,
}

impl FakeVm {
    fn crash(&self) {
        self.has_crashed.store(true, Ordering::SeqCst);
    }

    fn outdate(&self) {
        self.is_outdated.store(true, Ordering::SeqCst);
    }
}

impl ManagedVm for FakeVm {
    fn is_alive(&self) -> bool {
        !self.has_crashed.load(Ordering::SeqCst) && !self.is_told_to_stop.load(Ordering::SeqCst)
    }

    fn has_kept_disk(&self) -> bool {
        self.has_kept_disk
    }

    fn request_stop(&self, _: StopCause) {
        self.is_told_to_stop.store(true, Ordering::SeqCst);
    }

    fn has_stopped(&self) -> bool {
        self.is_told_to_stop.load(Ordering::SeqCst) && !*self.stop_gate.0.borrow()
    }

    async fn stopped(&self) -> StopReport {
        assert!(self.is_told_to_stop.load(Ordering::SeqCst), "nobody has told the VM to stop");
        self.stop_gate.pass().await;
        StopReport { is_flushed: !self.has_crashed.load(Ordering::SeqCst), exit_report: String::new() }
    }
}

#[derive(Default)]
struct FakeDriver {
    has_kept_disk: bool,
    leaks: bool,
    fails_next_boot: AtomicBool,
    fails_next_verify: AtomicBool,
    boot_gate: Gate,
    verify_gate: Gate,
    stop_gate: Gate,
    /// For each VM that has booted, whether it has been told to stop.
    stop_requests: Mutex<Vec<Arc<AtomicBool>>>,
    replacements: Mutex<Vec<Replacement>>,
}

impl VmDriver for FakeDriver {
    type Vm = FakeVm;
    type Error = &'static str;

    async fn boot(&self) -> Result<FakeVm, &'static str> {
        self.boot_gate.pass().await;
        if self.fails_next_boot.swap(false, Ordering::SeqCst) {
            return Err("boot");
        }
        let mut stop_requests = lock(&self.stop_requests);
        let vm = FakeVm {
            number: stop_requests.len(),
            has_kept_disk: self.has_kept_disk,
            stop_gate: self.stop_gate.clone(),
            ..FakeVm::default()
        };
        stop_requests.push(vm.is_told_to_stop.clone());
        Ok(vm)
    }

    async fn verify(&self, _: &FakeVm) -> Result<Boundary, &'static str> {
        self.verify_gate.pass().await;
        if self.fails_next_verify.swap(false, Ordering::SeqCst) {
            return Err("verify");
        }
        Ok(if self.leaks { Boundary::Leaks("read".to_owned()) } else { Boundary::Holds })
    }

    fn activate(&self, _: &Arc<FakeVm>, replacement: Option<&Replacement>) {
        lock(&self.replacements).extend(replacement.cloned());
    }

    async fn refresh(&self, vm: &FakeVm) -> Result<Option<ReplaceReason>, &'static str> {
        Ok(if !vm.is_alive() {
            Some(ReplaceReason::Stopped)
        } else {
            vm.is_outdated.load(Ordering::SeqCst).then_some(ReplaceReason::NewTrackedFiles)
        })
    }
}

type Fake = Lifecycle<FakeDriver>;

fn without_disk() -> Fake {
    Lifecycle::new(FakeDriver::default())
}

fn with_kept_disk() -> Fake {
    Lifecycle::new(FakeDriver { has_kept_disk: true, ..FakeDriver::default() })
}

fn poll<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// The output of a future that must not wait any longer.
fn now<F: Future>(future: F) -> F::Output {
    let Poll::Ready(output) = poll(pin!(future)) else { panic!("it is still waiting") };
    output
}

fn lease(lifecycle: &Fake) -> Lease<FakeVm> {
    now(lifecycle.acquire()).unwrap()
}

/// Starts a call, checks that it has to wait, and cancels it.
fn cancel_while_waiting(lifecycle: &Fake) {
    assert!(poll(pin!(lifecycle.acquire())).is_pending());
}

/// For each VM so far, whether it has been told to stop.
fn stop_requests(lifecycle: &Fake) -> Vec<bool> {
    lock(&lifecycle.driver.stop_requests).iter().map(|flag| flag.load(Ordering::SeqCst)).collect()
}

fn replacements(lifecycle: &Fake) -> Vec<(ReplaceReason, Loss)> {
    lock(&lifecycle.driver.replacements).iter().map(|one| (one.reason.clone(), one.loss)).collect()
}

#[test]
fn calls_that_arrive_during_a_boot_share_that_vm() {
    let lifecycle = without_disk();
    lifecycle.driver.boot_gate.close();
    let (mut first, mut second) = (pin!(lifecycle.acquire()), pin!(lifecycle.acquire()));
    assert!(poll(first.as_mut()).is_pending() && poll(second.as_mut()).is_pending());
    lifecycle.driver.boot_gate.open();
    assert_eq!([now(first).unwrap().number, now(second).unwrap().number], [0, 0]);
    assert_eq!(stop_requests(&lifecycle), [false]);
}

#[test]
fn a_crashed_vm_is_replaced_once_even_while_its_calls_hold_leases() {
    let lifecycle = with_kept_disk();
    let old = lease(&lifecycle);
    old.crash();
    assert!(lifecycle.current().is_none());
    assert_eq!([lease(&lifecycle).number, lease(&lifecycle).number], [1, 1]);
    assert_eq!(replacements(&lifecycle), [(ReplaceReason::Stopped, Loss::KeptDiskNotFlushed)]);
}

#[test]
fn an_outdated_vm_stops_when_its_last_call_ends() {
    let lifecycle = without_disk();
    let (first, second) = (lease(&lifecycle), lease(&lifecycle));
    first.outdate();
    assert_eq!(lease(&lifecycle).number, 1);
    drop(first);
    assert_eq!(stop_requests(&lifecycle), [false, false]);
    drop(second);
    assert_eq!(stop_requests(&lifecycle), [true, false]);
}

#[test]
fn an_outdated_vm_with_a_kept_disk_takes_calls_until_it_has_none() {
    let lifecycle = with_kept_disk();
    let running = lease(&lifecycle);
    running.outdate();
    assert_eq!(lease(&lifecycle).number, 0);
    // The reason is remembered, even if the driver does not find it again.
    running.is_outdated.store(false, Ordering::SeqCst);
    drop(running);
    assert_eq!(lease(&lifecycle).number, 1);
    assert_eq!(replacements(&lifecycle), [(ReplaceReason::NewTrackedFiles, Loss::KeptDiskFlushed)]);
}

#[test]
fn a_reference_to_the_current_vm_is_no_lease() {
    let lifecycle = with_kept_disk();
    lease(&lifecycle).outdate();
    let _observer = lifecycle.current().unwrap();
    assert_eq!(lease(&lifecycle).number, 1);
}

#[test]
fn no_successor_boots_before_the_flush_has_ended_even_if_a_call_is_cancelled() {
    let lifecycle = with_kept_disk();
    lease(&lifecycle).outdate();
    lifecycle.driver.stop_gate.close();
    cancel_while_waiting(&lifecycle);
    cancel_while_waiting(&lifecycle);
    assert_eq!(stop_requests(&lifecycle), [true]);
    lifecycle.driver.stop_gate.open();
    assert_eq!(lease(&lifecycle).number, 1);
    assert_eq!(replacements(&lifecycle), [(ReplaceReason::NewTrackedFiles, Loss::KeptDiskFlushed)]);
}

#[test]
fn a_replacement_is_still_announced_after_a_cancelled_and_a_failed_boot() {
    let lifecycle = without_disk();
    lease(&lifecycle).crash();
    lifecycle.driver.boot_gate.close();
    cancel_while_waiting(&lifecycle);
    lifecycle.driver.boot_gate.open();
    lifecycle.driver.fails_next_boot.store(true, Ordering::SeqCst);
    assert_eq!(now(lifecycle.acquire()).err(), Some(AcquireError::Driver("boot")));
    lease(&lifecycle);
    assert_eq!(replacements(&lifecycle), [(ReplaceReason::Stopped, Loss::NoKeptDisk)]);
}

#[test]
fn cancelling_a_call_does_not_skip_the_probes() {
    let lifecycle = Lifecycle::new(FakeDriver { leaks: true, ..FakeDriver::default() });
    lifecycle.driver.verify_gate.close();
    cancel_while_waiting(&lifecycle);
    assert!(lifecycle.current().is_none());
    lifecycle.driver.verify_gate.open();
    assert_eq!(now(lifecycle.acquire()).err(), Some(AcquireError::Leak("read".to_owned())));
}

#[test]
fn a_leak_stops_the_vm_and_no_other_is_started() {
    let lifecycle = Lifecycle::new(FakeDriver { leaks: true, ..FakeDriver::default() });
    for _ in 0..2 {
        assert_eq!(now(lifecycle.acquire()).err(), Some(AcquireError::Leak("read".to_owned())));
    }
    assert_eq!(stop_requests(&lifecycle), [true]);
}

#[test]
fn a_vm_that_cannot_be_probed_is_stopped_and_the_next_call_tries_again() {
    let lifecycle = without_disk();
    lifecycle.driver.fails_next_verify.store(true, Ordering::SeqCst);
    assert_eq!(now(lifecycle.acquire()).err(), Some(AcquireError::Driver("verify")));
    assert_eq!(lease(&lifecycle).number, 1);
    assert_eq!(stop_requests(&lifecycle), [true, false]);
}

#[test]
fn ending_the_session_abandons_a_boot_that_could_go_on() {
    let lifecycle = without_disk();
    lifecycle.driver.boot_gate.close();
    let mut call = pin!(lifecycle.acquire());
    assert!(poll(call.as_mut()).is_pending());
    assert_eq!(now(lifecycle.end()), None);
    lifecycle.driver.boot_gate.open();
    assert_eq!(now(call).err(), Some(AcquireError::SessionEnded));
    assert!(stop_requests(&lifecycle).is_empty());
}

#[test]
fn ending_the_session_stops_a_vm_that_is_being_probed() {
    let lifecycle = with_kept_disk();
    lifecycle.driver.verify_gate.close();
    let mut call = pin!(lifecycle.acquire());
    assert!(poll(call.as_mut()).is_pending());
    now(lifecycle.end());
    assert_eq!(stop_requests(&lifecycle), [true]);
    assert_eq!(now(call).err(), Some(AcquireError::SessionEnded));
}

#[test]
fn ending_the_session_stops_retired_and_leased_vms_and_waits_for_them() {
    let lifecycle = without_disk();
    let on_retired = lease(&lifecycle);
    on_retired.outdate();
    let _on_current = lease(&lifecycle);
    lifecycle.driver.stop_gate.close();
    let mut end = pin!(lifecycle.end());
    assert!(poll(end.as_mut()).is_pending());
    assert_eq!(stop_requests(&lifecycle), [true, true]);
    lifecycle.driver.stop_gate.open();
    assert_eq!(now(end), Some(Loss::NoKeptDisk));
}

#[test]
fn ending_the_session_during_a_replacement_waits_for_the_flush_and_boots_nothing() {
    let lifecycle = with_kept_disk();
    lease(&lifecycle).outdate();
    lifecycle.driver.stop_gate.close();
    let (mut call, mut end) = (pin!(lifecycle.acquire()), pin!(lifecycle.end()));
    assert!(poll(call.as_mut()).is_pending() && poll(end.as_mut()).is_pending());
    lifecycle.driver.stop_gate.open();
    assert_eq!(now(call).err(), Some(AcquireError::SessionEnded));
    assert_eq!(now(end), Some(Loss::KeptDiskFlushed));
    assert_eq!(stop_requests(&lifecycle), [true]);
}
