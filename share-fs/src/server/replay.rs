//! Lets the agent act out a change that the host has already made.
//!
//! virtio-fs gives the host no way to reach the guest's caches or its inotify watchers. So the agent makes the same
//! system call again under a marked group id, and we answer as if it had worked. Nothing here changes the host, so
//! a guest that misuses the marks only confuses itself.

use rustix::io::Errno;

use super::encode::Answer;
use super::{Server, take, take_name, take_strings};
use crate::name::Name;
use crate::wire::{self, InHeader, opcode};
use crate::{ReplayGroups, Request, Result};

const GHOST_FILE: u64 = 2;
const GHOST_FOLDER: u64 = 3;

impl Server {
    pub(super) fn is_replay(&self, header: &InHeader) -> bool {
        let ReplayGroups { create, remove_file, remove_folder, drop_pages } = self.options.replay_groups;
        [create, remove_file, remove_folder, drop_pages].contains(&header.gid)
            || [GHOST_FILE, GHOST_FOLDER].contains(&header.node)
    }

    pub(super) fn answer_replay(&mut self, header: &InHeader, request: &mut impl Request) -> Result<Answer> {
        let groups = self.options.replay_groups;
        match header.opcode {
            opcode::GETATTR if [GHOST_FILE, GHOST_FOLDER].contains(&header.node) => {
                Ok(Answer::attr(ghost(header.node).attr))
            }
            opcode::GETATTR if header.gid == groups.drop_pages => {
                let attr = self.tree.getattr(header.node)?;
                Ok(Answer::of(&wire::AttrOut {
                    attr: wire::Attr { mtime_nanos: attr.mtime_nanos ^ 1, ..attr },
                    ..Default::default()
                }))
            }
            opcode::GETATTR | opcode::SETATTR => self.tree.getattr(header.node).map(Answer::attr),
            opcode::LOOKUP if header.gid == groups.remove_file => Ok(Answer::of(&ghost(GHOST_FILE))),
            opcode::LOOKUP if header.gid == groups.remove_folder => Ok(Answer::of(&ghost(GHOST_FOLDER))),
            opcode::LOOKUP => Err(Errno::NOENT),
            opcode::UNLINK | opcode::RMDIR => Ok(Answer::EMPTY),
            opcode::MKNOD => {
                let kind = take::<wire::MknodIn>(request)?.mode & libc::S_IFMT;
                self.existing(header.node, &take_name(request)?, kind)
            }
            opcode::MKDIR => {
                take::<wire::MkdirIn>(request)?;
                self.existing(header.node, &take_name(request)?, libc::S_IFDIR)
            }
            opcode::SYMLINK => {
                let [name, _target] = take_strings(request)?;
                self.existing(header.node, &Name::new(&name)?, libc::S_IFLNK)
            }
            // Not ENOSYS, which would switch the operation off for everyone.
            _ => Err(Errno::NOENT),
        }
    }

    fn existing(&mut self, parent: u64, name: &Name, kind: u32) -> Result<Answer> {
        let entry = self.tree.lookup(parent, name)?;
        if entry.attr.mode & libc::S_IFMT != kind {
            self.tree.forget(entry.id, 1);
            return Err(Errno::EXIST);
        }
        Ok(Answer::entry(entry))
    }
}

/// Valid for no time at all, so that anyone else who meets it asks again and hears the truth.
fn ghost(node: u64) -> wire::EntryOut {
    let kind = if node == GHOST_FOLDER { libc::S_IFDIR } else { libc::S_IFREG };
    wire::EntryOut {
        node,
        attr: wire::Attr { ino: node, mode: kind, nlink: 1, ..Default::default() },
        ..Default::default()
    }
}
