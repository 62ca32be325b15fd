//! Sends requests to a server, and checks that no reply reveals anything hidden.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use vmtool_share_fs::overlay::OverlayKind;
use vmtool_share_fs::wire::{self, opcode};
use vmtool_share_fs::{Layer, Options, Progress, ReplayGroups, Server, Share, SlowRequest};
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

/// The body of a reply, or its error number.
pub type Outcome = Result<Vec<u8>, i32>;

/// A slow request. It gets further only when the test advances it, so the test decides how requests interleave.
pub struct Pending {
    opcode: u32,
    request: Vec<u8>,
    reply: Vec<u8>,
    slow: SlowRequest,
    has_worked: bool,
}

impl Pending {
    pub fn is_blocked(&self) -> bool {
        self.slow.is_blocked()
    }
}

/// A request that has been sent.
pub enum Sent {
    Answered(Outcome),
    Pending(Pending),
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
    /// The slow requests whose replies nobody waits for.
    pub background: Vec<Pending>,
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
        let mut guest = Self {
            server,
            root: 0,
            group: 0,
            nodes: Vec::new(),
            outside,
            has_only_plain_files: true,
            background: Vec::new(),
            hidden_inodes,
        };
        guest.root = guest.look_up(wire::ROOT_ID, "0").unwrap();
        guest
    }

    /// Sends a request, and waits for its reply.
    pub fn send(&mut self, opcode: u32, nodeid: u64, body: &[&[u8]]) -> Outcome {
        let sent = self.begin(opcode, nodeid, body);
        self.finish(sent)
    }

    /// Sends a request, and leaves it where the device's thread would.
    pub fn begin(&mut self, opcode: u32, nodeid: u64, body: &[&[u8]]) -> Sent {
        let header = wire::InHeader { opcode, nodeid, gid: self.group, ..Default::default() };
        let request = [header.as_bytes(), &body.concat()].concat();
        let mut reply = vec![0; 8192];
        let progress = self.server.begin(&mut &request[..], &mut reply);
        self.sent(progress, opcode, request, reply)
    }

    /// Takes a request one step further: through its work, or else through its next hold of the server.
    pub fn advance(&mut self, mut pending: Pending) -> Sent {
        if pending.has_worked {
            let progress = self.server.resume(pending.slow, &mut &pending.request[..], &mut pending.reply);
            return self.sent(progress, pending.opcode, pending.request, pending.reply);
        }
        if !pending.is_blocked() {
            pending.slow.work(&mut &pending.request[..], &mut pending.reply);
            pending.has_worked = true;
        }
        Sent::Pending(pending)
    }

    /// Takes a request to its end. Those in the background get further only while it waits for them.
    pub fn finish(&mut self, mut sent: Sent) -> Outcome {
        loop {
            let pending = match sent {
                Sent::Answered(outcome) => return outcome,
                Sent::Pending(pending) => pending,
            };
            if pending.is_blocked() {
                self.advance_background();
            }
            sent = self.advance(pending);
        }
    }

    /// Advances the request at `index` in the background, and moves it to the back.
    pub fn advance_one(&mut self, index: usize) {
        let pending = self.background.remove(index);
        if let Sent::Pending(pending) = self.advance(pending) {
            self.background.push(pending);
        }
    }

    fn advance_background(&mut self) {
        let index = self.background.iter().position(|pending| !pending.is_blocked());
        self.advance_one(index.expect("the requests are deadlocked"));
    }

    /// Finishes the writes in flight, as the VMM does before it controls the server.
    pub fn settle(&mut self) {
        while let Some(_pause) = self.server.pause_writes() {
            self.advance_background();
        }
    }

    pub fn finish_background(&mut self) {
        while !self.background.is_empty() {
            self.advance_background();
        }
    }

    fn sent(&mut self, progress: Progress, opcode: u32, request: Vec<u8>, reply: Vec<u8>) -> Sent {
        match progress {
            Progress::Done(length) => Sent::Answered(self.read_reply(opcode, &reply[..length])),
            Progress::Slow(slow) => Sent::Pending(Pending { opcode, request, reply, slow, has_worked: false }),
        }
    }

    fn read_reply(&mut self, opcode: u32, reply: &[u8]) -> Outcome {
        let Ok((header, body)) = wire::OutHeader::read_from_prefix(reply) else { return Ok(Vec::new()) };
        assert_eq!(header.len as usize, reply.len());
        assert_ne!(header.error, -libc::EINPROGRESS, "a deferred request was answered");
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
