//! Lets a request step aside when it meets slow work, and keeps track of the writes that run outside the lock.
//!
//! A request is *deferred* by failing with [`DEFERRED`], at a point where it could also fail for lack of space. Once its
//! task is done or its wait is over, it is attempted again from the start. Every check is therefore made anew under the
//! same hold of the lock as the change itself, and no decision can go stale.
//!
//! The exception is a *write in flight*: a large write that has passed the guard and the journal, and whose data is moved
//! outside the lock. Whatever could overturn those checks waits for it.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use rustix::io::Errno;

use crate::Result;
use crate::host::Identity;
use crate::task::{Job, SlowWork, Task};

/// The error with which a deferred request unwinds. The guest never sees it.
pub(crate) const DEFERRED: Errno = Errno::INPROGRESS;
/// Moving up to this many cached bytes takes about as long as handing a request to another thread and back.
const DEFAULT_QUICK_SIZE: u64 = 256 << 10;

/// How the current request is being served.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Attempt {
    /// Slow work is done on the spot.
    #[default]
    Blocking,
    /// On the device's thread. The request may wait long for another thread, so it must start nothing that others wait for.
    First,
    /// On a thread that goes straight on to whatever the request leaves to do.
    Later,
}

/// What a deferred request needs before its next attempt.
pub(crate) enum Deferral {
    /// Only a thread that may block.
    Thread,
    Task(Arc<dyn SlowWork>),
    Wait(Wait),
}

/// Wakes those who wait for it when it is dropped.
#[derive(Default)]
pub(crate) struct Hold(Arc<OnceLock<()>>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.get_or_init(|| ());
    }
}

/// A wait for other requests, which must happen while the server is unlocked.
pub struct Wait {
    releases: Vec<Arc<OnceLock<()>>>,
    /// Keeps new writes from starting, so that a steady writer cannot starve the waiter.
    _pause: Option<Arc<Hold>>,
}

impl Wait {
    /// Returns when the other requests have got far enough.
    pub fn wait(&self) {
        for release in &self.releases {
            release.wait();
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.releases.iter().all(|release| release.get().is_some())
    }
}

#[derive(Default)]
struct State {
    attempt: Attempt,
    deferral: Option<Deferral>,
    quick_size: Option<u64>,
    /// The file of each write in flight, and what is set when that write has ended.
    writes: Vec<(Identity, Arc<OnceLock<()>>)>,
    pause: Weak<Hold>,
}

impl State {
    fn writes_to(&mut self, is_relevant: impl Fn(Identity) -> bool) -> Vec<Arc<OnceLock<()>>> {
        self.writes.retain(|(_, end)| end.get().is_none());
        self.writes.iter().filter(|(file, _)| is_relevant(*file)).map(|(_, end)| end.clone()).collect()
    }

    fn pause_writes(&mut self) -> Option<Wait> {
        let releases = self.writes_to(|_| true);
        if releases.is_empty() {
            return None;
        }
        let pause = self.pause.upgrade().unwrap_or_default();
        self.pause = Arc::downgrade(&pause);
        Some(Wait { releases, _pause: Some(pause) })
    }

    fn defer<T>(&mut self, deferral: Deferral) -> Result<T> {
        let is_too_early = self.attempt == Attempt::First && matches!(deferral, Deferral::Wait(_));
        self.deferral = Some(if is_too_early { Deferral::Thread } else { deferral });
        Err(DEFERRED)
    }
}

/// Shared by the tree and its journal. It is used only while the server is locked.
#[derive(Clone, Default)]
pub(crate) struct Scheduler(Arc<Mutex<State>>);

impl Scheduler {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_attempt(&self, attempt: Attempt) {
        self.state().attempt = attempt;
    }

    /// Ends the current attempt, and returns what it was deferred for, if it was.
    pub fn end_attempt(&self) -> Option<Deferral> {
        let mut state = self.state();
        state.attempt = Attempt::Blocking;
        state.deferral.take()
    }

    pub fn is_deferred(&self) -> bool {
        self.state().deferral.is_some()
    }

    pub fn set_quick_size(&self, bytes: u64) {
        self.state().quick_size = Some(bytes);
    }

    /// Returns whether reading or writing this many bytes should be done outside the lock.
    pub fn is_slow(&self, bytes: u64) -> bool {
        let state = self.state();
        state.attempt != Attempt::Blocking && bytes > state.quick_size.unwrap_or(DEFAULT_QUICK_SIZE)
    }

    /// Defers the request if it is on the device's thread.
    pub fn leave_device_thread(&self) -> Result<()> {
        let mut state = self.state();
        if state.attempt == Attempt::First { state.defer(Deferral::Thread) } else { Ok(()) }
    }

    /// Returns the result of `task`, or defers the request until there is one.
    pub fn result_of<'t, J: Job>(&self, task: &'t Arc<Task<J>>) -> Result<&'t J::Output> {
        if task.is_done() || self.state().attempt == Attempt::Blocking {
            return Ok(task.result());
        }
        self.state().defer(Deferral::Task(task.clone()))
    }

    /// Defers the request unless it may start a write in flight now.
    pub fn admit_write(&self) -> Result<()> {
        self.leave_device_thread()?;
        let mut state = self.state();
        let Some(pause) = state.pause.upgrade() else { return Ok(()) };
        state.defer(Deferral::Wait(Wait { releases: vec![pause.0.clone()], _pause: None }))
    }

    /// Counts a write to `file` as in flight until the result is dropped.
    pub fn start_write(&self, file: Identity) -> Hold {
        let hold = Hold::default();
        let mut state = self.state();
        state.writes.retain(|(_, end)| end.get().is_none());
        state.writes.push((file, hold.0.clone()));
        hold
    }

    pub fn has_writes_in_flight(&self) -> bool {
        !self.state().writes_to(|_| true).is_empty()
    }

    /// Defers the request while a write to a relevant file is in flight.
    pub fn wait_for_writes_to(&self, is_relevant: impl Fn(Identity) -> bool) -> Result<()> {
        let mut state = self.state();
        let releases = state.writes_to(is_relevant);
        if releases.is_empty() { Ok(()) } else { state.defer(Deferral::Wait(Wait { releases, _pause: None })) }
    }

    /// Defers the request while any write is in flight.
    pub fn wait_for_all_writes(&self) -> Result<()> {
        let mut state = self.state();
        state.pause_writes().map_or(Ok(()), |wait| state.defer(Deferral::Wait(wait)))
    }

    /// Returns a wait for the writes in flight, if there are any. No further one starts until it is dropped.
    pub fn pause_writes(&self) -> Option<Wait> {
        self.state().pause_writes()
    }
}
