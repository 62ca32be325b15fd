//! The file system's top folder, which exists nowhere on the host. It cannot be listed or changed: it only leads to
//! the shares, by their numbers.

use rustix::io::Errno;

use super::encode::Answer;
use super::{Server, take_name};
use crate::tree::Entry;
use crate::wire::{self, InHeader, opcode};
use crate::{Request, Result};

impl Server {
    pub(super) fn answer_for_top(&mut self, header: &InHeader, request: &mut impl Request) -> Result<Answer> {
        match header.opcode {
            opcode::GETATTR => {
                Ok(Answer::attr(wire::Attr { ino: 1, mode: libc::S_IFDIR | 0o111, nlink: 2, ..Default::default() }))
            }
            opcode::LOOKUP => {
                let index = take_name(request)?.as_os_str().to_str().and_then(|name| name.parse().ok());
                let id = index.and_then(|index| self.tree.share_roots().nth(index)).ok_or(Errno::NOENT)?;
                Ok(Answer::entry(Entry { id, attr: self.tree.getattr(id)? }))
            }
            opcode::STATFS => Ok(Answer::of(&wire::StatfsOut::default())),
            opcode::OPENDIR | opcode::GETXATTR | opcode::STATX => Err(Errno::NOSYS),
            _ => Err(Errno::ACCESS),
        }
    }
}
