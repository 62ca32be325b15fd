//! Sends requests to a server, and checks that no reply tells of anything hidden.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use vmtool_share_fs::wire::{self, opcode};
use vmtool_share_fs::{Layer, Options, ReplayGroups, Server, Share};
use zerocopy::{FromBytes, IntoBytes};

use super::host::{Host, MARKER, walk};

pub const REPLAY_GROUPS: [u32; 4] = [101, 102, 103, 104];
/// Up to here, inode numbers are the server's own inventions.
const LAST_INVENTED_INODE: u64 = 3;

pub fn options() -> Options {
    let [create, remove_file, remove_folder, drop_pages] = REPLAY_GROUPS;
    Options {
        descriptor_budget: 8,
        watch_budget: 2,
        strict: false,
        eager_attributes: true,
        replay_groups: ReplayGroups { create, remove_file, remove_folder, drop_pages },
        guard: None,
    }
}

pub struct Guest {
    pub server: Server,
    pub root: u64,
    pub group: u32,
    /// Every node that it has been given, the latest last.
    pub nodes: Vec<u64>,
    pub outside: PathBuf,
    hidden_inodes: Vec<u64>,
}

impl Guest {
    pub fn new(host: &Host, layers: Vec<Box<dyn Layer>>, options: Options) -> Self {
        let server = Server::new(vec![Share { path: host.path("share"), layers, is_guarded: true }], options).unwrap();
        let outside = host.path("outside");
        let hidden = walk(&outside).into_iter().chain([host.path("")]).map(|path| path.metadata().unwrap().ino());
        let hidden_inodes = hidden.filter(|inode| *inode > LAST_INVENTED_INODE).collect();
        let mut guest = Self { server, root: 0, group: 0, nodes: Vec::new(), outside, hidden_inodes };
        guest.root = guest.look_up(wire::ROOT, "0").unwrap();
        guest
    }

    pub fn send(&mut self, opcode: u32, node: u64, body: &[&[u8]]) -> Result<Vec<u8>, i32> {
        let header = wire::InHeader { opcode, node, gid: self.group, ..Default::default() };
        let mut reply = vec![0; 8192];
        let length = self.server.handle(&mut &[header.as_bytes(), &body.concat()].concat()[..], &mut reply);
        let Ok((header, body)) = wire::OutHeader::read_from_prefix(&reply[..length]) else { return Ok(Vec::new()) };
        assert_eq!(header.len as usize, length);
        if header.error != 0 {
            return Err(-header.error);
        }
        self.hear(opcode, body);
        Ok(body.to_vec())
    }

    fn hear(&mut self, opcode: u32, body: &[u8]) {
        let attr = match opcode {
            opcode::READ => return assert!(!body.contains(&b'%'), "the guest read what is hidden"),
            opcode::READDIR | opcode::READDIRPLUS => {
                return assert!(!String::from_utf8_lossy(body).contains(MARKER), "the guest listed the outside");
            }
            opcode::GETATTR | opcode::SETATTR => wire::AttrOut::read_from_bytes(body).unwrap().attr,
            opcode::LOOKUP | opcode::MKNOD | opcode::MKDIR | opcode::SYMLINK | opcode::LINK => {
                let entry = wire::EntryOut::read_from_bytes(body).unwrap();
                self.nodes.extend((entry.node != 0).then_some(entry.node));
                entry.attr
            }
            _ => return,
        };
        assert!(!self.hidden_inodes.contains(&attr.ino), "the guest reached a file outside");
    }

    pub fn latest_node(&self) -> u64 {
        *self.nodes.last().unwrap()
    }

    pub fn look_up(&mut self, parent: u64, name: &str) -> Result<u64, i32> {
        self.send(opcode::LOOKUP, parent, &[name.as_bytes(), &[0]])
            .map(|entry| wire::EntryOut::read_from_bytes(&entry).unwrap().node)
    }
}
