//! Tells the user how a pull is getting on.

use std::cell::{Cell, RefCell};
use std::io::{self, Read};
use std::time::{Duration, Instant};

use vmtool_base::text::mebibytes;

pub struct Progress<'s> {
    show: &'s dyn Fn(&str),
    /// Between two reports on one step.
    interval: Duration,
    /// Its title and its bytes.
    step: RefCell<(String, u64)>,
    done: Cell<u64>,
    shown: Cell<Instant>,
}

impl<'s> Progress<'s> {
    pub fn new(show: &'s dyn Fn(&str), interval: Duration) -> Self {
        Self { show, interval, step: RefCell::default(), done: Cell::new(0), shown: Cell::new(Instant::now()) }
    }

    /// For where each report is a line of its own.
    pub fn in_lines(show: &'s dyn Fn(&str)) -> Self {
        Self::new(show, Duration::from_secs(5))
    }

    pub(super) fn begin(&self, title: &str, bytes: u64) {
        self.step.replace((title.to_owned(), bytes));
        self.done.set(0);
        self.report();
    }

    fn report(&self) {
        match &*self.step.borrow() {
            (title, 0) => (self.show)(title),
            (title, bytes) => (self.show)(&format!(
                "{title}: {}% of {}",
                self.done.get().saturating_mul(100) / bytes,
                mebibytes(*bytes)
            )),
        }
        self.shown.set(Instant::now());
    }

    /// What is read through it counts toward the step.
    pub(super) fn watch(&self, reader: impl Read) -> impl Read {
        Watched(reader, self)
    }
}

struct Watched<'p, 's, R>(R, &'p Progress<'s>);

impl<R: Read> Read for Watched<'_, '_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, progress) = (self.0.read(buffer)?, self.1);
        progress.done.update(|done| done + count as u64);
        if progress.shown.get().elapsed() >= progress.interval {
            progress.report();
        }
        Ok(count)
    }
}
