//! Serves the guard's stand-ins for secret files, and keeps the guest's caches of them up to date.
//!
//! A node's reads are served from the stand-in whose size the guest was last told, so that the two always agree.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::fs::inotify::ReadFlags;

use super::nodes::Storage;
use super::{NodeId, Tree};
use crate::Result;
use crate::guard::{Exposure, Rule, SecretAccess, SecretState, SecretStatus, StandIn, StandInKind};
use crate::host::Stat;

/// A node that is a secret from the guest.
struct SecretNode {
    /// Its host path.
    path: PathBuf,
    stand_in: Option<Arc<StandIn>>,
}

/// The nodes that are secrets.
#[derive(Default)]
pub(super) struct SecretNodes {
    nodes: HashMap<NodeId, SecretNode>,
    /// Whether a secret with a stand-in is treated like one without.
    refuses_stand_ins: bool,
}

impl SecretNodes {
    pub fn forget(&mut self, id: NodeId) {
        self.nodes.remove(&id);
    }

    fn stand_in(&self, id: NodeId) -> Option<&Arc<StandIn>> {
        self.nodes.get(&id)?.stand_in.as_ref()
    }
}

impl Tree {
    /// Refuses to read secrets that have a stand-in. A copy of the workspace must not get one in place of the file.
    pub fn refuse_stand_ins(&mut self) {
        self.secret_nodes.refuses_stand_ins = true;
    }

    /// Returns the attributes that the guest sees for a node, given those of its file.
    pub(super) fn shown_stat(&mut self, id: NodeId, stat: Stat) -> Stat {
        if stat.identity.kind() == FileType::RegularFile && !self.secret_nodes.refuses_stand_ins {
            self.judge(id, &stat);
        }
        self.secret_nodes.stand_in(id).map_or(stat, |stand_in| stand_in.stat(stat))
    }

    /// Asks the guard what the guest gets of a node, and queues a refresh if it has cached something else.
    ///
    /// It uses the node's last known path, which costs no system call. Reading the real file needs a check of its own.
    fn judge(&mut self, id: NodeId, stat: &Stat) {
        let Some(node) = self.nodes.get(id).ok().filter(|node| node.storage != Storage::Upper) else { return };
        let open = &self.shares[node.share];
        let Some(guard) = self.guard.as_mut().filter(|_| open.share.is_guarded) else { return };
        let Some(path) = self.nodes.paths(id).next() else { return };
        let path = open.share.path.join(open.used_overlay().and_then(|it| it.lower_path(&path)).unwrap_or(path));
        let (old, new) = match guard.exposure(&path, stat) {
            Exposure::Open => (self.secret_nodes.nodes.remove(&id), None),
            Exposure::Hidden(_) => (self.secret_nodes.nodes.insert(id, SecretNode { path, stand_in: None }), None),
            Exposure::StandIn(stand_in) => {
                let node = SecretNode { path, stand_in: Some(stand_in.clone()) };
                (self.secret_nodes.nodes.insert(id, node), Some(stand_in))
            }
        };
        if let Some(SecretNode { stand_in: old, .. }) = old
            && old != new
        {
            let is_same_content = old.zip(new).is_some_and(|(old, new)| old.content == new.content);
            self.add_event(id, None, if is_same_content { ReadFlags::empty() } else { ReadFlags::MODIFY });
        }
    }

    /// Judges the secrets again whose stand-ins may have come, changed or gone.
    pub(super) fn review_secrets(&mut self) {
        let has_index_changed = self.guard.as_mut().is_some_and(|guard| guard.has_index_changed());
        let due = self.secret_nodes.nodes.iter().filter(|(_, node)| has_index_changed || node.stand_in.is_some());
        for id in due.map(|(id, _)| *id).collect::<Vec<_>>() {
            if let Ok(found) = self.locate(id) {
                self.judge(id, &found.stat);
            }
        }
    }

    /// Reports the files that the guest sees in git's version.
    ///
    /// That cannot wait for a read, since git may take a file for unchanged without one. Nor is it done as soon as a
    /// stand-in appears, since every checkout on the host changes a file just before it changes the index.
    pub fn report_uncommitted(&mut self) {
        let is_committed =
            |node: &SecretNode| node.stand_in.as_ref().is_some_and(|it| it.kind == StandInKind::Committed);
        let due = self.secret_nodes.nodes.iter().filter(|(_, node)| is_committed(node));
        for (id, path) in due.map(|(id, node)| (*id, node.path.clone())).collect::<Vec<_>>() {
            if let (Ok(_), Some(guard)) = (self.locate(id), &mut self.guard) {
                guard.report_stand_in(&path, StandInKind::Committed);
            }
        }
    }

    /// Checks a read of a node. Returns the stand-in to read, or `None` if the guest may read the file itself.
    pub(super) fn check_read(&mut self, id: NodeId) -> Result<Option<Arc<StandIn>>> {
        if let (Some(SecretNode { path, stand_in: Some(stand_in) }), Some(guard)) =
            (self.secret_nodes.nodes.get(&id), &mut self.guard)
        {
            if stand_in.kind == StandInKind::Masked {
                guard.report_stand_in(path, stand_in.kind);
            }
            return Ok(Some(stand_in.clone()));
        }
        let (Some((_, path, stat)), Some(guard)) = (self.guarded_file(id)?, &mut self.guard) else { return Ok(None) };
        match guard.exposure(&path, &stat) {
            Exposure::Open => Ok(None),
            Exposure::Hidden(rule) => Err(guard.refuse_read(rule, &path)),
            Exposure::StandIn(_) if self.secret_nodes.refuses_stand_ins => Err(guard.refuse_read(Rule::Secret, &path)),
            // The guest has yet to learn of this stand-in. It would cut or pad one of another size than it has cached.
            Exposure::StandIn(stand_in) => {
                let fits = self.nodes.get(id)?.stamp.size == stand_in.content.len() as u64;
                let result = if fits { Ok(Some(stand_in)) } else { Err(guard.refuse_read(Rule::Secret, &path)) };
                self.add_event(id, None, ReadFlags::empty());
                result
            }
        }
    }

    /// Implements [`crate::Server::inspect_secret`].
    pub fn inspect_secret(&mut self, path: &Path) -> SecretStatus {
        let is_shown = |path: &Path| {
            let shown_in = |open: &super::OpenShare| {
                let shows = |rest| open.share.layers.iter().all(|layer| layer.shows(rest, libc::S_IFREG | 0o644));
                path.strip_prefix(&open.share.path).is_ok_and(shows)
            };
            self.shares.iter().any(shown_in)
        };
        match &mut self.guard {
            Some(guard) => guard.inspect(path, is_shown),
            None => {
                SecretStatus { path: path.to_string_lossy().into_owned(), state: SecretState::Open, can_mask: false }
            }
        }
    }

    /// Implements [`crate::Server::open_secret`].
    pub fn open_secret(&mut self, path: &Path, access: SecretAccess) {
        let Some(file) = self.guard.as_mut().and_then(|guard| guard.open_secret(path, access)) else { return };
        for id in (0..self.shares.len()).filter_map(|share| self.nodes.find(share, file)).collect::<Vec<_>>() {
            if let Ok(found) = self.locate(id) {
                self.judge(id, &found.stat);
                self.add_event(id, None, ReadFlags::MODIFY);
            }
        }
    }
}
