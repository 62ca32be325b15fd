//! Times the phases of a longer task, such as a boot.

use std::time::Instant;

/// Traces how long each phase of a task took.
pub struct Stopwatch {
    task: &'static str,
    task_start: Instant,
    phase_start: Instant,
}

impl Stopwatch {
    /// Starts timing `task` and its first phase.
    pub fn start(task: &'static str) -> Self {
        let now = Instant::now();
        Self { task, task_start: now, phase_start: now }
    }

    /// Traces the phase that has just ended, and starts timing the next one.
    pub fn lap(&mut self, phase: &str) {
        let now = Instant::now();
        let (took, total) = (now - self.phase_start, now - self.task_start);
        tracing::debug!("{}: {phase} took={took:.1?} total={total:.1?}", self.task);
        self.phase_start = now;
    }
}
