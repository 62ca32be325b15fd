//! Records the making, moving and removing of names.

use std::io;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, OFlags};

use super::content::Threat;
use super::{Known, Recorder, Subject};
use crate::git_index::{self, Index};
use crate::host::{self, Stat};
use crate::journal::files::read_link;
use crate::journal::record::{Content, Record, Saved, Staged};

/// A change of names.
#[derive(Clone, Copy)]
pub(crate) enum Intent<'a> {
    Create { path: &'a Path, is_folder: bool, was: Option<u64> },
    Link { source: Subject<'a>, path: &'a Path },
    Remove(Subject<'a>),
    Rename { source: Subject<'a>, to: &'a Path, target: Option<Subject<'a>>, is_exchange: bool },
}

impl<'a> Intent<'a> {
    fn subjects(self) -> impl Iterator<Item = Subject<'a>> {
        let subjects = match self {
            Self::Create { .. } => [None, None],
            Self::Link { source: subject, .. } | Self::Remove(subject) => [Some(subject), None],
            Self::Rename { source, target, .. } => [Some(source), target],
        };
        subjects.into_iter().flatten()
    }

    /// The file that loses a name.
    fn victim(self) -> Option<Subject<'a>> {
        match self {
            Self::Remove(victim) => Some(victim),
            Self::Rename { target, is_exchange: false, .. } => target,
            _ => None,
        }
    }
}

impl Recorder {
    /// Makes a change of names in `folders`, which are given with their states.
    pub fn around<T>(
        &mut self,
        folders: &[(&Path, &Stat)],
        intent: Intent<'_>,
        change: impl FnOnce() -> crate::Result<T>,
    ) -> crate::Result<T> {
        let touched = folders.iter().map(|(_, stat)| *stat).chain(intent.subjects().map(|subject| subject.stat));
        touched.collect::<Vec<_>>().into_iter().for_each(|stat| self.follow_other_writers(stat));
        let written = self.ahead(|this| {
            folders.iter().try_for_each(|(path, stat)| this.enter(path, stat))?;
            let (position, number) = (this.step()?.position, this.next_number());
            let written = this.describe(intent, number).and_then(|record| this.step()?.append([record]));
            written.inspect_err(|_| this.discard_content(intent, number)).map(|()| (position, number))
        })?;
        let outcome = change();
        match (written, &outcome, intent.victim()) {
            (Some((position, number)), Err(_), _) => {
                // A record that cannot be taken out must at least be the last, which a reader checks.
                if self.step().and_then(|step| step.cut_back_to(position)).is_err() {
                    (self.step, self.known, self.afters) = Default::default();
                }
                self.discard_content(intent, number);
            }
            (_, Ok(_), Some(victim)) => drop(self.known.remove(&victim.stat.identity)),
            _ => {}
        }
        // Not left to the caller, which may know other files by these names, or none.
        for subject in intent.subjects() {
            if let Ok(now) = host::stat_at(subject.file, "".as_ref(), false) {
                self.note_changed(&Stat { identity: subject.stat.identity, ..now });
            }
        }
        outcome
    }

    fn enter(&mut self, path: &Path, stat: &Stat) -> io::Result<()> {
        if self.known.get(&stat.identity).is_some_and(|known| known.is_new) || self.current(stat).is_some() {
            return Ok(());
        }
        let (run, state) = (self.next_number(), stat.into());
        self.step()?.append([Record::Entered { path: path.into(), run, before: state }])?;
        self.known.insert(stat.identity, Known { run, state, intact: 0, is_new: false, covers_attributes: false });
        Ok(())
    }

    fn describe(&mut self, intent: Intent<'_>, number: u64) -> io::Result<Record> {
        // What someone else has changed since our last change must not pass for ours.
        for subject in intent.subjects() {
            self.current(subject.stat);
        }
        Ok(match intent {
            Intent::Create { path, is_folder, was } => {
                Record::Created { path: path.into(), run: number, folder: is_folder, was }
            }
            Intent::Link { source, path } => Record::Linked { from: source.path.into(), path: path.into() },
            Intent::Remove(victim) => {
                let refs = self.ref_updates(victim.path, Some(victim), None);
                Record::Removed { path: victim.path.into(), saved: self.save_removed(victim, number)?, refs }
            }
            Intent::Rename { source, to, target, is_exchange } => {
                let after = git_index::is_at(to).then(|| self.staged_in(source)).flatten();
                let staged = after.map(|after| Staged { before: target.and_then(|old| self.staged_in(old)), after });
                let refs = if is_exchange { None } else { self.ref_updates(to, target, Some(source)) };
                let replaced = intent.victim().map(|victim| self.save_removed(victim, number)).transpose()?;
                Record::Renamed {
                    from: source.path.into(),
                    to: to.into(),
                    moved: source.stat.into(),
                    replaced,
                    exchange: is_exchange,
                    staged,
                    refs,
                }
            }
        })
    }

    fn staged_in(&self, index: Subject<'_>) -> Option<String> {
        let is_regular = index.stat.identity.kind() == FileType::RegularFile;
        let file = is_regular.then(|| self.proc_fds.reopen(index.file, OFlags::RDONLY))?.ok()?;
        Some(Index::read(&file.into()).ok()??.digest())
    }

    fn save_removed(&mut self, victim: Subject<'_>, number: u64) -> io::Result<Saved> {
        let is_last_name = victim.stat.links == 1;
        let is_settled =
            self.current(victim.stat).is_some_and(|known| known.is_new || (is_last_name && known.intact == 0));
        let threat = if is_last_name { Threat::Deletion } else { Threat::None };
        Ok(match victim.stat.identity.kind() {
            FileType::Symlink => self.describe_file(victim, Content::Target(read_link(victim.file)?)),
            FileType::RegularFile if !is_settled => self.keep(victim, number, threat)?,
            _ => self.describe_file(victim, Content::None),
        })
    }

    fn discard_content(&mut self, intent: Intent<'_>, number: u64) {
        if let Some((victim, step)) = intent.victim().zip(self.step.as_ref()) {
            fs::unlinkat(&step.folder, number.to_string(), AtFlags::empty()).ok();
            self.adopted.remove(&victim.stat.identity);
        }
    }

    /// Follows the [`Intent::Create`] that made the file.
    pub fn note_created(&mut self, stat: &Stat) {
        if self.step.is_some() && !self.account().is_abandoned {
            let known =
                Known { run: self.last_number, state: stat.into(), intact: 0, is_new: true, covers_attributes: true };
            self.known.insert(stat.identity, known);
            self.note_changed(stat);
        }
    }
}
