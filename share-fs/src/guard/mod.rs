//! Keeps the guest from leaving a file that the host runs later, and from reading the project's secrets.
//!
//! One guard spans all shares of a server, since a repository in one can name hooks in another. It trusts the host's
//! files as it finds them, and nothing that the guest says.

mod disk;
mod edit;
mod git;
mod key;
mod outlook;
mod protected;
mod rules;
mod secrets;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use rustix::io::Errno;

pub(crate) use disk::Root;
pub(crate) use edit::{Edit, Modification};
pub use protected::AGENT_FILES;
pub use rules::{Denial, Rule, Rules, check_pattern};

use crate::Result;
use crate::host::{Identity, ProcFds, Stat};
use disk::Disk;
use edit::Arrival;
use git::Repositories;
use key::Key;
use outlook::Outlook;
use protected::Protected;
use rules::{Breach, Patterns};
use secrets::Secrets;

/// How many names of each share are searched at the start, for repositories and secrets that reach out by links.
const FIRST_SEARCH: usize = 200_000;
const MAX_DENIALS: usize = 64;
const MAX_DENIAL_TEXT: usize = 1024;
/// With hundreds of submodules, surveying them all again must take only a small share of the time.
const RESURVEY_REST_FACTOR: u32 = 20;

/// How closely the writes to a file are watched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Oversight {
    /// Leave to write holds for as long as the file is kept open.
    Once,
    EachWrite,
    /// It is judged by what it would hold.
    EachByte,
}

/// A path that the user has opened for one call.
struct Approval {
    path: Key,
    is_used: bool,
}

pub(crate) struct Guard {
    disk: Disk,
    rules: Rules,
    allow_write: Patterns,
    protected: Protected,
    secrets: Secrets,
    repositories: Repositories,
    approvals: Vec<Approval>,
    denials: Vec<Denial>,
    has_searched: bool,
    /// When the repositories were last expired whole, and the longest decision since.
    resurvey: (Instant, Duration),
}

impl Guard {
    pub fn new(rules: Rules, roots: Vec<Root>, proc_fds: ProcFds) -> Result<Self, ignore::Error> {
        let disk = Disk { roots, proc_fds };
        let all: Vec<_> = disk.roots.iter().map(|root| Key::of(&root.path)).collect();
        let writable: Vec<_> = disk.writable_roots().map(Key::of).collect();
        Ok(Self {
            allow_write: Patterns::new(&rules.allow_write, &writable)?,
            protected: Protected::new(&rules, &disk, &writable)?,
            secrets: Secrets::new(&rules, &all)?,
            repositories: Repositories::default(),
            approvals: Vec::new(),
            denials: Vec::new(),
            has_searched: false,
            resurvey: (Instant::now(), Duration::ZERO),
            disk,
            rules,
        })
    }

    /// Is done before the first decision at the latest.
    pub fn search(&mut self) {
        if std::mem::replace(&mut self.has_searched, true) {
            return;
        }
        let is_object_store = |folder: &Path| folder.ends_with(".git/objects");
        // The first share is the workspace. The other read-only ones can be huge, and nothing in them can be changed.
        for (_, root) in self.disk.roots.iter().enumerate().filter(|(index, root)| *index == 0 || root.is_writable) {
            self.disk.skim(
                &root.path,
                FIRST_SEARCH,
                |folder| !is_object_store(folder),
                |found| {
                    self.repositories.note_name(&found.path);
                    if found.kind != FileType::Directory {
                        self.secrets.note_linked(&found.path);
                    }
                },
            );
        }
    }

    /// The host may have changed what was found.
    pub fn expire(&mut self) {
        let (since, cost) = self.resurvey;
        let is_affordable = cost < Duration::from_millis(20) || since.elapsed() > cost * RESURVEY_REST_FACTOR;
        if is_affordable {
            self.resurvey = (Instant::now(), Duration::ZERO);
        }
        self.repositories.expire(is_affordable);
        self.protected.expire();
        self.secrets.expire();
    }

    pub fn approve(&mut self, path: &Path) {
        self.approvals.push(Approval { path: Key::of(path), is_used: false });
    }

    /// Returns the refusals since the last time, and withdraws the approvals that were used.
    pub fn end_call(&mut self) -> Vec<Denial> {
        self.approvals.retain(|approval| !approval.is_used);
        std::mem::take(&mut self.denials)
    }

    /// The guest has come across a symlink, or a file with several names.
    pub fn note_link(&mut self, path: &Path) {
        self.secrets.note_linked(path);
    }

    /// A layer has refused a change there.
    pub fn note_hidden(&mut self, path: &Path) {
        self.refuse_any([Rule::Private.at(path)], None).ok();
    }

    pub fn note_created(&mut self, path: &Path, stat: &Stat) {
        self.secrets.note_created(path, stat);
    }

    pub fn note_own_change(&mut self, stat: &Stat) {
        self.secrets.note_own_change(stat);
    }

    pub fn oversight(&mut self, path: &Path, file: Identity) -> Oversight {
        self.search();
        if self.repositories.is_judged(&self.disk, &self.rules, path, file) {
            Oversight::EachByte
        } else if self.secrets.was_made_by_guest(file) {
            Oversight::EachWrite
        } else {
            Oversight::Once
        }
    }

    pub fn permits_reading(&mut self, path: &Path, stat: &Stat) -> Result<()> {
        self.search();
        let breach = self.secrets.breach(&self.disk, path, stat);
        self.refuse_any(breach, None)
    }

    /// On success, says whether files that are open for writing may have come under a rule.
    pub fn permits(&mut self, edit: Edit<'_>) -> Result<bool> {
        self.search();
        let (arrivals, unseen) = self.arrivals(edit);
        let mut breaches = self.secrets.breaches(&self.disk, edit, &arrivals);
        breaches.extend(self.protected.breaches(&self.disk, edit, &arrivals));
        let start = Instant::now();
        breaches.extend(self.repositories.breaches(&self.disk, &self.rules, edit, &arrivals));
        self.resurvey.1 = self.resurvey.1.max(start.elapsed());
        let is_bare_folder = match edit {
            Edit::Create { kind, .. } => kind == FileType::Directory,
            Edit::Remove(path) => {
                !breaches.is_empty() && self.disk.stat(path)?.is_some_and(|stat| stat.identity.is_folder())
            }
            _ => false,
        };
        self.refuse_any(breaches, Some(is_bare_folder))?;
        // No approval helps here: what was not seen may hold a secret.
        let unlisted = unseen.map(|path| Rule::Uninspectable.at(&path));
        let breach = unlisted.or_else(|| self.secrets.adopt(&self.disk, &arrivals).err());
        self.refuse_any(breach, None)?;
        if let Edit::Modify { path, stat, .. } = edit {
            // A certificate would look like a key while it is half written.
            self.secrets.note_created(path, stat);
        }
        Ok(self.repositories.is_unsettled() || matches!(edit, Edit::Rename { .. } | Edit::Link { .. }))
    }

    /// Every name that the edit makes, and a folder that it moves but that could not be listed whole.
    fn arrivals(&self, edit: Edit<'_>) -> (Vec<Arrival>, Option<PathBuf>) {
        let moves = match edit {
            Edit::Create { path, kind, .. } => {
                return (vec![Arrival { from: None, to: path.to_owned(), kind, inode: 0 }], None);
            }
            Edit::Rename { from, to, is_exchange: true } => vec![(from, to), (to, from)],
            Edit::Rename { from, to, .. } | Edit::Link { from, to } => vec![(from, to)],
            Edit::Remove(_) | Edit::Modify { .. } => Vec::new(),
        };
        let (now, mut arrivals) = (Outlook::now(&self.disk), Vec::new());
        for (from, to) in moves {
            // Then the edit itself will fail.
            let Ok(Some(entry)) = now.entry(from) else { continue };
            let (kind, inode) = (entry.identity.kind(), entry.identity.inode);
            arrivals.push(Arrival { from: Some(from.to_owned()), to: to.to_owned(), kind, inode });
            if kind == FileType::Directory {
                let Ok(inside) = now.walk(from, |_| true) else { return (arrivals, Some(from.to_owned())) };
                arrivals.extend(inside.into_iter().map(|found| Arrival {
                    to: to.join(found.path.strip_prefix(from).unwrap_or(&found.path)),
                    from: Some(found.path),
                    kind: found.kind,
                    inode: found.inode,
                }));
            }
        }
        (arrivals, None)
    }

    /// With `is_bare_folder`, the user may have lifted a rule.
    fn refuse_any(&mut self, breaches: impl IntoIterator<Item = Breach>, is_bare_folder: Option<bool>) -> Result<()> {
        let is_binding = |breach: &Breach| is_bare_folder.is_none_or(|is_bare| !self.is_lifted(breach, is_bare));
        let Some(Breach { rule, path, detail }) = breaches.into_iter().find(is_binding) else { return Ok(()) };
        let shorten = |text: &str| text[..text.floor_char_boundary(MAX_DENIAL_TEXT)].to_owned();
        let denial = Denial { rule, path: shorten(&path.to_string_lossy()), detail: detail.as_deref().map(shorten) };
        if self.denials.len() < MAX_DENIALS && !self.denials.contains(&denial) {
            self.denials.push(denial);
        }
        Err(Errno::ACCESS)
    }

    fn is_lifted(&mut self, breach: &Breach, is_bare_folder: bool) -> bool {
        let path = Key::of(&breach.path);
        if breach.rule.is_about_secrets() {
            return false;
        }
        if breach.rule != Rule::DenyWrite
            && (self.allow_write.cover(&path) || (is_bare_folder && self.leads_to_allowed(&path)))
        {
            return true;
        }
        let covers =
            |approval: &&mut Approval| approval.path.holds(&path) || (is_bare_folder && path.holds(&approval.path));
        self.approvals.iter_mut().filter(covers).map(|approval| approval.is_used = true).count() > 0
    }

    /// Allowing `/.pi/prompts` would be of no use if `.pi` could not be made.
    fn leads_to_allowed(&self, folder: &Key) -> bool {
        let allowed = self
            .disk
            .writable_roots()
            .flat_map(|root| self.rules.allow_write.iter().map(|pattern| root.join(pattern.trim_start_matches('/'))));
        allowed.map(Key::of).any(|allowed| folder.holds(&allowed))
    }
}
