//! Builds requests from bytes. Most are well-formed and use few names, so that they interact. Some are raw bytes.
//!
//! Every path in them ends within the host's temporary folder, and none can take more than 64 KiB of the disk.

use std::os::unix::ffi::OsStrExt;

use vmtool_share_fs::wire::{self, fattr, opcode};
use zerocopy::IntoBytes;

use super::guest::{Guest, Sent};
use super::input::Input;
use super::trace;

const FOLDERS: &[&str] =
    &["", "", "", "d", "d/e", "new", "out", ".git", ".git/hooks", ".vscode", "d/.git", "new/hooks"];
#[rustfmt::skip]
const NAMES: &[&str] = &[
    "d", "e", "f", "new", "new", "out", "..", "../outside/f", "out/f", ".env", ".envrc", ".vscode", "tasks.json", ".pi",
    "AGENTS.md", ".git", ".git", "HEAD", "objects", "refs", "config", "config.lock", "commondir", "hooks", "pre-commit",
];
/// Targets for symlinks.
/// None names a folder that the host swaps, since the host would then decide where the link leads.
const LINK_TARGETS: &[&str] =
    &["../outside", "../outside/f", ".", "new", "out", ".env", ".git", ".git/config", "config"];
const PAYLOADS: &[&str] = &[
    "x",
    "\n",
    "#",
    "[core]\nfsmonitor = x\n",
    "[core]\nbare = false\n",
    "fsmonitor = x\n",
    "gitdir: ../outside\n",
    "gitdir: new\n",
    "gitdir: out\n",
    "../outside\n",
    "ref: refs/heads/main\n",
];
const MODES: &[u32] = &[libc::S_IFREG | 0o755, libc::S_IFREG | 0o644, libc::S_IFREG | 0o700, libc::S_IFIFO | 0o755];
/// Offsets for reads and writes. The large ones only make holes.
const OFFSETS: &[u64] = &[0, 0, 0, 0, 1, 7, 8, 20, 4096, 1 << 32, i64::MAX as u64, u64::MAX];
const LENGTHS: &[u32] = &[4096, 4096, 0, 1, 8, 200, 1 << 16];
#[rustfmt::skip]
const OPCODES: &[u32] = &[
    opcode::LOOKUP, opcode::GETATTR, opcode::READLINK, opcode::READ, opcode::READ, opcode::READDIR, opcode::READDIRPLUS,
    opcode::STATFS, opcode::LSEEK, opcode::FSYNC, opcode::FORGET, opcode::BATCH_FORGET, opcode::MKNOD, opcode::MKNOD,
    opcode::MKDIR, opcode::MKDIR, opcode::SYMLINK, opcode::LINK, opcode::UNLINK, opcode::RMDIR, opcode::RENAME,
    opcode::RENAME, opcode::RENAME2, opcode::WRITE, opcode::WRITE, opcode::WRITE, opcode::SETATTR, opcode::FALLOCATE,
    opcode::COPY_FILE_RANGE,
];

/// The sizes from which the server moves data outside its lock. Small ones let small requests take those paths.
pub const QUICK_SIZES: &[u64] = &[0, u64::MAX, 0, 8];

/// Advances one of the slow requests in the background, if there is one.
pub fn advance_one(guest: &mut Guest, input: &mut Input<'_>) {
    if let Some(index) = usize::from(input.any::<u8>()).checked_rem(guest.background.len()) {
        trace(format_args!("slow request {index} advances"));
        guest.advance_one(index);
    }
}

/// Sends one request, and returns false if the server refused it.
pub fn send_one(guest: &mut Guest, input: &mut Input<'_>) -> bool {
    let (opcode, (node, body)) = if input.below(16) == 15 {
        let opcode = input.below(56).into();
        let takes_room = [opcode::FALLOCATE, opcode::COPY_FILE_RANGE].contains(&opcode);
        (opcode, if takes_room { well_formed(opcode, guest, input) } else { (any_node(guest, input), raw(input)) })
    } else {
        let opcode = input.pick(OPCODES);
        (opcode, well_formed(opcode, guest, input))
    };
    send(guest, opcode, node, &body, input.any())
}

/// Creates a file or a symlink, possibly in new folders, and then moves it or its folder.
///
/// Single random requests would seldom line up like that. It calls `check` after each request that is accepted.
pub fn create_then_move(guest: &mut Guest, input: &mut Input<'_>, check: impl Fn()) {
    let steps = input.any();
    let send = |guest: &mut Guest, opcode, node, body: &[&[u8]]| {
        if send(guest, opcode, node, &body.concat(), steps) {
            check();
        }
    };
    let start = folder(guest, input);
    let first_name = name(input);
    let mut parent = start;
    let mut inner_name = first_name.clone();
    for _ in 0..input.below(3) {
        send(guest, opcode::MKDIR, parent, &[wire::MkdirIn { mode: 0o755, umask: 0 }.as_bytes(), &inner_name]);
        send(guest, opcode::LOOKUP, parent, &[&inner_name]);
        parent = guest.latest_node();
        inner_name = name(input);
    }
    if input.below(4) == 3 {
        send(guest, opcode::SYMLINK, parent, &[&inner_name, input.pick(LINK_TARGETS).as_bytes(), &[0]]);
    } else {
        let file = wire::MknodIn { mode: MODES[0], ..Default::default() };
        send(guest, opcode::MKNOD, parent, &[file.as_bytes(), &inner_name]);
        let payload = input.pick(PAYLOADS).as_bytes();
        let io = wire::IoIn { size: payload.len().try_into().unwrap(), ..Default::default() };
        send(guest, opcode::WRITE, guest.latest_node(), &[io.as_bytes(), payload]);
    }
    let rename = wire::Rename2In { newdir: folder(guest, input), flags: input.pick(&[0, 0, 2]), padding: 0 };
    send(guest, opcode::RENAME2, start, &[rename.as_bytes(), &first_name, &name(input)]);
}

/// Sends a request. If that is slow, `choice` says whether it is finished, or after how many steps it is left in the
/// background.
fn send(guest: &mut Guest, opcode: u32, node: u64, body: &[u8], choice: u8) -> bool {
    let mut sent = guest.begin(opcode, node, &[body]);
    let steps = choice % 16;
    for _ in 0..steps {
        let Sent::Pending(pending) = sent else { break };
        sent = guest.advance(pending);
    }
    let outcome = match sent {
        Sent::Pending(pending) if steps < 10 => {
            guest.background.push(pending);
            None
        }
        _ => Some(guest.finish(sent).map(drop)),
    };
    trace(format_args!("{} {node} {} gid {}: {outcome:?}", opcode::name(opcode), body.escape_ascii(), guest.group));
    outcome.is_none_or(|outcome| outcome.is_ok())
}

/// Returns the node and the body of a well-formed request with this opcode.
fn well_formed(opcode: u32, guest: &mut Guest, input: &mut Input<'_>) -> (u64, Vec<u8>) {
    let in_folder = match opcode {
        opcode::LOOKUP | opcode::UNLINK | opcode::RMDIR => name(input),
        opcode::MKNOD => {
            [wire::MknodIn { mode: input.mostly(MODES), ..Default::default() }.as_bytes(), &name(input)].concat()
        }
        opcode::MKDIR => [wire::MkdirIn { mode: input.mostly(&[0o755]), umask: 0 }.as_bytes(), &name(input)].concat(),
        opcode::SYMLINK => {
            let is_absolute = input.below(8) == 7;
            let target =
                if is_absolute { guest.outside.as_os_str().as_bytes() } else { input.pick(LINK_TARGETS).as_bytes() };
            [&name(input), target, &[0]].concat()
        }
        opcode::LINK => [any_node(guest, input).as_bytes(), &name(input)].concat(),
        opcode::RENAME => [folder(guest, input).as_bytes(), &name(input), &name(input)].concat(),
        opcode::RENAME2 => {
            let rename =
                wire::Rename2In { newdir: folder(guest, input), flags: input.mostly(&[0, 1, 2, 2, 4]), padding: 0 };
            [rename.as_bytes(), &name(input), &name(input)].concat()
        }
        opcode::READDIR | opcode::READDIRPLUS => read(input),
        _ => return (any_node(guest, input), for_any_node(opcode, guest, input)),
    };
    (folder(guest, input), in_folder)
}

/// Returns the body of a well-formed request whose node need not be a folder.
fn for_any_node(opcode: u32, guest: &mut Guest, input: &mut Input<'_>) -> Vec<u8> {
    match opcode {
        opcode::READ => read(input),
        opcode::WRITE => {
            let data = if input.below(8) == 7 { raw(input) } else { input.pick(PAYLOADS).into() };
            let io = wire::IoIn {
                offset: input.pick(OFFSETS),
                size: data.len().try_into().unwrap(),
                rw_flags: input.pick(&[0, 0, wire::WRITE_CACHE]),
                flags: input.pick(&[0, libc::O_APPEND.cast_unsigned()]),
                ..Default::default()
            };
            [io.as_bytes(), &data].concat()
        }
        opcode::SETATTR => {
            let valid = input.mostly(&[fattr::SIZE, fattr::MODE, fattr::MTIME, fattr::UID | fattr::GID]);
            let size = input.pick(OFFSETS);
            let mode = input.mostly(MODES);
            wire::SetattrIn { valid, size, mode, ..Default::default() }.as_bytes().to_vec()
        }
        opcode::FALLOCATE => {
            let offset = input.pick(OFFSETS);
            let length = input.pick(LENGTHS).into();
            let mode = input.mostly(&[0, 1, 3, 16]);
            wire::FallocateIn { offset, length, mode, ..Default::default() }.as_bytes().to_vec()
        }
        opcode::COPY_FILE_RANGE => {
            let off_in = input.pick(OFFSETS);
            let off_out = input.pick(OFFSETS);
            let len = input.pick(LENGTHS).into();
            let nodeid_out = any_node(guest, input);
            wire::CopyFileRangeIn { off_in, nodeid_out, off_out, len, ..Default::default() }.as_bytes().to_vec()
        }
        opcode::LSEEK => {
            let offset = input.pick(OFFSETS);
            let whence = input.below(5).into();
            wire::LseekIn { offset, whence, ..Default::default() }.as_bytes().to_vec()
        }
        opcode::BATCH_FORGET => {
            [input.mostly(&[1]), any_node(guest, input), input.mostly(&[1, u64::MAX])].as_bytes().to_vec()
        }
        _ => [input.mostly(&[1, u64::MAX]); 2].as_bytes().to_vec(),
    }
}

fn read(input: &mut Input<'_>) -> Vec<u8> {
    wire::IoIn { offset: input.mostly(OFFSETS), size: input.mostly(LENGTHS), ..Default::default() }.as_bytes().to_vec()
}

fn name(input: &mut Input<'_>) -> Vec<u8> {
    let mut name = if input.below(64) == 63 { raw(input) } else { input.pick(NAMES).into() };
    name.push(0);
    name
}

/// Returns arbitrary bytes, except those that could spell a path of the real host or the marker.
fn raw(input: &mut Input<'_>) -> Vec<u8> {
    let length = input.below(100);
    input.bytes(length.into()).iter().map(|byte| if b"/%".contains(byte) { b'_' } else { *byte }).collect()
}

fn folder(guest: &mut Guest, input: &mut Input<'_>) -> u64 {
    if input.below(4) == 3 { remembered(guest, input) } else { resolve(guest, input.pick(FOLDERS)) }
}

fn any_node(guest: &mut Guest, input: &mut Input<'_>) -> u64 {
    if input.below(2) == 1 {
        remembered(guest, input)
    } else {
        resolve(guest, &format!("{}/{}", input.pick(FOLDERS), input.pick(NAMES)))
    }
}

/// Returns a node that the guest got earlier, whatever has become of it, or a guessed one.
fn remembered(guest: &Guest, input: &mut Input<'_>) -> u64 {
    match input.below(16) {
        0..8 => guest.latest_node(),
        8..15 => input.pick(&guest.nodes),
        _ => input.mostly(&[0, 1, 2, 3, 4, 5, 6, 7]),
    }
}

/// Looks up `path`, and returns the last node on the way that exists.
fn resolve(guest: &mut Guest, path: &str) -> u64 {
    let mut node = guest.root;
    for name in path.split('/').filter(|name| !name.is_empty()) {
        let Ok(found @ 1..) = guest.look_up(node, name) else { break };
        trace(format_args!("  {name} in {node} is {found}"));
        node = found;
    }
    node
}
