//! File operations by path, which can be made through a server as a kernel would make them, or directly.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use rustix::fs::{CWD, RenameFlags};
use vmtool_share_fs::overlay::Overlay;
use vmtool_share_fs::wire::{self, fattr, opcode};
use zerocopy::{FromBytes, IntoBytes};

use crate::hostile::guest::Guest;

/// A path, as indexes into three names.
type Names = Vec<usize>;

#[derive(Debug, Clone)]
pub enum Action {
    Create(Names),
    MakeFolder(Names),
    Symlink(Names),
    Append(Names, u8),
    Truncate(Names, u64),
    SetMode(Names, u32),
    Remove(Names),
    RemoveAll(Names),
    Rename(Names, Names),
    Exchange(Names, Names),
    Link(Names, Names),
}

pub fn actions() -> impl Strategy<Value = Action> {
    let path = || prop::collection::vec(0..3_usize, 1..4);
    prop_oneof![
        2 => path().prop_map(Action::Create),
        2 => path().prop_map(Action::MakeFolder),
        1 => path().prop_map(Action::Symlink),
        3 => (path(), 0..10_u8).prop_map(|(path, digit)| Action::Append(path, digit)),
        1 => (path(), 0..12_u64).prop_map(|(path, size)| Action::Truncate(path, size)),
        1 => (path(), prop::sample::select(&[0o700, 0o755])).prop_map(|(path, mode)| Action::SetMode(path, mode)),
        2 => path().prop_map(Action::Remove),
        1 => path().prop_map(Action::RemoveAll),
        8 => (path(), path()).prop_map(|(from, to)| Action::Rename(from, to)),
        2 => (path(), path()).prop_map(|(from, to)| Action::Exchange(from, to)),
        2 => (path(), path()).prop_map(|(from, to)| Action::Link(from, to)),
    ]
}

fn path_of(indexes: &Names, names: [&str; 3]) -> PathBuf {
    indexes.iter().map(|index| names[*index]).collect()
}

impl Action {
    /// Every symlink leads nowhere, so following one fails.
    pub fn apply_directly(&self, root: &Path, names: [&str; 3]) -> io::Result<()> {
        let at = |path| root.join(path_of(path, names));
        let set_mode = |path, mode| fs::set_permissions(at(path), Permissions::from_mode(mode));
        match self {
            Self::Create(path) => File::create_new(at(path)).and_then(|_| set_mode(path, 0o600)),
            Self::MakeFolder(path) => fs::create_dir(at(path)).and_then(|()| set_mode(path, 0o700)),
            Self::Symlink(path) => std::os::unix::fs::symlink("nowhere else", at(path)),
            Self::Append(path, digit) => File::options().append(true).open(at(path))?.write_all(&[b'0' + digit]),
            Self::Truncate(path, size) => File::options().write(true).open(at(path))?.set_len(*size),
            Self::SetMode(path, mode) => set_mode(path, *mode),
            Self::Remove(path) => fs::remove_file(at(path)).or_else(|_| fs::remove_dir(at(path))),
            Self::RemoveAll(path) => fs::remove_file(at(path)).or_else(|_| fs::remove_dir_all(at(path))),
            Self::Rename(from, to) => fs::rename(at(from), at(to)),
            Self::Exchange(from, to) => {
                Ok(rustix::fs::renameat_with(CWD, at(from), CWD, at(to), RenameFlags::EXCHANGE)?)
            }
            Self::Link(from, to) => fs::hard_link(at(from), at(to)),
        }
    }
}

fn line(path: &Path, mode: u32, content: &[u8]) -> String {
    format!("{path:?} {mode:o} {}\n", content.escape_ascii())
}

/// Describes what is below `path` in the plain folder `root`.
pub fn describe_folder(root: &Path, path: &Path) -> String {
    let mut names: Vec<_> = root.join(path).read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    let describe = |path: PathBuf| {
        let real = root.join(&path);
        let mode = real.symlink_metadata().unwrap().mode();
        match mode & libc::S_IFMT {
            libc::S_IFDIR => line(&path, mode, b"") + &describe_folder(root, &path),
            libc::S_IFLNK => line(&path, mode, real.read_link().unwrap().as_os_str().as_bytes()),
            _ => line(&path, mode, &fs::read(real).unwrap()),
        }
    };
    names.into_iter().map(|name| describe(path.join(name))).collect()
}

/// Like [`describe_folder`], for the view of an overlay.
pub fn describe_view(overlay: &Overlay, path: &Path) -> String {
    let describe = |path: PathBuf| {
        let mode = overlay.info(&path).unwrap().unwrap().mode;
        match mode & libc::S_IFMT {
            libc::S_IFDIR => line(&path, mode, b"") + &describe_view(overlay, &path),
            libc::S_IFLNK => line(&path, mode, overlay.read_link(&path).unwrap().as_os_str().as_bytes()),
            _ => {
                let mut content = Vec::new();
                overlay.open_file(&path).unwrap().read_to_end(&mut content).unwrap();
                line(&path, mode, &content)
            }
        }
    };
    overlay.names_in(path).unwrap().into_iter().map(|name| describe(path.join(name))).collect()
}

/// A guest that looks up every path afresh.
pub struct Mount(pub Guest);

impl Mount {
    pub fn end_call(&mut self) {
        self.0.server.tick();
        self.0.server.end_call();
        self.0.server.take_changes(true);
    }

    pub fn node(&mut self, path: &Path) -> Result<u64, i32> {
        path.iter().try_fold(self.0.root, |folder, name| match self.0.look_up(folder, name.to_str().unwrap()) {
            Ok(0) => Err(libc::ENOENT),
            found => found,
        })
    }

    fn mode(&mut self, node: u64) -> u32 {
        wire::AttrOut::read_from_bytes(&self.0.send(opcode::GETATTR, node, &[]).unwrap()).unwrap().attr.mode
    }

    /// Returns the folder and the name of `path`, after looking it up as a kernel does before any change.
    fn place(&mut self, path: &Path) -> Result<(u64, Vec<u8>), i32> {
        let folder = self.node(path.parent().unwrap())?;
        self.node(path).ok();
        Ok((folder, [path.file_name().unwrap().as_bytes(), &[0]].concat()))
    }

    fn send_at(&mut self, code: u32, path: &Path, before: &[u8], after: &[u8]) -> Result<(), i32> {
        let (folder, name) = self.place(path)?;
        self.0.send(code, folder, &[before, &name, after]).map(drop)
    }

    fn set(&mut self, path: &Path, request: wire::SetattrIn) -> Result<(), i32> {
        let node = self.node(path)?;
        self.0.send(opcode::SETATTR, node, &[request.as_bytes()]).map(drop)
    }

    pub fn rename(&mut self, from: &Path, to: &Path, flags: RenameFlags) -> Result<(), i32> {
        let ((old_folder, old_name), (newdir, new_name)) = (self.place(from)?, self.place(to)?);
        if self.node(from)? == self.node(to).unwrap_or(0) {
            return Ok(());
        }
        let request = wire::Rename2In { newdir, flags: flags.bits(), ..Default::default() };
        self.0.send(opcode::RENAME2, old_folder, &[request.as_bytes(), &old_name, &new_name]).map(drop)
    }

    pub fn remove(&mut self, path: &Path, is_recursive: bool) -> Result<(), i32> {
        let node = self.node(path)?;
        if self.mode(node) & libc::S_IFMT != libc::S_IFDIR {
            return self.send_at(opcode::UNLINK, path, b"", b"");
        }
        for name in self.names(node).into_iter().filter(|_| is_recursive) {
            self.remove(&path.join(name), true)?;
        }
        self.send_at(opcode::RMDIR, path, b"", b"")
    }

    pub fn apply(&mut self, action: &Action, names: [&str; 3]) -> Result<(), i32> {
        let at = |path| path_of(path, names);
        let nothing = wire::SetattrIn::default();
        match action {
            Action::Create(path) => self.create(&at(path)).map(drop),
            Action::MakeFolder(path) => {
                self.send_at(opcode::MKDIR, &at(path), wire::MkdirIn { mode: 0o700, umask: 0 }.as_bytes(), b"")
            }
            Action::Symlink(path) => self.send_at(opcode::SYMLINK, &at(path), b"", b"nowhere else\0"),
            Action::Append(path, digit) => self.node(&at(path)).and_then(|node| self.append(node, &[b'0' + digit])),
            Action::Truncate(path, size) => {
                self.set(&at(path), wire::SetattrIn { valid: fattr::SIZE, size: *size, ..nothing })
            }
            Action::SetMode(path, mode) => {
                self.set(&at(path), wire::SetattrIn { valid: fattr::MODE, mode: *mode, ..nothing })
            }
            Action::Remove(path) => self.remove(&at(path), false),
            Action::RemoveAll(path) => self.remove(&at(path), true),
            Action::Rename(from, to) => self.rename(&at(from), &at(to), RenameFlags::empty()),
            Action::Exchange(from, to) => self.rename(&at(from), &at(to), RenameFlags::EXCHANGE),
            Action::Link(from, to) => {
                let node = self.node(&at(from))?;
                self.send_at(opcode::LINK, &at(to), node.as_bytes(), b"")
            }
        }
    }

    pub fn read(&mut self, node: u64) -> Result<Vec<u8>, i32> {
        self.0.send(opcode::READ, node, &[wire::IoIn { size: 4096, ..Default::default() }.as_bytes()])
    }

    pub fn append(&mut self, node: u64, bytes: &[u8]) -> Result<(), i32> {
        let size = bytes.len().try_into().unwrap();
        let request = wire::IoIn { size, flags: libc::O_APPEND.cast_unsigned(), ..Default::default() };
        self.0.send(opcode::WRITE, node, &[request.as_bytes(), bytes]).map(drop)
    }

    pub fn create(&mut self, path: &Path) -> Result<u64, i32> {
        let request = wire::MknodIn { mode: libc::S_IFREG | 0o600, ..Default::default() };
        self.send_at(opcode::MKNOD, path, request.as_bytes(), b"").and_then(|()| self.node(path))
    }

    /// Lists a folder two entries at a time.
    fn names(&mut self, folder: u64) -> Vec<String> {
        let (mut names, mut offset) = (Vec::new(), 0);
        loop {
            let request = wire::IoIn { size: 64, offset, ..Default::default() };
            let reply = self.0.send(opcode::READDIR, folder, &[request.as_bytes()]).unwrap();
            if reply.is_empty() {
                names.retain(|name| name != "." && name != "..");
                names.sort();
                return names;
            }
            let mut rest = &reply[..];
            while let Ok((entry, after)) = wire::Dirent::read_from_prefix(rest) {
                let length = entry.namelen as usize;
                names.push(String::from_utf8(after[..length].to_vec()).unwrap());
                (offset, rest) = (entry.off, &after[length.next_multiple_of(8)..]);
            }
        }
    }

    /// Like [`describe_folder`].
    pub fn describe(&mut self, path: &Path) -> String {
        let folder = self.node(path).unwrap();
        let mut text = String::new();
        for path in self.names(folder).into_iter().map(|name| path.join(name)) {
            let node = self.node(&path).unwrap();
            let mode = self.mode(node);
            text += &match mode & libc::S_IFMT {
                libc::S_IFDIR => line(&path, mode, b"") + &self.describe(&path),
                libc::S_IFLNK => line(&path, mode, &self.0.send(opcode::READLINK, node, &[]).unwrap()),
                _ => line(&path, mode, &self.read(node).unwrap()),
            };
        }
        text
    }
}
