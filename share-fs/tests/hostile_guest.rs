//! Requests that no honest kernel sends.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use vmtool_share_fs::wire::{self, opcode};
use vmtool_share_fs::{Layer, Options, ReadOnly, ReplayGroups, Server, Share};
use zerocopy::{FromBytes, IntoBytes};

const REPLAY_GROUPS: ReplayGroups = ReplayGroups { create: 101, remove_file: 102, remove_folder: 103, drop_pages: 104 };

/// A share beside a folder that must stay untouched, with symlinks from one to the other.
struct Guest {
    folder: tempfile::TempDir,
    server: Server,
    root: u64,
    group: u32,
}

impl Guest {
    fn new(layers: Vec<Box<dyn Layer>>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (share, outside) = (folder.path().join("share"), folder.path().join("outside"));
        for place in [share.join("d"), outside.clone()] {
            fs::create_dir_all(&place).unwrap();
            fs::write(place.join("f"), place.file_name().unwrap().as_encoded_bytes()).unwrap();
        }
        symlink(&outside, share.join("out")).unwrap();
        symlink("../outside/f", share.join("f")).unwrap();
        let options = Options {
            descriptor_budget: 8,
            watch_budget: 2,
            strict: false,
            eager_attributes: true,
            replay_groups: REPLAY_GROUPS,
            guard: None,
        };
        let server = Server::new(vec![Share { path: share, layers, is_guarded: true }], options).unwrap();
        let mut guest = Self { folder, server, root: 0, group: 0 };
        guest.root = guest.look_up(wire::ROOT, "0").unwrap();
        guest
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn send(&mut self, opcode: u32, node: u64, body: &[&[u8]]) -> Result<Vec<u8>, i32> {
        let header = wire::InHeader { opcode, node, gid: self.group, ..Default::default() };
        let mut reply = vec![0; 8192];
        let length = self.server.handle(&mut &[header.as_bytes(), &body.concat()].concat()[..], &mut reply);
        let Ok((header, body)) = wire::OutHeader::read_from_prefix(&reply[..length]) else { return Ok(Vec::new()) };
        if header.error == 0 { Ok(body.to_vec()) } else { Err(-header.error) }
    }

    fn look_up(&mut self, parent: u64, name: &str) -> Result<u64, i32> {
        self.send(opcode::LOOKUP, parent, &[name.as_bytes(), &[0]])
            .map(|entry| wire::EntryOut::read_from_bytes(&entry).unwrap().node)
    }

    fn make_folder(&mut self, parent: u64, name: &str) -> Result<Vec<u8>, i32> {
        self.send(opcode::MKDIR, parent, &[wire::MkdirIn { mode: 0o755, umask: 0 }.as_bytes(), name.as_bytes(), &[0]])
    }

    fn write(&mut self, node: u64) -> Result<Vec<u8>, i32> {
        self.send(opcode::WRITE, node, &[wire::IoIn { size: 1, ..Default::default() }.as_bytes(), b"!"])
    }
}

/// Everything about a tree that a change would alter.
fn snapshot(path: &Path) -> String {
    let stat = path.symlink_metadata().unwrap();
    let mut children: Vec<_> = if stat.is_dir() {
        path.read_dir().unwrap().map(|entry| snapshot(&entry.unwrap().path())).collect()
    } else {
        vec![]
    };
    children.sort();
    format!(
        "{path:?} {:?} {children:?}",
        (stat.mode(), stat.nlink(), stat.len(), stat.ctime(), stat.ctime_nsec(), stat.modified().unwrap())
    )
}

#[test]
fn no_name_climbs_or_skips_a_level() {
    let mut guest = Guest::new(vec![]);
    for name in ["", ".", "..", "../outside", "d/f", "/etc", "d\0f"] {
        assert_eq!(guest.look_up(guest.root, name), Err(libc::EINVAL), "{name:?}");
        assert_eq!(guest.make_folder(guest.root, name), Err(libc::EINVAL), "{name:?}");
    }
}

#[test]
fn a_symlink_is_never_followed() {
    let mut guest = Guest::new(vec![]);
    let (to_folder, to_file) = (guest.look_up(guest.root, "out").unwrap(), guest.look_up(guest.root, "f").unwrap());
    assert_eq!(guest.look_up(to_folder, "f"), Err(libc::ENOTDIR));
    assert_eq!(guest.write(to_file), Err(libc::EINVAL));
    assert_eq!(
        guest.send(opcode::READ, to_file, &[wire::IoIn { size: 9, ..Default::default() }.as_bytes()]),
        Err(libc::EINVAL)
    );
    let chmod = wire::SetattrIn { valid: wire::set::MODE, mode: 0o777, ..Default::default() };
    assert_eq!(guest.send(opcode::SETATTR, to_file, &[chmod.as_bytes()]), Err(libc::EOPNOTSUPP));
}

#[test]
fn what_the_host_moves_out_is_out_of_reach_even_behind_a_symlink() {
    let mut guest = Guest::new(vec![]);
    let folder = guest.look_up(guest.root, "d").unwrap();
    let file = guest.look_up(folder, "f").unwrap();
    fs::rename(guest.path("share/d"), guest.path("outside/d")).unwrap();
    symlink("../outside/d", guest.path("share/d")).unwrap();
    assert_eq!(guest.make_folder(folder, "new"), Err(libc::ESTALE));
    assert_eq!(guest.write(file), Err(libc::ESTALE));
}

/// An opcode, a node, a target node, a number for every other field, and two names.
type Attempt = (u32, usize, usize, u32, [&'static str; 2]);

fn attempts() -> impl Strategy<Value = Vec<Attempt>> {
    let name = || prop::sample::select(vec!["d", "f", "out", "new", "..", "../outside", "../outside/f", "out/f"]);
    let number = prop_oneof![0..64u32, Just(libc::S_IFREG | 0o644), any::<u32>()];
    prop::collection::vec((1..50u32, 0..64usize, 0..64usize, number, [name(), name()]), 1..80)
}

/// Sends each attempt in the shape that its opcode takes. Returns all that came back.
fn attack(guest: &mut Guest, attempts: Vec<Attempt>) -> Vec<u8> {
    let mut nodes = vec![guest.root, wire::ROOT];
    nodes.extend(["d", "f", "out"].iter().filter_map(|name| guest.look_up(guest.root, name).ok()));
    let mut heard = Vec::new();
    for (code, node, target, number, [first, second]) in attempts {
        let (node, target, wide) = (nodes[node % nodes.len()], nodes[target % nodes.len()], u64::from(number));
        let (one, two) = (format!("{first}\0").into_bytes(), format!("{first}\0{second}\0").into_bytes());
        let io = wire::IoIn { offset: wide % 3, size: number % 4000, ..Default::default() };
        let copy = wire::CopyFileRangeIn { target, length: wide, ..Default::default() };
        let body = match code {
            opcode::LOOKUP | opcode::UNLINK | opcode::RMDIR => one,
            opcode::SYMLINK => two,
            opcode::MKNOD => [[number; 4].as_bytes(), &one].concat(),
            opcode::MKDIR => [[number | 0o700; 2].as_bytes(), &one].concat(),
            opcode::LINK => [target.as_bytes(), &one].concat(),
            opcode::RENAME => [target.as_bytes(), &two].concat(),
            opcode::RENAME2 => [[target, wide % 8].as_bytes(), &two].concat(),
            opcode::READ | opcode::WRITE | opcode::READDIR | opcode::READDIRPLUS => {
                [io.as_bytes(), &[b'x'; 64]].concat()
            }
            opcode::SETATTR => wire::SetattrIn { valid: number, mode: 0o777, size: wide % 99, ..Default::default() }
                .as_bytes()
                .to_vec(),
            opcode::COPY_FILE_RANGE => copy.as_bytes().to_vec(),
            _ => [wide % 99; 8].as_bytes().to_vec(),
        };
        let reply = guest.send(code, node, &[&body]).unwrap_or_default();
        nodes.extend(wire::EntryOut::read_from_bytes(&reply).map(|entry| entry.node));
        heard.extend(if code == opcode::READ { reply } else { Vec::new() });
        guest.server.take_changes(true);
    }
    heard
}

proptest! {
    #[test]
    fn nothing_outside_the_share_is_read_or_changed(attempts in attempts()) {
        let mut guest = Guest::new(vec![]);
        let before = snapshot(&guest.path("outside"));
        let heard = attack(&mut guest, attempts);
        prop_assert!(!heard.windows(5).any(|bytes| bytes == b"tside"));
        prop_assert_eq!(snapshot(&guest.path("outside")), before);
        prop_assert_eq!(guest.folder.path().read_dir().unwrap().count(), 2);
    }

    #[test]
    fn nothing_changes_when_read_only_or_replaying(attempts in attempts(), group in 100..105u32) {
        let mut guest = Guest::new(if group == 100 { vec![Box::new(ReadOnly)] } else { vec![] });
        let folder = guest.look_up(guest.root, "d").unwrap();
        guest.look_up(folder, "f").unwrap();
        guest.group = group;
        let before = snapshot(guest.folder.path());
        attack(&mut guest, attempts);
        prop_assert_eq!(snapshot(guest.folder.path()), before);
    }

    #[test]
    fn any_bytes_leave_the_server_working(code in 0..60u32, body in prop::collection::vec(any::<u8>(), 0..200)) {
        let mut guest = Guest::new(vec![Box::new(ReadOnly)]);
        guest.send(code, guest.root, &[&body]).ok();
        prop_assert!(guest.look_up(guest.root, "d").is_ok());
    }
}
