//! Writes ahead of each change what it takes to reverse it. The file server uses it for the guest, and an undo for itself.

mod content;
mod names;
mod refs;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub(crate) use names::Intent;

use super::now;
use super::record::{Heading, Owner, Record, State, VERSION};
use super::writer::StepWriter;
use crate::host::{Identity, ProcFds, Stat};

/// What a kill can lose of the `After` records.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// In bytes, for a step of the guest's: over a million files. Readers hold them in memory.
const MAX_RECORDS: u64 = 512 << 20;
const MAX_RESTAMPS: usize = 4096;
/// About 200 MB. Then a new step begins, and starts afresh.
const MAX_KNOWN: usize = 1 << 20;

/// A file that is about to be changed. `file` may be a descriptor that only names it.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub path: &'a Path,
    pub file: BorrowedFd<'a>,
    pub stat: &'a Stat,
}

/// What the journal has met since it was last handed over.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Trouble {
    /// The call that has made changes, if it has.
    pub recorded_for: Option<String>,
    /// What those take in the journal.
    pub bytes: u64,
    /// Something was changed whose earlier state is not kept.
    pub is_incomplete: bool,
    /// Why a change was refused, if one was.
    pub refusal: Option<String>,
}

/// What this step has recorded of a file.
struct Known {
    run: u64,
    state: State,
    /// A write before this offset destroys what has not been saved.
    intact: u64,
    is_new: bool,
    /// Of a folder, only the time may be recorded.
    covers_attributes: bool,
}

#[derive(Default)]
struct Account {
    steps: u32,
    /// Of its steps that have ended.
    bytes: u64,
    is_abandoned: bool,
}

pub(crate) struct Recorder {
    journal: OwnedFd,
    proc_fds: ProcFds,
    /// The most that one call may take.
    budget: u64,
    owner: Owner,
    undoes: Option<(u64, u64)>,
    accounts: HashMap<String, Account>,
    step: Option<StepWriter>,
    last_step: Option<u64>,
    last_number: u64,
    known: HashMap<Identity, Known>,
    afters: HashMap<u64, State>,
    restamps: Vec<State>,
    shown_life: Instant,
    /// Deleted files that live on as the saved content of this step and number, and that the guest may have open.
    adopted: HashMap<Identity, (u64, u64)>,
    packed: Option<refs::PackedRefs>,
    trouble: Trouble,
}

impl Recorder {
    pub fn new(journal: &Path, budget: u64, owner: Owner, undoes: Option<(u64, u64)>) -> io::Result<Self> {
        Ok(Self {
            journal: fs::open(journal, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?,
            proc_fds: ProcFds::open()?,
            budget,
            owner,
            undoes,
            accounts: HashMap::new(),
            step: None,
            last_step: None,
            last_number: 0,
            known: HashMap::new(),
            afters: HashMap::new(),
            restamps: Vec::new(),
            shown_life: Instant::now(),
            adopted: HashMap::new(),
            packed: None,
            trouble: Trouble::default(),
        })
    }

    /// Ends the step, so that further changes are `owner`'s. Only the calls that are `running` can be handed them later.
    pub fn hand_over(&mut self, owner: Owner, running: &[Owner]) -> Trouble {
        self.end_step(true);
        self.accounts.retain(|call, _| running.iter().chain([&owner]).any(|other| other.call == *call));
        self.owner = owner;
        std::mem::take(&mut self.trouble)
    }

    /// Opens a step ahead of any change, since an open step is what tells an undo that its call is not over.
    pub fn expect_changes(&mut self, owner: &Owner) {
        if self.owner == *owner {
            self.step().ok();
        }
    }

    pub fn finish(mut self) -> Trouble {
        self.end_step(true);
        std::mem::take(&mut self.trouble)
    }

    pub fn end_step(&mut self, finished: bool) {
        // Without its last records it must pass for a step that was killed.
        let is_whole = self.flush().is_ok();
        if let Some(step) = self.step.take() {
            self.account().bytes += step.bytes();
            self.trouble.bytes += step.bytes();
            is_whole.then(|| step.end(self.journal.as_fd(), finished));
            (self.known, self.afters) = Default::default();
        }
    }

    /// To be called at short intervals. Steps keep the order of the changes in them, as closely as that.
    pub fn tick(&mut self) {
        self.flush().ok();
        if let Some(step) = &mut self.step {
            step.sync_if_due(self.journal.as_fd()).ok();
        }
        if self.known.len() > MAX_KNOWN
            || self.step.as_ref().is_some_and(|step| step.is_overtaken(self.journal.as_fd()))
        {
            self.end_step(true);
        }
    }

    /// Ends the step at once if this file may have been changed in a later one, so that its changes stay in order.
    fn follow_other_writers(&mut self, stat: &Stat) {
        let Some(start) = self.step.as_ref().map(|step| step.heading.time) else { return };
        // File times come from a coarser clock, so they are compared to the second.
        let is_recent = stat.stamp.changed.0.unsigned_abs() + 1 >= start / 1000;
        if is_recent
            && self.current(stat).is_none()
            && self.step.as_ref().is_some_and(|step| step.is_overtaken(self.journal.as_fd()))
        {
            self.end_step(true);
        }
    }

    pub fn show_life(&self) {
        self.step.iter().for_each(StepWriter::show_life);
    }

    /// Comes before a change that needs no record, as a kill may follow it.
    fn stay_current(&mut self) {
        if self.shown_life.elapsed() > FLUSH_INTERVAL {
            self.flush().ok();
            self.show_life();
            self.shown_life = Instant::now();
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(step) = self.step.as_mut().filter(|_| !self.afters.is_empty() || !self.restamps.is_empty()) {
            let afters = self.afters.iter().map(|(run, state)| Record::After { run: *run, state: *state });
            step.append(afters.chain(self.restamps.iter().map(|state| Record::Restamped { state: *state })))?;
            self.afters.clear();
            self.restamps.clear();
        }
        Ok(())
    }

    fn account(&mut self) -> &mut Account {
        self.accounts.entry(self.owner.call.clone()).or_default()
    }

    pub fn step(&mut self) -> io::Result<&mut StepWriter> {
        if self.step.is_none() {
            let part = self.account().steps;
            let heading =
                Heading { version: VERSION, owner: self.owner.clone(), part, time: now(), undoes: self.undoes };
            let step = self.step.insert(StepWriter::start(self.journal.as_fd(), &heading, self.last_step)?);
            self.last_step = Some(step.number);
            self.account().steps += 1;
            self.trouble.recorded_for = Some(self.owner.call.clone());
        }
        self.step.as_mut().ok_or(io::ErrorKind::NotFound.into())
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Does the journal's part of a change, which must not be made if this fails. `None` if the call has no journal left.
    fn ahead<T>(&mut self, work: impl FnOnce(&mut Self) -> io::Result<T>) -> crate::Result<Option<T>> {
        let attempt = || {
            let is_spent = |this: &mut Self| {
                let (earlier, budget) = (this.account().bytes, this.budget);
                this.step().map(|step| earlier + step.bytes() > budget || step.position.bytes > MAX_RECORDS)
            };
            if !self.account().is_abandoned && self.undoes.is_none() && is_spent(self)? {
                self.step()?.append([Record::Abandoned])?;
                self.account().is_abandoned = true;
                self.known.clear();
            }
            if self.account().is_abandoned {
                (self.trouble.is_incomplete, self.trouble.recorded_for) = (true, Some(self.owner.call.clone()));
            }
            (!self.account().is_abandoned).then(|| work(self)).transpose()
        };
        attempt().map_err(|error| self.refuse(&error))
    }

    /// What the guest is told. Any other error of the journal's would seem to be about the guest's own file.
    fn refuse(&mut self, error: &io::Error) -> Errno {
        self.trouble.refusal = Some(error.to_string());
        Errno::from_io_error(error).filter(|errno| matches!(*errno, Errno::NOSPC | Errno::DQUOT)).unwrap_or(Errno::IO)
    }

    /// What is known of a file, unless someone else has changed it since.
    fn current(&mut self, stat: &Stat) -> Option<&Known> {
        let state = State::from(stat);
        if self
            .known
            .get(&stat.identity)
            .is_some_and(|known| !known.state.looks_like(&state) || known.state.modified != state.modified)
        {
            self.known.remove(&stat.identity);
        }
        self.known.get(&stat.identity)
    }

    /// Takes a file's state after any change of ours.
    pub fn note_changed(&mut self, stat: &Stat) {
        match self.known.get_mut(&stat.identity) {
            Some(known) => {
                known.state = stat.into();
                if !(known.is_new && stat.identity.is_folder()) {
                    self.afters.insert(known.run, known.state);
                }
            }
            None if stat.links == 0 || stat.identity.is_folder() || self.adopted.contains_key(&stat.identity) => {}
            None if self.restamps.last() == Some(&stat.into()) => {}
            None => self.restamps.extend((self.restamps.len() < MAX_RESTAMPS).then(|| State::from(stat))),
        }
        if self.restamps.len() >= MAX_RESTAMPS {
            self.flush().ok();
        }
    }
}
