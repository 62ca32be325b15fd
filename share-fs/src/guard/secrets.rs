//! Recognises the files that hold the project's secrets.
//!
//! The guest can see only a secret's name and attributes, unless it has created the file itself.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use memchr::memmem;
use rustix::fs::FileType;

use super::disk::GuardDisk;
use super::edit::{Edit, NewName};
use super::folded_path::FoldedPath;
use super::preview::Preview;
use super::rules::{Patterns, Rule, Rules, Violation};
use crate::host::{Identity, Stat, Timestamp};

/// Files that are secrets whatever they contain.
#[rustfmt::skip]
const BY_NAME: &[&str] = &[
    "*.env", ".env[._~-]*", "[#].env*", "*.env~", "*.env.{local,bak,backup,old,orig}", ".envrc.*", ".dev.vars", ".dev.vars.*",
    "id_{rsa,dsa,ecdsa,ed25519,ecdsa_sk,ed25519_sk}", "*.{p12,pfx,ppk,jks,keystore}",
    ".netrc", ".git-credentials", ".pgpass", ".pypirc", ".vault-token", "**/.aws/credentials",
];
/// Files that are secrets unless they contain only a certificate or a public key.
const UNLESS_PUBLIC: &[&str] = &["*.{pem,key,p8}"];
/// Files that are secrets if they contain a private key or a token.
const IF_PRIVATE: &[&str] = &[
    "id_{rsa,dsa,ecdsa,ed25519}*",
    "*_{rsa,ecdsa,ed25519,key}",
    "*.asc",
    "*{credential,service?account,serviceaccount}*.json",
    ".npmrc",
];
/// Exceptions from the lists above.
///
/// Packages ship keys and `.env` files for their tests, and must stay removable.
/// In `.git`, a branch may be called `api.key`.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "*[._-]{example,sample,template,dist,defaults,schema,tpl,tmpl}", ".env.{example,sample,template}.*", "*.d.ts",
    "{example,sample,template,defaults}.env", "*[._-]{example,sample,template,defaults}.env",
    "debug.keystore", "**/{node_modules,site-packages,.git}/**",
];
/// Texts that give away a private key or a token.
const PRIVATE_MARKS: [&str; 5] = ["PRIVATE KEY", "AGE-SECRET-KEY-", "_authToken=", "_password=", "_auth="];
/// Limits the names that are remembered, since the guest can create any number of them.
const MAX_REMEMBERED: usize = 10_000;

/// What a file's name says about whether it is a secret.
#[derive(Clone, Copy)]
enum Secrecy {
    Always(Rule),
    UnlessPublic,
    IfPrivate,
}

/// The rules for secrets, and what is known about the files that they match.
pub(super) struct Secrets {
    denied: Patterns,
    allowed: Patterns,
    harmless: Patterns,
    built_in: [(Patterns, Secrecy); 3],
    /// The size and modification time at which the guest left each file that it created.
    /// Once the host writes to one, it is a secret again.
    guest_files: HashMap<Identity, (u64, Timestamp)>,
    /// The paths that have a secret's name and may be symlinks or hard links.
    secret_names: BTreeSet<PathBuf>,
    /// A cache of the files that those paths lead to, by inode number, each with the secret's path.
    aliases: Option<HashMap<u64, Vec<(Identity, PathBuf)>>>,
}

impl Secrets {
    pub fn new(rules: &Rules, roots: &[FoldedPath]) -> Result<Self, ignore::Error> {
        Ok(Self {
            denied: Patterns::new(&rules.deny_read, roots)?,
            allowed: Patterns::new(&rules.allow_read, roots)?,
            harmless: Patterns::new(HARMLESS, roots)?,
            built_in: [
                (Patterns::new(BY_NAME, roots)?, Secrecy::Always(Rule::Secret)),
                (Patterns::new(UNLESS_PUBLIC, roots)?, Secrecy::UnlessPublic),
                (Patterns::new(IF_PRIVATE, roots)?, Secrecy::IfPrivate),
            ],
            guest_files: HashMap::new(),
            secret_names: BTreeSet::new(),
            aliases: None,
        })
    }

    pub fn invalidate(&mut self) {
        self.aliases = None;
    }

    /// Classifies `path` by its name alone. Returns `None` if that is not a secret's.
    fn secrecy(&self, path: &Path) -> Option<Secrecy> {
        let folded = FoldedPath::new(path);
        if self.denied.matches_path_or_parent(&folded) {
            return Some(Secrecy::Always(Rule::DenyRead));
        }
        let (_, secrecy) = self.built_in.iter().find(|(patterns, _)| patterns.matches_file(&folded))?;
        let is_exempt = self.harmless.matches_file(&folded) || self.allowed.matches_path_or_parent(&folded);
        if is_exempt { None } else { Some(*secrecy) }
    }

    /// Remembers `path` if it has a secret's name, since its file may have other names.
    /// Returns false if there is no room.
    pub fn note_secret_name(&mut self, path: &Path) -> bool {
        if self.secrecy(path).is_none() || self.secret_names.contains(path) {
            return true;
        }
        self.aliases = None;
        self.secret_names.len() < MAX_REMEMBERED && self.secret_names.insert(path.to_owned())
    }

    /// Remembers a file with a secret's name as the guest's own.
    pub fn note_created(&mut self, path: &Path, stat: &Stat) {
        if self.secrecy(path).is_some() && !stat.identity.is_folder() {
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

    pub fn was_made_by_guest(&self, identity: Identity) -> bool {
        self.guest_files.contains_key(&identity)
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
    fn aliases(&mut self, disk: &GuardDisk) -> &HashMap<u64, Vec<(Identity, PathBuf)>> {
        self.aliases.get_or_insert_with(|| {
            let now = Preview::current(disk);
            let mut aliases = HashMap::<_, Vec<_>>::new();
            let has_room = self.secret_names.len() < MAX_REMEMBERED / 10;
            self.secret_names.retain(|name| {
                let (Some(folder), Some(last)) = (name.parent(), name.file_name()) else { return false };
                let resolution = now.resolve(folder, last.as_ref());
                let links = resolution.links.iter().filter_map(|link| now.stat(link).ok()?);
                let target = resolution.stat.filter(|stat| stat.links > 1 || !resolution.links.is_empty());
                for stat in links.chain(target) {
                    aliases.entry(stat.identity.inode).or_default().push((stat.identity, name.clone()));
                }
                // A file with only one name is kept while there is room, since the host may link it later.
                resolution.is_blocked
                    || !resolution.links.is_empty()
                    || resolution.stat.is_some_and(|stat| has_room || stat.links > 1)
            });
            aliases
        })
    }

    /// Returns a violation if the file at `path` is a secret, under this name or another.
    pub fn violation(&mut self, disk: &GuardDisk, path: &Path, stat: &Stat) -> Option<Violation> {
        let kind = stat.identity.kind();
        if !matches!(kind, FileType::RegularFile | FileType::Symlink) || self.is_guest_file(stat) {
            return None;
        }
        let aliases = self.aliases(disk).get(&stat.identity.inode).cloned().unwrap_or_default();
        let other_names = aliases.iter().filter(|(identity, _)| {
            *identity == stat.identity && !self.allowed.matches_path_or_parent(&FoldedPath::new(path))
        });
        let names = [path].into_iter().chain(other_names.map(|(_, name)| &**name));
        let rule = names.filter_map(|name| self.secrecy(name)).find_map(|secrecy| {
            let is_secret = |judge: fn(&[u8]) -> bool| {
                kind == FileType::RegularFile && disk.read(path).ok().is_none_or(|content| judge(&content))
            };
            match secrecy {
                Secrecy::Always(rule) => Some(rule),
                Secrecy::UnlessPublic => is_secret(|content| !is_public(content)).then_some(Rule::Secret),
                Secrecy::IfPrivate => is_secret(is_private).then_some(Rule::Secret),
            }
        });
        Some(rule?.at(path))
    }

    /// Like [`Self::violation`], for a file whose attributes have yet to be read.
    fn violation_at(&mut self, disk: &GuardDisk, path: &Path) -> Option<Violation> {
        match disk.stat(path) {
            Ok(stat) => self.violation(disk, path, &stat?),
            Err(_) => self.secrecy(path).map(|_| Rule::Uninspectable.at(path)),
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
                    if self.secrecy(from).is_some() || self.aliases(disk).contains_key(inode) {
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
        for NewName { from, to, kind, .. } in new_names.iter().filter(|new_name| new_name.kind != FileType::Directory) {
            let is_involved =
                self.secrecy(to).is_some() || from.as_ref().is_some_and(|from| self.secrecy(from).is_some());
            let stat = from.as_ref().filter(|_| is_involved).and_then(|from| disk.stat(from).ok()?);
            if let Some(stat) = &stat {
                self.note_created(to, stat);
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

/// Returns whether `content` contains a private key or a token.
fn is_private(content: &[u8]) -> bool {
    // `_authToken=${TOKEN}` only names a variable.
    let has = |mark: &str| memmem::find_iter(content, mark).any(|at| content.get(at + mark.len()) != Some(&b'$'));
    PRIVATE_MARKS.into_iter().any(has)
}

/// Returns whether `content` contains a public PEM block and nothing private.
fn is_public(content: &[u8]) -> bool {
    let blocks = [
        "CERTIFICATE",
        "TRUSTED CERTIFICATE",
        "PUBLIC KEY",
        "RSA PUBLIC KEY",
        "PGP PUBLIC KEY",
        "DH PARAMETERS",
        "X509 CRL",
    ];
    !is_private(content)
        && blocks.iter().any(|block| memmem::find(content, format!("-----BEGIN {block}").as_bytes()).is_some())
}
