//! Lets the agent replay a change that the host has already made.
//!
//! virtio-fs gives the host no way to reach the guest's caches or its inotify watchers. So the agent makes the same
//! system call again under a reserved group id, and the server answers as if it had worked. Nothing here changes the
//! host, so a guest that misuses those ids only confuses itself.

use rustix::io::Errno;

use super::Server;
use super::decode::{read_name, read_strings, read_struct};
use super::encode::ReplyBody;
use crate::name::Name;
use crate::wire::{self, InHeader, opcode};
use crate::{ReplayGroups, Request, Result};

/// The node ids that stand in for a file or folder that the host has removed, so that the agent can remove it again.
const PLACEHOLDER_FILE: u64 = 2;
const PLACEHOLDER_FOLDER: u64 = 3;

impl Server {
    /// Returns whether a request is part of a replay.
    pub(super) fn is_replay(&self, header: &InHeader) -> bool {
        let ReplayGroups { create, remove_file, remove_folder, drop_pages } = self.options.replay_groups;
        [create, remove_file, remove_folder, drop_pages].contains(&header.gid)
            || [PLACEHOLDER_FILE, PLACEHOLDER_FOLDER].contains(&header.nodeid)
    }

    pub(super) fn handle_replay_request(&mut self, header: &InHeader, request: &mut impl Request) -> Result<ReplyBody> {
        let groups = self.options.replay_groups;
        match header.opcode {
            opcode::GETATTR if [PLACEHOLDER_FILE, PLACEHOLDER_FOLDER].contains(&header.nodeid) => {
                Ok(ReplyBody::attr(placeholder(header.nodeid).attr))
            }
            opcode::GETATTR if header.gid == groups.drop_pages => {
                let attr = self.tree.getattr(header.nodeid)?;
                Ok(ReplyBody::of(&wire::AttrOut {
                    attr: wire::Attr { mtimensec: attr.mtimensec ^ 1, ..attr },
                    ..Default::default()
                }))
            }
            opcode::GETATTR | opcode::SETATTR => self.tree.getattr(header.nodeid).map(ReplyBody::attr),
            opcode::LOOKUP if header.gid == groups.remove_file => Ok(ReplyBody::of(&placeholder(PLACEHOLDER_FILE))),
            opcode::LOOKUP if header.gid == groups.remove_folder => Ok(ReplyBody::of(&placeholder(PLACEHOLDER_FOLDER))),
            opcode::LOOKUP => Err(Errno::NOENT),
            opcode::UNLINK | opcode::RMDIR => Ok(ReplyBody::EMPTY),
            opcode::MKNOD => {
                let kind = read_struct::<wire::MknodIn>(request)?.mode & libc::S_IFMT;
                self.look_up_existing(header.nodeid, &read_name(request)?, kind)
            }
            opcode::MKDIR => {
                read_struct::<wire::MkdirIn>(request)?;
                self.look_up_existing(header.nodeid, &read_name(request)?, libc::S_IFDIR)
            }
            opcode::SYMLINK => {
                let [name, _target] = read_strings(request)?;
                self.look_up_existing(header.nodeid, &Name::new(&name)?, libc::S_IFLNK)
            }
            // ENOSYS would make the guest's kernel stop sending this opcode altogether.
            _ => Err(Errno::NOENT),
        }
    }

    /// Answers a request to create `name` with the file that is already there, if that has the type `kind`.
    fn look_up_existing(&mut self, parent: u64, name: &Name, kind: u32) -> Result<ReplyBody> {
        let entry = self.tree.lookup(parent, name)?;
        if entry.attr.mode & libc::S_IFMT != kind {
            self.tree.forget(entry.id, 1);
            return Err(Errno::EXIST);
        }
        Ok(ReplyBody::entry(entry))
    }
}

/// Returns the entry of a placeholder node. It cannot be cached, so any other process that meets it looks the name up
/// again and gets the true answer.
fn placeholder(nodeid: u64) -> wire::EntryOut {
    let kind = if nodeid == PLACEHOLDER_FOLDER { libc::S_IFDIR } else { libc::S_IFREG };
    wire::EntryOut {
        nodeid,
        attr: wire::Attr { ino: nodeid, mode: kind, nlink: 1, ..Default::default() },
        ..Default::default()
    }
}
