//! Decides what the guest gets of each file that holds the project's secrets.
//!
//! It can see only a secret's name and attributes, unless it has created the file itself, git has the same content, or
//! the user has opened the file. For some secrets it reads a stand-in.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;

use super::committed::{CommittedFiles, GitState};
use super::disk::GuardDisk;
use super::edit::{Edit, NewName};
use super::folded_path::FoldedPath;
use super::masked::{self, MaskedFiles};
use super::preview::Preview;
use super::rules::{Rule, Rules, SecretAccess, Violation};
use super::secret_patterns::{Secrecy, SecretPatterns};
use super::stand_in::StandIn;
use crate::host::{Identity, Stat, Timestamp};

/// Limits the names that are remembered, since the guest can create any number of them.
const MAX_REMEMBERED: usize = 10_000;

/// What the guest gets of a file.
pub(crate) enum Exposure {
    /// The file is no secret from it.
    Open,
    /// This rule keeps it from reading or changing the file.
    Hidden(Rule),
    /// It cannot change the file, and reads this instead.
    StandIn(Arc<StandIn>),
}

/// The rules for secrets, and what is known about the files that they match.
pub(super) struct Secrets {
    pub patterns: Arc<SecretPatterns>,
    /// The files of the host that lie in a share. Some of them are hidden from the guest.
    host_files: Vec<PathBuf>,
    /// The secrets that the user has opened, each by a path without symlinks.
    pub opened: HashMap<PathBuf, SecretAccess>,
    pub committed: CommittedFiles,
    pub masked: MaskedFiles,
    /// The size and modification time at which the guest left each file that it created.
    /// Once the host writes to one, it is a secret again.
    guest_files: HashMap<Identity, (u64, Timestamp)>,
    /// The paths that have a secret's name and may be symlinks or hard links.
    secret_names: BTreeSet<PathBuf>,
    /// A cache of what those paths lead to.
    aliases: Option<Aliases>,
}

/// The files that are secrets because a secret's name leads to them.
#[derive(Default)]
struct Aliases {
    /// The files and the symlinks on the way, by inode number, each with the secret's path.
    by_inode: HashMap<u64, Vec<(Identity, PathBuf)>>,
    /// The paths at which the symlinks end, whether or not a file is there.
    targets: HashSet<PathBuf>,
}

impl Secrets {
    pub fn new(rules: &Rules, roots: &[FoldedPath]) -> Result<Self, ignore::Error> {
        Ok(Self {
            patterns: SecretPatterns::new(rules, roots)?.into(),
            host_files: rules.host_files.clone(),
            opened: HashMap::new(),
            committed: CommittedFiles::default(),
            masked: MaskedFiles::new(rules.placeholders.clone()),
            guest_files: HashMap::new(),
            secret_names: BTreeSet::new(),
            aliases: None,
        })
    }

    pub fn invalidate(&mut self) {
        self.aliases = None;
    }

    /// Remembers `path` if it has a secret's name, since its file may have other names.
    /// Returns false if there is no room.
    pub fn note_secret_name(&mut self, path: &Path) -> bool {
        if self.patterns.secrecy(path).is_none() || self.secret_names.contains(path) {
            return true;
        }
        self.aliases = None;
        self.secret_names.len() < MAX_REMEMBERED && self.secret_names.insert(path.to_owned())
    }

    /// Returns whether a file at `path` has a secret's name, or is what a symlink with such a name leads to.
    fn is_secret_place(&mut self, disk: &GuardDisk, path: &Path) -> bool {
        self.patterns.secrecy(path).is_some() || self.aliases(disk).targets.contains(path)
    }

    /// Remembers a file as the guest's own, if it would otherwise be a secret.
    pub fn note_created(&mut self, disk: &GuardDisk, path: &Path, stat: &Stat) {
        if !stat.identity.is_folder()
            && (self.is_secret_place(disk, path) || self.committed.was_unchanged(stat.identity))
        {
            if self.guest_files.len() >= 10 * MAX_REMEMBERED {
                self.guest_files.clear();
            }
            self.guest_files.insert(stat.identity, (stat.stamp.size, stat.stamp.mtime));
        }
    }

    /// Updates the size and time of a file that is the guest's own, after the guest has changed it.
    pub fn note_own_change(&mut self, stat: &Stat) {
        if let Some(last_seen) = self.guest_files.get_mut(&stat.identity) {
            *last_seen = (stat.stamp.size, stat.stamp.mtime);
        }
    }

    /// Returns whether the guest may use this file only until the host writes to it.
    pub fn is_open_until_host_writes(&self, identity: Identity) -> bool {
        self.guest_files.contains_key(&identity) || self.committed.was_unchanged(identity)
    }

    /// Returns whether the guest created this file and the host has not written to it since.
    /// Otherwise it forgets the file.
    fn is_guest_file(&mut self, stat: &Stat) -> bool {
        let is_guest_file = self.guest_files.get(&stat.identity) == Some(&(stat.stamp.size, stat.stamp.mtime));
        if !is_guest_file {
            self.guest_files.remove(&stat.identity);
        }
        is_guest_file
    }

    /// Returns the files that secrets are linked to. Building that cache also drops the names that need no tracking.
    fn aliases(&mut self, disk: &GuardDisk) -> &Aliases {
        self.aliases.get_or_insert_with(|| {
            let now = Preview::current(disk);
            let mut aliases = Aliases::default();
            let has_room = self.secret_names.len() < MAX_REMEMBERED / 10;
            self.secret_names.retain(|name| {
                let (Some(folder), Some(last)) = (name.parent(), name.file_name()) else { return false };
                let resolution = now.resolve(folder, last.as_ref());
                let links = resolution.links.iter().filter_map(|link| now.stat(link).ok()?);
                let target = resolution.stat.filter(|stat| stat.links > 1 || !resolution.links.is_empty());
                for stat in links.chain(target) {
                    aliases.by_inode.entry(stat.identity.inode).or_default().push((stat.identity, name.clone()));
                }
                if !resolution.links.is_empty() {
                    aliases.targets.insert(resolution.end.clone());
                }
                // A file with only one name is kept while there is room, since the host may link it later.
                resolution.is_blocked
                    || !resolution.links.is_empty()
                    || resolution.stat.is_some_and(|stat| has_room || stat.links > 1)
            });
            aliases
        })
    }

    /// Returns what makes the file at `path` a secret, under this name or another.
    fn secrecy_of_file(&mut self, disk: &GuardDisk, path: &Path, stat: &Stat) -> Option<Secrecy> {
        let kind = stat.identity.kind();
        if !matches!(kind, FileType::RegularFile | FileType::Symlink) || self.is_guest_file(stat) {
            return None;
        }
        let aliases = self.aliases(disk).by_inode.get(&stat.identity.inode).cloned().unwrap_or_default();
        let other_names =
            aliases.iter().filter(|(identity, _)| *identity == stat.identity && !self.patterns.is_allowed(path));
        let of_name = |name: &Path| {
            self.patterns.secrecy(name).filter(|secrecy| {
                (kind == FileType::RegularFile || !secrecy.depends_on_content())
                    && secrecy.applies(|| disk.read(path).ok())
            })
        };
        let others: Vec<_> = other_names.filter_map(|(_, name)| of_name(name)).collect();
        if others.contains(&Secrecy::Denied) {
            return Some(Secrecy::Denied);
        }
        // The guest can give any file a masked name with a symlink, so such a name counts last.
        of_name(path).or_else(|| others.into_iter().min_by_key(|secrecy| *secrecy == Secrecy::Masked))
    }

    /// Returns what the guest gets of the file at `path`.
    pub fn exposure(&mut self, disk: &GuardDisk, path: &Path, stat: &Stat) -> Exposure {
        let (secrecy, opened) = match self.secrecy_of_file(disk, path, stat) {
            None => return Exposure::Open,
            Some(Secrecy::Denied) => return Exposure::Hidden(Rule::DenyRead),
            Some(secrecy) => (secrecy, self.opened.get(path).copied()),
        };
        let is_file = stat.identity.kind() == FileType::RegularFile;
        if is_file && opened == Some(SecretAccess::Real) {
            return Exposure::Open;
        }
        let is_masked = is_file && (secrecy == Secrecy::Masked || opened == Some(SecretAccess::Masked));
        let is_withheld = |path: &Path| {
            self.patterns.secrecy(path) == Some(Secrecy::Denied)
                || self.host_files.iter().any(|file| path.starts_with(file))
        };
        // Git's version comes before a masked copy, which git would see as a change and commit. The exception is a
        // masked copy that the guest has added to git.
        let stand_in = match self.committed.state(disk, path, stat, is_withheld) {
            GitState::Unchanged if is_file || !self.is_only_protection(disk, path) => return Exposure::Open,
            GitState::Changed(committed)
                if !(is_masked && committed.content.starts_with(masked::HEADER.as_bytes())) =>
            {
                Some(committed)
            }
            _ if is_masked => self.masked.stand_in(disk, path, stat),
            _ => None,
        };
        stand_in.map_or(Exposure::Hidden(Rule::Secret), Exposure::StandIn)
    }

    /// Returns whether removing the symlink `link` could uncover a secret, whose only secret name leads through it.
    fn is_only_protection(&mut self, disk: &GuardDisk, link: &Path) -> bool {
        let target = Preview::current(disk).resolve(Path::new("/"), link);
        match disk.stat(&target.end) {
            _ if target.is_blocked => true,
            Ok(None) => false,
            Ok(Some(stat)) if stat.identity.kind() == FileType::RegularFile => {
                self.patterns.secrecy(&target.end).is_none_or(Secrecy::depends_on_content)
                    && !matches!(self.exposure(disk, &target.end, &stat), Exposure::Open)
            }
            _ => true,
        }
    }

    /// Returns a violation if the guest may not change the file at `path`, because it is a secret.
    fn violation(&mut self, disk: &GuardDisk, path: &Path, stat: &Stat) -> Option<Violation> {
        match self.exposure(disk, path, stat) {
            Exposure::Open => None,
            Exposure::Hidden(rule) => Some(rule.at(path)),
            Exposure::StandIn(_) => Some(Rule::Secret.at(path)),
        }
    }

    /// Returns whether a `deny-read` pattern matches `path`.
    pub fn is_denied(&self, path: &Path) -> bool {
        self.patterns.secrecy(path) == Some(Secrecy::Denied)
    }

    /// Like [`Self::violation`], for a file whose attributes have yet to be read.
    fn violation_at(&mut self, disk: &GuardDisk, path: &Path) -> Option<Violation> {
        match disk.stat(path) {
            Ok(stat) => self.violation(disk, path, &stat?),
            Err(_) => self.patterns.secrecy(path).map(|_| Rule::Uninspectable.at(path)),
        }
    }

    /// Returns a violation for each secret that `edit` would change, move, link or remove.
    pub fn violations(&mut self, disk: &GuardDisk, edit: Edit<'_>, new_names: &[NewName]) -> Vec<Violation> {
        match edit {
            Edit::Modify { path, stat, .. } => self.violation(disk, path, stat).into_iter().collect(),
            Edit::Create { .. } => Vec::new(),
            _ => {
                let mut violations: Vec<_> = edit.paths().filter_map(|path| self.violation_at(disk, path)).collect();
                for NewName { from, inode, .. } in new_names {
                    let Some(from) = from else { continue };
                    if self.patterns.secrecy(from).is_some() || self.aliases(disk).by_inode.contains_key(inode) {
                        violations.extend(self.violation_at(disk, from));
                    }
                }
                violations
            }
        }
    }

    /// Tracks the files that a permitted edit moves or links to or from a secret's name.
    /// Fails if there is no room for them.
    ///
    /// The guest could already read such a file, so it stays readable under the new name until the host writes to it.
    pub fn track_new_names(&mut self, disk: &GuardDisk, new_names: &[NewName]) -> Result<(), Violation> {
        // This is looked up first, since the loop drops the cache of aliases for each secret that it meets.
        let moved = new_names.iter().filter(|new_name| new_name.from.is_some()).map(|new_name| &new_name.to);
        let link_targets: HashSet<_> = moved.filter(|to| self.aliases(disk).targets.contains(*to)).collect();
        for NewName { from, to, kind, .. } in new_names.iter().filter(|new_name| new_name.kind != FileType::Directory) {
            let is_involved = self.patterns.secrecy(to).is_some()
                || link_targets.contains(to)
                || from.as_ref().is_some_and(|from| self.patterns.secrecy(from).is_some());
            let stat = from.as_ref().filter(|_| is_involved).and_then(|from| disk.stat(from).ok()?);
            if let Some(stat) = &stat {
                self.note_created(disk, to, stat);
            }
            if (stat.is_some() || *kind == FileType::Symlink)
                && !from.iter().chain([to]).all(|name| self.note_secret_name(name))
            {
                return Err(Rule::Uninspectable.at(to));
            }
            if is_involved {
                self.aliases = None;
            }
        }
        Ok(())
    }
}
