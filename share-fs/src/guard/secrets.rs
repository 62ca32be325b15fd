//! Files that hold the project's secrets. Unless the guest made one, it can only see its name and attributes.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use memchr::memmem;
use rustix::fs::FileType;

use super::disk::Disk;
use super::edit::{Arrival, Edit};
use super::key::Key;
use super::outlook::Outlook;
use super::rules::{Breach, Patterns, Rule, Rules};
use crate::host::{Identity, Stat, Time};

#[rustfmt::skip]
const BY_NAME: &[&str] = &[
    "*.env", ".env[._~-]*", "[#].env*", "*.env~", "*.env.{local,bak,backup,old,orig}", ".envrc.*", ".dev.vars", ".dev.vars.*",
    "id_{rsa,dsa,ecdsa,ed25519,ecdsa_sk,ed25519_sk}", "*.{p12,pfx,ppk,jks,keystore}",
    ".netrc", ".git-credentials", ".pgpass", ".pypirc", ".vault-token", "**/.aws/credentials",
];
const UNLESS_PUBLIC: &[&str] = &["*.{pem,key,p8}"];
const IF_PRIVATE: &[&str] = &[
    "id_{rsa,dsa,ecdsa,ed25519}*",
    "*_{rsa,ecdsa,ed25519,key}",
    "*.asc",
    "*{credential,service?account,serviceaccount}*.json",
    ".npmrc",
];
/// Packages ship keys and `.env` files for their tests, and must stay removable. A branch may be called `api.key`.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "*[._-]{example,sample,template,dist,defaults,schema,tpl,tmpl}", ".env.{example,sample,template}.*", "*.d.ts",
    "{example,sample,template,defaults}.env", "*[._-]{example,sample,template,defaults}.env",
    "debug.keystore", "**/{node_modules,site-packages,.git}/**",
];
const PRIVATE_MARKS: [&str; 5] = ["PRIVATE KEY", "AGE-SECRET-KEY-", "_authToken=", "_password=", "_auth="];
/// The guest can make names without end.
const MAX_REMEMBERED: usize = 10_000;

#[derive(Clone, Copy)]
enum Suspicion {
    Certain(Rule),
    UnlessPublic,
    IfPrivate,
}

pub(super) struct Secrets {
    denied: Patterns,
    allowed: Patterns,
    harmless: Patterns,
    built_in: [(Patterns, Suspicion); 3],
    /// The size and time at which the guest left each file that it made. Once the host has written there, it is the host's.
    own: HashMap<Identity, (u64, Time)>,
    /// Names of secrets that may be symlinks or hard links.
    linked: BTreeSet<PathBuf>,
    /// What those lead to, by inode number.
    aliases: Option<HashMap<u64, Vec<(Identity, PathBuf)>>>,
}

impl Secrets {
    pub fn new(rules: &Rules, roots: &[Key]) -> Result<Self, ignore::Error> {
        Ok(Self {
            denied: Patterns::new(&rules.deny_read, roots)?,
            allowed: Patterns::new(&rules.allow_read, roots)?,
            harmless: Patterns::new(HARMLESS, roots)?,
            built_in: [
                (Patterns::new(BY_NAME, roots)?, Suspicion::Certain(Rule::Secret)),
                (Patterns::new(UNLESS_PUBLIC, roots)?, Suspicion::UnlessPublic),
                (Patterns::new(IF_PRIVATE, roots)?, Suspicion::IfPrivate),
            ],
            own: HashMap::new(),
            linked: BTreeSet::new(),
            aliases: None,
        })
    }

    pub fn expire(&mut self) {
        self.aliases = None;
    }

    fn suspicion(&self, path: &Path) -> Option<Suspicion> {
        let key = Key::of(path);
        if self.denied.cover(&key) {
            return Some(Suspicion::Certain(Rule::DenyRead));
        }
        let (_, suspicion) = self.built_in.iter().find(|(patterns, _)| patterns.name(&key))?;
        (!self.harmless.name(&key) && !self.allowed.cover(&key)).then_some(*suspicion)
    }

    /// Remembers `path`, whose file may have other names, if it is a secret's. Says whether there was room.
    pub fn note_linked(&mut self, path: &Path) -> bool {
        if self.suspicion(path).is_none() || self.linked.contains(path) {
            return true;
        }
        self.aliases = None;
        self.linked.len() < MAX_REMEMBERED && self.linked.insert(path.to_owned())
    }

    pub fn note_created(&mut self, path: &Path, stat: &Stat) {
        if self.suspicion(path).is_some() && !stat.identity.is_folder() {
            if self.own.len() >= 10 * MAX_REMEMBERED {
                self.own.clear();
            }
            self.own.insert(stat.identity, (stat.stamp.size, stat.stamp.modified));
        }
    }

    pub fn note_own_change(&mut self, stat: &Stat) {
        self.own.entry(stat.identity).and_modify(|left| *left = (stat.stamp.size, stat.stamp.modified));
    }

    pub fn was_made_by_guest(&self, identity: Identity) -> bool {
        self.own.contains_key(&identity)
    }

    fn is_own(&mut self, stat: &Stat) -> bool {
        let is_own = self.own.get(&stat.identity) == Some(&(stat.stamp.size, stat.stamp.modified));
        if !is_own {
            self.own.remove(&stat.identity);
        }
        is_own
    }

    fn aliases(&mut self, disk: &Disk) -> &HashMap<u64, Vec<(Identity, PathBuf)>> {
        self.aliases.get_or_insert_with(|| {
            let (now, mut aliases) = (Outlook::now(disk), HashMap::<_, Vec<_>>::new());
            let has_room = self.linked.len() < MAX_REMEMBERED / 10;
            self.linked.retain(|name| {
                let (Some(folder), Some(last)) = (name.parent(), name.file_name()) else { return false };
                let trace = now.trace(folder, last.as_ref());
                let links = trace.links.iter().filter_map(|link| now.entry(link).ok()?);
                for entry in links.chain(trace.entry.filter(|entry| entry.links > 1 || !trace.links.is_empty())) {
                    aliases.entry(entry.identity.inode).or_default().push((entry.identity, name.clone()));
                }
                // The host may give a plain file another name later.
                trace.is_blocked
                    || !trace.links.is_empty()
                    || trace.entry.is_some_and(|entry| has_room || entry.links > 1)
            });
            aliases
        })
    }

    /// The rule that keeps the guest from the file at `path`.
    pub fn breach(&mut self, disk: &Disk, path: &Path, stat: &Stat) -> Option<Breach> {
        let kind = stat.identity.kind();
        if !matches!(kind, FileType::RegularFile | FileType::Symlink) || self.is_own(stat) {
            return None;
        }
        let aliases = self.aliases(disk).get(&stat.identity.inode).cloned().unwrap_or_default();
        let other_names =
            aliases.iter().filter(|(identity, _)| *identity == stat.identity && !self.allowed.cover(&Key::of(path)));
        let names = [path].into_iter().chain(other_names.map(|(_, name)| &**name));
        let rule = names.filter_map(|name| self.suspicion(name)).find_map(|suspicion| {
            let is_secret = |judge: fn(&[u8]) -> bool| {
                kind == FileType::RegularFile && disk.read(path).ok().is_none_or(|content| judge(&content))
            };
            match suspicion {
                Suspicion::Certain(rule) => Some(rule),
                Suspicion::UnlessPublic => is_secret(|content| !is_public(content)).then_some(Rule::Secret),
                Suspicion::IfPrivate => is_secret(is_private).then_some(Rule::Secret),
            }
        });
        Some(rule?.at(path))
    }

    fn breach_at(&mut self, disk: &Disk, path: &Path) -> Option<Breach> {
        match disk.stat(path) {
            Ok(stat) => self.breach(disk, path, &stat?),
            Err(_) => self.suspicion(path).map(|_| Rule::Uninspectable.at(path)),
        }
    }

    pub fn breaches(&mut self, disk: &Disk, edit: Edit<'_>, arrivals: &[Arrival]) -> Vec<Breach> {
        match edit {
            Edit::Modify { path, stat, .. } => self.breach(disk, path, stat).into_iter().collect(),
            Edit::Create { .. } => Vec::new(),
            _ => {
                let mut breaches: Vec<_> = edit.paths().filter_map(|path| self.breach_at(disk, path)).collect();
                for (from, inode) in arrivals.iter().filter_map(|arrival| Some((arrival.from.as_ref()?, arrival.inode)))
                {
                    if self.suspicion(from).is_some() || self.aliases(disk).contains_key(&inode) {
                        breaches.extend(self.breach_at(disk, from));
                    }
                }
                breaches
            }
        }
    }

    /// A file that the guest could read is no secret from it under a secret's name, until the host writes there.
    pub fn adopt(&mut self, disk: &Disk, arrivals: &[Arrival]) -> Result<(), Breach> {
        for Arrival { from, to, kind, .. } in arrivals.iter().filter(|arrival| arrival.kind != FileType::Directory) {
            let is_involved =
                self.suspicion(to).is_some() || from.as_ref().is_some_and(|from| self.suspicion(from).is_some());
            let stat = from.as_ref().filter(|_| is_involved).and_then(|from| disk.stat(from).ok()?);
            stat.inspect(|stat| self.note_created(to, stat));
            if (stat.is_some() || *kind == FileType::Symlink)
                && !from.iter().chain([to]).all(|name| self.note_linked(name))
            {
                return Err(Rule::Uninspectable.at(to));
            }
            self.aliases.take_if(|_| is_involved);
        }
        Ok(())
    }
}

fn is_private(content: &[u8]) -> bool {
    // `_authToken=${TOKEN}` only names a variable.
    let has = |mark: &str| memmem::find_iter(content, mark).any(|at| content.get(at + mark.len()) != Some(&b'$'));
    PRIVATE_MARKS.into_iter().any(has)
}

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
