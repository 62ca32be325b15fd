//! Slow work that needs nothing of the server's, so that it can run while the server is unlocked.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use crate::host::Identity;

/// A description of slow work. It owns all that it uses, and never locks the server.
pub(crate) trait Job: Send + Sync + 'static {
    type Output: Send + Sync;

    fn run(&self) -> Self::Output;
}

/// A job that runs at most once, on the first thread that asks for its result.
pub(crate) struct Task<J: Job> {
    pub job: J,
    result: OnceLock<J::Output>,
}

impl<J: Job> Task<J> {
    pub fn new(job: J) -> Arc<Self> {
        Arc::new(Self { job, result: OnceLock::new() })
    }

    /// Returns the result, after running the job or waiting for the thread that does.
    pub fn result(&self) -> &J::Output {
        self.result.get_or_init(|| self.job.run())
    }

    pub fn is_done(&self) -> bool {
        self.result.get().is_some()
    }
}

/// Slow work that the server hands out, to be run while it is unlocked.
pub trait SlowWork: Send + Sync {
    /// Returns when the work is done, whether by this thread or by another.
    fn run(&self);
}

impl<J: Job> SlowWork for Task<J> {
    fn run(&self) {
        self.result();
    }
}

/// The unfinished requests' tasks, by the file that each is about. A task lasts only as long as a request holds it.
pub(crate) struct TasksByFile<J: Job>(HashMap<Identity, Weak<Task<J>>>);

impl<J: Job> Default for TasksByFile<J> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<J: Job> TasksByFile<J> {
    pub fn get(&self, file: Identity) -> Option<Arc<Task<J>>> {
        self.0.get(&file)?.upgrade()
    }

    /// Makes `job` the file's task, in place of any other.
    pub fn insert(&mut self, file: Identity, job: J) -> Arc<Task<J>> {
        self.0.retain(|_, task| task.strong_count() > 0);
        let task = Task::new(job);
        self.0.insert(file, Arc::downgrade(&task));
        task
    }

    pub fn remove(&mut self, file: Identity) {
        self.0.remove(&file);
    }

    /// Returns the tasks of all files but `file`.
    pub fn others(&self, file: Identity) -> impl Iterator<Item = Arc<Task<J>>> {
        self.0.iter().filter(move |(other, _)| **other != file).filter_map(|(_, task)| task.upgrade())
    }
}
