//! A bounded pool of threads, whose results wake the device's thread.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use rustix::event::{self, EventfdFlags};
use vmtool_trace::OrTrace;

pub const MAX_THREADS: usize = 16;
/// The most jobs that may be submitted and not yet taken back.
pub const MAX_JOBS: usize = 256;

type Job<T> = Box<dyn FnOnce() -> T + Send>;

struct State<T> {
    jobs: VecDeque<Job<T>>,
    results: Vec<T>,
    /// How many jobs are queued or running.
    unfinished: usize,
    is_closed: bool,
}

struct Shared<T> {
    state: Mutex<State<T>>,
    has_jobs: Condvar,
    is_idle: Condvar,
    /// Readable exactly while there are results.
    has_results: OwnedFd,
}

/// Runs jobs in the order of their submission. A thread is started when a job finds none free, and lasts as long as the pool.
pub struct Pool<T> {
    shared: Arc<Shared<T>>,
    threads: usize,
    /// How many jobs have been submitted whose results have not been taken.
    outstanding: usize,
}

impl<T> Shared<T> {
    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs jobs until the pool is dropped.
    fn serve(&self) {
        loop {
            let waited = self.has_jobs.wait_while(self.state(), |state| state.jobs.is_empty() && !state.is_closed);
            let Some(job) = waited.unwrap_or_else(PoisonError::into_inner).jobs.pop_front() else { return };
            self.finish(job());
        }
    }

    fn finish(&self, result: T) {
        let mut state = self.state();
        if state.results.is_empty() {
            rustix::io::write(&self.has_results, &1u64.to_ne_bytes()).ok_or_trace("signal a result of the pool");
        }
        state.results.push(result);
        state.unfinished -= 1;
        if state.unfinished == 0 {
            self.is_idle.notify_one();
        }
    }
}

impl<T: Send + 'static> Pool<T> {
    pub fn new() -> io::Result<Self> {
        let shared = Shared {
            state: Mutex::new(State { jobs: VecDeque::new(), results: Vec::new(), unfinished: 0, is_closed: false }),
            has_jobs: Condvar::new(),
            is_idle: Condvar::new(),
            has_results: event::eventfd(0, EventfdFlags::CLOEXEC)?,
        };
        Ok(Self { shared: shared.into(), threads: 0, outstanding: 0 })
    }

    /// Returns whether no job may be submitted until results have been taken.
    pub fn is_full(&self) -> bool {
        self.outstanding >= MAX_JOBS
    }

    /// Queues `job`. If the host allows the pool no thread at all, it runs the job on this one.
    pub fn submit(&mut self, job: impl FnOnce() -> T + Send + 'static) {
        self.outstanding += 1;
        let mut state = self.shared.state();
        state.unfinished += 1;
        if state.unfinished > self.threads && self.threads < MAX_THREADS {
            let shared = self.shared.clone();
            let spawned = std::thread::Builder::new().name("fs-io".to_owned()).spawn(move || shared.serve());
            self.threads += usize::from(spawned.ok_or_trace("start a thread for slow requests").is_some());
        }
        if self.threads == 0 {
            drop(state);
            return self.shared.finish(job());
        }
        state.jobs.push_back(Box::new(job));
        drop(state);
        self.shared.has_jobs.notify_one();
    }

    /// Starts all threads, and keeps them from taking a job until `gate` is set.
    #[cfg(test)]
    pub fn hold_threads(&mut self, gate: &Arc<std::sync::OnceLock<()>>) {
        self.threads = MAX_THREADS;
        for (shared, gate) in std::iter::repeat_n((self.shared.clone(), gate.clone()), MAX_THREADS) {
            std::thread::spawn(move || {
                gate.wait();
                shared.serve();
            });
        }
    }

    pub fn has_results(&self) -> bool {
        self.outstanding > 0 && !self.shared.state().results.is_empty()
    }

    /// Returns the results of the jobs that have finished since the last time.
    pub fn take_results(&mut self) -> Vec<T> {
        if !self.has_results() {
            return Vec::new();
        }
        let mut state = self.shared.state();
        rustix::io::read(&self.shared.has_results, &mut [0; 8]).ok_or_trace("clear the pool's eventfd");
        self.outstanding -= state.results.len();
        std::mem::take(&mut state.results)
    }

    /// Returns when every job has finished.
    pub fn wait_until_idle(&self) {
        drop(self.shared.is_idle.wait_while(self.shared.state(), |state| state.unfinished > 0));
    }

    /// Returns a descriptor that becomes readable with the next result, if one is to come.
    pub fn result_event(&self) -> Option<BorrowedFd<'_>> {
        (self.outstanding > 0).then(|| self.shared.has_results.as_fd())
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        self.shared.state().is_closed = true;
        self.shared.has_jobs.notify_all();
    }
}
