//! The file system's root folder, which does not exist on the host.
//!
//! It cannot be listed or changed. Looking up a number in it leads to the share with that index.

use rustix::io::Errno;

use super::Server;
use super::decode::read_name;
use super::encode::ReplyBody;
use crate::tree::NodeEntry;
use crate::wire::{self, InHeader, opcode};
use crate::{Request, Result};

impl Server {
    pub(super) fn handle_root_request(&mut self, header: &InHeader, request: &mut impl Request) -> Result<ReplyBody> {
        match header.opcode {
            opcode::GETATTR => {
                Ok(ReplyBody::attr(wire::Attr { ino: 1, mode: libc::S_IFDIR | 0o111, nlink: 2, ..Default::default() }))
            }
            opcode::LOOKUP => {
                let index = read_name(request)?.as_os_str().to_str().and_then(|name| name.parse().ok());
                let id = index.and_then(|index| self.tree.share_roots().nth(index)).ok_or(Errno::NOENT)?;
                Ok(ReplyBody::entry(NodeEntry { id, attr: self.tree.getattr(id)? }))
            }
            opcode::STATFS => Ok(ReplyBody::of(&wire::StatfsOut::default())),
            opcode::OPENDIR | opcode::GETXATTR | opcode::STATX => Err(Errno::NOSYS),
            _ => Err(Errno::ACCESS),
        }
    }
}
