//! Lets the guest's other accounts own files, which on the host all belong to the user.
//!
//! A container's service, such as a database, gives its folder to its own account and then checks that it owns what it has
//! made. The host cannot store such an owner without root's rights, so the server remembers it until the VM ends.

use std::collections::HashMap;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, Gid, Uid};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::{NodeEntry, NodeId, Tree};
use crate::Result;
use crate::host::{self, Identity};
use crate::wire;

/// Limits the table, so that a guest cannot exhaust the host's memory.
const MAX_OWNED_FILES: usize = 1_000_000;

/// The ids that the guest sees. `None` stands for the host's.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Owner {
    uid: Option<u32>,
    gid: Option<u32>,
}

/// The files whose owner in the guest is not their owner on the host.
#[derive(Default)]
pub(super) struct GuestOwners(HashMap<Identity, Owner>);

impl GuestOwners {
    /// Puts a file's owner in the guest into its attributes.
    pub fn apply(&self, file: Identity, attr: &mut wire::Attr) {
        if let Some(owner) = self.0.get(&file) {
            (attr.uid, attr.gid) = (owner.uid.unwrap_or(attr.uid), owner.gid.unwrap_or(attr.gid));
        }
    }

    pub fn remove(&mut self, file: Identity) {
        self.0.remove(&file);
    }

    fn set(&mut self, file: Identity, owner: Owner) -> Result<()> {
        self.remove(file);
        if owner != Owner::default() {
            if self.0.len() >= MAX_OWNED_FILES {
                return Err(Errno::PERM);
            }
            self.0.insert(file, owner);
        }
        Ok(())
    }
}

impl Tree {
    /// Changes a file's owner on the host if the user may, and otherwise in the guest alone.
    ///
    /// What is given to root stays the user's, like what root creates, so that the user's commands can still change it.
    pub(super) fn chown(&mut self, id: NodeId, file: impl AsFd, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        let is_on_host = match fs::chownat(&file, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), flags) {
            // The host's user namespace, if there is one, gives EINVAL for an id that it does not have.
            Err(Errno::PERM | Errno::INVAL) if host::stat(&file)?.uid == geteuid().as_raw() => false,
            other => other.map(|()| true)?,
        };
        let identity = self.nodes.get(id)?.identity;
        let old = self.owners.0.get(&identity).copied().unwrap_or_default();
        let shown = |new: Option<u32>, old| new.map_or(old, |new| (!is_on_host && new != 0).then_some(new));
        self.owners.set(identity, Owner { uid: shown(uid, old.uid), gid: shown(gid, old.gid) })
    }

    /// Points a node at the file that has replaced its own, and that keeps its owner in the guest.
    pub(super) fn replace_file(&mut self, id: NodeId, replacement: Identity) {
        if let Some(owner) = self.nodes.get(id).ok().and_then(|node| self.owners.0.remove(&node.identity)) {
            self.owners.0.insert(replacement, owner);
        }
        self.nodes.set_identity(id, replacement);
    }

    /// Makes a new file belong to the account that has sent `request`, unless that is root or the user.
    pub fn give_to_creator(&mut self, mut entry: NodeEntry, request: &wire::InHeader) -> NodeEntry {
        if request.uid != 0
            && request.uid != entry.attr.uid
            && request.uid != geteuid().as_raw()
            && let Ok(identity) = self.nodes.get(entry.id).map(|node| node.identity)
            && self.owners.set(identity, Owner { uid: Some(request.uid), gid: Some(request.gid) }).is_ok()
        {
            self.owners.apply(identity, &mut entry.attr);
        }
        entry
    }
}
