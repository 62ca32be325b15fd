//! Keeps the guest from writing files that the host would run later, and from reading the project's secrets.
//!
//! One guard spans all shares of a server, since a repository in one can name hooks in another. It trusts the host's
//! files as it finds them, and nothing that the guest says.

mod committed;
mod disk;
mod edit;
mod first_scan;
#[cfg(test)]
mod fixture;
mod folded_path;
mod git;
mod holding;
mod masked;
mod preview;
mod protected;
mod rules;
mod secret_patterns;
mod secrets;
mod stand_in;
mod status;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use rustix::io::Errno;

pub(crate) use disk::ShareRoot;
pub(crate) use edit::{Edit, Modification};
pub(crate) use holding::PathChange;
pub use protected::AGENT_FILES;
pub use rules::{Denial, Rule, Rules, SecretAccess, check_pattern};
pub(crate) use secrets::Exposure;
pub(crate) use stand_in::{StandIn, StandInKind};
pub use status::{SecretState, SecretStatus};

use crate::Result;
use crate::host::{Identity, ProcFds, Stat};
use crate::task::Task;
use disk::GuardDisk;
use edit::NewName;
use first_scan::FirstScan;
use folded_path::FoldedPath;
use git::Repositories;
use preview::Preview;
use protected::Protected;
use rules::{Patterns, Violation};
use secrets::Secrets;

/// The most denials that are kept for one call.
const MAX_DENIALS: usize = 64;
/// The most stand-ins that are reported.
const MAX_REPORTED_STAND_INS: usize = 1024;
/// A full rescan of the repositories that takes less than this is always affordable.
const CHEAP_RESCAN: Duration = Duration::from_millis(20);
/// A slower one is repeated only after this many times its duration, so that hundreds of submodules do
/// not slow every call.
const RESCAN_INTERVAL_FACTOR: u32 = 20;

/// How the writes to a file must be checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteCheck {
    /// One check covers all writes for as long as the server keeps the file open.
    Once,
    /// Each write is checked, but without its bytes.
    EachWrite,
    /// Each write is checked by the content that it would lead to.
    Content,
}

/// What a permitted edit means for the files that are open for writing.
#[must_use]
pub(crate) enum OpenWriters {
    /// They can stay open.
    Keep,
    /// A rule may have come to apply to one of them. They must be closed, so that their next writes are checked.
    Recheck,
    /// Like [`Self::Recheck`], but a rule can have come to apply only to the files with these inode numbers.
    RecheckFiles(Vec<u64>),
}

/// Whether the user's exceptions (`allow-write` patterns and approvals) can lift a violation.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Exceptions {
    /// No exception applies.
    Ignored,
    /// An exception applies if it covers the path.
    ForPath,
    /// An exception for a path below it applies too. This is for creating or removing an empty folder.
    ForPathOrBelow,
}

/// A guarded path that the user has allowed the guest to change for one call.
struct Approval {
    path: FoldedPath,
    is_used: bool,
}

/// Decides which reads and edits the guest may make, and records the refusals.
pub(crate) struct Guard {
    disk: Arc<GuardDisk>,
    rules: Rules,
    allow_write: Patterns,
    protected: Protected,
    secrets: Secrets,
    repositories: Repositories,
    approvals: Vec<Approval>,
    /// The file that a `write` or `edit` call is about, whose changes are not held.
    tool_target: Option<FoldedPath>,
    denials: Vec<Denial>,
    /// The stand-ins that have been reported among the denials, since their files were last open to the guest.
    reported_stand_ins: HashMap<PathBuf, StandInKind>,
    /// The first scan, until its findings have been taken in.
    first_scan: Option<Arc<Task<FirstScan>>>,
    /// When all repositories were last invalidated.
    last_rescan: Instant,
    /// The longest that a check of the repositories has taken since then.
    rescan_cost: Duration,
}

impl Guard {
    pub fn new(rules: Rules, roots: Vec<ShareRoot>, proc_fds: ProcFds) -> Result<Self, ignore::Error> {
        let disk = Arc::new(GuardDisk { roots, proc_fds });
        let all: Vec<_> = disk.roots.iter().map(|root| FoldedPath::new(&root.path)).collect();
        let writable: Vec<_> = disk.writable_roots().map(FoldedPath::new).collect();
        let secrets = Secrets::new(&rules, &all)?;
        Ok(Self {
            first_scan: Some(Task::new(FirstScan { disk: disk.clone(), patterns: secrets.patterns.clone() })),
            allow_write: Patterns::new(&rules.allow_write, &writable)?,
            protected: Protected::new(&rules, &disk, &writable)?,
            secrets,
            repositories: Repositories::default(),
            approvals: Vec::new(),
            tool_target: None,
            denials: Vec::new(),
            reported_stand_ins: HashMap::new(),
            last_rescan: Instant::now(),
            rescan_cost: Duration::ZERO,
            disk,
            rules,
        })
    }

    /// Returns the first scan of the shares, if a check would still have to wait for it.
    pub fn unfinished_scan(&self) -> Option<&Arc<Task<FirstScan>>> {
        self.first_scan.as_ref().filter(|scan| !scan.is_done())
    }

    /// Takes in the findings of the first scan, and runs that if nobody has. Every check calls it first.
    fn scan_shares(&mut self) {
        let Some(scan) = self.first_scan.take() else { return };
        for marker in &scan.result().markers {
            self.repositories.note_name(marker);
        }
        for name in &scan.result().secret_names {
            self.secrets.note_secret_name(name);
        }
    }

    /// Drops what the guard has cached about the disk, since the host may have changed it.
    pub fn invalidate(&mut self) {
        let cost = self.rescan_cost;
        if cost < CHEAP_RESCAN || self.last_rescan.elapsed() > cost * RESCAN_INTERVAL_FACTOR {
            self.last_rescan = Instant::now();
            self.rescan_cost = Duration::ZERO;
            self.repositories.invalidate_all();
        } else {
            self.repositories.invalidate_self_contained();
        }
        self.protected.invalidate();
        self.secrets.invalidate();
    }

    /// Lifts the rules against changing `path`, until the end of the first call that changes it.
    pub fn approve(&mut self, path: &Path) {
        self.approvals.push(Approval { path: FoldedPath::new(path), is_used: false });
    }

    /// Returns the refusals since the last time, and withdraws the approvals that were used.
    pub fn end_call(&mut self) -> Vec<Denial> {
        self.approvals.retain(|approval| !approval.is_used);
        std::mem::take(&mut self.denials)
    }

    /// Notes that the guest has looked up a symlink, or a file with several hard links.
    pub fn note_link(&mut self, path: &Path) {
        self.secrets.note_secret_name(path);
    }

    /// Records a denial for a change that a layer has refused because of a hidden path.
    pub fn note_hidden(&mut self, path: &Path) {
        self.record_denial(Rule::Private.at(path));
    }

    /// Notes that the guest has created this file, which is therefore no secret from it.
    pub fn note_created(&mut self, path: &Path, stat: &Stat) {
        self.secrets.note_created(&self.disk, path, stat);
    }

    /// Notes a file's attributes after the guest has changed it.
    pub fn note_own_change(&mut self, stat: &Stat) {
        self.secrets.note_own_change(stat);
    }

    /// Returns how the writes to this file must be checked.
    pub fn write_check(&mut self, path: &Path, file: Identity) -> WriteCheck {
        self.scan_shares();
        if self.repositories.needs_content_check(&self.disk, &self.rules, path, file) {
            WriteCheck::Content
        } else if self.secrets.is_open_until_host_writes(file) {
            WriteCheck::EachWrite
        } else {
            WriteCheck::Once
        }
    }

    /// Returns what the guest gets of a file. It records no denial.
    pub fn exposure(&mut self, path: &Path, stat: &Stat) -> Exposure {
        self.scan_shares();
        let exposure = self.secrets.exposure(&self.disk, path, stat);
        if matches!(exposure, Exposure::Open) {
            self.reported_stand_ins.remove(path);
        }
        exposure
    }

    /// Records that `rule` has kept the guest from reading `path`, and returns the error for it.
    pub fn refuse_read(&mut self, rule: Rule, path: &Path) -> Errno {
        self.record_denial(rule.at(path));
        Errno::ACCESS
    }

    /// Reports among the denials that the guest has got a stand-in for `path`, unless that has been reported before.
    pub fn report_stand_in(&mut self, path: &Path, kind: StandInKind) {
        let has_room = self.reported_stand_ins.len() < MAX_REPORTED_STAND_INS && self.denials.len() < MAX_DENIALS / 2;
        if has_room && self.reported_stand_ins.insert(path.to_owned(), kind) != Some(kind) {
            let rule = if kind == StandInKind::Masked { Rule::Masked } else { Rule::Uncommitted };
            self.record_denial(rule.at(path));
        }
    }

    /// Returns whether a git index on which some secret's exposure depends has changed since the last time.
    pub fn has_index_changed(&mut self) -> bool {
        self.secrets.committed.has_index_changed(&self.disk)
    }

    /// Returns what the guest gets of the file that `path` leads to. `is_shown` tells whether some share shows a path.
    pub fn inspect(&mut self, path: &Path, is_shown: impl Fn(&Path) -> bool) -> SecretStatus {
        self.scan_shares();
        status::inspect(&mut self.secrets, &self.disk, path, is_shown)
    }

    /// Opens the secret that has exactly this path, and returns the file that is there now.
    pub fn open_secret(&mut self, path: &Path, access: SecretAccess) -> Option<Identity> {
        self.secrets.opened.insert(path.to_owned(), access);
        Some(self.disk.stat(path).ok()??.identity)
    }

    /// Fails with `EACCES` if `edit` breaks a rule that the user has not lifted.
    pub fn check_edit(&mut self, edit: Edit<'_>) -> Result<OpenWriters> {
        self.scan_shares();
        let (new_names, unlisted_folder) = self.new_names(edit);
        let mut violations = self.secrets.violations(&self.disk, edit, &new_names);
        violations.extend(self.protected.violations(&self.disk, edit, &new_names));
        let start = Instant::now();
        violations.extend(self.repositories.violations(&self.disk, &self.rules, edit, &new_names));
        self.rescan_cost = self.rescan_cost.max(start.elapsed());
        let is_bare_folder = match edit {
            Edit::Create { kind, .. } => kind == FileType::Directory,
            Edit::Remove(path) => {
                !violations.is_empty() && self.disk.stat(path)?.is_some_and(|stat| stat.identity.is_folder())
            }
            _ => false,
        };
        let exceptions = if is_bare_folder { Exceptions::ForPathOrBelow } else { Exceptions::ForPath };
        self.refuse_any(violations, exceptions)?;
        // No exception lifts these, since what the guard could not inspect may contain a secret.
        let violation = match unlisted_folder {
            Some(folder) => Some(Rule::Uninspectable.at(&folder)),
            None => self.secrets.track_new_names(&self.disk, &new_names).err(),
        };
        self.refuse_any(violation, Exceptions::Ignored)?;
        if let Edit::Modify { path, stat, .. } = edit {
            // The file counts as the guest's own from here on.
            // Otherwise a half-written certificate would look like a key.
            self.secrets.note_created(&self.disk, path, stat);
        }
        let changes_names = matches!(edit, Edit::Rename { .. } | Edit::Link { .. });
        // A folder or a symlink can give other files new paths.
        let moves_only_files = new_names.iter().all(|new_name| new_name.kind == FileType::RegularFile);
        Ok(if self.repositories.has_pending_scans() || (changes_names && !moves_only_files) {
            OpenWriters::Recheck
        } else if changes_names {
            OpenWriters::RecheckFiles(new_names.iter().map(|new_name| new_name.inode).collect())
        } else {
            OpenWriters::Keep
        })
    }

    /// Returns every path that the edit creates.
    /// If it moves a folder that cannot be fully listed, it also returns that folder.
    fn new_names(&self, edit: Edit<'_>) -> (Vec<NewName>, Option<PathBuf>) {
        let moves = match edit {
            Edit::Create { path, kind, .. } => {
                return (vec![NewName { from: None, to: path.to_owned(), kind, inode: 0 }], None);
            }
            Edit::Rename { from, to, is_exchange: true } => vec![(from, to), (to, from)],
            Edit::Rename { from, to, .. } | Edit::Link { from, to } => vec![(from, to)],
            Edit::Remove(_) | Edit::Modify { .. } => Vec::new(),
        };
        let now = Preview::current(&self.disk);
        let mut new_names = Vec::new();
        for (from, to) in moves {
            // If the source is missing, the edit itself will fail.
            let Ok(Some(stat)) = now.stat(from) else { continue };
            let kind = stat.identity.kind();
            let inode = stat.identity.inode;
            new_names.push(NewName { from: Some(from.to_owned()), to: to.to_owned(), kind, inode });
            if kind == FileType::Directory {
                let Ok(inside) = now.walk(from, |_| true) else { return (new_names, Some(from.to_owned())) };
                new_names.extend(inside.into_iter().map(|found| NewName {
                    to: to.join(found.path.strip_prefix(from).unwrap_or(&found.path)),
                    from: Some(found.path),
                    kind: found.kind,
                    inode: found.inode,
                }));
            }
        }
        (new_names, None)
    }

    /// Fails with `EACCES` at the first violation that no exception lifts, and records it as a denial.
    fn refuse_any(&mut self, violations: impl IntoIterator<Item = Violation>, exceptions: Exceptions) -> Result<()> {
        for violation in violations {
            if !self.is_lifted(&violation, exceptions) {
                self.record_denial(violation);
                return Err(Errno::ACCESS);
            }
        }
        Ok(())
    }

    fn record_denial(&mut self, violation: Violation) {
        let denial = Denial::from(violation);
        if self.denials.len() < MAX_DENIALS && !self.denials.contains(&denial) {
            // The detail is left out, since a git config's key can contain a URL with a password.
            tracing::debug!("the guard refused {:?} by rule {:?}", denial.path, denial.rule);
            self.denials.push(denial);
        }
    }

    /// Returns whether an exception lifts `violation`, and marks the approvals that do as used.
    fn is_lifted(&mut self, violation: &Violation, exceptions: Exceptions) -> bool {
        if exceptions == Exceptions::Ignored || violation.rule.is_about_secrets() {
            return false;
        }
        let path = FoldedPath::new(&violation.path);
        let includes_below = exceptions == Exceptions::ForPathOrBelow;
        if violation.rule != Rule::DenyWrite
            && (self.allow_write.matches_path_or_parent(&path) || (includes_below && self.leads_to_allowed(&path)))
        {
            return true;
        }
        let mut is_approved = false;
        for approval in &mut self.approvals {
            if approval.path.contains(&path) || (includes_below && path.contains(&approval.path)) {
                approval.is_used = true;
                is_approved = true;
            }
        }
        is_approved
    }

    /// Returns whether an `allow-write` pattern names a path below `folder`.
    ///
    /// Allowing `/.pi/prompts` would be useless if `.pi` could not be created.
    fn leads_to_allowed(&self, folder: &FoldedPath) -> bool {
        let allowed = self
            .disk
            .writable_roots()
            .flat_map(|root| self.rules.allow_write.iter().map(|pattern| root.join(pattern.trim_start_matches('/'))));
        allowed.map(FoldedPath::new).any(|allowed| folder.contains(&allowed))
    }
}
