//! Sends requests to a server, and checks that no reply reveals anything hidden.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use vmtool_share_fs::overlay::OverlayKind;
use vmtool_share_fs::wire::{self, opcode};
use vmtool_share_fs::{Layer, Options, ReplayGroups, Server, Share};
use zerocopy::{FromBytes, IntoBytes};

use super::host::{Host, MARKER, walk};

pub const REPLAY_GROUPS: [u32; 4] = [101, 102, 103, 104];
/// Inode numbers up to this one belong to the server's root folder and placeholders, not to host files.
const LAST_INVENTED_INODE: u64 = 3;

/// Returns options with small budgets, so that the tests reach the limits.
pub fn options() -> Options {
    let [create, remove_file, remove_folder, drop_pages] = REPLAY_GROUPS;
    Options {
        descriptor_budget: 8,
        watch_budget: 2,
        strict: false,
        eager_attributes: true,
        is_below_overlayfs: false,
        replay_groups: ReplayGroups { create, remove_file, remove_folder, drop_pages },
        guard: None,
    }
}

/// A server, and what a guest's kernel would remember about it.
pub struct Guest {
    pub server: Server,
    /// The node of the share's root.
    pub root: u64,
    /// The group id that requests are sent with.
    pub group: u32,
    /// Every node that the guest has been given, the latest last.
    pub nodes: Vec<u64>,
    pub outside: PathBuf,
    /// Whether no file that the guest may read has the first byte of [`MARKER`].
    pub has_only_plain_files: bool,
    hidden_inodes: Vec<u64>,
}

impl Guest {
    pub fn new(host: &Host, layers: Vec<Box<dyn Layer>>, options: Options) -> Self {
        Self::with_overlay(host, layers, None, options)
    }

    pub fn with_overlay(host: &Host, layers: Vec<Box<dyn Layer>>, kind: Option<OverlayKind>, options: Options) -> Self {
        let overlay = kind.map(|kind| host.overlay(kind));
        let server =
            Server::new(vec![Share { path: host.path("share"), layers, is_guarded: true, overlay }], options).unwrap();
        let outside = host.path("outside");
        let hidden = walk(&outside).into_iter().chain([host.path("")]).map(|path| path.metadata().unwrap().ino());
        let hidden_inodes = hidden.filter(|inode| *inode > LAST_INVENTED_INODE).collect();
        let mut guest =
            Self { server, root: 0, group: 0, nodes: Vec::new(), outside, has_only_plain_files: true, hidden_inodes };
        guest.root = guest.look_up(wire::ROOT_ID, "0").unwrap();
        guest
    }

    /// Sends a request, and returns the body of its reply or its error number.
    pub fn send(&mut self, opcode: u32, nodeid: u64, body: &[&[u8]]) -> Result<Vec<u8>, i32> {
        let header = wire::InHeader { opcode, nodeid, gid: self.group, ..Default::default() };
        let mut reply = vec![0; 8192];
        let length = self.server.handle(&mut &[header.as_bytes(), &body.concat()].concat()[..], &mut reply);
        let Ok((header, body)) = wire::OutHeader::read_from_prefix(&reply[..length]) else { return Ok(Vec::new()) };
        assert_eq!(header.len as usize, length);
        if header.error != 0 {
            return Err(-header.error);
        }
        self.check_reply(opcode, body);
        Ok(body.to_vec())
    }

    /// Panics if a reply reveals something outside the share, and remembers the node that it gives.
    fn check_reply(&mut self, opcode: u32, body: &[u8]) {
        let attr = match opcode {
            opcode::READ if self.has_only_plain_files => {
                return assert!(!body.contains(&b'%'), "the guest read what is hidden");
            }
            opcode::READDIR | opcode::READDIRPLUS => {
                return assert!(!String::from_utf8_lossy(body).contains(MARKER), "the guest listed the outside");
            }
            opcode::GETATTR | opcode::SETATTR => wire::AttrOut::read_from_bytes(body).unwrap().attr,
            opcode::LOOKUP | opcode::MKNOD | opcode::MKDIR | opcode::SYMLINK | opcode::LINK => {
                let entry = wire::EntryOut::read_from_bytes(body).unwrap();
                if entry.nodeid != 0 {
                    self.nodes.push(entry.nodeid);
                }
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
            .map(|entry| wire::EntryOut::read_from_bytes(&entry).unwrap().nodeid)
    }
}
