//! Reports the progress of a pull to the user.

use std::cell::{Cell, RefCell};
use std::io::{self, Read};
use std::time::{Duration, Instant};

use vmtool_base::text::mebibytes;

/// The progress of a pull, which has stages such as the download of one layer.
pub struct Progress<'s> {
    show: &'s dyn Fn(&str),
    /// The shortest time between two reports on one stage.
    interval: Duration,
    stage_title: RefCell<String>,
    /// The size of the current stage, or 0 if it has none.
    total_bytes: Cell<u64>,
    done_bytes: Cell<u64>,
    last_report: Cell<Instant>,
}

impl<'s> Progress<'s> {
    /// Reports to `show` when a stage begins, and then once per `interval`.
    pub fn new(show: &'s dyn Fn(&str), interval: Duration) -> Self {
        Self {
            show,
            interval,
            stage_title: RefCell::default(),
            total_bytes: Cell::new(0),
            done_bytes: Cell::new(0),
            last_report: Cell::new(Instant::now()),
        }
    }

    /// Reports only every few seconds, for output in which each report takes a line of its own.
    pub fn in_lines(show: &'s dyn Fn(&str)) -> Self {
        Self::new(show, Duration::from_secs(5))
    }

    /// Begins a stage and reports it. If `total_bytes` is 0, no percentage is shown.
    pub(super) fn begin_stage(&self, title: &str, total_bytes: u64) {
        self.stage_title.replace(title.to_owned());
        self.total_bytes.set(total_bytes);
        self.done_bytes.set(0);
        self.report();
    }

    /// Wraps `reader`, so that the bytes read from it count toward the current stage.
    pub(super) fn track(&self, reader: impl Read) -> impl Read {
        ProgressReader { reader, progress: self }
    }

    fn advance(&self, bytes: u64) {
        self.done_bytes.update(|done| done + bytes);
        if self.last_report.get().elapsed() >= self.interval {
            self.report();
        }
    }

    fn report(&self) {
        let title = self.stage_title.borrow();
        let total = self.total_bytes.get();
        match self.done_bytes.get().saturating_mul(100).checked_div(total) {
            Some(percent) => (self.show)(&format!("{title}: {percent}% of {}", mebibytes(total))),
            None => (self.show)(&title),
        }
        self.last_report.set(Instant::now());
    }
}

struct ProgressReader<'p, 's, R> {
    reader: R,
    progress: &'p Progress<'s>,
}

impl<R: Read> Read for ProgressReader<'_, '_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.progress.advance(count as u64);
        Ok(count)
    }
}
